"""``python -m aliquot SCRIPT``: runs a script with aliquot as the allocator of its tensors."""

from __future__ import annotations

import argparse
import atexit
import builtins
import contextlib
import functools
import os
import pkgutil
import runpy
import sys
from importlib.machinery import BuiltinImporter, SourceFileLoader
from types import ModuleType
from typing import Any

import aliquot
from aliquot import _job
from aliquot._core import format_size
from aliquot._hosts import HOOKS
from aliquot._imports import ImportWatcher
from aliquot._install import warn


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m aliquot",
        usage="%(prog)s [OPTION]... [-m | -c] SCRIPT [ARGS]...",
        description="Runs a script with aliquot as the allocator of NumPy, PyTorch and "
        "ONNX Runtime, and reports its peak memory on standard error.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=aliquot.__version__)
    parser.add_argument(
        "--models", action="store_true", help="run ONNX Runtime's models on aliquot, in less memory"
    )
    parser.add_argument("--trace", metavar="FILE", help="record every block, for `aliquot trace`")
    parser.add_argument(
        "--check", action="store_true", help="report aliasing bugs and reads of unwritten memory"
    )
    parser.add_argument("--memory-limit", metavar="SIZE", help="hold at most this, such as 2G")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("-m", dest="module", action="store_true", help="SCRIPT names a module")
    kind.add_argument("-c", dest="code", action="store_true", help="SCRIPT is the program's text")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _run_as_main(source: str | bytes, file: str, **attributes: object) -> None:
    """Unlike runpy, leaves the script as __main__ for the threads and handlers that outlive it."""
    code = compile(source, file, "exec", dont_inherit=True)
    module = ModuleType("__main__")
    vars(module).update(attributes, __builtins__=builtins)
    sys.modules["__main__"] = module
    exec(code, vars(module))


def _run_file(path: str) -> None:
    path = os.path.abspath(path)
    with open(path, "rb") as file:
        source = file.read()
    loader = SourceFileLoader("__main__", path)
    _run_as_main(source, path, __file__=path, __cached__=None, __loader__=loader)


def _run_code(source: str) -> None:
    sys.argv[0] = "-c"
    if not sys.flags.safe_path:
        sys.path[0] = ""
    _run_as_main(source, "<string>", __loader__=BuiltinImporter)


def _run(script: str, is_module: bool) -> None:
    if is_module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
        return
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    if script.endswith(".pyc") or pkgutil.get_importer(script) is not None:
        runpy.run_path(script, run_name="__main__")
    else:
        _run_file(script)


def _blocks(counts: aliquot.Stats | _job.Tally) -> str:
    refused = f", {counts.failures:,} refused" if counts.failures else ""
    return f"{counts.allocations:,} blocks{refused}"


def _report_resident_peak() -> None:
    # Not getrusage, whose peak may be that of the program that started this one.
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(b"VmHWM:"):
                peak = format_size(int(line.split()[1]) << 10)
                warn(f"peak resident {peak}, with all that aliquot does not see")


def _report_workers() -> None:
    if sys.flags.ignore_environment or sys.flags.no_site:
        warn("under -E, -I or -S, workers that are not forked keep their own allocators")
    tally = _job.tally()
    if not tally.workers:
        return
    workers = f"{tally.workers:,} {'worker' if tally.workers == 1 else 'workers'}"
    hosts = ", ".join(name for bit, name in enumerate(HOOKS) if tally.hosts >> bit & 1)
    live, held = format_size(tally.peak_live_bytes), format_size(tally.peak_held_bytes)
    warn(f"{workers} hooked {hosts or 'nothing'}: {_blocks(tally)}")
    warn(f"in any one worker, peak live {live} and peak held {held}")


class _ModelSpotter:
    """Looks at ONNX Runtime's sessions until it has seen one that --models would take."""

    def __init__(self) -> None:
        self.has_seen_one = False

    def watch(self, onnxruntime: ModuleType) -> None:
        original = onnxruntime.InferenceSession.__init__

        @functools.wraps(original)
        def init(session: Any, *args: Any, **kwargs: Any) -> None:
            original(session, *args, **kwargs)
            with contextlib.suppress(Exception):  # It is only advice.
                self.has_seen_one = self.has_seen_one or self._would_run(session)

        onnxruntime.InferenceSession.__init__ = init

    @staticmethod
    def _would_run(session: Any) -> bool:
        from aliquot import _runtime
        from aliquot._sessions.options import CPU_PROVIDERS

        model = os.fsencode(session._model_path or session._model_bytes)
        return (
            not hasattr(session, "fallback_reason")
            and CPU_PROVIDERS.issuperset(session.get_providers())
            and _runtime.has_all_ops(model=model, is_path=bool(session._model_path))
        )


def _report_models(spotter: _ModelSpotter) -> None:
    for model, outcomes in _job.models().items():
        places = ["on aliquot"] if None in outcomes else []
        if reasons := "; ".join(reason for reason in outcomes if reason is not None):
            places.append(f"on ONNX Runtime: {reasons}")
        line = f"{model} ran {', and then '.join(places)}"
        warn("".join(each if each.isprintable() else " " for each in line))
    if spotter.has_seen_one:
        warn("with --models, this program's ONNX models would run on aliquot, in less memory")


def _report(process: int, check: bool, spotter: _ModelSpotter) -> None:
    if os.getpid() != process:
        return
    stats = aliquot.stats()
    warn(f"hooked {', '.join(aliquot.hooked()) or 'nothing'}")
    warn(f"peak live {format_size(stats.peak_live_bytes)}, {_blocks(stats)}")
    warn(f"peak held {format_size(stats.peak_held_bytes)}")
    _report_resident_peak()
    _report_workers()
    _report_models(spotter)
    try:
        aliquot.uninstall()
    except aliquot.CheckError as error:
        warn(str(error))
        # There is no other way for an exit handler to set the status.
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        os._exit(1)
    if check:
        warn("the check found no faults")


def _print_exception(error: Exception) -> None:
    """Prints the traceback as Python would have, without the frames above the script's."""
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>"):
        traceback = traceback.tb_next
    sys.excepthook(type(error), error.with_traceback(traceback), traceback)


def _is_program(path: str, script: str) -> bool:
    """Whether a trace there would replace the script, or source that was meant to be the script."""
    with contextlib.suppress(OSError, ValueError):
        return os.path.getsize(path) > 0 and (
            path.endswith(".py") or os.path.samefile(path, script)
        )
    return False


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("name the script to run")
    if not (options.module or options.code) and not os.path.exists(command[0]):
        parser.error(f"there is no script {command[0]!r}")
    if options.trace and _is_program(options.trace, command[0]):
        parser.error(f"--trace {options.trace} would overwrite a program")
    try:
        aliquot.install(
            memory_limit=options.memory_limit,
            trace=options.trace,
            check=options.check,
            models=options.models,
        )
    except (OSError, ValueError) as error:
        parser.error(str(error))
    spotter = _ModelSpotter()
    if not options.models:
        ImportWatcher(["onnxruntime"], spotter.watch).start()
    # This runs after the script's threads have ended, and after its own exit handlers.
    atexit.register(_report, os.getpid(), options.check, spotter)
    sys.argv = command
    try:
        if options.code:
            _run_code(command[0])
        else:
            _run(command[0], options.module)
    except Exception as error:
        _print_exception(error)
        sys.exit(1)


if __name__ == "__main__":
    main()
