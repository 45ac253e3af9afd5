"""What a user of the wheel does first, for `python -m aliquot` in a new environment."""

import json
import os
import subprocess
import sys
from pathlib import Path

import aliquot
import numpy as np

assert Path(aliquot.__file__).is_relative_to(sys.prefix)
assert "numpy" in aliquot.hooked()

parts, joined = aliquot.Scope([2, 3], np.float32).numpy()
parts[0][...], parts[1][...] = 1, 2
assert joined.tolist() == [1, 1, 2, 2, 2]

model = next(Path(__file__).parents[1].rglob("concat_nested/model.onnx"))
command = [Path(sys.prefix, "bin", "aliquot"), "run", model, "--json"]
as_a_rank = os.environ | {"PMIX_RANK": "0"}  # The wheel has no MPI, and needs none for this.
report = json.loads(subprocess.check_output(command, env=as_a_rank))
assert report["copied_bytes"] == 0
assert len(aliquot.Model(model).output_names) == len(report["outputs"]) > 0
