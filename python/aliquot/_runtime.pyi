from collections.abc import Sequence
from typing import Any

from aliquot._core import Tensor

def load(
    path: bytes,
    feeds: Sequence[str],
    fetches: Sequence[str],
    threads: int,
    prefer_memory: bool,
    memory_limit: int | None,
    total_memory_limit: int | None,
    cache_dir: bytes,
    allocator: object | None,
    alias: bool,
    forward: bool,
    plan: bool,
    /,
) -> object: ...
def describe(
    model: object, /
) -> tuple[
    tuple[tuple[str, str, tuple[int, ...] | None, tuple[str, ...], bool], ...],
    tuple[str, ...],
    tuple[str, ...],
]: ...
def run(
    model: object,
    names: Sequence[str],
    arrays: Sequence[tuple[str, object]],
    buffers: Sequence[tuple[str, object] | None],
    /,
) -> tuple[tuple[Tensor, ...], tuple[Any, ...]]: ...
def trim(model: object, /) -> int: ...
