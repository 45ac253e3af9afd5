"""`python -m aliquot` behaves as `python` does."""

import pytest


def test_script_sees_what_python_would_show_it(run, tmp_path):
    (tmp_path / "sibling.py").write_text("VALUE = 7")
    source = """
        import atexit, pickle, sys, sibling
        class Point: pass
        atexit.register(lambda: print(len(pickle.dumps(Point())) > 0))
        print(__name__, __file__, __spec__, sys.argv, sys.path[0], sibling.VALUE)
        print("numpy" in sys.modules)
    """
    args = ["--check", "-h", "--", "x"]
    result = run(source, args=args)
    assert result.stdout == run(source, args=args, hooked=False).stdout
    assert "hooked nothing" in result.stderr


def test_exit_status_and_traceback_are_the_scripts(run):
    assert "peak held" in run("raise SystemExit(7)", status=7).stderr
    source = "def fail(): raise KeyError(1)\nfail()"
    assert run(source, status=1).stderr.startswith(run(source, hooked=False, status=1).stderr)


def test_runs_a_module(run):
    result = run("import sys; print(__name__, sys.argv[1])", "-m", "script", "first")
    assert result.stdout == "__main__ first\n"


def test_runs_text(run):
    source = "import sys; print(__name__, sys.argv[:2], repr(sys.path[0]), '__file__' in dir())"
    result = run("", "-c", source, "--check")
    assert result.stdout == "__main__ ['-c', '--check'] '' False\n"
    assert "peak resident" in result.stderr


def test_a_clean_check_says_so(run):
    assert run("", "--check").stderr.endswith("aliquot: the check found no faults\n")
    assert "the check" not in run("").stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--memory-limit", "lots"], "not a size"),
        (["--trace", "missing/run.trace"], "missing/run.trace"),
        (["--trace", "script.py"], "would overwrite"),
        (["--trace", "script.py", "-m", "script"], "would overwrite"),
        (["absent.py"], "no script 'absent.py'"),
    ],
)
def test_bad_options_stop_before_the_script(run, options, message):
    result = run("print('ran')", *options, status=2)
    assert message in result.stderr
    assert not result.stdout
