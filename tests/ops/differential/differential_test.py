"""A few hundred seeded random graphs against ONNX Runtime. compare.py runs any number."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from targets import TARGETS


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the package needs Python 3.11")
@pytest.mark.parametrize("target", TARGETS)
def test_random_graphs_match_onnx_runtime(target):
    count = 100
    first = count * TARGETS.index(target)
    package = Path(os.environ["ALIQUOT_COMMAND"]).resolve().with_name("python")
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("compare.py"), str(first), str(count)],
        env=os.environ | {"PYTHONPATH": str(package), "ALIQUOT_MAX_TARGET": target},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    counts = {word: int(number) for word, number in re.findall(r"'(\w+)': (\d+)", done.stdout)}
    assert counts["same"] > 0.8 * count, done.stdout
    assert all(counts.get(kind) for kind in ("cut", "resized", "total", "narrowed")), done.stdout
