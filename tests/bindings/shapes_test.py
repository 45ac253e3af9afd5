"""One model at many shapes, against ONNX Runtime: with bodies, with cuts and in stages."""

import json
import subprocess

import aliquot
import pytest

np = pytest.importorskip("numpy")
onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

RANDOM = np.random.default_rng(0)


def floats(*shape, scale=1):
    return RANDOM.standard_normal(shape, np.float32) * np.float32(scale)


@pytest.fixture
def serve(tmp_path):
    """Gives a function that runs one step, compares it, and returns its stats."""

    def load(text, weights=None, **options):
        path = tmp_path / "model.onnx"
        proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> g {text}')
        for name, value in (weights or {}).items():
            proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        onnx.save(proto, path)
        model, peer = aliquot.Model(path, **options), onnxruntime.InferenceSession(path)

        def step(**feeds):
            feeds = {name: np.asarray(value) for name, value in feeds.items()}
            outputs = model.run(feeds)
            for given, wanted in zip(outputs.values(), peer.run(None, feeds), strict=True):
                np.testing.assert_allclose(given, wanted, rtol=2e-4, atol=2e-5, strict=True)
            return outputs.stats

        return step

    return load


def test_a_folded_branch_follows_the_sizes_that_it_reads(serve):
    step = serve(
        """(float[n] x) => (float[1] y) {
            n = Shape(x)
            long = Greater(n, ten)
            y = If(long) <
                then_branch = a () => (float[1] r) {
                    size = Shape(x)
                    r = Cast <to = 1> (size)
                },
                else_branch = b () => (float[1] r) { r = ReduceSum(x) }>
        }""",
        {"ten": [10]},
    )
    for n in [20, 30, 11, 10, 5, 12, 7, 40]:
        assert step(x=floats(n)).unplanned_bytes == 0


def test_bodies_follow_the_sizes_and_the_feeds(serve):
    step = serve(
        """(float[t, n, 4] x, int64 trips, bool flag) => (float[?, ?, 4] y, float[?, 4] z) {
            first = ReduceSum <keepdims = 0> (x, zero)
            last, rows = Scan(first, x) <num_scan_inputs = 1,
                body = s (float[?, 4] h, float[?, 4] row) => (float[?, 4] next, float[?, 4] out) {
                    mixed = MatMul(h, w)
                    sum = Add(mixed, row)
                    next = Tanh(sum)
                    out = Neg(next)
                }>
            z, stacked = Loop(trips, yes, last) <
                body = l (int64 i, bool go, float[?, 4] h)
                        => (bool on, float[?, 4] next, float[?, 4] out) {
                    on = Identity(go)
                    next = Add(h, first)
                    out = Abs(h)
                }>
            both = Concat <axis = 0> (rows, stacked)
            y = If(flag) <
                then_branch = a () => (float[?, ?, 4] r) { r = Relu(both) },
                else_branch = b () => (float[?, ?, 4] r) { r = Mul(both, last) }>
        }""",
        {"w": floats(4, 4), "zero": [0], "yes": True},
    )
    sizes = [(5, 7, 3), (6, 7, 3), (6, 9, 2), (11, 3, 8), (2, 2, 2), (1, 5, 1), (30, 40, 6)]
    for index, (t, n, trips) in enumerate(sizes * 2):
        stats = step(x=floats(t, n, 4), trips=trips, flag=index % 2 == 0)
        assert stats.unplanned_bytes == 0


CONVOLUTIONS = """(float[n, 3, h, w] x) => (float[?, 3, ?, ?] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, first)
    b = Relu(a)
    c = Conv <pads = [1, 1, 1, 1], group = 32> (b, depthwise)
    d = Tanh(c)
    e = Conv(d, last)
    y = Sub(x, e)
}"""


@pytest.mark.parametrize("options", [{}, {"prefer": "memory"}, {"memory_limit": 2 << 20}])
def test_plans_that_loop_over_samples_or_bands_alternate_with_resized_ones(serve, options):
    shapes = {"first": (32, 3, 3, 3), "depthwise": (32, 1, 3, 3), "last": (3, 32, 1, 1)}
    weights = {name: floats(*shape, scale=0.2) for name, shape in shapes.items()}
    step = serve(CONVOLUTIONS, weights, **options)
    small = [(2, 9, 11), (4, 12, 7), (1, 20, 9), (5, 6, 13)]
    for n, h, w in [*small, (101, 33, 35), *small, (1, 700, 90), (97, 31, 37), *small]:
        stats = step(x=floats(n, 3, h, w))
        assert stats.unplanned_bytes == 0
        assert stats.arena_bytes <= options.get("memory_limit", 16 << 20)
        if n > 90:
            assert stats.arena_bytes < n * 32 * h * w * 4 / 2
            assert stats.cache_bytes < 8 << 20


