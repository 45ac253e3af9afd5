"""AddressSanitizer and Valgrind see inside scopes and arenas."""

import os
import subprocess
from pathlib import Path

import pytest

PROGRAMS = Path(os.environ["ALIQUOT_COMMAND"]).parent / "tests"
MISUSES = {
    "overrun-into-padding": "write",
    "overrun-into-padding-after-join": "write",
    "overrun-into-dead-neighbour": "write",
    "read-of-dead-slice": "read",
    "read-past-surviving-slice": "read",
    "overrun-in-planned-arena": "write",
    "overrun-in-general-arena": "write",
    "read-after-free-in-general-arena": "read",
    "none": None,
}


def assert_reported(command, access, report):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if access is None:
        assert (done.returncode, done.stderr) == (0, "")
    else:
        assert done.returncode != 0
        assert report in done.stderr.lower()


@pytest.mark.parametrize(("misuse", "access"), MISUSES.items())
def test_address_sanitizer(misuse, access, monkeypatch):
    monkeypatch.setenv("ASAN_OPTIONS", "symbolize=0")
    assert_reported([PROGRAMS / "misuse-asan", misuse], access, f"{access} of size 4")


@pytest.mark.parametrize(("misuse", "access"), MISUSES.items())
def test_valgrind(misuse, access):
    if not (PROGRAMS / "misuse").exists():
        pytest.skip("Valgrind cannot run a sanitized build")
    valgrind = ["valgrind", "--quiet", "--error-exitcode=1", "--read-inline-info=no"]
    assert_reported([*valgrind, PROGRAMS / "misuse", misuse], access, f"invalid {access} of size 4")
