"""Tells a trace what only Python knows: modules by their paths, and what each tensor is for."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

from aliquot import _core

# The roles of the trace format.
_PARAMETER, _GRADIENT, _OPTIMIZER, _OTHER = 1, 2, 3, 6

# A model is looked over again once this many times the cost of doing so has passed.
_PATIENCE = 200


def _named_modules(model: Any) -> Iterator[tuple[str, Any]]:
    """As the method, which fails on a module that cannot be hashed, such as a dataclass."""
    seen = set()
    pending = [("", model)]
    while pending:
        path, module = pending.pop()
        if module is None or id(module) in seen:
            continue
        seen.add(id(module))
        yield path, module
        stem = path and path + "."
        pending += [(stem + key, child) for key, child in reversed(list(module._modules.items()))]


class _TorchWatcher:
    """Its methods are PyTorch's global hooks. It keeps no module, tensor or optimizer alive."""

    def __init__(self, torch: ModuleType) -> None:
        self._plain_types = (torch.Tensor, torch.nn.Parameter)
        # torch.compile cannot trace into an extension, and would split its graph there.
        self._is_compiling: Callable[[], bool] = torch.compiler.is_compiling
        self._unobserved = torch._C.DisableTorchFunction  # By the script's own modes.
        self._is_jit_tracing: Callable[[], bool] = torch.jit.is_tracing
        # These are all by the id of an object, and forget it when it dies.
        self._finalizers: dict[int, weakref.finalize[Any, Any]] = {}
        self._paths: dict[int, str] = {}
        # For each outermost module, the prefix of its paths, and when to look over it again.
        self._models: dict[int, tuple[str, float]] = {}
        # For each of those, the names of its parameters by their ids.
        self._names: dict[int, dict[int, str]] = {}
        # For each optimizer, where its tensors were after its last step.
        self._addresses: dict[int, list[int]] = {}

    def enter(self, module: Any, _inputs: object) -> None:
        if self._is_compiling():
            return
        if (path := self._paths.get(id(module))) is None:
            self._survey(module, self._prefix(module))
            path = self._paths[id(module)]
        if _core.trace_enter_module(path):
            model = self._models.get(id(module))
            if model is not None and time.monotonic() > model[1]:
                self._survey(module, model[0])

    def leave(self, _module: object, _inputs: object, _outputs: object) -> None:
        if not self._is_compiling():
            _core.trace_leave_module()

    def before_step(self, optimizer: Any, *_: object) -> None:
        if not self._is_compiling():
            _core.trace_optimizer(id(optimizer), True)
            named = [(p.grad, _GRADIENT, name, ".grad") for p, name in self._optimized(optimizer)]
            self._tell(self._follow(optimizer, gradients=True), named)

    def after_step(self, optimizer: Any, *_: object) -> None:
        if self._is_compiling():
            return
        key, addresses = self._follow(optimizer), self._addresses_in(optimizer)
        # From the second step on, the parameters and state are mostly those of the last.
        if (
            not addresses
            or addresses != self._addresses.get(key)
            or not _core.trace_knows(addresses)
        ):
            self._addresses[key] = addresses
            self._tell(key, self._held_by(optimizer))
        _core.trace_optimizer(id(optimizer), False)

    def close(self) -> None:
        for finalizer in list(self._finalizers.values()):
            finalizer.detach()

    def _prefix(self, model: Any) -> str:
        """Nothing, unless another model has the same paths: then its class, numbered if need be."""
        own = {id(module) for _, module in _named_modules(model)}
        taken = {path for key, path in list(self._paths.items()) if key not in own}
        if taken.isdisjoint(key for key, _ in model._modules.items()):
            return ""
        used = {prefix for prefix, _ in list(self._models.values())}
        kind = type(model).__name__
        choices = (f"{kind}#{n}." if n > 1 else f"{kind}." for n in range(1, len(used) + 2))
        return next(prefix for prefix in choices if prefix not in used)

    def _survey(self, model: Any, prefix: str) -> None:
        began = time.monotonic()
        named = []
        for path, module in _named_modules(model):
            name = prefix + path if path else prefix[:-1] or type(model).__name__
            self._paths[self._follow(module)] = name
            if path:
                self._models.pop(id(module), None)
            stem = f"{prefix}{path}." if path else prefix
            named += [(t, _PARAMETER, stem + key, "") for key, t in module._parameters.items()]
            named += [(t, _OTHER, stem + key, "") for key, t in module._buffers.items()]
        self._names[id(model)] = {id(tensor): name for tensor, _, name, _ in reversed(named)}
        self._tell(id(model), named)
        now = time.monotonic()
        self._models[id(model)] = (prefix, now + _PATIENCE * min(now - began, 0.01))

    def _optimized(self, optimizer: Any) -> Iterator[tuple[Any, str]]:
        names = {key: name for model in list(self._names.values()) for key, name in model.items()}
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                yield parameter, names.get(id(parameter), "")

    def _held_by(self, optimizer: Any) -> Iterator[tuple[Any, int, str, str]]:
        for parameter, name in self._optimized(optimizer):
            yield parameter, _PARAMETER, name, ""
            state = optimizer.state.get(parameter)
            for key, value in state.items() if isinstance(state, dict) else ():
                for tensor in value if isinstance(value, list) else [value]:
                    yield tensor, _OPTIMIZER, name, f".{key}"

    def _addresses_in(self, optimizer: Any) -> list[int]:
        """Those of its parameters and state, or none if that is more than a tensor for each key."""
        tensors = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        try:
            tensors += [value for state in optimizer.state.values() for value in state.values()]
            with self._unobserved():
                return [t.data_ptr() for t in tensors if type(t) not in (int, float)]
        except (AttributeError, RuntimeError):
            return []

    def _tell(self, owner: int, named: Iterable[tuple[Any, int, str, str]]) -> None:
        """`named` has each tensor with its role, its parameter's name, and what to add to that."""
        if self._is_jit_tracing():
            return
        with self._unobserved():
            rows = [row for entry in named if (row := self._row(*entry))]
        _core.trace_tensors(owner, rows)

    def _row(self, tensor: Any, role: int, name: str, suffix: str) -> tuple[object, ...] | None:
        if type(tensor) not in self._plain_types or not tensor.is_cpu:
            return None
        try:
            place = tensor.data_ptr(), tensor.storage_offset() * tensor.itemsize, tensor.nbytes
        except RuntimeError:
            return None  # It is sparse, or stands for another under a transform.
        dtype = str(tensor.dtype).removeprefix("torch.")
        return *place, role, name and name + suffix, name.rpartition(".")[0], dtype, tensor.shape

    def _follow(self, thing: object, *, gradients: bool = False) -> int:
        """A key that lasts as long as it does: its id, plus 1 for an optimizer's gradients."""
        key = id(thing) + gradients
        if key not in self._finalizers:
            self._finalizers[key] = weakref.finalize(thing, self._forget, key)
            self._finalizers[key].atexit = False  # type: ignore[misc]
        return key

    def _forget(self, key: int) -> None:
        for table in (self._finalizers, self._paths, self._models, self._names, self._addresses):
            table.pop(key, None)
        _core.trace_tensors(key, [])


