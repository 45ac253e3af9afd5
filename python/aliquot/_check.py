"""What ``--check`` adds to the guard in each host: a context manager that takes its module."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType

from aliquot import _core

_READ_WHOLE_MATRICES = (
    "det",
    "slogdet",
    "inv",
    "solve",
    "solve1",
    "lstsq",
    "svd",
    "svd_s",
    "svd_f",
)


@contextlib.contextmanager
def _check_numpy(numpy: ModuleType) -> Iterator[None]:
    core = "numpy.core" if numpy.__version__.startswith("1.") else "numpy._core"
    module = sys.modules[f"{core}._multiarray_umath"]
    ufuncs = [value for value in vars(module).values() if isinstance(value, numpy.ufunc)]
    # The others of linalg read one triangle, or a workspace.
    linalg = vars(numpy.linalg._umath_linalg)
    ufuncs += [linalg[name] for name in _READ_WHOLE_MATRICES if name in linalg]
    # Asking for NaN is how a script looks for the fill itself.
    _core.check_numpy(module, [ufunc for ufunc in ufuncs if ufunc is not numpy.isnan])
    yield


@contextlib.contextmanager
def _check_torch(torch: ModuleType) -> Iterator[None]:
    import ctypes

    from aliquot import _torch_shim  # These imports are needed for PyTorch alone.

    shim = _torch_shim.load_observer(torch, "torch_check.cpp")
    shim.aliquot_check_torch(ctypes.c_void_p(_core.check_table()))
    yield
    shim.aliquot_check_torch(None)
    _core.forget_saved_tensors()


@contextlib.contextmanager
def _check_pytest(pytest: ModuleType) -> Iterator[None]:
    """Loads the plug-in even where pytest does not find the package's entry point."""
    before = os.environ.get("PYTEST_PLUGINS")
    os.environ["PYTEST_PLUGINS"] = ",".join(filter(None, [before, "aliquot.pytest_plugin"]))
    yield
    if before is None:
        os.environ.pop("PYTEST_PLUGINS", None)
    else:
        os.environ["PYTEST_PLUGINS"] = before


CHECKS: dict[str, Callable[[ModuleType], contextlib.AbstractContextManager[None]]] = {
    "numpy": _check_numpy,
    "torch": _check_torch,
    "pytest": _check_pytest,
}
