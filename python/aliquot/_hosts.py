"""The hook of each host: a context manager that takes the host's module."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from aliquot import _core


def _require_version(module: ModuleType, major: int, minor: int) -> None:
    if [int(part) for part in re.findall(r"\d+", module.__version__)[:2]] < [major, minor]:
        raise RuntimeError(f"aliquot needs version {major}.{minor}, not {module.__version__}")


@contextlib.contextmanager
def _hook_numpy(numpy: ModuleType) -> Iterator[None]:
    _require_version(numpy, 1, 22)
    core = "numpy.core" if numpy.__version__.startswith("1.") else "numpy._core"
    api = sys.modules[f"{core}._multiarray_umath"]._ARRAY_API
    _core.hook_numpy(api, True)
    yield
    _core.hook_numpy(api, False)


@contextlib.contextmanager
def _hook_torch(torch: ModuleType) -> Iterator[None]:
    from aliquot import _torch_shim  # Its imports are needed for PyTorch alone.

    _require_version(torch, 2, 3)
    _torch_shim.hook(torch)
    yield


# The hook while it is in place, and the sessions that it made.
_onnxruntime_users: weakref.WeakSet[object] = weakref.WeakSet()


@functools.cache
def _register_with_onnxruntime(onnxruntime: ModuleType) -> None:
    onnxruntime.SessionOptions().register_custom_ops_library(_core.__file__)
    original = onnxruntime.RunOptions.add_run_config_entry

    # A run fails if it is to shrink a CPU arena that is not ONNX Runtime's. Ours shrinks by itself.
    def add_run_config_entry(self: object, key: str, value: str) -> None:
        if key == "memory.enable_memory_arena_shrinkage" and _onnxruntime_users:
            value = ";".join(arena for arena in value.split(";") if arena.split(":")[0] != "cpu")
        original(self, key, value)

    onnxruntime.RunOptions.add_run_config_entry = add_run_config_entry


@contextlib.contextmanager
def _hook_onnxruntime(onnxruntime: ModuleType) -> Iterator[None]:
    # Earlier versions keep their Python sessions in an environment that C cannot reach.
    _require_version(onnxruntime, 1, 23)
    _register_with_onnxruntime(onnxruntime)
    original = onnxruntime.InferenceSession.__init__
    setting = "session.use_env_allocators"

    @functools.wraps(original)
    def init(
        self: object, path_or_bytes: object, sess_options: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        options = sess_options or onnxruntime.SessionOptions()
        try:
            options.get_session_config_entry(setting)
        except RuntimeError:
            options.add_session_config_entry(setting, "1")
        original(self, path_or_bytes, options, *args, **kwargs)
        _onnxruntime_users.add(self)

    onnxruntime.InferenceSession.__init__ = init
    _onnxruntime_users.add(init)
    yield
    _onnxruntime_users.discard(init)
    onnxruntime.InferenceSession.__init__ = original


HOOKS: dict[str, Callable[[ModuleType], contextlib.AbstractContextManager[None]]] = {
    "numpy": _hook_numpy,
    "torch": _hook_torch,
    "onnxruntime": _hook_onnxruntime,
}
