"""A job is the process that installed aliquot and its workers: every Python process under it.

A forked worker inherits the installation. Any other finds `_startup` on PYTHONPATH, and the options
in ALIQUOT_JOB. All of them add to a tally in shared memory, which the first process reads.
After the tally, its file has a line for each model and where it ran.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from typing import NamedTuple

from aliquot import _core

_VARIABLE = "ALIQUOT_JOB"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_startup")
# As torchrun, Open MPI, MPICH and PMIx set them.
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")


class Options(NamedTuple):
    """The arguments of `install`."""

    memory_limit: int | None
    trace: str | None
    check: bool
    models: bool


class Tally(NamedTuple):
    """What the workers have done so far. The peaks are those of the largest."""

    workers: int = 0
    hosts: int = 0  # A bit for each of HOOKS.
    allocations: int = 0
    failures: int = 0
    faults: int = 0
    peak_live_bytes: int = 0
    peak_held_bytes: int = 0


def tally() -> Tally:
    return Tally(*(_core.read_tally() or ()))


class _Notes(NamedTuple):
    address: str
    name: str
    start: int


_notes: _Notes | None = None
_noted: set[tuple[str, str | None]] = set()


def _join_tally(file: int, address: str, name: str) -> None:
    global _notes
    _notes = _Notes(address, name, _core.join_job(file))
    _noted.clear()


def note_model(model: str, fallback: str | None) -> None:
    """Says that the model runs on aliquot, or else why it does not."""
    if _notes and (model, fallback) not in _noted and _is_tally(_notes.address, _notes.name):
        _noted.add((model, fallback))
        with contextlib.suppress(OSError), open(_notes.address, "a") as file:
            file.write(json.dumps([model, fallback]) + "\n")


def models() -> dict[str, list[str | None]]:
    """What the job's processes have noted of each model, without repeats."""
    found: dict[str, dict[str | None, None]] = {}
    if _notes and _is_tally(_notes.address, _notes.name):
        with open(_notes.address, "rb") as file:
            file.seek(_notes.start)
            for model, fallback in map(json.loads, file):
                found.setdefault(model, {})[fallback] = None
    return {model: list(outcomes) for model, outcomes in found.items()}


@contextlib.contextmanager
def lead(options: Options) -> Iterator[None]:
    """Makes workers of the processes that start meanwhile. Raises OSError if it cannot."""
    name = f"aliquot-{os.urandom(8).hex()}"
    file = _core.make_tally_file(name)
    address = f"/proc/{os.getpid()}/fd/{file}"
    _join_tally(file, address, name)
    rank = _rank()
    if rank is not None or "{rank}" in (options.trace or ""):
        _core.take_rank(rank or 0)
    if options.trace is not None:  # Workers may start in another folder.
        options = options._replace(trace=os.path.abspath(options.trace))
    outer_job = os.environ.get(_VARIABLE)
    os.environ[_VARIABLE] = json.dumps([options, address, name])
    _set_startup(True)
    try:
        yield
    finally:
        if outer_job is None:
            os.environ.pop(_VARIABLE, None)
            _set_startup(False)
        else:
            os.environ[_VARIABLE] = outer_job
        if _is_tally(f"/proc/self/fd/{file}", name):
            os.close(file)


def _is_tally(address: str, name: str) -> bool:
    """The numbers in an address may have gone to another process or file."""
    try:
        return name in os.readlink(address)
    except OSError:
        return False


def join() -> Options:
    """Joins the job that started this process. One that has ended still gives its options."""
    options, address, name = json.loads(os.environ[_VARIABLE])
    if _is_tally(address, name):
        with contextlib.suppress(OSError), open(address, "r+b") as file:
            _join_tally(file.fileno(), address, name)
            _core.set_job_worker(True)
    return Options(*options)


def _set_startup(wanted: bool) -> None:
    path = os.environ.get("PYTHONPATH")
    entries = [entry for entry in path.split(os.pathsep) if entry != _STARTUP] if path else []
    if wanted:
        entries.insert(0, _STARTUP)
    if entries:
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)
    else:
        os.environ.pop("PYTHONPATH", None)


def _rank() -> int | None:
    # Slurm also numbers a job's only task, whose trace keeps the name that it was given.
    slurm = ("SLURM_PROCID",) if os.environ.get("SLURM_NTASKS", "1") != "1" else ()
    values = (os.environ.get(name, "") for name in (*_RANK_VARIABLES, *slurm))
    return next((int(value) for value in values if value.isdecimal()), None)


def trace_path(trace: str, *, worker: bool) -> str:
    """Gives each rank a file of its own, and so each worker that is not the first of its rank."""
    rank = _rank()
    if "{rank}" in trace or rank is None:
        trace = trace.replace("{rank}", str(rank or 0))
    else:
        trace = _with_suffix(trace, f"rank{rank}")
    if worker and (rank is None or not _core.take_rank(rank)):
        return _with_suffix(trace, str(os.getpid()))
    return trace


def _with_suffix(path: str, suffix: str) -> str:
    stem, extension = os.path.splitext(path)
    return f"{stem}.{suffix}{extension}"
