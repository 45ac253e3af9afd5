"""What takes the place of ONNX Runtime's native session."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import onnxruntime
from onnxruntime.capi import _pybind_state as native

from aliquot import _job, _runtime
from aliquot._model import Model
from aliquot._sessions import options
from aliquot._sessions.binding import Binding
from aliquot._sessions.metadata import ModelMetadata, NodeArg, describe_outputs
from aliquot._sessions.source import Source

_TERMINATED = "[ONNXRuntimeError] : 1 : FAIL : Exiting due to terminate flag being set to true."
_INVALID = "[ONNXRuntimeError] : 2 : INVALID_ARGUMENT : "

_falling_back = threading.RLock()


def _renew_lock() -> None:
    global _falling_back
    _falling_back = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def _outline(source: Source) -> Any:
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4
    with source.as_it_was() as model:
        try:
            given = os.fsencode(model)
            outline = _runtime.outline(model=given, is_path=source.is_path)
            return native.InferenceSession(settings, outline, False, False)
        except Exception:  # Its inference has needed a large constant.
            return native.InferenceSession(settings, model, source.is_path, False)


class StandIn:
    """Runs a model on aliquot until it meets what aliquot cannot do, and then on ONNX Runtime.

    Its methods and attributes have the names of the native session's. Any that it lacks makes it
    fall back. It is as thread-safe as that session.
    """

    def __init__(
        self, settings: Any, model: str | bytes, is_path: bool, reads_config: bool
    ) -> None:
        self.session_options = settings
        self.reason: str | None = None
        self._source = Source(model, is_path)
        self._reads_config = reads_config
        self._model: Model | None = None
        self._native: Any = None

    def initialize_session(self, *arguments: Any) -> None:
        self._arguments = arguments
        providers = arguments[0]
        reason = options.obstacle_to_session(self.session_options, providers)
        if self._reads_config:
            reason = "it reads its options from the model"
        if reason := reason or self._load(providers):
            self.fall_back(reason)

    def _load(self, providers: Sequence[str]) -> str | None:
        """Says why not, if it cannot."""
        source = self._source
        if source.is_path and source.name.lower().endswith((".ort", ".pb", ".pbtxt")):
            return "its name is not that of an ONNX file"
        try:
            threads = options.threads_of(self.session_options)
            model = Model(source.name if source.is_path else source.given, threads=threads)
            source.keep(model._external_files)
        except Exception as error:
            return str(error).removeprefix(f"{source.name}: ").removeprefix("the model: ")
        self._model = model
        self._positions = {name: index for index, name in enumerate(model.output_names)}
        self._all_outputs = list(model.output_names)
        self._describe(model, providers)
        _job.note_model(source.name, None)
        return None

    def _describe(self, model: Model, providers: Sequence[str]) -> None:
        outline = functools.partial(_outline, self._source)
        args = [NodeArg(each) for each in model._feedable.values()]
        self.inputs_meta = [arg for arg in args if arg.name not in model._defaulted]
        self.overridable_initializers = [arg for arg in args if arg.name in model._defaulted]
        self.outputs_meta = describe_outputs(model, outline)
        self.model_meta = ModelMetadata(model, outline)
        host = onnxruntime.OrtMemoryInfo(
            "Cpu", native.OrtAllocatorType.ORT_DEVICE_ALLOCATOR, 0, native.OrtMemType.DEFAULT
        )
        self.input_meminfos = [host] * len(self.inputs_meta)
        self.output_meminfos = [host] * len(self.outputs_meta)
        self.input_epdevices = [None] * len(self.inputs_meta)
        self.get_profiling_start_time_ns = 0
        available = onnxruntime.get_available_providers()
        names = dict.fromkeys([*filter(available.__contains__, providers), "CPUExecutionProvider"])
        self.get_providers = lambda: list(names)
        no_options: dict[str, str] = {}
        self.get_provider_options = lambda: {name: no_options.copy() for name in names}
        self.is_webgpu_graph_capture_enabled = lambda: False
        self.end_profiling = lambda: ""

    def _make_native(self) -> Any:
        with self._source.as_it_was() as model:
            session = native.InferenceSession(
                self.session_options, model, self._source.is_path, self._reads_config
            )
            session.initialize_session(*self._arguments)
        return session

    def fall_back(self, reason: str, session: Any = None) -> Any:
        """The native session, which does all from now on. Raises what making it raises."""
        with _falling_back:
            if self._native is None:
                self._native = session or self._make_native()
                self._model, self.reason = None, reason
                _job.note_model(self._source.name, reason)
            return self._native

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(native.InferenceSession, name):
            raise AttributeError(name)
        return getattr(self._native or self.fall_back(f"the program uses {name}"), name)

    def run(self, names: Sequence[str], feeds: Mapping[str, Any], run_options: Any) -> Any:
        model, stop = self._model, None
        if model is not None and run_options is not None:
            stop = options.stop_for(run_options)
            if run_options.terminate:
                raise native.Fail(_TERMINATED)
            if reason := options.obstacle_to_run(run_options):
                return self.fall_back(reason).run(names, feeds, run_options)
        if model is None:
            return self._native.run(names, feeds, run_options)
        try:
            outputs = model._step(feeds, stop=stop)["outputs"]
        except InterruptedError:
            raise native.Fail(_TERMINATED) from None
        except Exception as error:
            reason = str(error)
        else:
            return list(outputs) if names == self._all_outputs else self._pick(names, outputs)
        if fault := _fault_in_feeds(model, feeds):
            raise native.InvalidArgument(_INVALID + fault)
        return self._run_natively(reason, lambda session: session.run(names, feeds, run_options))

    def new_binding(self) -> Any:
        model = self._model
        return native.SessionIOBinding(self._native) if model is None else Binding(model._feedable)

    def run_with_iobinding(self, binding: Any, run_options: Any) -> None:
        if not isinstance(binding, Binding):
            self._native.run_with_iobinding(binding, run_options)
            return
        run_natively = functools.partial(binding.run_natively, run_options=run_options)
        if (model := self._model) is None:
            run_natively(self._native)
            return
        stop = None if run_options is None else options.stop_for(run_options)
        try:
            if run_options is not None and run_options.terminate:
                raise InterruptedError
            if run_options is not None and (reason := options.obstacle_to_run(run_options)):
                raise NotImplementedError(reason)
            _run_bound(model, binding, stop)
        except InterruptedError:
            raise RuntimeError(f"Error in execution: {_TERMINATED}") from None
        except Exception as error:
            reason = str(error)
        else:
            return
        self._run_natively(reason, run_natively)

    def _pick(self, names: Sequence[str], outputs: Sequence[Any]) -> list[Any]:
        try:
            return [outputs[self._positions[name]] for name in names]
        except KeyError as error:
            raise native.InvalidArgument(f"{_INVALID}Invalid output name:{error.args[0]}") from None

    def _run_natively(self, reason: str, run: Callable[[Any], Any]) -> Any:
        """If ONNX Runtime fails too, the fault is the caller's, and aliquot keeps the model."""
        with _falling_back:
            session = self._native or self._make_native()
            outputs = run(session)
            self.fall_back(reason, session)
        return outputs


