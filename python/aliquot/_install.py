"""Installs aliquot as the allocator of the hosts in this process."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

from aliquot import _core
from aliquot._hosts import HOOKS
from aliquot._imports import ImportWatcher
from aliquot._sizes import parse_size


class Stats(NamedTuple):
    """The arena's counters. Live bytes were asked for; held bytes are taken from the system."""

    live_bytes: int
    held_bytes: int
    peak_live_bytes: int
    peak_held_bytes: int
    allocations: int
    releases: int
    failures: int


class CheckError(RuntimeError):
    """Memory was misused while ``check=True``. Each fault was printed when it was found."""


class _Installation:
    def __init__(self) -> None:
        self.hooked: list[str] = []
        self.hooks = contextlib.ExitStack()
        self.watcher = ImportWatcher(HOOKS, self._hook)

    def _hook(self, host: ModuleType) -> None:
        name = host.__name__
        if name in self.hooked:
            return
        try:
            self.hooks.enter_context(HOOKS[name](host))
        except Exception as error:  # The program is right without us, so it goes on.
            warn(f"{name} keeps its own allocator: {error}")
        else:
            self.hooked.append(name)


_current: _Installation | None = None


def warn(message: str) -> None:
    # The script may have closed or replaced sys.stderr.
    with contextlib.suppress(OSError, ValueError):
        print(f"aliquot: {message}", file=sys.__stderr__, flush=True)


def _rank() -> str | None:
    names = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
    return next((os.environ[name] for name in names if os.environ.get(name, "").isdigit()), None)


def _trace_path(trace: str) -> str:
    """Gives each rank of torchrun or mpirun a file of its own."""
    rank = _rank()
    if "{rank}" in trace or rank is None:
        return trace.replace("{rank}", rank or "0")
    stem, extension = os.path.splitext(trace)
    return f"{stem}.rank{rank}{extension}"


def install(
    *,
    memory_limit: int | str | None = None,
    trace: str | os.PathLike[str] | None = None,
    check: bool = False,
) -> None:
    """Hooks NumPy, PyTorch and ONNX Runtime, now or when they are imported, on all threads.

    Past `memory_limit`, in bytes or such as "2G", hosts raise their own out-of-memory errors.
    `trace` names a file for ``aliquot trace``. With `check`, fresh memory is NaN and stray writes
    are reported. A host that cannot be hooked keeps its own allocator, and a line on standard error
    says why. Raises RuntimeError if aliquot is installed already.
    """
    global _current
    if _current is not None:
        raise RuntimeError("aliquot is already installed")
    if trace == "":
        raise ValueError("the name of the trace is empty")
    _core.install(
        None if memory_limit is None else parse_size(memory_limit),
        b"" if trace is None else os.fsencode(_trace_path(os.fspath(trace))),
        check,
        os.fsencode(os.path.dirname(__file__) + os.sep),
    )
    _current = _Installation()
    _current.watcher.start()


@atexit.register
def uninstall() -> None:
    """Sends new requests to the hosts' own allocators, and finishes the trace. Tensors stay valid.

    Raises CheckError if the check found faults. Does nothing if aliquot is not installed.
    """
    global _current
    if _current is None:
        return
    installation, _current = _current, None
    installation.watcher.stop()
    installation.hooks.close()
    faults, trace_error = _core.uninstall()
    if trace_error:
        warn(trace_error)
    if faults:
        raise CheckError(f"the check found {faults} {'fault' if faults == 1 else 'faults'}")


@contextlib.contextmanager
def installed(
    *,
    memory_limit: int | str | None = None,
    trace: str | os.PathLike[str] | None = None,
    check: bool = False,
) -> Iterator[None]:
    """`install` for the length of a ``with`` block."""
    install(memory_limit=memory_limit, trace=trace, check=check)
    try:
        yield
    finally:
        uninstall()


def hooked() -> tuple[str, ...]:
    """The modules whose tensors now come from aliquot."""
    return tuple(_current.hooked) if _current else ()


def stats() -> Stats:
    """Counters of the current or last installation. Those with equal limits share their arena."""
    return Stats(*_core.stats())


def trim() -> int:
    """Gives idle pages back to the system, and says how many bytes they had."""
    return _core.trim()


def step() -> None:
    """Begins the next step of the trace, if there is one. PyTorch's optimizers do so themselves."""
    _core.mark_step()
