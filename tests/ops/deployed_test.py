"""The ops of deployed models against ONNX Runtime: narrow weights, recurrences, and lowered ops.

Each graph has many outputs, so that few processes cover many cases."""

import itertools
import json
import os
import subprocess
from collections import Counter

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from targets import LEAST_TARGET

SHARING_OFF = ["--no-alias", "--no-forward", "--no-plan"]
ORT = {"domain": "com.microsoft"}


class Graph:
    """`graph.Relu(graph.feed(array))` adds a node. An array that is not fed is a constant."""

    def __init__(self, folder):
        self.folder = folder
        self.random = np.random.default_rng(0)
        self.nodes, self.constants, self.feeds = [], [], {}
        self.numbers = itertools.count()

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{op}{next(self.numbers)}" for _ in range(outputs)]
            inputs = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            self.nodes.append(helper.make_node(op, inputs, names, names[0], **attributes))
            return names[0] if outputs == 1 else names

        return add

    def constant(self, value):
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def feed(self, value):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = np.asarray(value)
        return name

    def normal(self, *shape, scale=1.0, dtype=np.float32):
        return (scale * self.random.standard_normal(shape)).astype(dtype)

    def codes(self, *shape, dtype=np.int8):
        limits = np.iinfo(dtype)
        return self.random.integers(limits.min, limits.max, shape, dtype, endpoint=True)

    def save(self, outputs, free=False):
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim if free else x.shape
            )
            for name, x in self.feeds.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "graph", inputs, results, self.constants)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
        (self.folder / "model.onnx").write_bytes(model)
        for name, x in self.feeds.items():
            np.save(self.folder / f"{name}.npy", x)
        return model

    def command(self, verb, *flags, **environment):
        feeds = [f"--input={name}={name}.npy" for name in self.feeds]
        return subprocess.run(
            [os.environ["ALIQUOT_COMMAND"], verb, "model.onnx", *feeds, *flags],
            cwd=self.folder,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )

    def explain(self, count, *flags, **environment):
        done = self.command("explain", "--json", "--output-dir=.", *flags, **environment)
        assert done.returncode == 0, done.stderr
        report = json.loads(done.stdout)
        report["y"] = [np.load(self.folder / f"output_{k}.npy") for k in range(count)]
        report["ops"] = Counter(tensor["op"] for tensor in report["tensors"])
        return report

    def check(self, outputs, expected=None, tolerance=1e-4):
        """Compares each way to run the graph with ONNX Runtime. Codes may differ by one."""
        model = self.save(outputs)
        if expected is None:
            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.log_severity_level = 3
            expected = onnxruntime.InferenceSession(model, options).run(None, self.feeds)
        report = self.explain(len(outputs))
        other = self.explain(len(outputs), "--threads=2", ALIQUOT_MAX_TARGET=LEAST_TARGET)
        apart = self.explain(len(outputs), *SHARING_OFF)
        for k, (name, want) in enumerate(zip(outputs, expected, strict=True)):
            assert report["y"][k].tobytes() == apart["y"][k].tobytes(), name
            slack = tolerance * np.abs(want).max() if want.dtype.kind == "f" else want.itemsize == 1
            for got in report["y"][k], other["y"][k]:
                assert (got.dtype, got.shape) == (want.dtype, want.shape), name
                np.testing.assert_allclose(got.astype(float), want, 0, float(slack), err_msg=name)
        return report


@pytest.fixture
def graph(tmp_path):
    return Graph(tmp_path)


def stored_bytes(graph):
    return sum(len(each.raw_data) for each in graph.constants)


