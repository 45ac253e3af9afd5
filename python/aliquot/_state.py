"""What outlives a step of a model."""

from __future__ import annotations

import operator
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


class _Turn:
    """Lets one thread at a time use a state."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.was_cut_off = False  # By a fork, in the middle of a call.
        _turns.add(self)

    def __enter__(self) -> None:
        if self.was_cut_off:
            raise RuntimeError("the state was in use as this process forked: reset it first")
        self.lock.acquire()

    def __exit__(self, *error: object) -> None:
        self.lock.release()


_turns: weakref.WeakSet[_Turn] = weakref.WeakSet()


def _end_turns_of_lost_threads() -> None:
    for turn in _turns:
        if turn.lock.locked():
            turn.lock, turn.was_cut_off = threading.Lock(), True


os.register_at_fork(after_in_child=_end_turns_of_lost_threads)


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
        self._turn = _Turn()
        about = _runtime.state_describe(state=state)
        self.pairs, self.output_names = about["pairs"], about["output_names"]

    @property
    def length(self) -> int:
        """The positions so far, with those that a window has dropped.

        Raises ValueError if no part tells, as when all are of fixed size or are windows that were
        set when full.
        """
        with self._turn:
            length = self._runtime.state_length(state=self._state)
        if length < 0:
            raise ValueError(
                "no part of the state tells its length, so count the positions yourself"
            )
        return length

    @property
    def nbytes(self) -> int:
        with self._turn:
            return self._runtime.state_bytes(state=self._state)

    def __iter__(self) -> Iterator[str]:
        """The inputs of the pairs."""
        return iter(self.pairs.values())

    def __getitem__(self, name: str) -> NDArray[Any]:
        with self._turn:
            return self._runtime.state_get(state=self._state, name=name)

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        with self._turn:
            self._runtime.state_set(state=self._state, name=name, value=value)

    def truncate(self, length: int) -> None:
        """Goes back to the first `length` positions."""
        with self._turn:
            self._runtime.state_truncate(state=self._state, length=length)

    def reorder(self, indices: Iterable[int]) -> None:
        """Makes sequence i of the batch what sequence ``indices[i]`` was. No past is copied."""
        order = [operator.index(index) for index in indices]
        with self._turn:
            self._runtime.state_reorder(state=self._state, indices=order)

    def reset(self) -> None:
        """Makes it as new, and gives its memory back."""
        if self._turn.was_cut_off:
            self._runtime.state_abandon(state=self._state, model=self._model)
            self._turn.was_cut_off = False
        with self._turn:
            self._runtime.state_reset(state=self._state)

    def clone(self) -> State:
        """Shares the past, also once both have gone on."""
        with self._turn:
            return State(self._model, self._runtime.state_clone(state=self._state))

    __copy__ = clone

    def __deepcopy__(self, memo: object) -> State:
        return self.clone()
