"""A few hundred seeded random graphs against ONNX Runtime. compare.py runs any number."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the package needs Python 3.11")
@pytest.mark.parametrize(
    ("isa", "first", "count"), [("ALL", 0, 100), ("AVX2", 100, 40), ("SSE41", 140, 40)]
)
def test_random_graphs_match_onnx_runtime(isa, first, count):
    package = Path(os.environ["ALIQUOT_COMMAND"]).resolve().with_name("python")
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("compare.py"), str(first), str(count)],
        env=os.environ
        | {"PYTHONPATH": str(package), "ONEDNN_MAX_CPU_ISA": isa, "OMP_WAIT_POLICY": "passive"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    counts = {word: int(number) for word, number in re.findall(r"'(\w+)': (\d+)", done.stdout)}
    assert counts["same"] > 0.8 * count and counts["cut"] and counts["resized"], done.stdout