def test_integer_products_are_exact_at_the_extremes(graph):
    outputs, expected = [], []
    for rows, kind, weight_kind in [
        (1, np.uint8, np.int8),
        (37, np.int8, np.uint8),
        (300, np.uint8, np.uint8),
    ]:
        a, b = graph.codes(rows, 131, dtype=kind), graph.codes(131, 70, dtype=weight_kind)
        a[0], b[:, 0], b[:, 1] = np.iinfo(kind).max, np.iinfo(b.dtype).max, np.iinfo(b.dtype).min
        zero, zeros = kind(3), graph.codes(70, dtype=weight_kind)
        outputs += [graph.MatMulInteger(graph.feed(a), w, zero, zeros) for w in (b, graph.feed(b))]
        expected += 2 * [(a.astype(np.int32) - 3) @ (b.astype(np.int32) - zeros)]
    assert graph.check(outputs, expected)["ops"]["_IntegerProduct"] == 3


def test_dynamic_quantization_takes_its_scale_and_bias_into_the_product(graph):
    codes, scale, zero = graph.DynamicQuantizeLinear(graph.feed(graph.normal(2, 9, 96)), outputs=3)
    sums = graph.MatMulInteger(codes, graph.codes(96, 40) // 2, zero, np.int8(0))
    y = graph.Mul(graph.Cast(sums, to=1), graph.Mul(scale, graph.normal(40)))
    y = graph.Add(graph.normal(40), y)
    codes, scale, zero = graph.DynamicQuantizeLinear(
        graph.feed(graph.normal(2, 5, 9, 8)), outputs=3
    )
    weights = graph.codes(6, 5, 3, 3, dtype=np.uint8)
    sums = graph.ConvInteger(codes, weights, zero, np.uint8(120), pads=[1, 0, 2, 1])
    image = graph.Mul(graph.Cast(sums, to=1), graph.Mul(scale, np.float32(0.1)))
    ops = graph.check([y, graph.Add(image, graph.normal(1, 6, 1, 1))])["ops"]
    assert (ops["_IntegerProduct"], ops["Cast"], ops["Add"]) == (2, 0, 0)


@pytest.mark.parametrize("kind", [np.int8, np.uint8])
def test_quantized_images_stay_channels_last_between_convolutions(graph, kind):
    scale, zero = np.float32(1 / 16), kind(5 if kind is np.int8 else 130)

    def rounded(x):
        return graph.DequantizeLinear(graph.QuantizeLinear(x, scale, zero), scale, zero)

    def conv(x, *shape, **attributes):
        scales = np.float32(2.0) ** -graph.random.integers(9, 12, shape[0]).astype(np.float32)
        w = graph.DequantizeLinear(graph.codes(*shape), scales, np.zeros(shape[0], np.int8), axis=0)
        return graph.Conv(x, w, np.round(graph.normal(shape[0]) * 8) / 8, **attributes)

    x = rounded(graph.feed(graph.normal(2, 3, 13, 11)))
    x = rounded(graph.Relu(conv(x, 20, 3, 3, 3, strides=[2, 1], pads=[1, 1, 0, 2])))
    y = rounded(conv(x, 20, 1, 3, 3, group=20, dilations=[1, 2], pads=[1, 2, 1, 2]))
    y = rounded(graph.Add(x, rounded(conv(y, 20, 20, 1, 1))))
    ops = graph.check([graph.QuantizeLinear(conv(y, 7, 20, 2, 2), scale, zero)])["ops"]
    assert (ops["_IntegerProduct"], ops["_QuantizedAdd"], ops["Transpose"]) == (4, 1, 2)


def test_qlinear_ops(graph):
    scale, zero = np.float32(0.05), np.uint8(120)
    x = graph.feed(graph.codes(1, 8, 7, 6, dtype=np.uint8)), scale, zero
    row = graph.feed(graph.codes(3, 50, dtype=np.uint8)), scale, zero

    def weights(*shape):
        return graph.codes(*shape) // 2, np.float32(0.004), np.int8(0)

    bias = graph.random.integers(-999, 999, 6, np.int32)
    graph.check(
        [
            graph.QLinearConv(*x, *weights(6, 8, 3, 3), scale, zero, bias),
            graph.QLinearConv(*x, *weights(6, 4, 1, 1), scale, zero, bias, group=2),
            graph.QLinearMatMul(*row, *weights(50, 6), scale, zero),
            graph.QGemm(*row, *weights(6, 50), bias, scale, zero, transB=1, **ORT),
            graph.QLinearAdd(*x, *x, scale * 2, zero, **ORT),
            graph.QLinearMul(*x, *x, scale * 4, zero, **ORT),
            graph.QLinearSigmoid(*x, scale / 8, zero, **ORT),
            graph.QLinearGlobalAveragePool(*x, scale, zero, **ORT),
            graph.QLinearConcat(scale * 2, zero, *x, *x, axis=1, **ORT),
        ]
    )


def test_blocks_of_four_and_eight_bits(graph):
    outputs = []
    for rows, k, n, bits, block, zeros in [
        (1, 96, 70, 4, 32, None),
        (2, 301, 64, 4, 16, np.uint8),
        (7, 600, 130, 4, 128, np.uint8),
        (200, 50, 9, 4, 64, np.float32),
        (1, 70, 33, 8, 32, np.uint8),
        (5, 256, 65, 8, 256, None),
    ]:
        blocks = -(-k // block)
        inputs = [
            graph.codes(n, blocks, block * bits // 8, dtype=np.uint8),
            graph.normal(n, blocks),
        ]
        if zeros is np.uint8:
            inputs.append(graph.codes(n, -(-blocks * bits // 8), dtype=np.uint8))
        elif zeros is np.float32:
            inputs.append(graph.normal(n, blocks) + 8)
        x = graph.feed(graph.normal(1, rows, k))
        outputs.append(graph.MatMulNBits(x, *inputs, K=k, N=n, bits=bits, block_size=block, **ORT))
    graph.check(outputs)


def narrow_weights(graph, form, *shape, axis=0):
    if form == "float16":
        return graph.Cast(graph.normal(*shape, dtype=np.float16), to=1)
    if form == "bfloat16":
        kind = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
        return graph.Cast(graph.normal(*shape, dtype=kind), to=1)
    if form == "per tensor":
        return graph.DequantizeLinear(
            graph.codes(*shape, dtype=np.uint8), np.float32(0.1), np.uint8(99)
        )
    return graph.DequantizeLinear(graph.codes(*shape), graph.normal(shape[axis]), axis=axis)


@pytest.mark.parametrize("form", ["float16", "bfloat16", "per tensor", "per channel"])
def test_weights_keep_their_width(graph, form):
    image, rows = graph.feed(graph.normal(1, 256, 4, 5)), graph.feed(graph.normal(9, 512))
    ids = graph.feed([[3, 999, 0]])
    report = graph.check(
        [
            graph.Conv(image, narrow_weights(graph, form, 320, 256, 3, 3), graph.normal(320)),
            graph.Conv(image, narrow_weights(graph, form, 256, 1, 3, 3), group=256),
            graph.MatMul(rows, narrow_weights(graph, form, 512, 640, axis=1)),
            graph.Gemm(rows, narrow_weights(graph, form, 640, 512), graph.normal(640), transB=1),
            graph.Gather(narrow_weights(graph, form, 1000, 256), ids),
            graph.Mul(rows, narrow_weights(graph, form, 9, 512)),
        ]
    )
    assert report["weight_bytes"] < 1.1 * stored_bytes(graph)
    assert report["arena_bytes"] < 4 * 320 * 256 * 9  # No weight is widened whole.


def test_the_cache_folder_keeps_their_width_too(graph):
    rows = graph.feed(graph.normal(3, 512))
    nibbles = graph.codes(256, 16, 16, dtype=np.uint8), graph.normal(256, 16)
    graph.save(
        [
            graph.MatMul(rows, narrow_weights(graph, "float16", 512, 256)),
            graph.MatMulNBits(rows, *nibbles, K=512, N=256, block_size=32, **ORT),
            graph.MatMulInteger(graph.feed(graph.codes(3, 512)), graph.codes(512, 256) // 2),
            graph.Conv(
                graph.feed(graph.normal(1, 64, 9)), narrow_weights(graph, "per channel", 256, 64, 5)
            ),
        ]
    )
    plain, _, mapped = (graph.explain(4, *flags) for flags in ([], *2 * [["--cache-dir=cache"]]))
    assert mapped["weight_bytes"] == 0
    assert sum(f.stat().st_size for f in graph.folder.glob("cache/*")) < 1.1 * stored_bytes(graph)
    assert [y.tobytes() for y in plain["y"]] == [y.tobytes() for y in mapped["y"]]


def branch(graph, build):
    """A graph of the nodes that `build` adds."""
    first = len(graph.nodes)
    outputs = [helper.make_empty_tensor_value_info(name) for name in build()]
    body = helper.make_graph(graph.nodes[first:], "branch", [], outputs)
    del graph.nodes[first:]
    return body


@pytest.mark.parametrize("taken", [True, False])
def test_branches_share_narrow_weights(graph, taken):
    x, halves = graph.feed(graph.normal(2, 256)), graph.feed(graph.normal(2, 256, dtype=np.float16))
    flags = graph.feed([True, False])
    codes = graph.constant(graph.codes(256, 256) // 2)
    table = graph.constant(graph.normal(256, 256, dtype=np.float16))

    def products(activate):
        quantized, _, zero = graph.DynamicQuantizeLinear(activate(x), outputs=3)
        y = graph.MatMul(activate(halves), table)
        return [graph.MatMulInteger(quantized, codes, zero), y, graph.And(flags, [True, True])]

    yes, no = (branch(graph, lambda op=op: products(op)) for op in (graph.Relu, graph.Neg))
    sums, y, both = graph.If(graph.feed(taken), outputs=3, then_branch=yes, else_branch=no)
    report = graph.check([sums, graph.Tanh(graph.Mul(y, np.float16(0.01))), both], tolerance=2e-3)
    assert report["weight_bytes"] < 1.1 * stored_bytes(graph)


def test_a_float16_model_computes_in_float32(graph):
    x = graph.normal(5, 64, dtype=np.float16)
    w, past = graph.normal(64, 48, dtype=np.float16), graph.normal(2, 48, dtype=np.float16)
    y = graph.Softmax(graph.Mul(graph.MatMul(graph.feed(x), w), np.float16(0.125)))
    present = graph.Concat(graph.feed(past), y, axis=0)
    ops = graph.check([present, graph.Cast(y, to=1), graph.ArgMax(y)], tolerance=2e-3)["ops"]
    assert ops["_Linear"] == 1


def test_recurrences(graph):
    x, lengths = graph.feed(graph.normal(6, 3, 10)), graph.feed(np.int32([6, 2, 4]))
    outputs = []
    for op, gates, attributes in [
        ("RNN", 1, {"activations": ["Relu", "Tanh"]}),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1, "clip": 0.8}),
        ("LSTM", 4, {}),
        ("LSTM", 4, {"input_forget": 1}),
    ]:
        shapes = [(2, gates * 23, 10), (2, gates * 23, 23), (2, 2 * gates * 23)]
        inputs = [x, *(graph.normal(*shape, scale=0.3) for shape in shapes), lengths]
        inputs.append(graph.feed(graph.normal(2, 3, 23)))
        if op == "LSTM":
            inputs += [graph.normal(2, 3, 23), graph.normal(2, 69)]
        count = 3 if op == "LSTM" else 2
        add = getattr(graph, op)
        outputs += add(
            *inputs, outputs=count, hidden_size=23, direction="bidirectional", **attributes
        )
    graph.check(outputs)


def test_a_quantized_lstm(graph):
    scales = np.full((1, 64), 0.004, np.float32), np.zeros((1, 64), np.int8)
    weights = graph.codes(1, 40, 64) // 2, graph.codes(1, 16, 64) // 2, graph.normal(1, 128)
    inputs = graph.feed(graph.normal(5, 2, 40)), *weights, "", "", "", "", *scales, *scales
    graph.check(
        graph.DynamicQuantizeLSTM(*inputs, outputs=3, hidden_size=16, **ORT), tolerance=5e-3
    )


def test_onnx_runtimes_transformer_ops(graph):
    flags = graph.feed(np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]))
    ids, types = (
        graph.feed(np.int32([[4, 1, 0, 8, 2]] * 2)),
        graph.feed(np.int32([[0, 0, 1, 1, 1]] * 2)),
    )
    tables = graph.normal(9, 16), graph.normal(7, 16), graph.normal(2, 16)
    row = graph.normal(16)
    x, lengths = graph.EmbedLayerNormalization(
        ids, types, *tables, row, -row, flags, outputs=2, **ORT
    )
    packed = graph.normal(16, 48, scale=0.3), graph.normal(48)
    past = graph.feed(graph.normal(2, 2, 2, 3, 8))
    y = graph.Attention(x, *packed, lengths, num_heads=2, **ORT)
    angles = graph.normal(9, 4), graph.normal(9, 4)
    graph.check(
        [
            y,
            graph.Attention(x, *packed, flags, num_heads=4, **ORT),
            *graph.Attention(x, *packed, "", past, outputs=2, num_heads=2, unidirectional=1, **ORT),
            graph.MultiHeadAttention(x, y, x, packed[1], flags, num_heads=2, **ORT),
            graph.SkipLayerNormalization(x, y, row, -row, row, **ORT),
            graph.SkipSimplifiedLayerNormalization(x, y, row, **ORT),
            graph.SimplifiedLayerNormalization(x, row),
            graph.RotaryEmbedding(x, graph.feed([2]), *angles, **ORT),
            graph.BiasGelu(x, row, **ORT),
            graph.FastGelu(x, row, **ORT),
            graph.QuickGelu(x, **ORT),
            graph.FusedMatMul(x, y, transA=1, alpha=0.5, **ORT),
        ]
    )


def test_einsum_signals_and_selections(graph):
    a, b = graph.feed(graph.normal(2, 3, 4, 5)), graph.feed(graph.normal(2, 3, 6, 5))
    signal = graph.feed(graph.normal(2, 90, 1))
    graph.check(
        [
            graph.Einsum(a, b, equation="...qd,...kd->...kq"),
            graph.Einsum(a, b, graph.normal(6, 6), equation="bhqd,bhkd,kk->qb"),
            graph.Einsum(a, graph.normal(5, 3, 7), equation="bhqd,dhe"),
            graph.STFT(signal, 7, graph.normal(20), 20),
            graph.RandomNormalLike(a, seed=3.0, scale=2.0),
            graph.RandomUniform(shape=[3, 4], seed=5.0, low=-1.0),
            graph.NonZero(graph.Relu(a)),
            graph.ReverseSequence(a, graph.feed([3, 1]), batch_axis=0, time_axis=1),
            graph.GlobalLpPool(a, p=3),
            *graph.TopK(graph.Round(a), [2], axis=2, outputs=2),
            graph.GroupNormalization(
                graph.feed(graph.normal(2, 6, 5)), *graph.normal(2, 6), num_groups=3
            ),
            graph.OneHot(graph.feed([[1, -1], [0, 7]]), 3, np.float32([2, 5]), axis=1),
            graph.GridSample(a, graph.normal(2, 7, 3, 2), padding_mode="reflection"),
        ]
    )


def test_convolutions_along_one_axis(graph):
    x = graph.feed(graph.normal(2, 66, 201))
    outputs = []
    for channels, taps, attributes in [
        (300, 5, {"pads": [2, 9]}),
        (6, 4, {"strides": [3], "dilations": [2], "pads": [1, 0], "group": 3}),
        (66, 3, {"group": 66, "strides": [2], "pads": [1, 1]}),
        (45, 16, {"strides": [8], "auto_pad": "SAME_UPPER"}),
    ]:
        groups = attributes.get("group", 1)
        bias = graph.normal(channels) if taps > 3 else ""
        outputs += [
            graph.Conv(x, graph.normal(channels, 66 // groups, taps), bias, **attributes),
            graph.ConvTranspose(x, graph.normal(66, channels // groups, taps), bias, **attributes),
        ]
    graph.check(outputs)


def test_sines_of_any_angle(graph):
    angles = graph.normal(7, 301) * np.logspace(-3, 9, 7, dtype=np.float32)[:, None]
    x, exact = graph.feed(angles.T.copy()), angles.T.astype(float)
    expected = [function(exact).astype(np.float32) for function in (np.sin, np.cos)]
    graph.check([graph.Sin(x), graph.Cos(x)], expected, tolerance=1e-6)


def test_an_exported_phase_is_that_of_atan2(graph):
    frames = np.float32([[-0.3] * 6, [0.0] * 6, [1, -2, 0.5, -3, 0, 1]])
    spectrum = graph.STFT(graph.feed(frames.reshape(1, -1, 1)), 6, "", 6)
    real, imaginary = (graph.Gather(spectrum, part, axis=3) for part in (0, 1))
    zero, pi = np.float32(0), np.float32(np.pi)
    turn = graph.Where(graph.Greater(imaginary, zero), pi, -pi)
    slope = graph.Atan(graph.Div(imaginary, real))
    graph.save([graph.Add(slope, graph.Where(graph.Less(real, zero), turn, zero))])
    phase = graph.explain(1)["y"][0][0]
    assert np.isfinite(phase).all()
    assert phase[0, 0] == pytest.approx(np.pi)
    np.testing.assert_allclose(phase[2, :3], np.angle(np.fft.rfft(frames[2]))[:3], atol=1e-6)


@pytest.mark.parametrize(
    "op, dtype, weights",
    [("Conv", np.float64, [(2, 3, 1, 1)]), ("Softmax", np.int32, []), ("Sqrt", np.uint8, [])],
)
@pytest.mark.parametrize("nested", [False, True])
def test_a_type_is_refused_at_load(graph, op, dtype, weights, nested):
    x = graph.Identity(graph.feed(np.ones((1, 3, 4, 4), dtype)))

    def build():
        return [getattr(graph, op)(x, *(np.ones(shape, dtype) for shape in weights))]

    if nested:
        bodies = {"then_branch": branch(graph, build), "else_branch": branch(graph, build)}
    graph.save([graph.If(graph.feed(True), **bodies)] if nested else build(), free=True)
    graph.feeds.clear()  # So the refusal cannot come from a step.
    done = graph.command("run")
    assert done.returncode == 2
    assert f"({op}): the type {np.dtype(dtype).name} is not supported" in done.stderr


@pytest.mark.parametrize(
    "op, domain, dtype, reason",
    [
        ("Binarizer", "ai.onnx.ml", np.float32, "the domain ai.onnx.ml is not supported"),
        ("Conv", "com.microsoft.nchwc", np.float32, "ONNX Runtime's ops for one machine"),
        ("SequenceConstruct", "", np.float32, "sequences and optionals are not supported"),
        ("StringNormalizer", "", object, "strings are not supported"),
    ],
)
def test_a_refusal_says_what_stays_out_and_names_no_op_that_runs(graph, op, domain, dtype, reason):
    x = getattr(graph, op)(
        np.array(["a"], object) if dtype is object else np.ones(1, dtype), domain=domain
    )
    graph.save([graph.Mish(graph.Gemm(x, x))])
    done = graph.command("run")
    assert done.returncode == 2
    assert f"unsupported ops: {'.'.join(filter(None, [domain, op]))}; {reason}" in done.stderr
