"""What a user of the wheel does first, for `python -m aliquot` in a new environment."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import aliquot
import numpy as np

assert Path(aliquot.__file__).is_relative_to(sys.prefix)
assert "numpy" in aliquot.hooked()

parts, joined = aliquot.Scope([2, 3], np.float32).numpy()
parts[0][...], parts[1][...] = 1, 2
assert joined.tolist() == [1, 1, 2, 2, 2]

case = Path(__file__).resolve().parents[1] / "runtime" / "hazards" / "concat_nested"
# A TensorProto ends with its raw data.
x, expected = (
    np.frombuffer((case / "test_data_set_0" / name).read_bytes()[-512:], np.float32)
    for name in ["input_0.pb", "output_0.pb"]
)
(y,) = aliquot.Model(case / "model.onnx").run({"x0": x.reshape(1, 8, 4, 4)}).values()
np.testing.assert_allclose(y.ravel(), expected, atol=1e-4)

with tempfile.TemporaryDirectory() as folder:
    command = [Path(sys.prefix, "bin", "aliquot"), "run", case / "model.onnx", "--output-dir=."]
    command.append(f"--input=x0={case / 'test_data_set_0' / 'input_0.pb'}")
    as_a_rank = os.environ | {"PMIX_RANK": "0"}  # The wheel has no MPI, and needs none for this.
    subprocess.run(command, cwd=folder, env=as_a_rank, check=True)
    np.testing.assert_array_equal(np.load(Path(folder, "output_0.npy")), y)
