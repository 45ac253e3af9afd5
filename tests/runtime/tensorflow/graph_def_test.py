"""GraphDefs through the command: TensorFlow's own outputs, the importer, and MPI.

cases.tar.xz has a folder for each case: graph.pbtxt, and case.json, which names the arrays that
were fed to TensorFlow 2.19 and those that it gave back.
"""

import json
import os
import shutil
import struct
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest

COMMAND = os.environ["ALIQUOT_COMMAND"]
with tarfile.open(Path(__file__).with_name("cases.tar.xz")) as archive:
    FILES = {
        Path(entry.name): archive.extractfile(entry).read() for entry in archive if entry.isfile()
    }
CASES = sorted(path.parent.name for path in FILES if path.name == "case.json")
SHARING_OFF = ["--no-alias", "--no-forward", "--no-plan"]


def run(folder, *arguments, launcher=(), environment=None):
    command = [*launcher, COMMAND, "run", *arguments]
    return subprocess.run(
        command,
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )


def outputs(folder, *arguments):
    done = run(folder, *arguments, "--output-dir", "out")
    assert done.returncode == 0, done.stderr
    return [
        np.load(folder / f"out/output_{k}.npy")
        for k in range(len(list((folder / "out").iterdir())))
    ]


@pytest.mark.parametrize("case", CASES)
def test_matches_tensorflow_with_sharing_on_and_off(case, tmp_path):
    for path, contents in FILES.items():
        if path.parent.name == case:
            (tmp_path / path.name).write_bytes(contents)
    spec = json.loads((tmp_path / "case.json").read_text())
    arguments = ["graph.pbtxt", "--repeat", "2", *(f"--fetch={name}" for name in spec["fetches"])]
    arguments += [f"--input={name}={file}" for name, file in spec["feeds"].items()]
    shared, apart = outputs(tmp_path, *arguments), outputs(tmp_path, *arguments, *SHARING_OFF)
    for got, twin, file in zip(shared, apart, spec["fetches"].values(), strict=True):
        want = np.load(tmp_path / file)
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, twin.tobytes())
        scale = np.abs(want[np.isfinite(want)].astype(float)).max(initial=1)
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-5 * scale)


def node(name, op, *inputs, **attributes):
    words = [f'name: "{name}" op: "{op}"', *(f'input: "{each}"' for each in inputs)]
    words += [f'attr {{ key: "{key}" value {{ {value} }} }}' for key, value in attributes.items()]
    return f"node {{ {' '.join(words)} }}\n"


def shape(*sizes):
    return " ".join(f"dim {{ size: {size} }}" for size in sizes)


def placeholder(name, *sizes):
    return node(name, "Placeholder", dtype="type: DT_FLOAT", shape=f"shape {{ {shape(*sizes)} }}")


def constant(name, sizes, values, *inputs):
    listed = " ".join(f"float_val: {value}" for value in np.ravel(values))
    return node(
        name,
        "Const",
        *inputs,
        value=f"tensor {{ dtype: DT_FLOAT tensor_shape {{ {shape(*sizes)} }} {listed} }}",
    )


def write(folder, text, name="g.pbtxt"):
    (folder / name).write_text(text)
    return name


def test_reads_the_binary_form_and_skips_unknown_fields(tmp_path):
    def field(number, payload):
        return bytes([number << 3 | 2, len(payload)]) + payload

    tensor = b"\x08\x01" + field(2, field(2, b"\x08\x02")) + field(4, struct.pack("<2f", 1, -2))
    first = (
        field(1, b"c")
        + field(2, b"Const")
        + field(5, field(1, b"value") + field(2, field(8, tensor)))
    )
    second = field(1, b"y") + field(2, b"Neg") + field(3, b"c") + field(4, b"/cpu:0")
    data = field(1, first) + field(1, second) + field(4, b"\x08\x07")
    (tmp_path / "g.pb").write_bytes(data)
    assert outputs(tmp_path, "g.pb")[0].tolist() == [-1, 2]
    (tmp_path / "g.pb").write_bytes(data[:20])
    assert "truncated" in run(tmp_path, "g.pb").stderr


def test_a_feed_cuts_off_what_would_have_made_it(tmp_path):
    graph = node("a", "Unheard") + node("b", "Exp", "a", T="type: DT_FLOAT") + node("c", "Neg", "b")
    np.save(tmp_path / "b.npy", np.float32([1, 2]))
    assert outputs(tmp_path, write(tmp_path, graph), "--input=b:0=b.npy", "--fetch=c")[
        0
    ].tolist() == [-1, -2]


