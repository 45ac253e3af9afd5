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
    state: object,
    names: Sequence[str],
    arrays: Sequence[tuple[str, object]],
    buffers: Sequence[tuple[str, object] | None],
    /,
) -> tuple[tuple[Tensor, ...], tuple[Any, ...]]: ...
def trim(model: object, /) -> int: ...
def state_new(model: object, outputs: Sequence[str], inputs: Sequence[str], /) -> object: ...
def state_describe(state: object, /) -> tuple[tuple[tuple[str, str], ...], tuple[str, ...]]: ...
def state_sizes(state: object, /) -> tuple[int, int]: ...
def state_get(state: object, name: str, /) -> Tensor: ...
def state_set(state: object, name: str, array: tuple[str, object], /) -> None: ...
def state_truncate(state: object, length: int, /) -> None: ...
def state_reset(state: object, /) -> None: ...
def state_clone(state: object, /) -> object: ...
