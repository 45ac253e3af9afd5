"""Seeded planning problems. All but `random_lifetimes` are known to fit in HEIGHT bytes."""

import random
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

HEIGHT = 1 << 20


class Buffer(NamedTuple):
    lower: int
    upper: int
    size: int


def halves(dice: random.Random, piece: Buffer) -> list[Buffer]:
    lower, upper, size = piece
    if dice.random() < 0.5:
        time = dice.randrange(lower + 1, upper)
        return [Buffer(lower, time, size), Buffer(time, upper, size)]
    part = dice.randrange(1, size)
    return [Buffer(lower, upper, part), Buffer(lower, upper, size - part)]


def pinwheel(dice: random.Random, piece: Buffer) -> list[Buffer]:
    """Four pieces round a fifth, which no straight cut separates."""
    lower, upper, size = piece
    early, late = sorted(dice.sample(range(lower + 1, upper), 2))
    low, high = sorted(dice.sample(range(1, size), 2))
    return [
        Buffer(lower, late, low),
        Buffer(late, upper, high),
        Buffer(early, upper, size - high),
        Buffer(lower, early, size - low),
        Buffer(early, late, high - low),
    ]


def cut(
    dice: random.Random, count: int, grid: int = 1024, pinwheels: float = 0, missing: float = 0
) -> list[Buffer]:
    """A square of `grid` cells a side, cut again and again, the larger pieces more often."""
    pieces = [Buffer(0, grid, grid)]
    while len(pieces) < count / (1 - missing):
        weights = [(upper - lower - 1) * (size - 1) for lower, upper, size in pieces]
        piece = pieces.pop(dice.choices(range(len(pieces)), weights)[0])
        roomy = min(piece.upper - piece.lower, piece.size) > 2
        pieces += (pinwheel if roomy and dice.random() < pinwheels else halves)(dice, piece)
    return [Buffer(a, b, size * (HEIGHT // grid)) for a, b, size in dice.sample(pieces, count)]


def churn(dice: random.Random, count: int, live: int = 12) -> list[Buffer]:
    """An arena that is always full: a few neighbours die, and new buffers divide their bytes."""
    grid = 1024
    column: list[tuple[int, int]] = [(0, grid)]  # Birth and size, from the bottom up.
    done: list[Buffer] = []
    time = 0
    while len(done) + len(column) < count:
        time += 1
        first = dice.randrange(len(column))
        dying = column[first : first + dice.randint(1, 3)]
        done += [Buffer(born, time, size) for born, size in dying]
        freed = sum(size for _, size in dying)
        parts = min(dice.randint(1, 4 if len(column) < live else 2), freed)
        edges = [0, *sorted(dice.sample(range(1, freed), parts - 1)), freed]
        column[first : first + len(dying)] = [(time, b - a) for a, b in pairwise(edges)]
    done += [Buffer(born, time + 1, size) for born, size in column]
    return [Buffer(a, b, size * (HEIGHT // grid)) for a, b, size in done[:count]]


def random_lifetimes(dice: random.Random, count: int, live: int = 30) -> list[Buffer]:
    return [
        Buffer(time, time + dice.randint(1, 2 * live), dice.randint(1, HEIGHT))
        for time in range(count)
    ]


def disguise(dice: random.Random, buffers: list[Buffer]) -> list[Buffer]:
    """The same overlaps, with time reversed and respaced and the rows shuffled."""
    moved: dict[int, int] = {}
    now = 0
    for time in sorted({time for buffer in buffers for time in buffer[:2]}, reverse=True):
        moved[time] = now = now + int(10 ** dice.uniform(0, 4))
    return [Buffer(moved[b], moved[a], size) for a, b, size in dice.sample(buffers, len(buffers))]


TIGHT: dict[str, Callable[[random.Random, int], list[Buffer]]] = {
    "cut": cut,
    "cut-coarse": partial(cut, grid=128),
    "cut-fine": partial(cut, grid=HEIGHT),
    "cut-missing": partial(cut, missing=0.1),
    "pinwheels": partial(cut, pinwheels=0.3),
    "churn": churn,
}
