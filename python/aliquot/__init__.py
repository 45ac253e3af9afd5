"""Memory for tensor programs.

``python -m aliquot app.py`` runs a script with aliquot as the allocator of NumPy, PyTorch and
ONNX Runtime, and with ``--models`` also runs its ONNX models. `install` does the same from inside.
`Scope` makes concatenation free, `plan` packs buffers with known lifetimes, and `Model` runs ONNX
and TensorFlow graphs.

PYTEST_DONT_REWRITE, since the package is imported before pytest finds its plug-in.
"""

from typing import TYPE_CHECKING

from aliquot import _core
from aliquot._core import Tensor
from aliquot._growing_scope import GrowingScope
from aliquot._install import (
    CheckError,
    Stats,
    hooked,
    install,
    installed,
    load_ipython_extension,
    stats,
    step,
    trim,
    uninstall,
    unload_ipython_extension,
)
from aliquot._model import Input, Model, Output, Outputs, StepStats
from aliquot._plan import Buffer, Plan, plan, validate_plan
from aliquot._scope import Scope
from aliquot._state import State

if TYPE_CHECKING:
    from aliquot._aliasing import check_aliasing
else:

    def __getattr__(name):
        # Only tests should pay for its imports.
        if name != "check_aliasing":
            raise AttributeError(f"module 'aliquot' has no attribute {name!r}")
        from aliquot._aliasing import check_aliasing

        return check_aliasing


__version__ = _core.version

__all__ = [
    "Buffer",
    "CheckError",
    "GrowingScope",
    "Input",
    "Model",
    "Output",
    "Outputs",
    "Plan",
    "Scope",
    "State",
    "Stats",
    "StepStats",
    "Tensor",
    "check_aliasing",
    "hooked",
    "install",
    "installed",
    "load_ipython_extension",
    "plan",
    "stats",
    "step",
    "trim",
    "uninstall",
    "unload_ipython_extension",
    "validate_plan",
]
