"""``--check`` and its pytest plug-in."""

import importlib.util
import re
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.parametrize("host", ["numpy", "torch"])
def test_planted_faults_and_their_sound_twins(run, host):
    if not importlib.util.find_spec(host):
        pytest.skip(f"needs {host}")
    source = f"""
        import runpy, sys
        sys.path.insert(0, {str(HERE)!r})
        runpy.run_path({str(HERE / f"{host}_cases.py")!r}, run_name="__main__")
    """
    result = run(source, "--check")
    assert re.fullmatch(r"[1-9]\d* cases\n", result.stdout), result.stdout


SUITE = """\
import ctypes, multiprocessing, numpy as np, pytest
def overrun():
    a = np.zeros(10, "u1"); ctypes.memset(a.ctypes.data, 1, 12)
def test_overrun(): overrun()
def test_sound(): assert np.ones(3).sum() == 3
def test_worker():
    worker = multiprocessing.get_context("fork").Process(target=overrun)
    worker.start(); worker.join()
def test_wrong_anyway(): assert np.empty(3).sum() == 0
@pytest.mark.xfail(strict=True)
def test_known(): overrun()
"""


@pytest.mark.parametrize(
    ("launcher", "flags"),
    [(["--check"], []), ([], ["-p", "aliquot.pytest_plugin", "--aliquot-check"])],
)
def test_pytest_fails_the_guilty_test(run, tmp_path, launcher, flags):
    (tmp_path / "test_suite.py").write_text(SUITE)
    source = f"import pytest; raise SystemExit(pytest.main(['-q', '-Werror', *{flags}]))"
    report = run(source, *launcher, hooked=bool(launcher), status=1).stdout
    assert "3 failed, 1 passed, 1 xfailed" in report
    failures = dict(re.findall(r"_ (test_\w+) _+\n(.*?)(?=\n_+ test_|\n=+ short)", report, re.S))
    assert re.search(r"^aliquot: overrun: .*test_suite.py:3", failures["test_overrun"])
    assert re.search(r"in a worker process.*test_suite.py:3", failures["test_worker"], re.S)
    assert re.search(r"assert.*read of unwritten memory", failures["test_wrong_anyway"], re.S)
