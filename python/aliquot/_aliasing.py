"""Tests one function under each aliasing of its arguments."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import inspect
import itertools
import math
import numbers
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from aliquot import _core
from aliquot._install import CheckError, installed

_NAN = b"\xfa\x7f"
_LARGE = b"\x5b\x5a"  # A finite number, which shows where NaN does not.
_ODD_SIZES = (0, 1, 7, 9, 15, 17, 31, 33, 63, 65)
_OUTPUT_NAMES = ("out", "output", "result", "dst")


def _repeated(pattern: bytes, length: int) -> bytes:
    return (pattern * (length // len(pattern) + 1))[:length]


@dataclasses.dataclass(frozen=True)
class _Array:
    """A dense copy of an array or a tensor."""

    name: str
    host: Any  # The module.
    dtype: Any
    shape: tuple[int, ...]
    data: bytes

    @staticmethod
    def of(value: Any, name: str) -> _Array | None:
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
        if numpy and isinstance(value, numpy.ndarray) and not value.dtype.hasobject:
            return _Array(name, numpy, value.dtype, value.shape, value.tobytes())
        if torch and isinstance(value, torch.Tensor):
            if value.device.type != "cpu" or value.layout != torch.strided:
                raise ValueError(f"{name} is not a strided tensor on the CPU")
            dense = value.detach().resolve_conj().resolve_neg().contiguous()
            data = ctypes.string_at(dense.data_ptr(), dense.nbytes)
            return _Array(name, torch, value.dtype, tuple(value.shape), data)
        return None

    @property
    def is_output(self) -> bool:
        return self.name.strip("'") in _OUTPUT_NAMES

    def over(self, memory: bytearray, offset: int) -> Any:
        count = math.prod(self.shape)
        if count == 0:
            return self.host.empty(self.shape, dtype=self.dtype)
        flat = self.host.frombuffer(memory, dtype=self.dtype, count=count, offset=offset)
        return flat.reshape(self.shape)

    def resized(self, old: int, new: int) -> _Array:
        if self.shape[-1:] != (old,) or not self.data:
            return self
        data = _repeated(self.data, len(self.data) // old * new)
        return dataclasses.replace(self, shape=(*self.shape[:-1], new), data=data)

    def difference(self, other: _Array) -> str | None:
        """Where the two differ by more than rounding, which may depend on alignment."""
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return f"the shape or type of {self.name}"
        if self.data == other.data:
            return None
        a, b = (each.over(bytearray(each.data), 0).reshape(-1) for each in (self, other))
        try:
            rounding = math.sqrt(self.host.finfo(self.dtype).eps)
        except (TypeError, ValueError):
            same = a == b
        else:
            finite = abs(a[self.host.isfinite(a)])
            scale = float(finite.mean()) if len(finite) else 0
            same = self.host.isclose(a, b, rtol=rounding, atol=rounding * scale, equal_nan=True)
        wrong = [index for index, equal in enumerate(same.tolist()) if not equal]
        size = self.dtype.itemsize
        return (
            f"bytes [{wrong[0] * size}, {(wrong[-1] + 1) * size}) of {self.name}" if wrong else None
        )


def _replace_arrays(value: Any, name: str, replace: Callable[[_Array], Any]) -> Any:
    if isinstance(value, list | tuple):
        items = [_replace_arrays(item, f"{name}[{i}]", replace) for i, item in enumerate(value)]
        changed = any(new is not old for new, old in zip(items, value, strict=True))
        return (items if isinstance(value, list) else tuple(items)) if changed else value
    if isinstance(value, dict):
        return {
            key: _replace_arrays(item, f"{name}[{key!r}]", replace) for key, item in value.items()
        }
    array = _Array.of(value, name)
    return value if array is None else replace(array)


def _parameter_names(function: Any) -> list[str]:
    op = getattr(function, "_opoverload", None) or getattr(function, "default", function)
    if schema := getattr(op, "_schema", None):
        return [argument.name for argument in schema.arguments]
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


@contextlib.contextmanager
def _same_random_numbers() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield


@dataclasses.dataclass
class _Outcome:
    arguments: list[_Array]  # After the call.
    results: list[_Array]
    faults: list[str]

    def difference(self, other: _Outcome, but: int | None = None) -> str | None:
        if len(self.results) != len(other.results):
            return "the number of results"
        pairs = zip(self.arguments + self.results, other.arguments + other.results, strict=True)
        differences = (a.difference(b) for index, (a, b) in enumerate(pairs) if index != but)
        return next(filter(None, differences), None)


class _Bench:
    """Calls a function with other arrays in the place of those among its arguments."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        names = _parameter_names(function)
        self._function = function
        self._keywords = list(kwargs)
        self._named = [
            *(
                (f"'{names[i]}'" if i < len(names) else f"argument {i}", arg)
                for i, arg in enumerate(args)
            ),
            *((f"'{key}'", arg) for key, arg in kwargs.items()),
        ]
        self.sample: list[_Array] = []
        for name, value in self._named:
            _replace_arrays(value, name, self.sample.append)
        # Room for a function that takes no notice of a smaller size.
        self._margin = 4096 + 64 * (max((len(each.data) for each in self.sample), default=0) // 64)

    def is_told_the_size(self) -> bool:
        sizes = {size for each in self.sample for size in (*each.shape[-1:], math.prod(each.shape))}
        return any(type(value) is int and value in sizes for _, value in self._named)

    def run(
        self,
        arrays: Sequence[_Array],
        *,
        beside: bytes = _NAN,
        other_fill: bool = False,
        aligned: bool = True,
        shared: tuple[int, int] | None = None,
    ) -> _Outcome:
        places: list[tuple[bytearray, int]] = []
        for array in arrays:
            memory = bytearray(_repeated(beside, 2 * self._margin + len(array.data) + 128))
            start = self._margin + -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % 64
            start += 0 if aligned else array.dtype.itemsize
            fill = other_fill and array.is_output
            end = start + len(array.data)
            memory[start:end] = _repeated(_LARGE, end - start) if fill else array.data
            places.append((memory, start))
        if shared:
            places[shared[1]] = places[shared[0]]
        before = [bytes(memory) for memory, _ in places]
        views = iter([array.over(*place) for array, place in zip(arrays, places, strict=True)])
        values = [
            _replace_arrays(value, name, lambda _: next(views)) for name, value in self._named
        ]
        count = len(values) - len(self._keywords)
        keywords = dict(zip(self._keywords, values[count:], strict=True))

        with _same_random_numbers():
            _core.begin_trial(other_fill)
            try:
                returned = self._function(*values[:count], **keywords)
            finally:
                findings = _core.end_trial()
        outcome = _Outcome([], [], list(findings))
        if isinstance(returned, numbers.Number):
            returned = self.sample[0].host.asarray(returned)
        _replace_arrays(returned, "the result", outcome.results.append)
        for array, (memory, start), old in zip(arrays, places, before, strict=True):
            end = start + len(array.data)
            outcome.arguments.append(dataclasses.replace(array, data=bytes(memory[start:end])))
            now = old[:start] + memory[start:end] + old[end:]
            if memory != now:
                stray = [i - start for i, byte in enumerate(now) if memory[i] != byte]
                outcome.faults.append(
                    f"writes outside {array.name}, within its bytes [{stray[0]}, {stray[-1] + 1})"
                )
        return outcome


def _faults_without_aliasing(bench: _Bench, arrays: Sequence[_Array], plain: _Outcome) -> list[str]:
    if plain.faults:
        return plain.faults
    variations: list[tuple[dict[str, Any], str]] = [
        ({}, "is not repeatable: {} change from call to call"),
        ({"beside": _LARGE}, "reads past an input: {} depend on the bytes before or after one"),
        ({"other_fill": True}, "leaves {} unwritten, or makes them from unwritten memory"),
        ({"aligned": False}, "gives other {} when its arguments are not aligned"),
    ]
    for options, fault in variations:
        try:
            varied = bench.run(arrays, **options)
        except Exception:  # It may refuse what is not aligned.
            continue
        if varied.faults:
            return varied.faults
        if difference := plain.difference(varied):
            return [fault.format(difference)]
    return []


def _faults_with_aliasing(bench: _Bench, plain: _Outcome) -> Iterator[str]:
    sample = bench.sample
    written = [
        array.is_output or array.data != after.data
        for array, after in zip(sample, plain.arguments, strict=True)
    ]
    for pair in itertools.combinations(range(len(sample)), 2):
        read, other = pair[::-1] if written[pair[0]] else pair
        a, b = sample[read], sample[other]
        if (
            written[read]
            or not a.data
            or (a.host, a.dtype, len(a.data)) != (b.host, b.dtype, len(b.data))
        ):
            continue
        equal = list(sample)
        equal[other] = dataclasses.replace(b, data=a.data)
        try:
            apart, together = bench.run(equal), bench.run(equal, shared=(read, other))
        except Exception:  # To refuse is safe.
            continue
        faults = together.faults
        if not faults and (difference := apart.difference(together, but=read)):
            faults = [f"gives other {difference} than with separate memory"]
        yield from (f"with {b.name} in the memory of {a.name}: {fault}" for fault in faults)


def _faults_at_odd_sizes(bench: _Bench) -> list[str]:
    old = next((each.shape[-1] for each in bench.sample if each.shape and each.data), None)
    if old is None or bench.is_told_the_size():
        return []
    for size in _ODD_SIZES:
        arrays = [each.resized(old, size) for each in bench.sample]
        try:
            plain = bench.run(arrays)
        except Exception:
            continue
        if faults := _faults_without_aliasing(bench, arrays, plain):
            return [f"with a last axis of size {size}: {fault}" for fault in faults]
    return []


def check_aliasing(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    """Tests a function or a PyTorch op under each aliasing of its arrays and tensors.

    >>> check_aliasing(smooth, x, out=np.empty_like(x))

    It is called on dense copies of them: with each two of one type and size in the same memory,
    unless it writes to both; unaligned; among other bytes; and at odd sizes. Each call must give
    the result of the plain one, within rounding, and write nothing beside its arguments. One that
    is named out, output, result or dst must be written whole. It may refuse a variation by raising.

    Raises CheckError with the faults, or whatever the function raises for the arguments as given.
    """
    bench = _Bench(function, args, kwargs)
    if not bench.sample:
        raise ValueError("there is no NumPy array or PyTorch tensor among the arguments")
    with installed(check=True) if _core.model_host() is None else contextlib.nullcontext():
        plain = bench.run(bench.sample)
        faults = _faults_without_aliasing(bench, bench.sample, plain) or [
            *_faults_with_aliasing(bench, plain),
            *_faults_at_odd_sizes(bench),
        ]
    if faults:
        name = getattr(function, "__name__", None) or str(function)
        raise CheckError("\n  ".join([f"{name} is not safe:", *faults]))
