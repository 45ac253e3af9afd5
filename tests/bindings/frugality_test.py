"""As a host's allocator, aliquot takes no more memory than glibc, and gives back what is idle."""

import ctypes
import os
import platform
import struct
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

pytest.importorskip("numpy")

HABITS = Path(__file__).parents[2] / "benchmarks" / "allocator" / "compare_habits.py"
PRELUDE = """
import os, time, numpy as np, aliquot
def mebibytes(key, file="status"):
    return next(int(l.split()[1]) >> 10 for l in open("/proc/self/" + file) if l.startswith(key))
def ones(size): return np.ones(size << 20, np.uint8)
"""


@pytest.fixture
def script(run):
    return lambda source, **keywords: run(PRELUDE + textwrap.dedent(source), **keywords)


def compare_habits(build, *arguments, **keywords):
    env = {**os.environ, "PYTHONPATH": str(build / "python"), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, HABITS, *arguments]
    result = subprocess.run(command, env=env, capture_output=True, text=True, **keywords)
    assert result.returncode == 0, result.stdout + result.stderr


def test_awkward_and_seeded_habits_stay_near_glibc(build):
    names = ("seed", "small", "sparse", "survivors", "unwritten", "keeps", "tiny", "resizes")
    compare_habits(build, *names, "arrays", "idle", "--scale=0.15")


@pytest.mark.parametrize(
    "habit",
    [
        """
        for _ in range(5): ones(120)
        mostly_unwritten = np.empty(120 << 20, np.uint8)
        mostly_unwritten[: 1 << 20] = 7
        work = ones(120)
        assert (mostly_unwritten[: 1 << 20] == 7).all()
        """,
        """
        records = [bytes(2000) + b"x" for _ in range(100_000)]
        for i in np.random.default_rng(0).permutation(len(records)):
            records[i] = np.frombuffer(records[i], np.uint8).copy()
        """,
    ],
    ids=["an unwritten buffer", "records that become arrays"],
)
def test_memory_that_glibc_would_reuse_or_never_touch_is_not_added(script, habit):
    source = textwrap.dedent(habit) + "print(mebibytes('VmHWM'))"
    ours, glibc = (int(script(source, hooked=each).stdout) for each in (True, False))
    assert ours < 1.1 * glibc + 24


def forbid_moving_pages():
    """Makes `mremap` refuse MREMAP_DONTUNMAP, as Linux before 5.7 does, in this process."""
    load, if_equal, if_set, answer = 0x20, 0x15, 0x45, 0x06
    mremap, flags_offset, dont_unmap, invalid, allow = 25, 40, 4, 0x50016, 0x7FFF0000
    program = [
        (load, 0, 0, 0),
        (if_equal, 0, 3, mremap),
        (load, 0, 0, flags_offset),
        (if_set, 0, 1, dont_unmap),
        (answer, 0, 0, invalid),
        (answer, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    no_new_privileges, set_seccomp, prctl = 38, 22, ctypes.CDLL(None).prctl
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert prctl(set_seccomp, 2, struct.pack("HP", len(program), ctypes.addressof(code))) == 0


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names a system call by its number")
def test_memory_stays_low_where_pages_cannot_move(build):
    compare_habits(build, "growing", "--scale=0.15", preexec_fn=forbid_moving_pages)


def test_idle_pages_go_back_on_both_sides_of_a_fork(script):
    source = """
        kept = ones(64); ones(8)
        child = os.fork()
        before, charged = mebibytes("VmRSS"), mebibytes("VmData")
        del kept
        deadline = time.monotonic() + 30
        while mebibytes("VmRSS") > before - 60 or mebibytes("VmData") > charged - 40:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        assert child == 0 or os.wait()[1] == 0
    """
    assert "Warning" not in script(source, env={"OPENBLAS_NUM_THREADS": "1"}).stderr


def test_idle_pages_make_way_for_other_memory(script):
    script("""
        ones(96)
        before, pieces = mebibytes("VmHWM"), []
        for _ in range(24):
            pieces.append(b"x" * (4 << 20))
            time.sleep(0.02)
        assert mebibytes("VmHWM") < before + 40
    """)


def test_a_loop_stops_faulting_and_huge_pages_can_be_refused(script):
    source = """
        from resource import RUSAGE_SELF, getrusage
        def step(): return ones(6) + ones(11)[: 6 << 20] + np.zeros(6 << 20, np.uint8).__iadd__(1)
        for _ in range(5): step()
        before = getrusage(RUSAGE_SELF).ru_minflt
        for _ in range(5): step()
        assert getrusage(RUSAGE_SELF).ru_minflt - before < 500
        assert " hg" not in open("/proc/self/smaps").read()
    """
    script(source, env={"NUMPY_MADVISE_HUGEPAGE": "0"})


def test_a_second_installation_has_its_own_peak(script):
    source = """
        with aliquot.installed():
            ones(16)
            kept = ones(1)
        with aliquot.installed():
            ones(2)
        stats = aliquot.stats()
        assert stats.peak_live_bytes >> 20 == 3 and stats.peak_held_bytes < 8 << 20
        assert stats.allocations - stats.releases == 1
    """
    script(source, hooked=False)