@contextlib.contextmanager
def _watch_modules(torch: ModuleType) -> Iterator[None]:
    modules = sys.modules["torch.nn.modules.module"]
    optimizers = sys.modules["torch.optim.optimizer"]
    # It warns that global hooks also see the wrapper, which does these no harm.
    warnings.filterwarnings(
        "ignore", r"Using `torch.compile\(module\)` when there are global hooks"
    )
    with (
        contextlib.closing(_TorchWatcher(torch)) as watcher,
        modules.register_module_forward_pre_hook(watcher.enter),
        modules.register_module_forward_hook(watcher.leave, always_call=True),
        optimizers.register_optimizer_step_pre_hook(watcher.before_step),
        optimizers.register_optimizer_step_post_hook(watcher.after_step),
    ):
        yield


@contextlib.contextmanager
def _watch_ops(torch: ModuleType) -> Iterator[None]:
    import ctypes

    from aliquot import _torch_shim  # These imports are needed for PyTorch alone.

    observer = _torch_shim.load_observer(torch, "torch_observer.cpp")
    swap = torch._C._swap_tensor_impl

    @functools.wraps(swap)
    def swap_unwatched(*tensors: object) -> None:
        observer.aliquot_forget_views()
        swap(*tensors)

    observer.aliquot_observe_torch(ctypes.c_void_p(_core.observer_table()))
    torch._C._swap_tensor_impl = swap_unwatched
    yield
    torch._C._swap_tensor_impl = swap
    observer.aliquot_observe_torch(None)


@contextlib.contextmanager
def _watch_arrays(numpy: ModuleType) -> Iterator[None]:
    _core.trace_arrays(numpy.ndarray, True)
    yield
    _core.trace_arrays(numpy.ndarray, False)


# By host, what watches it while tracing, and what each adds to the trace.
WATCHERS: dict[str, dict[Callable[[ModuleType], contextlib.AbstractContextManager[None]], str]] = {
    "numpy": {_watch_arrays: "NumPy's shapes and pinned arrays"},
    "torch": {_watch_modules: "PyTorch's modules and steps", _watch_ops: "PyTorch's ops"},
}
