from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from numpy.typing import ArrayLike, NDArray

class _Loaded(TypedDict):
    model: object
    external_files: tuple[str, ...]

class _Description(TypedDict):
    inputs: tuple[dict[str, Any], ...]
    outputs: tuple[dict[str, Any], ...]
    folded_defaults: tuple[dict[str, Any], ...]
    metadata: dict[str, str]
    warnings: tuple[str, ...]

class _Step(TypedDict):
    outputs: tuple[NDArray[Any], ...]
    stats: Any  # A dict of the figures, or None without `report`.

class _StateDescription(TypedDict):
    pairs: dict[str, str]
    output_names: tuple[str, ...]

def load(
    *,
    model: bytes,
    is_path: bool,
    feeds: Sequence[str],
    fetches: Sequence[str],
    threads: int,
    prefer_memory: bool,
    memory_limit: int | None,
    total_memory_limit: int | None,
    cache_dir: bytes,
    weight_window: int | None,
    seed: int | None,
    host: object | None,
    alias: bool,
    forward: bool,
    plan: bool,
) -> _Loaded: ...
def outline(*, model: bytes, is_path: bool) -> bytes: ...
def has_all_ops(*, model: bytes, is_path: bool) -> bool: ...
def describe(*, model: object) -> _Description: ...
def run(
    *,
    model: object,
    state: object | None,
    feeds: Mapping[str, object],
    convert: Callable[[str, Any], ArrayLike],
    out: Sequence[NDArray[Any] | None],
    report: bool,
    host: object | None,
    stop: object | None,
) -> _Step: ...
def trim(*, model: object) -> int: ...
def new_stop() -> object: ...
def request_stop(*, stop: object) -> None: ...
def usable_cores() -> int: ...
def state_new(*, model: object, outputs: Sequence[str], inputs: Sequence[str]) -> object: ...
def state_describe(*, state: object) -> _StateDescription: ...
def state_length(*, state: object) -> int: ...
def state_bytes(*, state: object) -> int: ...
def state_get(*, state: object, name: str) -> NDArray[Any]: ...
def state_set(*, state: object, name: str, value: ArrayLike) -> None: ...
def state_truncate(*, state: object, length: int) -> None: ...
def state_reorder(*, state: object, indices: Sequence[int]) -> None: ...
def state_abandon(*, state: object, model: object) -> None: ...
def state_reset(*, state: object) -> None: ...
def state_clone(*, state: object) -> object: ...
