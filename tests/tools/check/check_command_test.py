"""`aliquot check` on sound models, on wirings that TensorFlow runs wrongly, and past the limits."""

import json
import os
import subprocess
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parents[2]


def check(model, *flags):
    command = [os.environ["ALIQUOT_COMMAND"], "check", model, *flags]
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)


def dims(*sizes):
    return " ".join(f"dim {{ size: {size} }}" for size in sizes)


def node(name, op, *inputs, **attributes):
    def value(given):
        if isinstance(given, list):
            return "list { " + " ".join(f"i: {each}" for each in given) + " }"
        return f"i: {given}" if isinstance(given, int) else given

    attributes.setdefault("dtype" if op in ("Placeholder", "Const") else "T", "type: DT_FLOAT")
    fields = [f'name: "{name}" op: "{op}"', *(f'input: "{each}"' for each in inputs)]
    fields += [f'attr {{ key: "{key}" value {{ {value(v)} }} }}' for key, v in attributes.items()]
    return "node { " + " ".join(fields) + " }\n"


def write(folder, *nodes):
    path = folder / "graph.pbtxt"
    path.write_text("".join(nodes))
    return path


SHAPES = f"list {{ shape {{ {dims(4)} }} shape {{ {dims(4)} }} }}"
SOUND = {
    "x": node("x", "Placeholder", shape=f"shape {{ {dims(4)} }}"),
    "scope": node("scope", "_ScopedAllocator", id=1, expected_call_count=2, shapes=SHAPES),
    "a": node("a", "Neg", "x", "^scope", _scoped_allocator=[0, 2]),
    "b": node("b", "Exp", "x", "^scope", _scoped_allocator=[0, 3]),
    "concat": node("concat", "_ScopedAllocatorConcat", "scope", "a", "b", id=1, N=2),
    "abs": node("abs", "Abs", "concat", _forward_input=[0, 0]),
    "split": node("split", "_ScopedAllocatorSplit", "abs", "a", "b", id=1, N=2, shapes=SHAPES),
}


def findings(folder, fetches, **changes):
    flags = [word for fetch in fetches.split() for word in ("--fetch", fetch)]
    done = check(write(folder, *(SOUND | changes).values()), "--json", *flags)
    assert done.stdout, done.stderr
    found = json.loads(done.stdout)["findings"]
    assert done.returncode == (1 if found else 0)
    assert {each["hazard"] for each in found} <= {"tensorflow-wiring"}
    return [(each["node"], each["victim"], each["reader"]) for each in found]


@pytest.mark.parametrize(
    ("fetches", "changes", "expected"),
    [
        pytest.param("split:0 split:1", {}, [], id="sound"),
        pytest.param("split a", {}, [("abs", "a", "the caller")], id="field fetched"),
        pytest.param(
            "sum",
            {"sum": node("sum", "Add", "split", "a")},
            [("abs", "a", "sum")],
            id="field read after",
        ),
        pytest.param(
            "split other",
            {"other": node("other", "Shape", "b")},
            [],
            id="only the shape is read",
        ),
        pytest.param(
            "split other",
            {"other": node("other", "Tanh", "b")},
            # Whichever runs first may overwrite what the other reads.
            [("abs", "b", "other"), ("other", "concat", "abs"), ("other", "abs", "split")],
            id="field read in no order",
        ),
        pytest.param(
            "split other",
            {
                "other": node("other", "Tanh", "b"),
                "abs": node("abs", "Abs", "concat", "^other", _forward_input=[0, 0]),
            },
            [],
            id="field read before",
        ),
        pytest.param(
            "concat relu",
            {"relu": node("relu", "Relu", "a", "^concat")},
            [("relu", "concat", "the caller")],
            id="field forwarded under the joined tensor",
        ),
        pytest.param(
            "relu",
            {
                "view": node("view", "Identity", "x"),
                "relu": node("relu", "Relu", "view", _forward_input=[0, 0]),
            },
            [("relu", "x", "the caller")],
            id="feed reserved",
        ),
        pytest.param(
            "split",
            {"abs": node("abs", "Abs", "concat")},
            [("split", "abs", "split")],
            id="no reservation",
        ),
        pytest.param(
            "concat",
            {"concat": node("concat", "_ScopedAllocatorConcat", "scope", "b", "a", id=1, N=2)},
            [("concat", "b", "concat"), ("concat", "a", "concat")],
            id="fields swapped",
        ),
        pytest.param(
            "concat",
            {"b": node("b", "Exp", "x", _scoped_allocator=[0, 3])},
            [("b", "", "")],
            id="no control edge",
        ),
        pytest.param("a", {}, [("scope", "", "")], id="producer pruned"),
    ],
)
def test_hand_wired_scopes(tmp_path, fetches, changes, expected):
    assert findings(tmp_path, fetches, **changes) == expected


def test_a_finding_as_text(tmp_path):
    done = check(write(tmp_path, *SOUND.values()), "--fetch", "split", "--fetch", "b")
    assert done.returncode == 1
    assert done.stdout.startswith("tensorflow-wiring: node 'abs' (Abs) is reserved bytes")
    assert "  damages: 'b', bytes [0, 16)\n  read by: the caller\n" in done.stdout
    assert "graph.pbtxt: 1 hazard\n" in done.stdout


def test_the_hazard_cases_raise_nothing():
    models = sorted(TESTS.rglob("hazards/*/model.onnx"))
    assert models
    for model in models:
        done = check(model, "--json")
        assert done.returncode == 0, done.stdout + done.stderr
        report = json.loads(done.stdout)
        assert report["reads_proved"] > 0
        assert report["passes_compared"] > 10
        assert not report["rounding_is_amplified"]


def constant(name, shape, dtype="DT_FLOAT", values="float_val: 1"):
    tensor = f"tensor {{ dtype: {dtype} tensor_shape {{ {dims(*shape)} }} {values} }}"
    return node(name, "Const", dtype=f"type: {dtype}", value=tensor)


@pytest.mark.parametrize(
    "nodes",
    [
        pytest.param([constant("c", [1 << 38])], id="one value repeated"),
        pytest.param([constant("c", [1 << 40, 1 << 40])], id="size overflows"),
        pytest.param([constant("c", [1] * 33)], id="rank"),
        pytest.param(
            [constant("a", [1 << 18, 1]), constant("b", [1 << 18]), node("c", "Add", "a", "b")],
            id="folded broadcast",
        ),
    ],
)
def test_a_small_file_past_a_limit_is_refused(tmp_path, nodes):
    done = check(write(tmp_path, *nodes))
    assert done.returncode == 2
    assert "limit of" in done.stderr
    assert "node 'c'" in done.stderr
