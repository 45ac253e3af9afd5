"""The files that `aliquot run` is given, as users really have them, and those that it writes."""

import json
import os
import shutil
import subprocess

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

COMMAND = os.environ["ALIQUOT_COMMAND"]
FLOAT = "type: DT_FLOAT"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d7a' * 16}\nsize 8\n"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def call(*words, **keywords):
    return subprocess.run(words, capture_output=True, text=True, timeout=120, **keywords)


def result(*words):
    done = call(COMMAND, "run", *words, "--output-dir=out")
    assert done.returncode == 0, done.stderr
    return np.load("out/output_0.npy")


def refusal(*words):
    done = call(COMMAND, *words)
    assert done.returncode == 2
    return done.stderr


def save_onnx(path, shapes=((2,),), external=None):
    """y = x0 + x1 + ... + 3"""
    inputs = [helper.make_tensor_value_info(f"x{i}", 1, dims) for i, dims in enumerate(shapes)]
    total = helper.make_node("Sum", [each.name for each in inputs] + ["w"], ["y"])
    weights = [numpy_helper.from_array(np.float32([3]), "w")]
    graph = helper.make_graph(
        [total], "g", inputs, [helper.make_empty_tensor_value_info("y")], weights
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(
        model, path, save_as_external_data=bool(external), location=external, size_threshold=0
    )


def node(name, op, *inputs, **attributes):
    words = [f'name: "{name}" op: "{op}"', *(f'input: "{each}"' for each in inputs)]
    words += [f'attr {{ key: "{key}" value {{ {value} }} }}' for key, value in attributes.items()]
    return f"node {{ {' '.join(words)} }}\n"


def dims(*sizes):
    return " ".join(f"dim {{ size: {size} }}" for size in sizes)


def constant(name, array):
    values = " ".join(f"float_val: {value}" for value in array.flat)
    return node(
        name,
        "Const",
        value=f"tensor {{ dtype: DT_FLOAT tensor_shape {{ {dims(*array.shape)} }} {values} }}",
    )


def write(path, contents):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "wb") as file:
        file.write(contents if isinstance(contents, bytes) else contents.encode())
    return path


def fed(array, name="x"):
    np.save(f"{name}.npy", array)
    return f"--input={name}={name}.npy"


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("m.onnx", LFS_POINTER, "Git LFS pointer"),
        ("m.pb", LFS_POINTER, "Git LFS pointer"),
        ("m.onnx", "\n<!DOCTYPE html><html>", "web page"),
        ("m.pt", b"PK\3\4" + bytes(26) + b"m/data.pkl", "PyTorch archive"),
        ("m.h5", b"\x89HDF\r\n", "HDF5"),
        ("m.tflite", b"\x1c\0\0\0TFL3\0", "TensorFlow Lite"),
        ("m.safetensors", b'\x08\0\0\0\0\0\0\0{"a":{}}', "safetensors"),
        ("saved_model.pb", b"\x08\x01\x12\x00", "SavedModel"),
        ("saved_model.pbtxt", "saved_model_schema_version: 1", "SavedModel"),
        ("m.txt", node("x", "NoOp"), "ends in .pbtxt"),
    ],
)
def test_says_what_a_wrong_model_is(name, contents, cause):
    assert cause in refusal("run", write(name, contents))


def test_says_what_a_wrong_folder_feed_or_external_file_is():
    write("export/saved_model.pb", b"\x08\x01\x12\x00")
    assert "SavedModel" in refusal("run", "export")
    save_onnx("m.onnx", external="m.data")
    np.savez("x.npz", x0=np.ones(2, "f4"))
    assert " .npz archive" in refusal("run", "m.onnx", "--input=x0=x.npz")
    write("m.data", LFS_POINTER)
    assert "'m.data': it is a Git LFS pointer" in refusal("run", "m.onnx")


@pytest.mark.parametrize("shared", [["m.onnx", "m.data"], ["m.data"], ["m.onnx"]])
def test_reads_external_data_from_the_hugging_face_cache_and_from_nowhere_else(shared):
    save_onnx("m.onnx", external="m.data")
    repository, folder = "hub/models--a--b", "hub/models--a--b/snapshots/r/onnx"
    write("hub/blobs/.huggingface-shared-blobs", "1\n")
    for path in [folder, f"{repository}/blobs", "hub/blobs/00", "hub/blobs/11"]:
        os.makedirs(path)
    for name, digest in [("m.onnx", "0000"), ("m.data", "1111")]:
        blob = f"{repository}/blobs/{digest}"
        shutil.copy(name, f"hub/blobs/{digest[:2]}/{digest}" if name in shared else blob)
        if name in shared:
            os.symlink(f"../../blobs/{digest[:2]}/{digest}", blob)
        os.symlink(f"../../../blobs/{digest}", f"{folder}/{name}")
    assert result(f"{folder}/m.onnx", fed(np.float32([1, 2]), "x0")).tolist() == [4, 5]
    os.remove(f"{folder}/m.data")
    os.symlink(os.path.abspath("m.data"), f"{folder}/m.data")
    assert "leaves the model's folder" in refusal("run", f"{folder}/m.onnx")


