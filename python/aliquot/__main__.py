"""``python -m aliquot SCRIPT``: runs a script with aliquot as the allocator of its tensors."""

from __future__ import annotations

import argparse
import atexit
import builtins
import contextlib
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType

import aliquot
from aliquot._install import warn
from aliquot._sizes import format_size


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m aliquot",
        usage="%(prog)s [--trace FILE] [--check] [--memory-limit SIZE] [-m] SCRIPT [ARGS]...",
        description="Runs a script with aliquot as the allocator of NumPy, PyTorch and "
        "ONNX Runtime, and reports its peak memory on standard error.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=aliquot.__version__)
    parser.add_argument("--trace", metavar="FILE", help="record every block, for `aliquot trace`")
    parser.add_argument(
        "--check", action="store_true", help="fill fresh memory with NaN and report stray writes"
    )
    parser.add_argument("--memory-limit", metavar="SIZE", help="hold at most this, such as 2G")
    parser.add_argument("-m", dest="module", action="store_true", help="SCRIPT names a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _run_file(path: str) -> None:
    """Unlike runpy, leaves the script as __main__ for the threads and handlers that outlive it."""
    path = os.path.abspath(path)
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    module = ModuleType("__main__")
    vars(module).update(
        __file__=path,
        __cached__=None,
        __builtins__=builtins,
        __loader__=SourceFileLoader("__main__", path),
    )
    sys.modules["__main__"] = module
    exec(code, vars(module))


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


def _report(process: int) -> None:
    if os.getpid() != process:
        return
    stats = aliquot.stats()
    refused = f", {stats.failures:,} refused" if stats.failures else ""
    warn(f"hooked {', '.join(aliquot.hooked()) or 'nothing'}")
    warn(f"peak live {format_size(stats.peak_live_bytes)}, {stats.allocations:,} blocks{refused}")
    warn(f"peak held {format_size(stats.peak_held_bytes)}")
    try:
        aliquot.uninstall()
    except aliquot.CheckError as error:
        warn(str(error))
        # There is no other way for an exit handler to set the status.
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        os._exit(1)


def _print_exception(error: Exception) -> None:
    """Prints the traceback as Python would have, without the frames above the script's."""
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>"):
        traceback = traceback.tb_next
    sys.excepthook(type(error), error.with_traceback(traceback), traceback)


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("name the script to run")
    if not options.module and not os.path.exists(command[0]):
        parser.error(f"there is no script {command[0]!r}")
    try:
        aliquot.install(memory_limit=options.memory_limit, trace=options.trace, check=options.check)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    # This runs after the script's threads have ended, and after its own exit handlers.
    atexit.register(_report, os.getpid())
    sys.argv = command
    try:
        _run(command[0], options.module)
    except Exception as error:
        _print_exception(error)
        sys.exit(1)


if __name__ == "__main__":
    main()
