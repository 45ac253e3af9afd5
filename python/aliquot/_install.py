"""Installs aliquot as the allocator of the hosts in this process."""

from __future__ import annotations

import atexit
import contextlib
import functools
import operator
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple, NoReturn

from aliquot import _core, _job
from aliquot._check import CHECKS
from aliquot._hosts import HOOKS
from aliquot._imports import ImportTrigger, ImportWatcher
from aliquot._sizes import parse_size
from aliquot._tracing import WATCHERS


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
    def __init__(self, inherited: bool, options: _job.Options) -> None:
        self.inherited = inherited  # From the environment, so the process may install its own.
        self.is_worker = inherited
        self.leads_job = False
        self.hooked: list[str] = []
        self.unchecked = dict(CHECKS) if options.check else {}
        self.unwatched = dict(WATCHERS) if options.trace else {}
        self.awaits_sessions = options.models
        self.hooks = contextlib.ExitStack()
        self.watcher = ImportWatcher({**HOOKS, **self.unchecked}, self._imported)

    def _imported(self, module: ModuleType) -> None:
        name = module.__name__
        if name in HOOKS:
            self._hook(module)
        if name == "onnxruntime" and self.awaits_sessions:
            self.awaits_sessions = False
            self._take_sessions()
        if check := self.unchecked.pop(name, None):
            try:
                self.hooks.enter_context(check(module))
            except Exception as error:
                warn(f"what {name} runs is not checked: {error}")
        for watch, subject in self.unwatched.pop(name, {}).items():
            try:
                self.hooks.enter_context(watch(module))
            except Exception as error:
                warn(f"the trace lacks {subject}: {error}")

    def _take_sessions(self) -> None:
        try:
            from aliquot._sessions import hook

            self.hooks.enter_context(hook.every_session())
        except Exception as error:
            warn(f"onnxruntime keeps its models: {error}")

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
            _core.tally_host(list(HOOKS).index(name))


_current: _Installation | None = None
_awaiting_host: ImportTrigger | None = None


def warn(message: str) -> None:
    # The script may have closed or replaced sys.stderr.
    with contextlib.suppress(OSError, ValueError):
        print(f"aliquot: {message}", file=sys.__stderr__, flush=True)


def install(
    *,
    memory_limit: int | str | None = None,
    trace: str | os.PathLike[str] | None = None,
    check: bool = False,
    models: bool = False,
) -> None:
    """Hooks NumPy, PyTorch and ONNX Runtime, now or when they are imported, on all threads.

    Past `memory_limit`, in bytes or such as "2G", hosts raise their own out-of-memory errors.
    `trace` names a file for ``aliquot trace``. With `check`, fresh memory is NaN and aliasing bugs
    are reported. With `models`, each of ONNX Runtime's sessions on the CPU runs on aliquot where it
    can, which changes rounding. A host that cannot be hooked keeps its own allocator, and a line on
    standard error says why. Python processes that start meanwhile do the same, each with a limit
    and a trace of its own. Raises RuntimeError if aliquot is installed already.
    """
    if _current is not None and not _current.inherited:
        raise RuntimeError("aliquot is already installed")
    if trace == "":
        raise ValueError("the name of the trace is empty")
    options = _job.Options(
        None if memory_limit is None else operator.index(parse_size(memory_limit)),
        None if trace is None else os.fsdecode(trace),
        bool(check),
        bool(models),
    )
    uninstall()
    _core.set_job_worker(False)
    installation = _start(options, inherited=False)
    try:
        installation.hooks.enter_context(_job.lead(options))
    except OSError as error:
        warn(f"workers that are not forked keep their own allocators: {error}")
    else:
        installation.leads_job = True


def _start(options: _job.Options, *, inherited: bool) -> _Installation:
    """What `install` does in each process of the job."""
    global _current
    trace = options.trace and _job.trace_path(options.trace, worker=inherited)
    _core.install(
        options.memory_limit,
        os.fsencode(trace or ""),
        options.check,
        os.fsencode(os.path.dirname(__file__) + os.sep),
    )
    if trace and inherited:
        _core.trace_unbuffered()  # A pool ends its workers by a signal.
    _current = _Installation(inherited, options)
    _current.watcher.start()
    return _current


def join_job() -> None:
    """Installs the job's options once a host is imported, so that helpers leave no traces."""
    global _awaiting_host
    options = _job.join()

    def start() -> ImportWatcher:
        _uninstall_on_abrupt_exit()
        try:
            return _start(options, inherited=True).watcher
        except OSError as error:
            warn(f"worker {os.getpid()} is not traced: {error}")
            return _start(options._replace(trace=None), inherited=True).watcher

    _awaiting_host = ImportTrigger((*HOOKS, "aliquot._runtime"), start)
    _awaiting_host.start()


def _become_forked_worker() -> None:
    if _current is None:
        return
    _core.set_job_worker(_current.leads_job or _current.is_worker)
    for name in _current.hooked:
        _core.tally_host(list(HOOKS).index(name))
    _current.is_worker = True
    _current.leads_job = False
    _uninstall_on_abrupt_exit()


os.register_at_fork(after_in_child=_become_forked_worker)


@functools.cache
def _uninstall_on_abrupt_exit() -> None:
    """Workers tend to leave by os._exit, which runs no exit handlers."""
    original = os._exit

    @functools.wraps(original)
    def leave(status: int) -> NoReturn:
        try:
            _uninstall_at_exit()
        finally:
            original(status)

    os._exit = leave


@atexit.register
def _uninstall_at_exit() -> None:
    # A worker's faults are in the tally, for the job's first process to raise.
    with contextlib.suppress(*([CheckError] if _current and _current.is_worker else [])):
        uninstall()


def uninstall() -> None:
    """Sends new requests to the hosts' own allocators, and finishes the trace. Tensors stay valid.

    Raises CheckError if the check found faults, here or in a worker. Does nothing if aliquot is not
    installed.
    """
    global _current
    if _awaiting_host is not None:
        _awaiting_host.stop()
    if _current is None:
        return
    installation, _current = _current, None
    installation.watcher.stop()
    installation.hooks.close()
    faults, trace_error = _core.uninstall()
    if trace_error:
        warn(trace_error)
    in_workers = _job.tally().faults if installation.leads_job else 0
    if faults := faults + in_workers:
        where = f", {in_workers} in workers" if in_workers else ""
        raise CheckError(f"the check found {faults} {'fault' if faults == 1 else 'faults'}{where}")


@contextlib.contextmanager
def installed(
    *,
    memory_limit: int | str | None = None,
    trace: str | os.PathLike[str] | None = None,
    check: bool = False,
    models: bool = False,
) -> Iterator[None]:
    """`install` for the length of a ``with`` block."""
    install(memory_limit=memory_limit, trace=trace, check=check, models=models)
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
    """Begins the next step of the trace, if there is one. A PyTorch training loop needs no call."""
    _core.mark_step()


def load_ipython_extension(shell: object) -> None:
    """``%load_ext aliquot`` installs it, unless it is installed already."""
    if _current is None:
        install()


def unload_ipython_extension(shell: object) -> None:
    uninstall()
