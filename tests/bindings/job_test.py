"""Every Python process of a job is hooked, limited, traced and checked."""

import os
import re

import aliquot
import pytest
from aliquot._sizes import parse_size

pytest.importorskip("numpy")


def test_workers_of_each_kind_are_limited_traced_and_counted(run, tmp_path):
    source = """
        import multiprocessing, os
        def work():
            import numpy as np
            np.ones(8 << 20, np.uint8)
            try: np.ones(64 << 20, np.uint8)
            except MemoryError: return os.getpid()
        if __name__ == "__main__":
            os.chdir("/")
            for method in ("fork", "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.apply(work))
    """
    result = run(source, "--memory-limit", "32M", "--trace", "run.trace")
    expected = {"run.trace", *(f"run.{int(pid)}.trace" for pid in result.stdout.split())}
    assert {path.name for path in tmp_path.glob("*.trace")} == expected
    assert re.search(r"3 workers hooked numpy: \d+ blocks, 3 refused", result.stderr)
    assert "in any one worker, peak live 8.0" in result.stderr


def test_a_fault_in_a_worker_sets_the_exit_status(run):
    source = """
        import ctypes, multiprocessing, numpy as np
        def overrun(keep):
            array = np.ones(4, np.float32)
            ctypes.memset(array.ctypes.data, 0, 20)
            if keep: globals()["kept"] = array
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:  # Ends it by a signal.
                pool.apply(overrun, [False])
            worker = multiprocessing.get_context("fork").Process(target=overrun, args=[True])
            worker.start(); worker.join()
            assert worker.exitcode == 0
    """
    assert "2 faults, 2 in workers" in run(source, "--check", status=1).stderr


def test_each_rank_has_its_own_trace(run, tmp_path):
    source = """
        import os, subprocess, sys
        for rank in "11":  # As torchrun starts a rank, and that starts a loader.
            subprocess.run([sys.executable, "-c", "import numpy"], env=os.environ | {"RANK": rank})
    """
    run(source, "--trace", "run.trace", env={"SLURM_PROCID": "3", "SLURM_NTASKS": "4"})
    run("", "--trace", "alone.trace", env={"SLURM_PROCID": "0", "SLURM_NTASKS": "1"})
    names = sorted(re.sub(r"\.\d+", ".PID", path.name) for path in tmp_path.glob("*.trace"))
    assert names == ["alone.trace", "run.rank1.PID.trace", "run.rank1.trace", "run.rank3.trace"]


def test_a_worker_keeps_its_sitecustomize_and_may_install_for_itself(run, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("OWN = True")
    (tmp_path / "worker.py").write_text(
        "import sys, sitecustomize, numpy, aliquot\n"
        "assert sitecustomize.OWN and not any('_startup' in entry for entry in sys.path)\n"
        "assert aliquot.hooked() == ('numpy',)\n"
        "aliquot.install(memory_limit='1G')\n"
        "numpy.empty(1 << 20)\n"
    )
    source = """
        import os, subprocess, sys
        os.environ["PYTHONPATH"] += ":site"
        subprocess.run([sys.executable, "worker.py"], check=True)
    """
    run(source, "--memory-limit", "1M")


def test_a_free_threaded_worker_runs_unhooked(run, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys; sys.abiflags = 't'")
    source = """
        import os, subprocess, sys
        os.environ["PYTHONPATH"] += ":site"
        subprocess.run([sys.executable, "-c", "print('ran')"], check=True)
    """
    result = run(source)
    assert result.stdout == "ran\n"
    assert "is not hooked: aliquot does not run on a free-threaded Python" in result.stderr


def test_the_notebook_extension_leaves_the_environment_as_it_was():
    before = dict(os.environ)
    aliquot.load_ipython_extension(None)
    try:
        assert "numpy" in aliquot.hooked() and os.environ != before
    finally:
        aliquot.unload_ipython_extension(None)
    assert aliquot.hooked() == () and os.environ == before


def test_sizes_as_people_write_them():
    sizes = {"7": 7, "7 b": 7, " 1.5 GiB\n": 3 << 29, "2ki": 2048, "\uff12M": 2 << 20}
    assert {text: parse_size(text) for text in sizes} == sizes
    assert parse_size("8000000T") == 8_000_000 << 40
    for text in ("", "M", "-1", "1i", "nan", "9000000T"):
        with pytest.raises(ValueError, match="not a size"):
            parse_size(text)