def test_a_constant_repeats_its_last_value_and_passes_on_its_control_edges(tmp_path):
    reduce = node("sum", "CollectiveReduce", "x", group_size="i: 1")
    graph = write(
        tmp_path,
        placeholder("x", -1) + reduce + constant("c", [5], [1, 2], "^sum") + node("y", "Neg", "c"),
    )
    assert outputs(tmp_path, graph, "--dim=x.0=3")[0].tolist() == [-1, -2, -2, -2, -2]
    for fetch in ["y", "c"]:
        assert (
            json.loads(run(tmp_path, graph, "--dim=x.0=3", "--fetch", fetch, "--json").stdout)[
                "collectives"
            ]
            == 1
        )


def test_convolutions_keep_tensorflows_order_of_axes(tmp_path):
    random = np.random.default_rng(0)
    x, first, second, bias = (
        random.standard_normal(s, np.float32) for s in [(2, 6, 5, 3), (2, 3, 3, 4), (3, 3, 4, 4), 4]
    )

    def convolve(image, weights, stride, pads):
        padded = np.pad(image, [(0, 0), *pads, (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, weights.shape[:2], (1, 2))
        return np.einsum("nhwcij,ijco->nhwo", windows[:, ::stride, ::stride], weights)

    graph = (
        placeholder("x", *x.shape)
        + constant("w1", first.shape, first)
        + constant("w2", second.shape, second)
    )
    graph += constant("bias", [4], bias)
    graph += node(
        "one", "Conv2D", "x", "w1", strides="list { i: [1, 2, 2, 1] }", padding='s: "SAME"'
    )
    graph += node("biased", "BiasAdd", "one", "bias") + node("relu", "Relu6", "biased")
    graph += node(
        "two", "Conv2D", "relu", "w2", strides="list { i: [1, 1, 1, 1] }", padding='s: "SAME"'
    )
    graph += node("y", "ReluGrad", "two", "relu")
    np.save(tmp_path / "x.npy", x)
    relu = np.clip(convolve(x, first, 2, [(0, 0), (1, 1)]) + bias, 0, 6)
    want = convolve(relu, second, 1, [(1, 1), (1, 1)]) * (relu > 0)
    np.testing.assert_allclose(
        outputs(tmp_path, write(tmp_path, graph), "--input=x=x.npy")[0], want, atol=1e-3
    )


X = placeholder("x", 3)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("", "it has no nodes"),
        ('node { name: "x"\nop: ', "line 2"),
        ("a { " * 5000, "too deep"),
        (X + X, "two nodes have the name 'x'"),
        (X + node("a", "Foo", "x") + node("b", "Bar", "a"), "unsupported ops: Bar, Foo"),
        (X + node("y", "Neg", "z"), "node 'y' (Neg): the graph has no node 'z'"),
        (X + node("y", "Neg", "x:1"), "has no output 1"),
        (node("a", "Neg", "b") + node("b", "Neg", "a"), "cycle"),
        (X + node("y", "Neg", "x", "x"), "it has 2 inputs, where the op takes 1"),
        (
            X + node("y", "Neg", "x", T="type: DT_INT32"),
            "input 0 is float32, where the node takes int32",
        ),
        (X + node("y", "Neg", "x", T="type: DT_STRING"), "DT_STRING is not supported"),
        (X + node("y", "Neg", "x", gain="f: 2"), "the attribute 'gain' is not supported"),
        (X + node("y", "Neg", "x", _forward_input="list { i: [1, 0] }"), "names the input 1"),
        (X + node("y", "AddN", "x", N="i: 99999999999"), "the attribute 'N'"),
        (constant("c", [1], [1, 2]), "it holds 8 bytes"),
        (constant("c", [1 << 40], [1]), "limit"),
        (X + node("y", "CollectiveReduce", "x", group_size="i: 2"), "mpirun -n 2"),
        (
            X + node("y", "CollectiveReduce", "x", group_size="i: 1", merge_op='s: "Or"'),
            "merge_op is 'Or'",
        ),
    ],
    ids=lambda text: text[-30:],
)
def test_refuses_a_bad_graph_with_its_cause(graph, message, tmp_path):
    done = run(tmp_path, write(tmp_path, graph))
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def run_two_ranks(folder, *arguments):
    if not shutil.which("mpirun"):
        pytest.skip("needs mpirun")
    environment = os.environ | {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "ASAN_OPTIONS": "detect_leaks=0",  # Open MPI does not free all its memory.
    }
    done = run(
        folder,
        *arguments,
        launcher=["mpirun", "--oversubscribe", "-n", "2"],
        environment=environment,
    )
    if "built without MPI" in done.stderr:
        pytest.skip("built without MPI")
    return done


