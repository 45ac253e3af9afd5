"""The examples that need CUDA, or ONNX Runtime's C library as conda-forge installs it."""

import os
import shutil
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


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
def test_cuda_kernels_write_one_scope(build, tmp_path):
    """Where there is no GPU, the example is only built, and says so when it starts."""
    abseil = subprocess.check_output(["pkg-config", "--libs", "absl_statusor"], text=True).split()
    subprocess.check_call(
        ["nvcc", "-std=c++20", ROOT / "docs/examples/cuda/join_kernels.cu", "-o", tmp_path / "join"]
        + [f"-I{ROOT / module / 'include'}" for module in ("allocator", "scoped")]
        + [f"-I{build}"]
        + [f"-L{build / 'scoped'}", f"-Xlinker=-rpath,{build / 'scoped'}", "-laliquot"]
        + [flag for flag in abseil if flag.startswith(("-l", "-L"))]
    )
    result = subprocess.run([tmp_path / "join"], capture_output=True, text=True)
    if (result.returncode, result.stderr) != (77, "there is no GPU\n"):
        assert result.returncode == 0, result.stderr
        assert list(map(float, result.stdout.split())) == [-1, -2, -3, 2, 4, 6, 1, 4, 9]
