"""What ONNX Runtime's options ask for. They have no getters, so their setters are watched."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import onnxruntime

from aliquot import _runtime

# With these, a model's results are other than its file alone gives.
_SETTERS_THAT_MATTER = (
    "add_external_initializers",
    "add_external_initializers_from_files_in_memory",
    "add_free_dimension_override_by_denotation",
    "add_free_dimension_override_by_name",
    "add_initializer",
    "register_custom_ops_library",
    "set_provider_selection_policy",
    "set_provider_selection_policy_delegate",
)
# Entries that only tune how ONNX Runtime itself would do the work.
_TUNING_ENTRIES = (
    "mlas.",
    "optimization.",
    "session.disable_double_qdq_remover",
    "session.disable_prepacking",
    "session.disable_quant_qdq",
    "session.dynamic_block_base",
    "session.enable_quant_qdq_cleanup",
    "session.force_spinning_stop",
    "session.inter_op.",
    "session.intra_op.",
    "session.qdqisint8allowed",
    "session.set_denormal_as_zero",
    "session.use_device_allocator_for_initializers",
    "session.use_env_allocators",
    "session.x64quantprecision",
)
# Azure's provider takes only ops of its own, which aliquot refuses.
CPU_PROVIDERS = {"CPUExecutionProvider", "AzureExecutionProvider"}

# For each object that was seen being made, what in it aliquot cannot honour, or None.
_obstacles: weakref.WeakKeyDictionary[object, str | None] = weakref.WeakKeyDictionary()
# For each RunOptions, what stops the runs that have it now.
_stops: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()


def _after(owner: type, method: str, note: Callable[..., None]) -> None:
    original = getattr(owner, method, None)
    if original is None:  # Not in this version.
        return

    @functools.wraps(original)
    def watched(self: object, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        note(self, *args, **kwargs)
        return result

    setattr(owner, method, watched)


def _note_call(method: str, options: object, *args: object, **kwargs: object) -> None:
    _obstacles[options] = f"its options have had {method}"


def _note_entry(options: object, key: str, value: str) -> None:
    if not key.startswith(_TUNING_ENTRIES):
        _obstacles[options] = f"its options have the entry {key}"


def _watch_terminate() -> None:
    flag = onnxruntime.RunOptions.terminate

    def set_flag(options: object, value: bool) -> None:
        flag.__set__(options, value)
        if value and (stop := _stops.pop(options, None)):
            _runtime.request_stop(stop=stop)

    onnxruntime.RunOptions.terminate = property(flag.__get__, set_flag, doc=flag.__doc__)


def watch() -> None:
    """Call it once."""
    session_options = onnxruntime.SessionOptions
    _after(session_options, "__init__", _obstacles.setdefault)  # type: ignore[arg-type]
    _after(session_options, "add_session_config_entry", _note_entry)
    for method in _SETTERS_THAT_MATTER:
        _after(session_options, method, functools.partial(_note_call, method))
    adapt = "add_active_adapter"
    _after(onnxruntime.RunOptions, adapt, functools.partial(_note_call, adapt))
    _watch_terminate()


def obstacle_to_session(options: Any, providers: Sequence[str]) -> str | None:
    """Why aliquot cannot make such a session, if it cannot."""
    available = onnxruntime.get_available_providers()
    for provider in providers:
        if provider in available and provider not in CPU_PROVIDERS:
            return f"it asks for {provider}"
    if options.has_providers():
        return "its options name a provider"
    if options.enable_profiling:
        return "it asks for ONNX Runtime's profile"
    if options.optimized_model_filepath:
        return "it asks ONNX Runtime to save the optimised model"
    return _obstacles.get(options, "its options were made before aliquot could see them")


def obstacle_to_run(run_options: object) -> str | None:
    return _obstacles.get(run_options)


def stop_for(run_options: object) -> object:
    """Setting `terminate` from now on stops it."""
    return _stops.setdefault(run_options, _runtime.new_stop())


def threads_of(options: Any) -> int:
    variable = os.environ.get("ORT_INTRA_OP_NUM_THREADS", "")
    asked: int = options.intra_op_num_threads or (int(variable) if variable.isdecimal() else 0)
    return asked if asked > 0 else _runtime.usable_cores()