def reductions(count):
    graph = placeholder("x", -1)
    for k in range(count):
        graph += constant(f"c{k}", [], [k]) + node(f"g{k}", "Mul", "x", f"c{k}")
        keys = {"group_size": "i: 2", "group_key": "i: 1", "instance_key": f"i: {k}"}
        ops = {"merge_op": 's: "Add"', "final_op": 's: "Div"', "subdiv_offsets": "list { i: 0 }"}
        graph += node(f"r{k}", "CollectiveReduce", f"g{k}", **keys, **ops)
    return graph


@pytest.mark.parametrize("options", [[], ["--no-shared-window"]])
def test_a_hundred_reductions_on_two_ranks_are_one_collective(options, tmp_path):
    for rank in range(2):
        np.save(tmp_path / f"x{rank}.npy", np.float32([1, 2, 3]) * (1 + 2 * rank))
    arguments = [
        "--input=x=x{rank}.npy",
        "--output-dir=out{rank}",
        "--json",
        "--repeat=3",
        *options,
    ]
    done = run_two_ranks(tmp_path, write(tmp_path, reductions(100)), *arguments)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["collectives"], report["copied_bytes"]) == (1, 0)
    for rank in range(2):
        for k in range(100):
            assert np.load(tmp_path / f"out{rank}/output_{k}.npy").tolist() == [2 * k, 4 * k, 6 * k]


@pytest.mark.parametrize(("second", "message"), [([1, 2], "the ranks disagree"), (None, "x1.npy")])
def test_a_rank_with_other_shapes_or_no_input_ends_the_job(second, message, tmp_path):
    np.save(tmp_path / "x0.npy", np.float32([1, 2, 3]))
    if second:
        np.save(tmp_path / "x1.npy", np.float32(second))
    done = run_two_ranks(tmp_path, write(tmp_path, reductions(2)), "--input=x=x{rank}.npy")
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_packs_are_joins_and_slices_are_views(tmp_path):
    def indices(name, value):
        tensor = f"tensor {{ dtype: DT_INT32 tensor_shape {{ {shape(1)} }} int_val: {value} }}"
        return node(name, "Const", value=tensor)

    text = placeholder("x", 4, 64) + node("a", "Neg", "x") + node("b", "Abs", "x")
    text += node("both", "Pack", "a", "b", "x2", N="i: 3") + node("x2", "Square", "x")
    text += node("bent", "Relu", "both") + indices("one", 1) + indices("three", 3)
    text += node("tail", "StridedSlice", "bent", "one", "three", "one")
    text += node("parts", "Unpack", "tail", num="i: 2") + node("y", "Sub", "parts:0", "parts:1")
    write(tmp_path, text)
    x = np.linspace(-2, 2, 256, dtype=np.float32).reshape(4, 64)
    np.save(tmp_path / "x.npy", x)
    done = run(tmp_path, "g.pbtxt", "--input=x=x.npy", "--json", "--output-dir=.")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["copied_bytes"] == 0
    np.testing.assert_array_equal(np.load(tmp_path / "output_0.npy"), np.abs(x) - x * x)


def test_bicubic_weights_come_from_a_table_of_1024(tmp_path):
    (tmp_path / "graph.pbtxt").write_text("""
        node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
        node { name: "size" op: "Const" attr { key: "dtype" value { type: DT_INT32 } }
               attr { key: "value" value { tensor {
                   dtype: DT_INT32 tensor_shape { dim { size: 2 } } int_val: [1, 15] } } } }
        node { name: "y" op: "ResizeBicubic" input: "x" input: "size"
               attr { key: "T" value { type: DT_FLOAT } } }
    """)
    np.save(tmp_path / "x.npy", np.array([0, 0, 1, 0, 0], "f").reshape(1, 1, 5, 1))
    (got,) = outputs(tmp_path, "graph.pbtxt", "--input=x=x.npy")
    distance = 341 / 1024  # For a third.
    assert got[0, 0, 7, 0] == pytest.approx((1.25 * distance - 2.25) * distance**2 + 1, abs=1e-6)