def test_pads_and_sizes_of_blocked_images_follow_their_feeds(serve):
    step = serve(
        """(float[1, 3, 7, 9] x, int64[8] pads, int64[4] sizes) => (float[?, ?, ?, ?] y) {
            a = Conv(x, first)
            b = Pad(a, pads)
            c = Resize <mode = "linear"> (b, , , sizes)
            y = Conv(c, last)
        }""",
        {"first": floats(32, 3, 1, 1), "last": floats(4, 32, 1, 1)},
    )
    for before, after, size in [
        ([0, 0, 3, 0], [0, 0, 0, 2], [21, 23]),
        ([0, 0, 0, 2], [0, 0, 3, 0], [21, 23]),
        ([0, 0, 5, 2], [0, 0, 1, 3], [19, 30]),
        ([0, 1, 5, 2], [0, -1, 1, 3], [19, 30]),
    ]:
        step(x=floats(1, 3, 7, 9), pads=before + after, sizes=[1, 32, *size])


def test_planning_goes_on_after_a_branch_that_counts(serve):
    step = serve(
        """(float[n] x) => (float[1, 1] y) {
            sum = ReduceSum(x)
            flag = Greater(sum, nothing)
            kept = If(flag) <
                then_branch = a () => (float[1, ?] r) {
                    at = NonZero(x)
                    r = Gather(x, at)
                },
                else_branch = b () => (float[1, ?] r) { r = Unsqueeze(x, zero) }>
            column = Transpose(kept)
            wide = MatMul(column, up)
            y = ReduceMax(wide)
        }""",
        {"nothing": np.float32(0), "zero": [0], "up": floats(1, 512)},
    )
    for x in [abs(floats(300)), -abs(floats(200)), np.maximum(floats(400), 0)]:
        assert step(x=x).unplanned_bytes <= 24 * x.size + 256


POSITIVES = """(float[n] x) => (float[?] y) {
    positive = Greater(x, nothing)
    at = NonZero(positive)
    kept = Gather(x, at)
    column = Transpose(kept)
    wide = MatMul(column, up)
    bent = Tanh(wide)
    narrow = MatMul(bent, down)
    y = Reshape(narrow, flat)
}"""
POSITIVES_WEIGHTS = {
    "nothing": np.float32(0),
    "up": floats(1, 512),
    "down": floats(512, 1, scale=0.02),
    "flat": [-1],
}


def test_what_follows_a_count_is_planned(serve):
    step = serve(POSITIVES, POSITIVES_WEIGHTS)
    for x in [floats(300), floats(40), -np.ones(9, np.float32), floats(1000), floats(300)]:
        assert step(x=x).unplanned_bytes <= 16 * x.size + 256


def test_a_limit_counts_the_stages_and_not_the_graph_before_it_is_parted(serve):
    text = """(float[n, 16] x, bool[n] keep, int64[n] ids) => (float[?, 16] y) {
        kept = Compress <axis = 0> (x, keep)
        rows = Gather(table, ids)
        y = Add(kept, rows)
    }"""
    weights = {"table": floats(50, 16)}
    feeds = {"x": floats(4000, 16), "keep": np.ones(4000, bool), "ids": np.arange(4000) % 50}
    least = serve(text, weights, prefer="memory")(**feeds)
    limit = least.arena_bytes + least.unplanned_bytes
    assert limit < feeds["x"].nbytes / 2
    assert serve(text, weights, memory_limit=limit)(**feeds).arena_bytes <= limit


def test_the_commands_see_every_stage_as_one_step(serve, build, tmp_path):
    serve(POSITIVES, POSITIVES_WEIGHTS)

    def command(*words):
        done = subprocess.run([build / "aliquot", *words], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)

    model = ["model.onnx", "--dim=n=8000", "--json"]
    explained = command("explain", *model)
    places = {tensor["name"]: tensor["place"] for tensor in explained["tensors"]}
    assert (places["at"], places["kept"], places["y"]) == ("heap", "arena", "output")
    assert explained["cuts"]
    assert command("check", *model)["unplanned_nodes"] == 0
    command("run", *model, "--repeat=3", "--trace=steps.trace")
    summary = command("trace", "summary", "steps.trace", "--json")
    assert (summary["steps"], summary["end_bytes"]) == (3, 0)
    assert 0 < summary["held_at_peak"]["live_heap_bytes"] <= explained["unplanned_bytes"]
