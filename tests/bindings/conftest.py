"""Puts the package of the build folder on the path, and runs scripts under it."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("ALIQUOT_COMMAND", ROOT / "build" / "aliquot")).resolve().parent
PACKAGE_PARENT = BUILD / "python"

if sys.version_info < (3, 11):  # noqa: UP036
    collect_ignore_glob = ["*_test.py"]
sys.path.insert(0, str(PACKAGE_PARENT))


@pytest.fixture
def build():
    return BUILD


@pytest.fixture
def run(tmp_path):
    """Runs a script in a new process, under `python -m aliquot` unless `hooked` is false."""

    def run_script(source, *options, args=(), hooked=True, status=0, env=None, **keywords):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        result = subprocess.run(
            [sys.executable, *(["-m", "aliquot", *options] if hooked else []), script, *args],
            env={
                **os.environ,
                "PYTHONPATH": str(PACKAGE_PARENT),
                "XDG_CACHE_HOME": str(BUILD / "cache"),
                "OMP_NUM_THREADS": "1",
                **(env or {}),
            },
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=600,
            **keywords,
        )
        assert result.returncode == status, result.stderr
        return result

    return run_script
