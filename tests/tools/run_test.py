"""`aliquot run`, `explain` and `demo`, as their users call them."""

import json
import os
import re
import subprocess

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper


@pytest.fixture
def aliquot(tmp_path):
    """Runs the command beside model.onnx: y = Gather(Relu(Concat(-x, x)), index)."""
    nodes = [
        helper.make_node("Neg", ["x"], ["negated"], "neg"),
        helper.make_node("Concat", ["negated", "x"], ["joined"], "join", axis=0),
        helper.make_node("Relu", ["joined"], ["clipped\x1b[2J"], "relu"),
        helper.make_node("Gather", ["clipped\x1b[2J", "index"], ["y"], "gather"),
    ]
    inputs = [
        helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", 2]),
        helper.make_tensor_value_info("index", TensorProto.INT64, [1]),
    ]
    outputs = [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)]
    graph = helper.make_graph(nodes, "g", inputs, outputs)
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 21)]
    ).SerializeToString()
    (tmp_path / "model.onnx").write_bytes(model)
    (tmp_path / "cut.onnx").write_bytes(model[: len(model) // 2])
    x = np.array([[1, -2]], np.float32)
    (tmp_path / "x.pb").write_bytes(numpy_helper.from_array(x).SerializeToString())
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "doubles.npy", x.astype(np.float64))
    np.save(tmp_path / "wide.npy", np.zeros((1, 3), np.float32))
    np.save(tmp_path / "far.npy", np.array([7]))

    def run(*words):
        command = [os.environ["ALIQUOT_COMMAND"], *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("feed", ["x.npy", "x.pb"])
def test_writes_the_fetches_in_order(aliquot, tmp_path, feed):
    flags = ["--fetch", "joined", "--fetch", "negated", "--output-dir", "new/out", "--repeat", "3"]
    report = json.loads(
        aliquot("run", "--input", f"x={feed}", "model.onnx", *flags, "--json").stdout
    )
    assert np.load(tmp_path / "new/out/output_0.npy").tolist() == [[-1, 2], [1, -2]]
    assert np.load(tmp_path / "new/out/output_1.npy").tolist() == [[-1, 2]]
    assert len(report["step_ms"]) == 3
    assert report["random_inputs"] == []


def test_counts_what_the_last_step_did(aliquot):
    report = json.loads(aliquot("run", "model.onnx", "--dim", "rows=8", "--json").stdout)
    expected = {"arena_bytes": 128, "unplanned_bytes": 0, "live_bytes": 128, "copied_bytes": 64}
    expected |= {"forwarded": 1, "collectives": 0, "random_inputs": ["x", "index"]}
    assert {key: report[key] for key in expected} == expected
    assert "x  float32[1, 2]  (seeded random)" in aliquot("run", "model.onnx").stdout


def test_explains_places_copies_and_refusals(aliquot):
    text = aliquot("explain", "model.onnx").stdout
    assert "not over x: " in text
    assert "copied 8 B from x: " in text
    assert "in place over joined" in text
    assert "clipped\\x1b[2J" in text


@pytest.mark.parametrize(
    "words, status, cause",
    [
        (["cut.onnx"], 2, "cut.onnx"),
        (["absent.onnx"], 2, "absent.onnx"),
        (["model.onnx", "--input", "x=wide.npy"], 2, "[rows, 2], but was given [1, 3]"),
        (["model.onnx", "--input", "x=doubles.npy"], 2, "was given float64"),
        (["model.onnx", "--input", "z=x.npy"], 2, "no input 'z'; it has x, index"),
        (["model.onnx", "--input", "x.npy"], 2, "expected NAME=VALUE"),
        (["model.onnx", "--input", "index=far.npy"], 2, "node 'gather' (Gather)"),
        (["model.onnx", "--input", "x=x.npy", "--dim", "rows=3"], 2, "'rows' is 3"),
        (["model.onnx", "--dim", "batch=3"], 2, "no dimension 'batch'; it has rows"),
        (["model.onnx", "--dim", f"rows={2**62}"], 2, "overflow"),
        (["model.onnx", "--fetch", "z"], 2, "no tensor 'z'"),
        (["model.onnx", "--memory-limit", "lots"], 2, "'lots' is no size"),
        (["model.onnx", "--output-dir", "x.npy/out"], 2, "cannot make the folder"),
        (["model.onnx", "--dim", "rows=100", "--memory-limit", "1.5 KiB"], 1, "limit of 1536"),
    ],
)
def test_names_the_cause(aliquot, words, status, cause):
    done = aliquot("run", *words)
    assert (done.returncode, done.stdout) == (status, "")
    assert cause in done.stderr


def test_each_scene_of_the_demo_takes_a_smaller_process_for_the_same_outputs(aliquot):
    done = aliquot("demo")
    assert done.returncode == 0, done.stderr
    row = r" +(\d+) MiB +([\d.]+) MiB +[\d.]+ ms\n"
    verdict = "  The outputs (?:are the same, bit for bit|differ only by rounding)"
    scenes = re.findall(f"plain:.*?{row}  sharing:.*?{row}{verdict}", done.stdout)
    cache, image, batch = np.array(scenes, float)
    # At least one of the two caches of 32 MiB, and one of the two layers of 112.
    for (plain, _, sharing, _), least_saved in ((cache, 25), (image, 112), (batch, 32)):
        assert 0 < sharing < plain - least_saved
    assert cache[1] >= 32 and batch[1] > 100 and cache[3] < 0.1 and batch[3] < 0.1


@pytest.mark.parametrize("verb", ["run", "check"])
def test_an_error_says_if_inputs_were_made_up(aliquot, verb):
    words = [verb, "model.onnx", "--input=index=far.npy"]
    assert "inputs were made up" in aliquot(*words).stderr
    given = aliquot(*words, "--input=x=x.npy").stderr
    assert "out of range" in given and "made up" not in given
