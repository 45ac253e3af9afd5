"""A concatenation that grows in place, for ``cat`` in a loop."""

from __future__ import annotations

import operator
import sys
from typing import TYPE_CHECKING, Any, TypeVar

from aliquot import _core
from aliquot._scope import _dtype_name

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

Array = TypeVar("Array", "NDArray[Any]", "torch.Tensor")


class GrowingScope:
    """Arrays joined along `axis`, to which more are added without copying those that are there.

    >>> cache = GrowingScope(axis=2)
    >>> keys = cache.append(new_keys)  # In place of keys = torch.cat([keys, new_keys], 2).

    The first array sets the type and the other sizes. `axis` is outermost in memory, so the result
    is strided unless the axes before it have size 1. Results are views: later calls leave them as
    they are, but writing to one changes the scope and its clones. Memory is taken as it is written.
    One thread at a time may use a scope.
    """

    def __init__(self, axis: int = 0) -> None:
        self._axis = operator.index(axis)
        self._rows: object = None

    def __len__(self) -> int:
        return 0 if self._rows is None else self._joined().shape[0]

    @property
    def copied_bytes(self) -> int:
        """The old bytes that were copied, because a view or a clone covered the tail."""
        return 0 if self._rows is None else _core.growing_copied(self._rows)

    def append(self, array: Array) -> Array:
        """Adds a NumPy array or a PyTorch tensor, and returns all so far as one of that kind."""
        torch = sys.modules.get("torch")
        is_tensor = torch is not None and isinstance(array, torch.Tensor)
        given: Any = array
        if torch is not None and is_tensor:
            if given.device.type != "cpu":
                raise ValueError(f"the tensor is on {given.device}, not on the CPU")
            if given.requires_grad and torch.is_grad_enabled():
                raise ValueError("no gradient flows through a GrowingScope; detach the tensor")
            dtype = _dtype_name(given.dtype)
        else:
            import numpy

            given = numpy.asarray(array)
            dtype = given.dtype.name
        if not -given.ndim <= self._axis < given.ndim:
            raise ValueError(f"the shape {tuple(given.shape)} has no axis {self._axis}")
        row = list(given.shape)
        count = row.pop(self._axis)
        rows = self._rows or _core.growing_new(dtype, row)
        held = _core.growing_joined(rows)
        held_dtype, (length, *held_row) = held.dtype, held.shape
        del held  # A view would keep the pages from being handed over, should the scope move.
        if (held_dtype, held_row) != (dtype, row):
            raise ValueError(
                f"cannot append {dtype} of shape {tuple(given.shape)} along axis {self._axis} to "
                f"{held_dtype} whose other sizes are {tuple(held_row)}"
            )
        view = self._as_torch if is_tensor else self._as_numpy
        tail = _core.growing_extend(rows, count)
        try:
            view(tail)[...] = given
        except BaseException:
            _core.growing_keep(rows, 0, length)
            raise
        self._rows = rows
        joined: Array = view(self._joined())
        return joined

    def numpy(self) -> NDArray[Any]:
        """All so far, as a NumPy array."""
        joined: NDArray[Any] = self._as_numpy(self._joined())
        return joined

    def torch(self) -> torch.Tensor:
        """All so far, as a PyTorch tensor."""
        joined: torch.Tensor = self._as_torch(self._joined())
        return joined

    def truncate(self, length: int) -> None:
        """Keeps the first `length` rows."""
        self._keep(0, length)

    def drop(self, count: int) -> None:
        """Gives back the first `count` rows, as a sliding window does."""
        self._keep(count, len(self))

    def clone(self) -> GrowingScope:
        """Shares the rows. Of two that go on from one point, the second copies them then."""
        clone = GrowingScope(self._axis)
        clone._rows = self._rows and _core.growing_clone(self._rows)
        return clone

    __copy__ = clone

    def _keep(self, begin: int, end: int) -> None:
        if self._rows is not None:
            _core.growing_keep(self._rows, begin, end)
        elif begin or end:
            raise ValueError(f"cannot keep the rows [{begin}, {end}) of 0")

    def _joined(self) -> _core.Tensor:
        if self._rows is None:
            raise ValueError("nothing was appended yet, so the scope has no type or shape")
        return _core.growing_joined(self._rows)

    def _as_numpy(self, rows: _core.Tensor) -> Any:
        import numpy

        return numpy.moveaxis(numpy.asarray(memoryview(rows)), 0, self._axis)

    def _as_torch(self, rows: _core.Tensor) -> Any:
        import torch

        return torch.from_dlpack(rows).movedim(0, self._axis)
