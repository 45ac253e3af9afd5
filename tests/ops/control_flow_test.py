"""If, Loop and Scan, against ONNX Runtime. Each also has to pass `check`."""

import json
import os
import subprocess

import numpy as np
import onnxruntime
import pytest
from onnx import parser

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


@pytest.fixture
def aliquot(tmp_path):
    def command(text, verb, *flags, **feeds):
        model = parser.parse_model('<ir_version: 8, opset_import: ["": 18]>' + text)
        (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        for name, value in feeds.items():
            np.save(tmp_path / f"{name}.npy", value)
        words = [verb, "model.onnx", *flags, *(f"--input={name}={name}.npy" for name in feeds)]
        return subprocess.run(
            [os.environ["ALIQUOT_COMMAND"], *words], cwd=tmp_path, capture_output=True, text=True
        )

    return command


@pytest.fixture
def run(aliquot, tmp_path):
    def compare(text, **feeds):
        feeds = {name: np.asarray(value) for name, value in feeds.items()}
        done = aliquot(text, "explain", "--json", "--repeat=2", "--output-dir=.", **feeds)
        assert done.returncode == 0, done.stderr
        expected = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feeds)
        for index, wanted in enumerate(expected):
            given = np.load(tmp_path / f"output_{index}.npy")
            np.testing.assert_allclose(given, wanted, rtol=1e-4, atol=1e-5, strict=True)
        checked = aliquot(text, "check", **feeds)
        assert checked.returncode == 0, checked.stdout + checked.stderr
        report = json.loads(done.stdout)
        report["ops"] = {tensor["op"] for tensor in report["tensors"]}
        return report

    return compare


@pytest.mark.parametrize("sign", [1, -1])
def test_branches_overlay_one_another(run, sign):
    report = run(
        """g (float[64, 64] x) => (float y) <float zero = {0}> {
            sum = ReduceSum<keepdims = 0>(x)
            positive = Greater(sum, zero)
            y = If(positive) <
                then_branch = a () => (float t) { e = Exp(x) t = ReduceMax<keepdims = 0>(e) },
                else_branch = b () => (float f) { n = Neg(x) f = ReduceMean<keepdims = 0>(n) }>
        }""",
        x=sign * np.abs(floats(64, 64)),
    )
    assert report["unplanned_bytes"] == 0
    assert 64 * 64 * 4 <= report["arena_bytes"] < 1.5 * 64 * 64 * 4


@pytest.mark.parametrize("sign", [1, -1])
def test_branches_may_differ_in_shape(run, sign):
    run(
        """g (float[6] x) => (float[] y) <float zero = {0}> {
            sum = ReduceSum<keepdims = 0>(x)
            positive = Greater(sum, zero)
            z = If(positive) <
                then_branch = a () => (float[] t) { t = Concat<axis = 0>(x, x) },
                else_branch = b () => (float[] f) { f = Identity(x) }>
            y = Neg(z)
        }""",
        x=sign * np.abs(floats(6)),
    )


@pytest.mark.parametrize("rows", [1, 3])
def test_an_if_on_shapes_folds(run, rows):
    report = run(
        """g (float[n, 4] x) => (float[] y) <int64[1] one = {1}, int64[1] first = {0}> {
            count = Shape<end = 1>(x)
            single = Equal(count, one)
            y = If(single) <
                then_branch = a () => (float[] t) { s = Squeeze(x, first) t = Relu(s) },
                else_branch = b () => (float[] f) { f = Tanh(x) }>
        }""",
        x=floats(rows, 4),
    )
    assert "If" not in report["ops"] and report["unplanned_bytes"] == 0


