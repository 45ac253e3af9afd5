"""Makes a new Python process a worker of the job that put this folder on PYTHONPATH.

Python runs it as it starts. That may be any Python, of any environment.
"""

import importlib.util
import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _join_job() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        raise RuntimeError("aliquot needs Python 3.11")
    if "t" in sys.abiflags:  # It would load our extension, and crash.
        raise RuntimeError("aliquot does not run on a free-threaded Python")
    # The job's own copy of the package, which need not be on this Python's path.
    source = os.path.join(os.path.dirname(_FOLDER), "__init__.py")
    spec = importlib.util.spec_from_file_location("aliquot", source)
    assert spec is not None and spec.loader is not None
    sys.modules["aliquot"] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules["aliquot"])
    except BaseException:
        del sys.modules["aliquot"]
        raise
    sys.modules["aliquot._install"].join_job()


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    # Run the module that this one hides, if there is one, and leave it in our place.
    ours = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize") is not None:
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", ours)
        try:
            if "ALIQUOT_JOB" in os.environ:
                _join_job()
        except Exception as error:  # The program is right without us, so it goes on.
            print(f"aliquot: worker {os.getpid()} is not hooked: {error}", file=sys.stderr)


_start()
