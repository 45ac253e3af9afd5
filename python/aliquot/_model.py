"""Runs models on NumPy arrays. NumPy and the runtime are imported with the first model."""

from __future__ import annotations

import operator
import os
import warnings
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from aliquot import _core
from aliquot._sizes import parse_size
from aliquot._state import State

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    from aliquot._runtime import _Step

_UNTYPED = (list, tuple, range, bool, int, float, complex)


class Input(NamedTuple):
    """A dimension that may vary is its name, or None. So is the shape, if even the rank may."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None
    required: bool


class Output(NamedTuple):
    """What the file declares, as for an `Input`. The type is None if it does not say."""

    name: str
    dtype: str | None
    shape: tuple[int | str | None, ...] | None


class StepStats(SimpleNamespace):
    """What one step did, and what its model held, as ``aliquot run --json`` reports it."""

    arena_bytes: int
    unplanned_bytes: int
    live_bytes: int
    copied_bytes: int
    output_copied_bytes: int
    forwarded: int
    collectives: int
    weight_bytes: int
    mapped_bytes: int
    narrowed_bytes: int
    state_bytes: int
    cache_bytes: int
    resident_bytes: int
    plan_ms: float


class Outputs(dict[str, "NDArray[Any]"]):
    """The outputs of a step by name, in the model's order. They are the caller's own."""

    stats: StepStats


def _names(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _optional_size(size: int | str | None) -> int | None:
    return None if size is None else parse_size(size)


def _names_a_file(given: bytes) -> bool:
    """Paths may be bytes too. A model begins with a control character, the tag of its version."""
    return given[:1] >= b" " and b"\0" not in given and os.path.exists(given)


def _buffers(out: Mapping[str, NDArray[Any]], names: Sequence[str]) -> list[NDArray[Any] | None]:
    import numpy

    for name, array in out.items():
        if name not in names:
            raise ValueError(f"there is no output {name!r}")
        if not isinstance(array, numpy.ndarray):
            raise TypeError(f"out[{name!r}] is not a NumPy array")
    return [out.get(name) for name in names]


class Model:
    """An ONNX model or a TensorFlow GraphDef (.pb, .pbtxt), which many threads may run at once.

    `path` may also be the bytes of an ONNX file, which are not kept. `fetch` names other outputs
    than the graph's, and `feed` the tensors of a GraphDef that are to be inputs. The rest are the
    options of ``aliquot run``. Raises OSError if the file cannot be opened, ValueError if it is
    malformed, and NotImplementedError if it needs what aliquot lacks. A model that is made while
    aliquot is installed takes its memory from that installation, and gives its arena back after
    each step.
    """

    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    output_names: tuple[str, ...]
    metadata: dict[str, str]

    def __init__(
        self,
        path: str | os.PathLike[str] | bytes | bytearray | memoryview,
        *,
        fetch: Sequence[str] = (),
        feed: Sequence[str] = (),
        threads: int = 1,
        prefer: Literal["speed", "memory"] = "speed",
        memory_limit: int | str | None = None,
        total_memory_limit: int | str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        weight_window: int | str | None = None,
        seed: int | None = None,
        alias: bool = True,
        forward: bool = True,
        plan: bool = True,
    ) -> None:
        from aliquot import _runtime

        if prefer not in ("speed", "memory"):
            raise ValueError(f"prefer is 'speed' or 'memory', not {prefer!r}")
        if seed is not None and not 0 <= (seed := operator.index(seed)) < 2**64:
            raise ValueError(f"the seed {seed} is not from 0 to 2**64 - 1")
        if isinstance(path, bytes) and _names_a_file(path):
            path = os.fsdecode(path)
        if isinstance(path, str | os.PathLike):
            os.stat(path)
            source, is_path = os.fsencode(path), True
        else:
            source, is_path = path if isinstance(path, bytes) else bytes(memoryview(path)), False
        self._runtime = _runtime  # An import takes a good part of a small step.
        self._host = _core.model_host()
        loaded = _runtime.load(
            model=source,
            is_path=is_path,
            feeds=_names(feed),
            fetches=_names(fetch),
            threads=threads,
            prefer_memory=prefer == "memory",
            memory_limit=_optional_size(memory_limit),
            total_memory_limit=_optional_size(total_memory_limit),
            cache_dir=os.fsencode(cache_dir or ""),
            weight_window=_optional_size(weight_window),
            seed=seed,
            host=self._host,
            alias=alias,
            forward=forward,
            plan=plan,
        )
        self._model, self._external_files = loaded["model"], loaded["external_files"]
        about = _runtime.describe(model=self._model)
        for trouble in about["warnings"]:
            warnings.warn(trouble, RuntimeWarning, stacklevel=2)
        self._defaulted = {each["name"] for each in about["inputs"] if each.pop("has_default")}
        self.inputs = tuple(Input(**each) for each in about["inputs"])
        self.outputs = tuple(Output(**each) for each in about["outputs"])
        self.output_names = tuple(each.name for each in self.outputs)
        self.metadata = about["metadata"]
        # Some exporters list each weight as an input. Those can be fed, but are not worth listing.
        unlisted = [Input(**each, required=False) for each in about["folded_defaults"]]
        self._defaulted.update(each.name for each in unlisted)
        self._feedable = {each.name: each for each in (*self.inputs, *unlisted)}

    def new_state(self, pairs: Mapping[str, str] | None = None) -> State:
        """An empty state, which carries each output in `pairs` to an input of the next step.

        By default an output goes with the input that it continues by the usual names, or else with
        the one that it extends or updates. A part of fixed size starts as zeros.
        """
        pairs = pairs or {}
        state = self._runtime.state_new(
            model=self._model, outputs=[*pairs], inputs=[*pairs.values()]
        )
        return State(self._model, state)

    def run(
        self,
        feeds: Mapping[str, ArrayLike],
        *,
        out: Mapping[str, NDArray[Any]] | None = None,
        state: State | None = None,
    ) -> Outputs:
        """Runs one step without the GIL. `out` gives C-contiguous arrays to write outputs into.

        Contiguous feeds are read where they are, and lists and numbers take their input's type.
        What `state` carries is left out of the feeds and the outputs. Raises ValueError on a wrong
        name, type or shape, and MemoryError past a limit. Ctrl-C stops it.
        """
        if state is not None and state._model is not self._model:
            raise ValueError("the state belongs to another model")
        names = self.output_names if state is None else state.output_names
        buffers = _buffers(out, names) if out else ()
        if state is None:
            step = self._step(feeds, out=buffers, report=True)
        else:
            with state._turn:
                step = self._step(feeds, out=buffers, report=True, state=state._state)
        outputs = Outputs(zip(names, step["outputs"], strict=True))
        if out:
            outputs.update(out)
        outputs.stats = StepStats(**step["stats"])
        return outputs

    def trim(self) -> int:
        """Gives back the arenas that no step is using, and says how many bytes they had."""
        return self._runtime.trim(model=self._model)

    def _step(
        self,
        feeds: Mapping[str, object],
        *,
        out: Sequence[NDArray[Any] | None] = (),
        report: bool = False,
        state: object = None,
        stop: object = None,
    ) -> _Step:
        return self._runtime.run(
            model=self._model,
            state=state,
            feeds=feeds,
            convert=self._as_array,
            out=out,
            report=report,
            host=self._host,
            stop=stop,
        )

    def _as_array(self, name: str, values: ArrayLike) -> NDArray[Any]:
        """Python's numbers take the input's type, unless they would lose more than rounding."""
        import numpy

        array = numpy.asarray(values)
        if name not in self._feedable or not isinstance(values, _UNTYPED):
            return array
        dtype = self._feedable[name].dtype
        if array.dtype.kind not in ("biufc" if dtype.startswith("complex") else "biuf"):
            return array
        with numpy.errstate(invalid="ignore"):
            typed = array.astype(dtype, copy=False)
        if typed.dtype.kind in "biu" and not numpy.array_equal(typed, array):
            raise ValueError(f"the input {name!r} was given values that {dtype} cannot hold")
        return typed
