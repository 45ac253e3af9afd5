"""What takes the place of ONNX Runtime's native IOBinding."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray
from onnxruntime.capi import _pybind_state as native

_HOST = native.OrtDevice(native.OrtDevice.cpu(), native.OrtDevice.default_memory(), 0)
# By ONNX's numbers.
_DTYPES = dict(
    enumerate(["f4", "u1", "i1", "u2", "i2", "i4", "i8", "", "?", "f2", "f8", "u4", "u8"], 1)
)


def _view(element_type: Any, shape: Sequence[int], address: int) -> NDArray[Any]:
    dtype = numpy.dtype(_DTYPES[element_type] if isinstance(element_type, int) else element_type)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return numpy.frombuffer(memoryview(memory), dtype).reshape(shape)


class _Call(NamedTuple):
    """How a name was last bound: a method of the native class, and its arguments after the name."""

    method: str
    arguments: tuple[Any, ...]

    def array(self) -> NDArray[Any] | None:
        """The memory, which stays its owner's. None for an output that has none yet. Raises if it
        is not a tensor on the host, of a type that NumPy has."""
        first, *rest = self.arguments
        if isinstance(first, native.OrtValue):
            if first.device_name().lower() != "cpu":
                raise ValueError("it is on a device")
            return _view(first.element_type(), first.shape(), first.data_ptr())
        if not isinstance(first, native.OrtDevice):
            return numpy.asarray(first)
        if first.device_type() != _HOST.device_type():
            raise ValueError("it is on a device")
        return _view(*rest) if rest else None


class Binding:
    """Notes what is bound, so that either runtime can use it. Like the native class, it keeps an
    output that a run has made, for the next run to write over. For one thread at a time."""

    def __init__(self, input_names: Collection[str]) -> None:
        self._input_names = input_names
        self.inputs: dict[str, _Call] = {}
        self.outputs: dict[str, _Call] = {}

    def _bind_input(self, method: str, name: str, arguments: tuple[Any, ...]) -> None:
        if name not in self._input_names:
            raise RuntimeError(f"Failed to find NodeArg with name: {name} in the def list")
        self.inputs[name] = _Call(method, arguments)

    def bind_input(self, name: str, *arguments: Any) -> None:
        self._bind_input("bind_input", name, arguments)

    def bind_ortvalue_input(self, name: str, value: Any) -> None:
        self._bind_input("bind_ortvalue_input", name, (value,))

    def bind_output(self, name: str, *arguments: Any) -> None:
        self.outputs[name] = _Call("bind_output", arguments)

    def bind_ortvalue_output(self, name: str, value: Any) -> None:
        self.outputs[name] = _Call("bind_ortvalue_output", (value,))

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.outputs.clear()

    def synchronize_inputs(self) -> None:
        """The host's memory needs nothing."""

    synchronize_outputs = synchronize_inputs

    def get_outputs(self) -> Any:
        values = native.OrtValueVector()
        for name, call in self.outputs.items():
            if isinstance(value := call.arguments[0], native.OrtValue):
                values.push_back(value)
            elif (array := call.array()) is not None:
                values.push_back(native.OrtValue.ortvalue_from_numpy(array, _HOST))
            else:
                raise RuntimeError(f"the output {name} has not been computed")
        return values

    def copy_outputs_to_cpu(self) -> list[Any]:
        values = self.get_outputs()
        return [numpy.array(values[i].numpy()) for i in range(len(values))]

    def keep(self, name: str, array: NDArray[Any]) -> None:
        """Copies an output to where it is bound, or else into a value of its own."""
        if self.outputs[name].array() is None:
            shape = list(array.shape)
            value = native.OrtValue.ortvalue_from_shape_and_type(shape, array.dtype, _HOST)
            self.bind_ortvalue_output(name, value)
        bound = self.outputs[name].array()
        assert bound is not None
        bound[...] = array

    def run_natively(self, session: Any, run_options: Any) -> None:
        binding = native.SessionIOBinding(session)
        for calls in self.inputs, self.outputs:
            for name, (method, arguments) in calls.items():
                getattr(binding, method)(name, *arguments)
        session.run_with_iobinding(binding, run_options)
        made = binding.get_outputs()
        for index, name in enumerate(self.outputs):
            self.bind_ortvalue_output(name, made[index])
