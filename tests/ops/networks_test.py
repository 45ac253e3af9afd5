"""Small networks that take each path through packing, layouts, fusion and cuts, against ONNX
Runtime. Each also has to give the same bits with sharing off."""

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


class Net:
    """Builds a graph with the input `x`: `net.Relu("x")` adds a node and gives its output."""

    def __init__(self, folder, shape):
        self.folder = folder
        self.random = np.random.default_rng(0)
        self.x = self.random.standard_normal(shape).astype(np.float32)
        self.nodes, self.constants = [], []

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{op}{len(self.nodes)}_{i}" for i in range(outputs)]
            inputs = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            self.nodes.append(helper.make_node(op, inputs, names, names[0], **attributes))
            return names[0] if outputs == 1 else names

        return add

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape):
        return self.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))

    def conv(self, x, inputs, outputs, size=1, group=1, **attributes):
        attributes.setdefault("pads", [size // 2] * 4)
        weights = self.weights(outputs, inputs // group, size, size)
        return self.Conv(x, weights, self.weights(outputs), group=group, **attributes)

    def norm(self, x, channels):
        parameters = [self.weights(channels) for _ in range(3)]
        return self.BatchNormalization(x, *parameters, np.exp(self.weights(channels)))

    def linear(self, x, inputs, outputs):
        return self.Add(self.MatMul(x, self.weights(outputs, inputs).T), self.weights(outputs))

    def command(self, verb, *flags, **environment):
        done = subprocess.run(
            [os.environ["ALIQUOT_COMMAND"], verb, "model.onnx", "--input=x=x.npy", *flags],
            cwd=self.folder,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )
        return done

    def explain(self, *flags, **environment):
        flags = ["--json", "--repeat=2", "--output-dir=.", *flags]
        done = self.command("explain", *flags, **environment)
        assert done.returncode == 0, done.stderr
        report = json.loads(done.stdout)
        report["y"] = np.load(self.folder / "output_0.npy")
        report["ops"] = Counter(tensor["op"] for tensor in report["tensors"])
        np.testing.assert_allclose(report["y"], self.y, rtol=0, atol=1e-4 * np.abs(self.y).max())
        return report

    def save(self, output):
        """Saves the model and its input, and keeps ONNX Runtime's output."""
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, self.x.shape)
        y = helper.make_tensor_value_info(output, TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "net", [x], [y], self.constants)
        opsets = [helper.make_opsetid("", 18)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
        (self.folder / "model.onnx").write_bytes(model)
        np.save(self.folder / "x.npy", self.x)
        (self.y,) = onnxruntime.InferenceSession(model).run(None, {"x": self.x})

    def check(self, output, *flags):
        """Saves the model, compares every way to run it, and gives the report for `flags`."""
        self.save(output)
        self.explain("--prefer=memory", "--threads=2")
        self.explain("--prefer=memory", ALIQUOT_MAX_TARGET=LEAST_TARGET)
        report = self.explain(*flags)
        np.testing.assert_array_equal(report["y"], self.explain(*flags, *SHARING_OFF)["y"])
        assert report["unplanned_bytes"] == 0
        return report


@pytest.mark.parametrize(
    "inputs, outputs, size, attributes",
    [
        (3, 20, 3, {"strides": [2, 2]}),
        (1, 5, 1, {}),
        (20, 37, 3, {"dilations": [2, 1], "pads": [0, 1, 2, 3]}),
        (20, 37, 1, {"strides": [2, 3]}),
        (20, 37, 1, {"pads": [2, 2, 2, 2]}),
        (24, 24, 5, {"group": 24, "strides": [2, 2]}),
        (32, 64, 3, {"group": 2}),
        (12, 24, 3, {"group": 12}),
        (20, 8, 4, {"pads": None, "auto_pad": "SAME_LOWER", "strides": [2, 2]}),
    ],
)
def test_convolutions(tmp_path, inputs, outputs, size, attributes):
    net = Net(tmp_path, (2, inputs, 11, 13))
    net.check(net.Relu(net.conv("x", inputs, outputs, size, **attributes)))


@pytest.mark.parametrize("size, blocked", [(2, True), (3, False)])
def test_transposed_convolutions(tmp_path, size, blocked):
    net = Net(tmp_path, (1, 20, 5, 7))
    y = net.ConvTranspose("x", net.weights(20, 35, size, size), net.weights(35), strides=[2, 2])
    assert ("_PixelShuffle" in net.check(y)["ops"]) == blocked


def test_a_frozen_batch_norm_is_folded_into_its_convolution(tmp_path):
    net = Net(tmp_path, (1, 20, 9, 7))
    scaled = net.Mul(net.conv("x", 20, 37, 3), net.weights(1, 37, 1, 1))
    ops = net.check(net.Relu(net.Add(net.weights(37, 1, 1), scaled)))["ops"]
    assert ops["_Conv"] == 1 and not ops.keys() & {"Mul", "Add", "Relu"}


def test_scalars_after_a_convolution_do_not_keep_its_activation_apart(tmp_path):
    net = Net(tmp_path, (1, 20, 9, 7))
    x = net.Add(net.Mul([1.5], net.Conv("x", net.weights(24, 20, 1, 1))), 0.25)
    assert not net.check(net.HardSwish(x))["ops"].keys() & {"Mul", "Add", "HardSwish"}


def test_tensors_made_from_shapes_wait_until_they_are_needed(tmp_path):
    net = Net(tmp_path, (100, 100))
    zeros = [net.ConstantOfShape(net.Shape("x")) for _ in range(8)]
    x = "x"
    for each in zeros:
        x = net.Sub(each, net.Tanh(x))  # Depth first, they would all come first too.
    assert net.check(x)["arena_bytes"] <= 3 * net.x.nbytes


def test_padding_a_long_row_takes_no_table_of_it(tmp_path):
    net = Net(tmp_path, (100_000,))
    assert net.check(net.Pad("x", [3, 5], mode="reflect"))["arena_bytes"] < 1000


def test_images_stay_blocked_between_convolutions(tmp_path):
    net = Net(tmp_path, (1, 3, 19, 17))
    x = net.Clip(net.norm(net.conv("x", 3, 20, 3), 20), 0.0, 6.0)
    x = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
    x = net.AveragePool(x, kernel_shape=[3, 2], pads=[1, 1, 1, 0], count_include_pad=1)
    x = net.Resize(net.Tanh(net.norm(x, 20)), "", [1.0, 1.0, 2.0, 2.0])
    x = net.PRelu(net.Pad(x, [0, 0, 1, 2, 0, 0, 0, 1]), net.weights(20, 1, 1))
    x = net.Mul(x, net.Sigmoid(net.conv(net.GlobalAveragePool(x), 20, 20)))
    ops = net.check(net.ReduceMean(net.conv(x, 20, 9), [2, 3], keepdims=0))["ops"]
    assert (ops["_ToBlocked"], ops["_FromBlocked"], ops["Clip"], ops["Tanh"]) == (0, 1, 0, 0)


def test_the_padding_of_a_block_never_reaches_a_result(tmp_path):
    net = Net(tmp_path, (1, 3, 6, 6))
    x = net.conv("x", 3, 5)
    net.check(net.conv(net.Div(x, net.Exp(net.Log(net.Add(net.Abs(x), np.ones((5, 1, 1)))))), 5, 4))


def test_a_convolution_adds_into_its_residual(tmp_path):
    net = Net(tmp_path, (1, 3, 8, 8))
    x = net.conv("x", 3, 32)
    x = net.Relu(net.Add(net.conv(net.Relu(net.conv(x, 32, 16)), 16, 32, 3), x))
    report = net.check(net.Add(net.conv(x, 32, 32, 3), x))
    assert (report["ops"]["Add"], report["ops"]["Relu"], report["forwarded"]) == (0, 0, 1)


@pytest.mark.parametrize("half", [32, 29])
def test_concat_shuffle_and_split_are_one_pass(tmp_path, half):
    net = Net(tmp_path, (1, 3, 6, 5))
    x = net.Concat(net.conv("x", 3, half), net.conv("x", 3, half), axis=1)
    x = net.Transpose(net.Reshape(x, [1, 2, half, 6, 5]), perm=[0, 2, 1, 3, 4])
    a, b = net.Split(net.Reshape(x, [1, -1, 6, 5]), outputs=2, axis=1, num_outputs=2)
    report = net.check(net.Sub(net.conv(a, half, 8), net.conv(b, half, 8)))
    assert report["copied_bytes"] == 2 * half * 6 * 5 * 4


def dense_block(net):
    x = net.conv("x", 3, 32, 3)
    for channels in (32, 64, 96):
        x = net.Concat(x, net.conv(net.Relu(net.norm(x, channels)), channels, 32), axis=1)
    return net.Gemm(net.Flatten(net.GlobalAveragePool(x)), net.weights(10, 128), transB=1)


def test_a_batch_runs_by_samples_and_copies_nothing(tmp_path):
    one, five = (Net(tmp_path, (batch, 3, 40, 40)) for batch in (1, 5))
    single, batched = one.check(dense_block(one)), five.check(dense_block(five))
    assert single["copied_bytes"] == batched["copied_bytes"] == 0
    assert batched["arena_bytes"] <= 1.1 * single["arena_bytes"]


def test_samples_that_depend_on_one_another_are_not_cut_apart(tmp_path):
    net = Net(tmp_path, (4, 3, 40, 40))
    x = net.Softmax(net.conv("x", 3, 32), axis=0)
    x = net.Sub(x, net.ReduceMean(x, [0]))
    x = net.Slice(net.Transpose(net.conv(x, 32, 4), perm=[1, 0, 2, 3]), [-1], [-9], [0], [-1])
    net.check(net.conv(x, 4, 16, 3))


def test_a_memory_limit_takes_the_cuts_that_it_needs(tmp_path):
    net = Net(tmp_path, (1, 3, 16, 16))
    least = net.check(dense_block(net), "--prefer=memory")
    whole = net.explain()
    assert least["arena_bytes"] < 0.8 * whole["arena_bytes"]
    assert net.explain(f"--memory-limit={whole['arena_bytes']}")["cuts"] == []
    fitted = net.explain(f"--memory-limit={whole['arena_bytes'] - 1}")
    assert fitted["cuts"] and fitted["arena_bytes"] < whole["arena_bytes"]
    refused = net.command("run", "--memory-limit=1K")
    assert refused.returncode == 1
    assert f"needs at least {least['arena_bytes']} bytes" in refused.stderr


def test_a_cut_is_coarser_if_the_peak_moves_elsewhere(tmp_path):
    def pieces(later_channels):
        net = Net(tmp_path, (1, 3, 64, 64))
        x = net.MaxPool(net.conv("x", 3, 128), kernel_shape=[2, 2], strides=[2, 2])
        net.check(net.conv(net.conv(x, 128, later_channels), later_channels, 16))
        return net.explain("--threads=1")["ops"]["MaxPool"]

    assert pieces(256) < pieces(16)


def test_an_expansion_never_exists_whole(tmp_path):
    net = Net(tmp_path, (1, 3, 64, 64))
    x = net.conv("x", 3, 96)
    x = net.conv(net.Mul(x, net.Sigmoid(x)), 96, 96, 3, group=96, strides=[2, 2])
    report = net.check(net.conv(x, 96, 8))
    assert report["arena_bytes"] < 96 * 64 * 64 * 4 / 2
    assert report["ops"]["Sigmoid"] == report["copied_bytes"] == 0


def test_a_transformer_layer_is_fused_and_cut_by_heads_and_rows(tmp_path):
    rows, width, heads = 96, 40, 5
    net = Net(tmp_path, (1, rows, width))

    def by_heads(order):
        split = net.Reshape(net.linear("x", width, width), [1, rows, heads, -1])
        return net.Transpose(split, perm=order)

    scores = net.Mul(net.MatMul(by_heads([0, 2, 1, 3]), by_heads([0, 2, 3, 1])), 0.3)
    scores = net.Softmax(net.Add(scores, net.weights(1, 1, rows, rows)))
    x = net.Transpose(net.MatMul(scores, by_heads([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    x = net.Add(net.linear(net.Reshape(x, [1, rows, width]), width, width), "x")
    centred = net.Sub(x, net.ReduceMean(x, [-1]))
    deviation = net.Sqrt(net.Add(net.ReduceMean(net.Pow(centred, 2.0), [-1]), 1e-5))
    x = net.Add(net.Mul(net.Div(centred, deviation), net.weights(width)), net.weights(width))
    wide = net.linear(x, width, 400)
    gate = net.Add(net.Erf(net.Div(wide, np.sqrt(2))), 1.0)
    y = net.Add(net.linear(net.Mul(net.Mul(wide, gate), 0.5), 400, width), x)
    report = net.check(y, "--prefer=memory")
    assert report["ops"]["Erf"] == report["ops"]["Pow"] == report["copied_bytes"] == 0
    assert report["arena_bytes"] < rows * 400 * 4


@pytest.mark.parametrize("shape", [(7,), (3, 1, 7, 5), (2, 7, 5), (4, 7, 1)])
def test_products_broadcast(tmp_path, shape):
    net = Net(tmp_path, (1, 4, 6, 7) if shape[0] != 2 else (3, 1, 6, 7))
    net.check(net.MatMul("x", net.weights(*shape)))


@pytest.mark.parametrize("op", ["Exp", "Erf", "Tanh", "Sigmoid", "Elu", "Softplus", "HardSwish"])
def test_vector_functions_hold_over_a_wide_range(tmp_path, op):
    net = Net(tmp_path, (1003,))
    net.x *= np.logspace(-4, 1.3, 1003, dtype=np.float32)
    report = net.check(getattr(net, op)("x"))
    np.testing.assert_allclose(report["y"], net.y, rtol=2e-6, atol=4e-7)
