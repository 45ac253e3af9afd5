"""The examples that need a model, CUDA, or ONNX Runtime's C library as conda-forge installs it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PREFIX = Path(os.environ.get("ONNXRUNTIME_PREFIX", sys.prefix))


@pytest.fixture
def headers():
    header = next((PREFIX / "include" / "onnxruntime").rglob("onnxruntime_c_api.h"), None)
    if header is None:
        pytest.skip("needs ONNX Runtime's C header")
    return header.parent


@pytest.fixture
def compiled(build, tmp_path):
    def compile_source(source, *flags, compiler="cc"):
        result = tmp_path / Path(source).name.replace(".", "_")
        libraries = [build / "bindings", PREFIX / "lib"]
        subprocess.check_call(
            [
                compiler,
                ROOT / source,
                "-o",
                result,
                f"-I{ROOT / 'bindings/include'}",
                "-Wall",
                "-Werror",
            ]
            + [flag for folder in libraries for flag in (f"-L{folder}", f"-Wl,-rpath,{folder}")]
            + ["-Wl,--allow-shlib-undefined", *flags]
        )
        return result

    return compile_source


def save(folder, text):
    parser = pytest.importorskip("onnx.parser")
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {text}')
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


WIDE_LAYER = """(float[1, 1000] x) => (float[1, 1000] y) <int64[2] shape = {1000, 1000}> {
    weights = ConstantOfShape(shape)
    y = MatMul(x, weights)
}"""


def test_onnxruntime_keeps_its_weights_in_the_arena(compiled, headers, tmp_path):
    example = compiled(
        "docs/examples/bindings/onnxruntime.c", f"-I{headers}", "-lonnxruntime", "-laliquot-c"
    )
    output = subprocess.check_output([example, save(tmp_path, WIDE_LAYER)], text=True)
    assert int(output.split()[0]) >= 4_000_000


def test_c_runs_a_model(compiled, tmp_path):
    example = compiled("docs/examples/bindings/model.c", "-laliquot-model-c", "-laliquot-c")
    assert "y: 4000 bytes" in subprocess.check_output(
        [example, save(tmp_path, WIDE_LAYER)], text=True
    )


def test_the_provider_takes_a_graph_whole_or_leaves_it(compiled, headers, tmp_path):
    flags = [
        "-std=c++20",
        "-shared",
        "-fPIC",
        f"-I{ROOT}",
        f"-isystem{headers}",
        '-DALIQUOT_VERSION="0.0.0"',
    ]
    provider = compiled(
        "bindings/provider.cc", *flags, "-laliquot-model-c", "-laliquot-c", compiler="c++"
    )
    example = compiled("docs/examples/bindings/provider.c", f"-I{headers}", "-lonnxruntime")

    def run(nodes, **environment):
        constants = "<float[4, 2] w = {1, 0, 0, 1, 1, 0, 0, 1}>"
        model = save(tmp_path, f"(float[1, 4] x) => (float[] y) {constants} {{ {nodes} }}")
        command = [example, provider, model]
        return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)

    product = "h = MatMul(x, w) y = Neg(h)"
    sequence = "s = SequenceConstruct(x) y = ConcatFromSequence <axis = 0> (s)"
    assert run(product).stdout.split() == ["-4", "-6"]
    # Only aliquot minds this variable, so it tells who has the graph.
    assert "ALIQUOT_MAX_TARGET" in run(product, ALIQUOT_MAX_TARGET="abacus").stderr
    assert run(sequence, ALIQUOT_MAX_TARGET="abacus").stdout.split() == ["1", "2", "3", "4"]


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
