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

        self._runtime = _runtime
        self._model = model  # It must outlive the state.
        self._state = state
        self._lock = threading.Lock()
        about = _runtime.state_describe(state=state)
        self.pairs, self.output_names = about["pairs"], about["output_names"]

    @property
    def length(self) -> int:
        """The positions so far, with those that a window has dropped."""
        with self._lock:
            return self._runtime.state_length(state=self._state)

    @property
    def nbytes(self) -> int:
        with self._lock:
            return self._runtime.state_bytes(state=self._state)

    def __iter__(self) -> Iterator[str]:
        """The inputs of the pairs."""
        return iter(self.pairs.values())

    def __getitem__(self, name: str) -> NDArray[Any]:
        with self._lock:
            return self._runtime.state_get(state=self._state, name=name)

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        with self._lock:
            self._runtime.state_set(state=self._state, name=name, value=value)

    def truncate(self, length: int) -> None:
        """Goes back to the first `length` positions."""
        with self._lock:
            self._runtime.state_truncate(state=self._state, length=length)

    def reset(self) -> None:
        """Makes it as new, and gives its memory back."""
        with self._lock:
            self._runtime.state_reset(state=self._state)

    def clone(self) -> State:
        """Shares the bytes. Of two that go on from one point, the second copies them then."""
        with self._lock:
            return State(self._model, self._runtime.state_clone(state=self._state))

    __copy__ = clone

    def __deepcopy__(self, memo: object) -> State:
        return self.clone()