@pytest.mark.parametrize(
    "shapes", [[["None", "None"], [3]], [["d", "d"], ["d"]], [["None", 3], ["None"]]]
)
def test_a_name_that_every_free_dimension_bears_does_not_make_them_equal(shapes):
    save_onnx("m.onnx", shapes)
    got = result("m.onnx", fed(np.ones((2, 3), "f4"), "x0"), fed(np.ones(3, "f4"), "x1"))
    assert got.tolist() == [[5] * 3] * 2


def test_reads_a_text_graph_in_upper_case_with_a_byte_order_mark_and_newer_types():
    graph = "\ufeff# It's new.\n" + constant("DT_INT4", np.float32([7]))
    write("G.PBTXT", graph + node("u", "Placeholder", dtype="type: DT_INT4"))
    assert result("G.PBTXT", "--fetch=DT_INT4") == 7
    assert "the type DT_INT4 is not supported" in refusal("run", "G.PBTXT", "--fetch=u")


def test_an_empty_shape_is_an_unknown_one_in_old_graphs():
    graph = node("x", "Placeholder", dtype=FLOAT, shape="shape {}") + node("y", "Neg", "x")
    x = fed(np.float32([1, 2]))
    for versions in ["", "versions { producer: 21 }"]:
        assert result(write("g.pbtxt", graph + versions), x).tolist() == [-1, -2]
        assert result("g.pbtxt").shape == ()
    assert "has the shape []" in refusal(
        "run", write("g.pbtxt", graph + "versions { producer: 22 }"), x
    )


@pytest.mark.parametrize("attributes", [{"T": FLOAT}, {}])
def test_feeds_a_node_that_states_no_type(attributes):
    write("g.pbtxt", node("wav", "DecodeWav") + node("y", "Neg", "wav:1", **attributes))
    assert result("g.pbtxt", fed(np.float32([1, 2]), "wav:1")).tolist() == [-1, -2]


@pytest.mark.parametrize("shape", [{}, {"shape": f"shape {{ {dims(-1, -1, -1, 4)} }}"}])
def test_convolutions_have_the_groups_that_their_filters_imply(shape):
    random = np.random.default_rng(0)
    x, w, v = (random.integers(-3, 4, each).astype("f4") for each in [(1, 3, 3, 4), (2, 6), (2, 3)])
    window = {"padding": 's: "SAME"', "strides": "list { i: [1, 1, 1, 1] }"}
    graph = node("x", "Placeholder", dtype=FLOAT, **shape)
    graph += constant("w", w[None, None]) + node("a", "Conv2D", "x", "w", **window)
    graph += node("b", "Relu", "a")
    graph += constant("v", v[None, None]) + node("y", "Conv2D", "b", "v", **window)

    def grouped(image, weights, groups):
        pairs = zip(np.split(image, groups, -1), np.split(weights, groups, -1), strict=True)
        return np.concatenate([part @ its for part, its in pairs], -1)

    want = grouped(np.maximum(grouped(x, w, 2), 0), v, 3)
    np.testing.assert_array_equal(result(write("g.pbtxt", graph), fed(x)), want)


@pytest.mark.parametrize("victim", ["m.onnx", "link", "m.data", "x0.npy"])
def test_a_trace_overwrites_nothing_that_the_run_reads(victim, tmp_path):
    save_onnx("m.onnx", external="m.data")
    os.symlink("m.onnx", "link")
    x = fed(np.ones(2, "f4"), "x0")
    before = (tmp_path / victim).read_bytes()
    assert "would overwrite" in refusal("run", "m.onnx", x, f"--trace=./{victim}")
    assert (tmp_path / victim).read_bytes() == before


def test_a_drawing_does_not_overwrite_its_plan():
    write("b.csv", "id,lower,upper,size\na,0,1,4\n")
    assert "would overwrite" in refusal("plan", "b.csv", "--svg=b.csv")


@pytest.mark.parametrize("words", [["run", "m.onnx", "--json"], ["--help"]])
def test_a_full_standard_output_is_an_error(words):
    save_onnx("m.onnx")
    with open("/dev/full", "w") as full:
        done = subprocess.run([COMMAND, *words], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (2, "aliquot: cannot write to standard output\n")


# MPI's own windows fail under both: one has no room for them, and the other component has none.
@pytest.mark.parametrize("setting", ["ulimit -v 4000000", "export OMPI_MCA_osc=ucx"])
def test_ranks_reduce_whatever_their_window_and_write_to_folders_of_their_own(setting):
    if not shutil.which("mpirun"):
        pytest.skip("needs mpirun")
    write(
        "g.pbtxt",
        constant("x", np.float32([4])) + node("y", "CollectiveReduce", "x", group_size="i: 2"),
    )
    rank = '''sh -c '"$0" run g.pbtxt --json --output-dir "out$OMPI_COMM_WORLD_RANK"' "$0"'''
    launch = "mpirun --allow-run-as-root --oversubscribe --mca btl self,vader"
    done = call("bash", "-c", f"{setting}; {launch} -n 2 {rank}", COMMAND)
    if "built without MPI" in done.stderr:
        pytest.skip("built without MPI")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["collectives"] == 1
    assert np.load("out0/output_0.npy") == np.load("out1/output_0.npy") == 8
