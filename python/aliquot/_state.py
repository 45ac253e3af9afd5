"""What outlives a step of a model."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


class State:
    """The inputs that a model carries from step to step, updated and grown in place.

    `Model.new_state` makes one. ``state[name]`` gives a copy of what an input holds, in the shape
    that the model declares, and assigning to it copies a value in. An input that is in no pair,
    such as an encoder's keys, keeps what it is given. A call that fails changes nothing. Threads
    that share one state take turns.
    """

    pairs: dict[str, str]
    """For each output that is carried, the input that it becomes."""
    output_names: tuple[str, ...]
    """The model's other outputs."""

    def __init__(self, model: object, state: object) -> None:
        from aliquot import _runtime

        self._model = model  # It must outlive the state.
        self._state = state
        self._lock = threading.Lock()
        pairs, self.output_names = _runtime.state_describe(state)
        self.pairs = dict(pairs)

    @property
    def length(self) -> int:
        """The positions so far, with those that a window has dropped."""
        return self._sizes()[0]

    @property
    def nbytes(self) -> int:
        return self._sizes()[1]

    def __iter__(self) -> Iterator[str]:
        """The inputs of the pairs."""
        return iter(self.pairs.values())

    def __getitem__(self, name: str) -> NDArray[Any]:
        import numpy

        from aliquot import _runtime

        with self._lock:
            return numpy.asarray(memoryview(_runtime.state_get(self._state, name)))

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        import numpy

        from aliquot import _runtime
        from aliquot._model import _typed

        array = numpy.require(numpy.asarray(value), None, ["C", "A"])
        with self._lock:
            _runtime.state_set(self._state, name, _typed(array))

    def truncate(self, length: int) -> None:
        """Goes back to the first `length` positions."""
        from aliquot import _runtime

        with self._lock:
            _runtime.state_truncate(self._state, length)

    def reset(self) -> None:
        """Makes it as new, and gives its memory back."""
        from aliquot import _runtime

        with self._lock:
            _runtime.state_reset(self._state)

    def clone(self) -> State:
        """Shares the bytes. Of two that go on from one point, the second copies them then."""
        from aliquot import _runtime

        with self._lock:
            return State(self._model, _runtime.state_clone(self._state))

    __copy__ = clone

    def __deepcopy__(self, memo: object) -> State:
        return self.clone()

    def _sizes(self) -> tuple[int, int]:
        from aliquot import _runtime

        with self._lock:
            return _runtime.state_sizes(self._state)
