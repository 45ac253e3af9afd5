#!/usr/bin/env python3
"""Runs ONNX's own test cases through `aliquot run`, and counts how many pass.

    conformance.py build/aliquot [FOLDER]... [--refusals]

A FOLDER has a case in each subfolder, or `light` models. The default is the node tests that the
onnx package generates, and the sets that it stores. A case may be refused, or be left out for a
reason that is printed; a wrong answer or a crash makes the exit status 1.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.backend.test.case.node import collect_testcases

STORED_SETS = ["simple", "light"]
NPY_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13}  # ONNX's element types that .npy can hold
REFUSED = 2  # aliquot's exit status for unsupported input
# Cases whose stored outputs are not what the standard's text gives.
LEFT_OUT = {
    r"test_qlinearmatmul_.D_int8": "its stored int8 wraps, where it should saturate",
    r"test_resize_downsample_scales_\w+_align_corners": "its stored corners are not aligned",
    r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "its stored means count what hangs over the padding, which ONNX Runtime's do not"
    ),
    r"test_attention_4d_causal_fp16_expanded": (
        "its stored outputs were rounded to float16 after each node, and are a step off"
    ),
}


@dataclass(frozen=True)
class Case:
    name: str
    model: Path
    data: str  # What the paths of its tensor files start with.


def find_cases(folder: Path) -> Iterator[Case]:
    for model in sorted(folder.glob("*.onnx")):
        yield Case(model.stem, model, f"{model.with_suffix('')}_")
    for model in sorted(folder.glob("*/model.onnx")):
        yield Case(model.parent.name, model, f"{model.parent}/test_data_set_0/")


def write_node_cases(folder: Path) -> Path:
    """Lays the generated tests out as stored ones are. Only tensors are written: a model that takes
    anything else is refused before it is fed."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    for case in cases:
        data = folder / case.name / "test_data_set_0"
        data.mkdir(parents=True)
        onnx.save(case.model, data.parent / "model.onnx")
        for kind, values in zip(("input", "output"), case.data_sets[0], strict=True):
            for index, value in enumerate(values):
                if isinstance(value, np.ndarray | np.generic):
                    value = onnx.numpy_helper.from_array(np.asarray(value))
                if isinstance(value, onnx.TensorProto):
                    onnx.save_tensor(value, data / f"{kind}_{index}.pb")
    return folder


def matches(got: NDArray[Any], want: NDArray[Any]) -> bool:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if want.dtype.kind != "f":
        return bool(np.array_equal(got, want))
    scale = float(np.abs(want[np.isfinite(want)]).max(initial=1.0))
    return bool(np.allclose(got, want, rtol=1e-3, atol=1e-5 * scale, equal_nan=True))


def input_options(case: Case, graph: onnx.GraphProto, scratch: Path) -> Iterator[str]:
    weights = {tensor.name for tensor in graph.initializer}
    for index, value in enumerate(v for v in graph.input if v.name not in weights):
        file = Path(f"{case.data}input_{index}.pb")
        if not file.exists():  # The light models take a ramp from 0 to 1.
            shape = [dim.dim_value or 1 for dim in value.type.tensor_type.shape.dim]
            ramp = np.arange(np.prod(shape)) / np.prod(shape)
            file = scratch / f"input_{index}.npy"
            np.save(file, ramp.reshape(shape).astype(np.float32))
        yield f"--input={value.name}={file}"


def run(command: str, case: Case, scratch: Path) -> tuple[str, str]:
    """The outcome, and its reason."""
    graph = onnx.load(case.model).graph
    options = [*input_options(case, graph, scratch), "--repeat=2", f"--output-dir={scratch}"]
    done = subprocess.run(
        [command, "run", str(case.model), *options],
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode != 0:
        return "refused" if done.returncode == REFUSED else "failed", done.stderr.strip()
    if any(node.op_type.startswith("Random") for node in graph.node):
        return "left out", "its outputs are one draw of NumPy's generator"
    for pattern, reason in LEFT_OUT.items():
        if re.match(pattern, case.name):
            return "left out", reason
    for index, value in enumerate(graph.output):
        if value.type.tensor_type.elem_type not in NPY_TYPES:
            return "left out", "NumPy does not have the type of an output"
        want = onnx.numpy_helper.to_array(onnx.load_tensor(f"{case.data}output_{index}.pb"))
        if not matches(np.load(scratch / f"output_{index}.npy"), want):
            return "failed", f"output {index} is wrong"
    return "passed", ""


def run_folder(command: str, folder: Path, refusals: bool) -> bool:
    """Whether it has cases, and none fails."""
    counts: Counter[str] = Counter()
    for case in find_cases(folder):
        with tempfile.TemporaryDirectory() as scratch:
            outcome, reason = run(command, case, Path(scratch))
        counts[outcome] += 1
        if reason and (refusals or outcome != "refused"):
            print(f"{case.name}: {outcome}: {reason}")
    summary = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
    print(f"{folder.name}: {summary or 'no cases'}", flush=True)
    return counts.total() > 0 and counts["failed"] == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command")
    parser.add_argument("folders", type=Path, nargs="*")
    parser.add_argument("--refusals", action="store_true", help="print why each case is refused")
    args = parser.parse_args()

    stored = [Path(onnx.__file__).parent / "backend/test/data" / name for name in STORED_SETS]
    with tempfile.TemporaryDirectory() as generated:
        folders = args.folders or [write_node_cases(Path(generated, "node")), *stored]
        sound = [run_folder(args.command, folder, args.refusals) for folder in folders]
    return 0 if all(sound) else 1


if __name__ == "__main__":
    sys.exit(main())