@pytest.mark.parametrize("trips", [0, 1, 6])
def test_a_carried_value_stays_in_place_and_rows_are_born_stacked(run, trips):
    report = run(
        """g (float[128, 128] x) => (float[] last, float[] rows) <int64 n = {TRIPS}> {
            last, rows = Loop(n, "", x) <body = b (int64 i, bool c, float[128, 128] a) =>
                    (bool d, float[128, 128] next, float[128] row) <int64[1] axes = {0}> {
                d = Identity(c)
                step = Cast<to = 1>(i)
                sum = Add(a, step)
                next = Tanh(sum)
                row = ReduceMax<keepdims = 0>(next, axes)
            }>
        }""".replace("TRIPS", str(trips)),
        x=floats(128, 128),
    )
    assert report["copied_bytes"] == report["unplanned_bytes"] == 0
    assert report["arena_bytes"] < 128 * 128 * 4 / 4
    assert report["forwarded"] >= 2 * trips


@pytest.mark.parametrize("trips", [3, 4])
def test_carried_values_may_change_places(run, trips):
    weights = ", ".join(f"{value:.3f}" for value in floats(40 * 40) / 8)
    run(
        f"""g (float[3, 40] x, int64 n) => (float[] p, float[] q)
                <float[40, 40] w = {{{weights}}}> {{
            a = Neg(x)
            b = Abs(x)
            p, q = Loop(n, "", a, b) <body = body (int64 i, bool c, float[3, 40] u, float[3, 40] v)
                    => (bool d, float[3, 40] s, float[3, 40] t) {{
                d = Identity(c)
                m = MatMul(v, w)
                s = Add(m, x)
                t = Identity(u)
            }}>
        }}""",
        x=floats(3, 40),
        n=trips,
    )


def test_a_while_loop_may_grow_its_value_and_hold_an_if(run):
    report = run(
        """g (float[2] x) => (float[] grown, float[] sums) <bool go = {1}, float most = {40}> {
            grown, sums = Loop("", go, x) <body = b (int64 i, bool c, float[] a) =>
                    (bool d, float[] next, float sum) <int64 two = {2}> {
                early = Less(i, two)
                tail = If(early) <then_branch = p () => (float[] t) { t = Abs(x) },
                                  else_branch = q () => (float[] f) { f = Abs(a) }>
                next = Concat<axis = 0>(a, tail)
                sum = ReduceSum<keepdims = 0>(next)
                d = Less(sum, most)
            }>
        }""",
        x=np.float32([1, 0.5]),
    )
    assert report["unplanned_bytes"] > 0


def test_scan_takes_axes_and_directions(run):
    report = run(
        """g (float[3] start, float[3, 5] x, float[5, 3] z) => (float[] end, float[] y) {
            end, y = Scan(start, x, z) <num_scan_inputs = 2, scan_input_axes = [-1, 0],
                scan_input_directions = [0, 1], scan_output_axes = [1],
                scan_output_directions = [1],
                body = b (float[3] h, float[3] u, float[3] v) => (float[3] next, float[3] out) {
                    m = Mul(h, u)
                    next = Add(m, v)
                    out = Identity(next)
                }>
        }""",
        start=floats(3),
        x=floats(3, 5),
        z=floats(5, 3),
    )
    assert report["unplanned_bytes"] == 0


def test_faults_in_bodies_are_refused_at_load(aliquot):
    def nested(levels, leaf):
        body = f"y{levels} = {leaf}"
        for level in reversed(range(levels)):
            body = f"""y{level} = If(c) <then_branch = t () => (float y{level + 1}) {{ {body} }},
                else_branch = e () => (float z{level}) {{ z{level} = Neg(x) }}>"""
        return f"g (float x, bool c) => (float y0) {{ {body} }}"

    assert aliquot(nested(16, "Abs(x)"), "run").returncode == 0
    for text, cause in [
        (nested(17, "Abs(x)"), "past the limit of 16 levels"),
        (nested(2, "Frobnicate(x)"), "unsupported ops: Frobnicate"),
        (nested(2, "Abs(nowhere)"), "nothing produces 'nowhere'"),
    ]:
        done = aliquot(text, "run")
        assert done.returncode == 2 and cause in done.stderr, done.stderr
