"""Offsets for buffers whose lifetimes are known."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from aliquot import _core


class Buffer(NamedTuple):
    """`size` bytes that are live during [lower, upper).

    Buffers of one `group` keep the distances between their `group_offset`s. A gap
    ``(lower, upper, begin, end)`` is a time in which the buffer takes only its bytes [begin, end).
    """

    lower: int
    upper: int
    size: int
    alignment: int = 1
    group: int | None = None
    group_offset: int = 0
    pinned_offset: int | None = None
    gaps: Sequence[tuple[int, int, int, int]] = ()
    id: str = ""


class Plan(NamedTuple):
    """Valid whatever the outcome, though it may be higher than the capacity."""

    offsets: tuple[int, ...]
    height: int
    lower_bound: int
    outcome: Literal["optimal", "fits", "impossible", "out of budget"]


def plan(
    buffers: Iterable[Buffer | tuple[int, int, int]],
    *,
    capacity: int | None = None,
    time_limit: float | None = None,
    threads: int = 1,
) -> Plan:
    """Gives each buffer an offset, so that buffers that are live together share no byte.

    Looks for the lowest plan, or for one that fits `capacity`, for `time_limit` seconds. Without a
    limit the search is brief and repeatable. Releases the GIL. Raises ValueError on a bad buffer.
    """
    if time_limit is not None and not time_limit > 0:
        raise ValueError("time_limit must be positive")
    if threads < 1:
        raise ValueError("threads must be at least 1")
    problem = [Buffer(*buffer) for buffer in buffers]
    return Plan(*_core.plan(problem, capacity, time_limit or 0.0, threads))


def validate_plan(
    buffers: Iterable[Buffer | tuple[int, int, int]],
    offsets: Iterable[int],
    *,
    capacity: int | None = None,
) -> int:
    """The height of any plan. Raises ValueError, naming the buffers, if it is wrong."""
    return _core.validate_plan([Buffer(*buffer) for buffer in buffers], offsets, capacity)
