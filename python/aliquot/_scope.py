"""Arrays that are slices of one backing, so that joining them copies nothing."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from aliquot import _core

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray


def _dtype_name(dtype: object) -> str:
    if isinstance(dtype, type):
        return {"float": "float64", "int": "int64", "complex": "complex128", "bool_": "bool"}.get(
            dtype.__name__, dtype.__name__
        )
    return str(dtype).removeprefix("torch.")


def _joined_shape(shapes: Sequence[tuple[int, ...]], axis: int) -> tuple[int, ...]:
    first = shapes[0]
    if not -len(first) <= axis < len(first):
        raise ValueError(f"the shape {first} has no axis {axis}; axis=None joins flat")
    axis %= len(first)
    before, after = first[:axis], first[axis + 1 :]
    for shape in shapes:
        if (len(shape), shape[:axis], shape[axis + 1 :]) != (len(first), before, after):
            raise ValueError(f"{first} and {shape} differ off axis {axis}; axis=None joins flat")
    if any(size > 1 for size in before):
        raise ValueError(
            f"fields of shape {first} would be interleaved along axis {axis}; "
            "every axis before it must have size 1"
        )
    return (*before, sum(shape[axis] for shape in shapes), *after)


class Scope:
    """Uninitialised fields side by side in one backing, and their concatenation as a view of it.

    >>> (top, bottom), joined = Scope([(2, 8), (3, 8)]).numpy()
    >>> np.add(a, b, out=top); np.exp(c, out=bottom)  # `joined` is now their concatenation.

    `dtype` is a name or a type of NumPy or PyTorch. `joined` is the concatenation along `axis`, or
    flat if that is None. With `padded`, each field starts at a multiple of 64 bytes, and `joined`
    is flat with zeros between them. The backing lives as long as any view of it.
    """

    fields: tuple[_core.Tensor, ...]
    joined: _core.Tensor

    def __init__(
        self,
        shapes: Iterable[int | Sequence[int]],
        dtype: object = "float32",
        *,
        axis: int | None = 0,
        padded: bool = False,
    ) -> None:
        tuples = [
            tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
            for shape in shapes
        ]
        joined = None if axis is None or padded or not tuples else _joined_shape(tuples, axis)
        self.fields, self.joined = _core.scope(_dtype_name(dtype), tuples, padded, joined)

    def numpy(self) -> tuple[list[NDArray[Any]], NDArray[Any]]:
        """The fields and the joined view, as NumPy arrays."""
        import numpy

        *fields, joined = (numpy.asarray(memoryview(view)) for view in (*self.fields, self.joined))
        return fields, joined

    def torch(self) -> tuple[list[torch.Tensor], torch.Tensor]:
        """The fields and the joined view, as PyTorch tensors."""
        import torch

        *fields, joined = (torch.from_dlpack(view) for view in (*self.fields, self.joined))
        return fields, joined