def _run_bound(model: Model, binding: Binding, stop: object) -> None:
    """Writes into the bound outputs, but for those that are inputs too, which get a copy."""
    feeds: dict[str, Any] = {name: call.array() for name, call in binding.inputs.items()}
    bound = {name: call.array() for name, call in binding.outputs.items()}
    if not bound or bound.keys() - model.output_names:
        raise ValueError("the outputs that are bound are not the model's")
    direct = {
        name: array
        for name, array in bound.items()
        if array is not None and not any(numpy.may_share_memory(array, x) for x in feeds.values())
    }
    step = model._step(feeds, out=[direct.get(name) for name in model.output_names], stop=stop)
    made = dict(zip(model.output_names, step["outputs"], strict=True))
    for name in bound.keys() - direct.keys():
        array = bound[name]
        if array is not None and (array.dtype, array.shape) != (made[name].dtype, made[name].shape):
            raise ValueError(f"the output {name!r} does not fit the memory that is bound to it")
    for name in bound.keys() - direct.keys():
        binding.keep(name, made[name])


def _fault_in_feeds(model: Model, feeds: Mapping[str, Any]) -> str | None:
    """What ONNX Runtime would refuse too, in its words, so that it need not be loaded to say so."""
    inputs = model._feedable
    for name, value in feeds.items():
        if name not in inputs:
            return f"Invalid input name: {name}"
        declared = inputs[name]
        if not isinstance(value, numpy.ndarray):
            continue
        if value.dtype.name != declared.dtype:
            actual, wanted = NodeArg(declared._replace(dtype=value.dtype.name)), NodeArg(declared)
            return (
                f"Unexpected input data type. Actual: ({actual.type}) , expected: ({wanted.type})"
            )
        if not declared.shape:  # It takes any shape for a scalar.
            continue
        if value.ndim != len(declared.shape):
            return (
                f"Invalid rank for input: {name} Got: {value.ndim} Expected: {len(declared.shape)}"
            )
        for axis, (size, dim) in enumerate(zip(value.shape, declared.shape, strict=True)):
            if isinstance(dim, int) and size != dim:
                return (
                    f"Got invalid dimensions for input: {name} for the following indices\n"
                    f" index: {axis} Got: {size} Expected: {dim}"
                )
    return None
