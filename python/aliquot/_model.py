"""Runs models on NumPy arrays. NumPy and the runtime are imported with the first model."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from aliquot._sizes import parse_size
from aliquot._state import State

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


class Input(NamedTuple):
    """A dimension that may vary is its name, or None. So is the shape, if even the rank may."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None
    required: bool


class _StepCounts(NamedTuple):
    arena_bytes: int
    unplanned_bytes: int
    live_bytes: int
    copied_bytes: int
    forwarded: int


class StepStats(_StepCounts):
    """What one step did, as ``aliquot run --json`` reports it.

    As a tuple it has the five counts of the step itself. The rest go by name, as in `os.stat`.
    """

    weight_bytes: int = 0
    mapped_bytes: int = 0
    state_bytes: int = 0
    cache_bytes: int = 0
    resident_bytes: int = 0
    plan_ms: float = 0.0

    @classmethod
    def _of(cls, values: Sequence[Any]) -> Self:
        stats = cls(*values[: len(cls._fields)])
        vars(stats).update(zip(StepStats.__annotations__, values[len(stats) :], strict=True))
        return stats

    def __repr__(self) -> str:
        named = self._asdict() | vars(self)
        return f"StepStats({', '.join(f'{name}={value}' for name, value in named.items())})"


class Outputs(dict[str, "NDArray[Any]"]):
    """The outputs of a step by name, in the model's order. They are the caller's own."""

    stats: StepStats


def _named(shape: Sequence[int], names: Sequence[str]) -> tuple[int | str | None, ...]:
    return tuple(
        size if size >= 0 else name or None
        for size, name in zip(shape, names or [""] * len(shape), strict=True)
    )


def _names(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


class Model:
    """An ONNX model or a TensorFlow GraphDef (.pb, .pbtxt), which many threads may run at once.

    `fetch` names other outputs than the graph's, and `feed` the tensors of a GraphDef that are to
    be inputs. The rest are the options of ``aliquot run``. Raises OSError if the file cannot be
    opened, ValueError if it is malformed, and NotImplementedError if it needs what aliquot lacks.
    A model that is made while aliquot is installed takes its memory from that installation.
    """

    inputs: tuple[Input, ...]
    output_names: tuple[str, ...]

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        fetch: Sequence[str] = (),
        feed: Sequence[str] = (),
        threads: int = 1,
        prefer: Literal["speed", "memory"] = "speed",
        memory_limit: int | str | None = None,
        total_memory_limit: int | str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        alias: bool = True,
        forward: bool = True,
        plan: bool = True,
    ) -> None:
        from aliquot import _core, _runtime

        if prefer not in ("speed", "memory"):
            raise ValueError(f"prefer is 'speed' or 'memory', not {prefer!r}")
        os.stat(path)
        self._model = _runtime.load(
            os.fsencode(path),
            _names(feed),
            _names(fetch),
            threads,
            prefer == "memory",
            None if memory_limit is None else parse_size(memory_limit),
            None if total_memory_limit is None else parse_size(total_memory_limit),
            os.fsencode(cache_dir or ""),
            _core.allocator(),
            alias,
            forward,
            plan,
        )
        inputs, self.output_names, troubles = _runtime.describe(self._model)
        for trouble in troubles:
            warnings.warn(trouble, RuntimeWarning, stacklevel=2)
        self.inputs = tuple(
            Input(name, dtype, shape and _named(shape, names), required)
            for name, dtype, shape, names, required in inputs
        )

    def new_state(self, pairs: Mapping[str, str] | None = None) -> State:
        """An empty state, which carries each output in `pairs` to an input of the next step.

        By default an output goes with the input that it continues by the usual names, or else with
        the one that it extends or updates. A part of fixed size starts as zeros.
        """
        from aliquot import _runtime

        pairs = pairs or {}
        return State(self._model, _runtime.state_new(self._model, [*pairs], [*pairs.values()]))

    def run(
        self,
        feeds: Mapping[str, ArrayLike],
        *,
        out: Mapping[str, NDArray[Any]] | None = None,
        state: State | None = None,
    ) -> Outputs:
        """Runs one step without the GIL. `out` gives C-contiguous arrays to write outputs into.

        Contiguous feeds are read where they are. What `state` carries is left out of the feeds and
        the outputs. Raises ValueError on a wrong name, type or shape, and MemoryError past a limit.
        """
        import numpy

        from aliquot import _runtime

        if state is not None and state._model is not self._model:
            raise ValueError("the state belongs to another model")
        names = self.output_names if state is None else state.output_names
        out = out or {}
        for name, array in out.items():
            if name not in names:
                raise ValueError(f"there is no output {name!r}")
            if not isinstance(array, numpy.ndarray):
                raise TypeError(f"out[{name!r}] is not a NumPy array")
        arrays = [numpy.require(numpy.asarray(array), None, ["C", "A"]) for array in feeds.values()]
        with nullcontext() if state is None else state._lock:
            tensors, stats = _runtime.run(
                self._model,
                None if state is None else state._state,
                list(feeds),
                [_typed(array) for array in arrays],
                [_typed(out[name]) if name in out else None for name in names],
            )
        outputs = Outputs(
            (name, out[name] if name in out else numpy.asarray(memoryview(tensor)))
            for name, tensor in zip(names, tensors, strict=True)
        )
        outputs.stats = StepStats._of(stats)
        return outputs

    def trim(self) -> int:
        """Gives back the arenas that no step is using, and says how many bytes they had."""
        from aliquot import _runtime

        return _runtime.trim(self._model)


def _typed(array: NDArray[Any]) -> tuple[str, NDArray[Any]]:
    return array.dtype.name if array.dtype.isnative else array.dtype.str, array
