"""The example that needs ONNX Runtime's C library, as conda-forge's onnxruntime-cpp installs it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PREFIX = Path(os.environ.get("ONNXRUNTIME_PREFIX", sys.prefix))


def test_onnxruntime_keeps_its_weights_in_the_arena(build, tmp_path):
    parser = pytest.importorskip("onnx.parser")
    header = next((PREFIX / "include" / "onnxruntime").rglob("onnxruntime_c_api.h"), None)
    if header is None:
        pytest.skip("needs ONNX Runtime's C header")
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        g (float[1, 1000] x) => (float[1, 1000] y) <int64[2] shape = {1000, 1000}> {
            weights = ConstantOfShape(shape)
            y = MatMul(x, weights)
        }""")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    libraries = [PREFIX / "lib", build / "bindings"]
    subprocess.check_call(
        ["cc", ROOT / "docs/examples/bindings/onnxruntime.c", "-o", tmp_path / "example"]
        + [f"-I{ROOT / 'bindings/include'}", f"-I{header.parent}", "-Wl,--allow-shlib-undefined"]
        + [flag for folder in libraries for flag in (f"-L{folder}", f"-Wl,-rpath,{folder}")]
        + ["-lonnxruntime", "-laliquot-c"]
    )
    output = subprocess.check_output([tmp_path / "example", tmp_path / "model.onnx"], text=True)
    assert int(output.split()[0]) >= 4_000_000
