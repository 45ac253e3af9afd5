"""Kernels at their edges, against NumPy: special values, long sums, each opset's forms, and
processes that are short of threads, instructions or addresses."""

import json
import math
import os
import resource
import subprocess
from fractions import Fraction

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from targets import LEAST_TARGET, TARGETS

node = helper.make_node


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def ones(*shape):
    return np.ones(shape, np.float32)


class Command:
    """Runs graphs from `x` to the values whose names start with `y`."""

    def __init__(self, folder):
        self.folder = folder

    def save(self, nodes, x, opset=17, **constants):
        self.outputs = [name for each in nodes for name in each.output if name.startswith("y")]
        graph = helper.make_graph(
            nodes,
            "g",
            [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
            [helper.make_empty_tensor_value_info(name) for name in self.outputs],
            [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
        (self.folder / "m.onnx").write_bytes(model.SerializeToString())
        np.save(self.folder / "x.npy", x)
        return self

    def call(self, *words, verb="run", before=None, **environment):
        return subprocess.run(
            [os.environ["ALIQUOT_COMMAND"], verb, "m.onnx", "--input=x=x.npy", *words],
            cwd=self.folder,
            env=os.environ | environment,
            preexec_fn=before,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def run(self, *words, **environment):
        done = self.call("--output-dir=.", "--repeat=2", *words, **environment)
        assert done.returncode == 0, done.stderr
        arrays = [np.load(self.folder / f"output_{i}.npy") for i in range(len(self.outputs))]
        return arrays[0] if len(arrays) == 1 else arrays


@pytest.fixture
def command(tmp_path):
    return Command(tmp_path)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("op", ["Conv", "MatMul"])
@np.errstate(invalid="ignore")
def test_a_fused_activation_keeps_nan_and_infinity(command, op, threads, target):
    x, residual = normal(1, 32, 32, 32), normal(1, 32, 32, 32) * 2
    x[0, 1, 1, 1], x[0, 9, 9, 9], x[0, 31, 31, 31] = -np.inf, np.inf, np.nan
    residual[0, 4, 4, 4] = np.nan
    w = normal(32, 32)
    product = np.einsum("oc,nchw->nohw", w, x) if op == "Conv" else x @ w
    tails = [
        ("Relu", [], {}, lambda a: np.maximum(a, 0)),
        ("Clip", ["low", "high"], {}, lambda a: np.clip(a, -1, 6)),
        ("LeakyRelu", [], {"alpha": 0.0}, lambda a: np.where(a < 0, a * 0, a)),
        ("LeakyRelu", [], {"alpha": 0.5}, lambda a: np.where(a < 0, a / 2, a)),
    ]
    nodes, wants = [], []
    for i, (tail, bounds, attributes, reference) in enumerate(tails):
        nodes += [
            node(op, ["x", "w"], [f"a{i}"]),
            node(tail, [f"a{i}", *bounds], [f"y{i}"], **attributes),
            node(op, ["x", "w"], [f"b{i}"]),
            node("Add", [f"b{i}", "r"], [f"c{i}"]),
            node(tail, [f"c{i}", *bounds], [f"yy{i}"], **attributes),
        ]
        wants += [reference(product), reference(product + residual)]
    w = w[..., None, None] if op == "Conv" else w
    command.save(nodes, x, w=w, r=residual, low=np.float32(-1), high=np.float32(6))
    gots = command.run(f"--threads={threads}", ALIQUOT_MAX_TARGET=target)
    for got, want in zip(gots, wants, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.parametrize("target", TARGETS)
def test_padding_lanes_do_not_turn_infinity_into_nan(command, target):
    nodes = [
        node("Conv", ["x", "w"], ["a"]),
        node("Tanh", ["a"], ["b"]),
        node("Conv", ["b", "v"], ["y"]),
    ]
    command.save(nodes, np.float32([[[[-np.inf, 0]]]]), w=ones(5, 1, 1, 1), v=ones(1, 5, 1, 1))
    assert command.run(ALIQUOT_MAX_TARGET=target).ravel().tolist() == [-5, 0]


def test_max_pooling_keeps_nan_in_either_layout(command):
    x = ones(1, 1, 2, 10)
    x[0, 0, 0, 0] = x[0, 0, 0, 3] = x[0, 0, 1, 4] = x[0, 0, 1, 7] = np.nan
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    nodes = [
        node("MaxPool", ["x"], ["y"], **window),
        node("Conv", ["x", "w"], ["a"]),
        node("MaxPool", ["a"], ["yy"], **window),
    ]
    for got in command.save(nodes, x, w=ones(1, 1, 1, 1)).run():
        np.testing.assert_array_equal(got.ravel(), [np.nan] * 4 + [1])


@pytest.mark.parametrize("count", [2, 20])
def test_attention_neither_hides_nan_nor_spreads_it(command, count):
    """Head 0 has a NaN query, head 1 a NaN key that is masked out, and head 2 both a NaN query and
    a NaN value."""
    q, k, v = ones(1, 3, count, 4), ones(1, 3, 3, 4), ones(1, 3, 3, 4)
    q[0, [0, 2]] = k[0, 1, 0] = v[0, 2, 1, 0] = np.nan
    nodes = [
        node("Transpose", ["x"], ["t"], perm=[0, 1, 3, 2]),
        node("MatMul", ["q", "t"], ["s"]),
        node("Where", ["seen", "s", "low"], ["m"]),
        node("Softmax", ["m"], ["p"]),
        node("IsNaN", ["p"], ["n"]),
        node("Where", ["n", "zero", "p"], ["w"]),
        node("MatMul", ["w", "v"], ["y_guarded"]),
    ]
    numbers = {"seen": [False, True, True], "low": np.float32(-np.inf), "zero": np.float32(0)}
    got = command.save(nodes, k, q=q, v=v, **numbers).run()
    np.testing.assert_allclose(got[0, :, -1], [[0] * 4, [1] * 4, [np.nan, 0, 0, 0]], 1e-6)
    assert "_Attention" in command.call("--json", verb="explain").stdout
    op = node("Attention", ["q", "x", "v"], ["y"])
    assert np.isnan(command.save([op], k, 23, q=q, v=v).run()).all()


@pytest.mark.parametrize("op", ["Sin", "Cos", "Tanh", "Erf", "Sigmoid"])
def test_a_bounded_function_does_not_pass_one(command, op):
    x = np.linspace(-20, 20, 500_001, dtype=np.float32)
    assert abs(command.save([node(op, ["x"], ["y"])], x).run()).max() == 1


def test_long_sums_do_not_drift(command):
    x = np.full((1, 2, 1, 1 << 19), 1.1, np.float32)
    x[..., 0] = 2
    nodes = [
        node("Conv", ["x", "w"], ["a"]),
        node("GlobalAveragePool", ["a"], ["y_pool"]),
        node("Softmax", ["x"], ["y_softmax"]),
        node("LayerNormalization", ["x", "scale"], ["", "y_mean"]),
        node("CumSum", ["x", "last"], ["y_running"]),
        node("Transpose", ["x"], ["t"], perm=[0, 3, 2, 1]),
        node("ReduceMean", ["t"], ["y_rows"], axes=[1]),
        node("Softmax", ["t"], ["y_columns"], axis=1),
    ]
    command.save(nodes, x, w=ones(1, 2, 1, 1) / 2, scale=ones(x.shape[3]), last=np.int64(3))
    row = x[0, 0, 0].astype(float)
    share = np.exp(row[-1]) / np.exp(row).sum()
    got = [output.flat[-1] for output in command.run()]
    np.testing.assert_allclose(
        got, [row.mean(), share, row.mean(), row.sum(), row.mean(), share], 3e-5
    )


def test_a_wide_antialiasing_filter_does_not_drift(command):
    resize = node("Resize", ["x", "", "", "size"], ["y"], mode="linear", antialias=1)
    got = command.save(
        [resize], ones(768, 768, 2) * np.float32([1.1, 2.3]), 18, size=[1, 1, 2]
    ).run()
    np.testing.assert_allclose(got.ravel(), [1.1, 2.3], 3e-5)


@pytest.mark.parametrize("mode", ["align_corners", "tf_crop_and_resize"])
def test_a_fractional_scale_still_reaches_the_last_corner(command, mode):
    resize = node(
        "Resize", ["x", "roi", "s"], ["y"], mode="linear", coordinate_transformation_mode=mode
    )
    command.save([resize], np.arange(7, dtype="f4"), roi=np.float32([0, 1]), s=np.float32([0.5]))
    assert command.run().tolist() == [0, 3, 6]


CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
IMAGE = np.arange(16, dtype=np.float32).reshape(1, 2, 2, 4)
# The op, its opset, its inputs, its attributes and its output.
FORMS = [
    ("Gemm", 29, [CUBE, ones(4, 5)], {}, CUBE @ ones(4, 5)),
    ("Gemm", 29, [CUBE, ones(3, 2), ones(2)], {"transA": 1}, CUBE.swapaxes(1, 2) @ ones(3, 2) + 1),
    ("Gemm", 29, [ones(3), ones(3, 2)], {"transA": 1}, ones(2) * 3),
    ("Gemm", 13, [np.int64([[2, 4]]), np.int64([[3], [5]])], {"alpha": 0.5}, np.int64([[13]])),
    (
        "Gemm",
        13,
        [np.int32([[1]]), np.int32([[3]]), np.int32([1])],
        {"alpha": 0.5, "beta": 0.5},
        np.int32([[2]]),
    ),
    (
        "ScatterND",
        29,
        [ones(3), np.int32([[1], [-2]]), np.float32([3, 5])],
        {"reduction": "mean"},
        np.float32([1, 3, 1]),
    ),
    (
        "ScatterND",
        29,
        [np.int64([-2, 2**62]), [[0], [1]], [-1, 2**62]],
        {"reduction": "mean"},
        np.int64([-2, 2**62]),
    ),
    (
        "ScatterND",
        29,
        [ones(2), np.zeros((2, 0), "i8"), ones(2, 2)],
        {"reduction": "add"},
        ones(2) * 3,
    ),
    (
        "SpaceToDepth",
        28,
        [IMAGE],
        {"blocksize": 2, "mode": "CRD"},
        IMAGE.reshape(2, 2, 2, 2).transpose(0, 1, 3, 2).reshape(1, 8, 1, 2),
    ),
    (
        "Range",
        27,
        [np.array(1, "f4"), np.float32(4), np.float32(1)],
        {"stash_type": 1},
        np.float32([1, 2, 3]),
    ),
    (
        "Mod",
        28,
        [np.float32([-4, 5, -1]), np.float32([2, -3, np.inf])],
        {},
        np.float32([0, -1, np.inf]),
    ),
    (
        "ConvTranspose",
        11,
        [np.float32([[[1, 2]]]), ones(1, 1, 2), np.float32([10])],
        {"dilations": [3], "output_padding": [2]},
        np.float32([[[11, 12, 10, 11, 12, 10, 10]]]),
    ),
    (
        "ConvTranspose",
        11,
        [np.float32([[[1, 2], [3, 4]]]), ones(2, 1, 1)],
        {"strides": [2], "output_shape": [6]},
        np.float32([[[4, 0, 6, 0, 0, 0]]]),
    ),
    ("PRelu", 16, [np.int32([2, -1]), np.int32([3])], {}, np.int32([2, -3])),
]


@pytest.mark.parametrize(("op", "opset", "inputs", "attributes", "want"), FORMS)
def test_each_form_of_an_op(command, op, opset, inputs, attributes, want):
    constants = {f"c{i}": array for i, array in enumerate(inputs[1:])}
    got = command.save(
        [node(op, ["x", *constants], ["y"], **attributes)], inputs[0], opset, **constants
    ).run()
    assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())


def test_an_old_attribute_takes_the_type_of_the_data_and_still_fuses(command):
    nodes = [
        node("Cast", ["x"], ["d"], to=11),
        node("Pad", ["d"], ["p"], pads=[0, 0, 0, 1] * 2, value=-3.0),
        node("Clip", ["p"], ["y"], min=-2.0),
        node("Conv", ["x", "w"], ["a"]),
        node("Clip", ["a"], ["yy"], max=0.5),
    ]
    doubles, floats = command.save(nodes, ones(1, 1, 1, 2), 9, w=ones(16, 1, 1, 1)).run()
    assert (doubles.dtype, doubles.ravel().tolist(), floats.max()) == ("f8", [-2, 1, 1, -2], 0.5)
    tensors = json.loads(command.call("--json", verb="explain").stdout)["tensors"]
    assert [tensor["op"] for tensor in tensors].count("Clip") == 1


@pytest.mark.parametrize("group", [1, 32])
def test_a_convolution_of_nothing_but_padding_gives_its_bias(command, group):
    w, b = normal(32, 32 // group, 2, 2), normal(32)
    conv = node("Conv", ["x", "w", "b"], ["y"], group=group, pads=[1] * 4)
    got = command.save([conv], np.zeros((2, 32, 0, 9), "f"), w=w, b=b).run()
    np.testing.assert_array_equal(got, np.broadcast_to(b[:, None, None], (2, 32, 1, 10)))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_row_alone_has_the_bits_that_it_has_among_others(command, threads):
    x, nodes, constants = normal(7, 301), [], {}
    widths = [64 * panels + rest for panels in (1, 2, 3, 4, 5, 6, 7, 20) for rest in (0, 5)]
    for n in widths:
        constants |= {f"w{n}": normal(301, n), f"b{n}": normal(n)}
        nodes += [node("Gemm", ["x", f"w{n}", f"b{n}"], [f"sum{n}"])]
        nodes += [node("Relu", [f"sum{n}"], [f"y{n}"])]
    alone, together = (
        command.save(nodes, rows, **constants).run(f"--threads={threads}") for rows in (x[:1], x)
    )
    for n, row, rows in zip(widths, alone, together, strict=True):
        want = np.maximum(x[:1] @ constants[f"w{n}"] + constants[f"b{n}"], 0)
        np.testing.assert_allclose(row, want, atol=1e-3)
        np.testing.assert_array_equal(row, rows[:1])


@pytest.mark.parametrize("tail", ["Relu", "LeakyRelu", "Identity"])
def test_a_fused_convolution_with_a_row_wholly_in_the_padding(command, tail):
    nodes = [
        node("Conv", ["x", "w"], ["c"], strides=[3, 2], pads=[2, 0, 0, 3]),
        node("Add", ["c", "r"], ["s"]),
        node(tail, ["s"], ["y"]),
    ]
    got = command.save(nodes, ones(1, 16, 3, 9), w=ones(20, 16, 2, 4), r=ones(1, 20, 2, 5)).run()
    assert (got == [[1] * 5, [129, 129, 129, 97, 33]]).all()


def test_operands_need_no_alignment_without_avx(command):
    nodes = [
        node("Slice", ["x", "begin", "end"], ["tail"]),
        node("Reshape", ["tail", "shape"], ["a"]),
        node("MatMul", ["a", "w"], ["b"]),
        node("Add", ["b", "a"], ["c"]),
        node("Reshape", ["c", "end"], ["d"]),
        node("Concat", ["one", "d"], ["y"], axis=0),
    ]
    x, w = normal(33 * 40 + 2), normal(40, 40)
    command.save(nodes, x, begin=[1], end=[-1], shape=[33, 40], w=w, one=ones(1))
    a = x[1:-1].reshape(33, 40)
    np.testing.assert_allclose(
        command.run(ALIQUOT_MAX_TARGET=LEAST_TARGET)[1:], (a @ w + a).ravel(), atol=1e-4
    )


def test_running_out_of_addresses_is_an_error_and_not_a_crash(command):
    nodes = [
        node("Conv", ["x", "w"], ["a"]),
        node("Conv", ["a", "w"], ["b"], group=4),
        node("ReduceMax", ["b"], ["y"]),
    ]
    command.save(nodes, ones(1, 3, 128, 128), w=ones(12, 3, 3, 3))

    def status(mib):
        return command.call(
            before=lambda: resource.setrlimit(resource.RLIMIT_AS, (mib << 20,) * 2)
        ).returncode

    # Code is generated last, so it is what runs short just below the least limit that is enough.
    low, high = 32, 544
    if status(high) != 0:
        pytest.skip("the build reserves many addresses")
    while high - low > 2:
        middle = (low + high) // 2
        low, high = (low, middle) if status(middle) == 0 else (middle, high)
    assert {status(mib) for mib in range(high - 6, high, 2)} <= {0, 1, 2}
    # Further down malloc cannot start, and then the loader gives up, with 127.
    for mib in range(high - 10, 32, -4):
        if (ended := status(mib)) == 127:
            break
        assert ended in (0, 1, 2), mib


def expect_a_limit_to_take_what_preferring_memory_fits(command):
    least, usual = (
        json.loads(command.call(f"--prefer={each}", "--json").stdout)["arena_bytes"]
        for each in ("memory", "speed")
    )
    assert least < usual
    np.testing.assert_allclose(command.run(f"--memory-limit={least}"), command.run(), atol=1e-2)


def test_a_memory_limit_takes_whatever_preferring_memory_fits(command):
    nodes = [
        node("Conv", ["x", "w"], ["a"], pads=[1] * 4),
        node("MatMul", ["a", "m"], ["b"]),
        node("Conv", ["b", "v"], ["y"]),
    ]
    command.save(
        nodes, normal(4, 17, 5, 4), w=normal(17, 17, 3, 3), m=normal(4, 128), v=ones(1, 17, 1, 1)
    )
    expect_a_limit_to_take_what_preferring_memory_fits(command)


def test_a_memory_limit_reaches_into_a_loop(command):
    def declared(*names):
        types = {"turn": TensorProto.INT64, "going": TensorProto.BOOL}
        return [helper.make_tensor_value_info(name, types.get(name, 1), None) for name in names]

    wide = [node("MatMul", ["a", "w"], ["b"]), node("MatMul", ["b", "v"], ["c"])]
    body = helper.make_graph(wide, "body", declared("turn", "going", "a"), declared("going", "c"))
    loop = node("Loop", ["trips", "", "x"], ["y"], body=body)
    command.save([loop], normal(64, 8), trips=np.int64(2), w=normal(8, 256), v=normal(256, 8) / 64)
    expect_a_limit_to_take_what_preferring_memory_fits(command)


def test_a_memory_limit_judges_the_plan_that_knows_a_fed_axis(command):
    nodes = [
        node("Cast", ["x"], ["a"], to=TensorProto.FLOAT),
        node("Mul", ["a", "w"], ["b"]),
        node("ReduceSum", ["b", "x"], ["y"]),
    ]
    command.save(nodes, np.int64([1]), w=ones(256, 256))
    assert (command.run("--memory-limit=160K") == 256).all()


@pytest.mark.parametrize("rounding", [math.floor, math.ceil])
def test_a_symmetric_resize_is_exact_where_it_falls_on_an_element(command, rounding):
    size, scale = 37, Fraction(3, 2)
    resize = node(
        "Resize",
        ["x", "", "scales"],
        ["y"],
        nearest_mode=rounding.__name__,
        coordinate_transformation_mode="half_pixel_symmetric",
    )
    x = np.arange(size, dtype=np.float32)
    y = command.save([resize], x, opset=19, scales=np.float32([scale])).run()
    offset = Fraction(size, 2) * (1 - len(y) / (size * scale))
    half = Fraction(1, 2)
    assert y.tolist() == [rounding(offset + (i + half) / scale - half) for i in range(55)]


def test_a_resize_is_exact_where_a_float32_scale_would_fall_short(command):
    resize = node(
        "Resize",
        ["x", "", "", "sizes"],
        ["y"],
        nearest_mode="floor",
        coordinate_transformation_mode="asymmetric",
    )
    y = command.save([resize], np.arange(169, dtype=np.float32), sizes=np.int64([52])).run()
    assert y.tolist() == [i * 169 // 52 for i in range(52)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("zero", "spread"), [(128, 20), (30, 8), (220, 25), (128, 1000)])
@pytest.mark.parametrize("rows", [2, 9])
def test_integer_weights_are_exact_and_small_whatever_their_codes(
    command, target, zero, spread, rows
):
    """Without VNNI, codes that are far from 128 saturate unless packing sees to it."""
    w = np.clip(zero + spread * normal(512, 300), 0, 255).astype(np.uint8)
    x = np.clip(200 + 100 * normal(rows, 512), 0, 255).astype(np.uint8)
    product = node("MatMulInteger", ["x", "w", "x_zero", "w_zero"], ["y"])
    command.save([product], x, w=w, x_zero=np.uint8(3), w_zero=np.uint8(zero))
    wanted = (x.astype(int) - 3) @ (w.astype(int) - zero)
    np.testing.assert_array_equal(command.run(ALIQUOT_MAX_TARGET=target), wanted)
    report = json.loads(command.call("--json", ALIQUOT_MAX_TARGET=target).stdout)
    assert report["weight_bytes"] < 1.25 * w.nbytes


def test_the_mean_of_a_window_that_misses_the_image_is_zero(command):
    pool = node("AveragePool", ["x"], ["y"], kernel_shape=[2], dilations=[2], pads=[1, 1])
    assert command.save([pool], ones(1, 1, 1), opset=19).run().tolist() == [[[0]]]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_the_extremes_of_bytes(command, dtype):
    x = np.random.default_rng(0).permutation(256).astype(dtype).reshape(4, 64)
    ops = {"ReduceMax": np.max, "ReduceMin": np.min, "ArgMax": np.argmax, "ArgMin": np.argmin}
    axes = {"Red": {"axes": [1]}, "Arg": {"axis": 1}}
    nodes = [node(op, ["x"], [f"y{op}"], keepdims=0, **axes[op[:3]]) for op in ops]
    nodes += [node("TopK", ["x", "k"], ["ytop", "at"]), node("Sign", ["x"], ["ysign"])]
    wanted = [*(f(x, axis=1) for f in ops.values()), np.sort(x)[:, :-4:-1], np.sign(x)]
    for got, want in zip(command.save(nodes, x, k=[3]).run(), wanted, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_an_old_clip_has_finite_bounds_by_default(command):
    x = np.float32([-np.inf, np.inf])
    y = command.save([node("Clip", ["x"], ["y"], min=0.5)], x, opset=9).run()
    assert y.tolist() == [0.5, np.finfo(np.float32).max]


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint16])
@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
def test_a_shift_keeps_the_sign_and_may_be_of_any_size(command, dtype, direction):
    x = np.array([[-128], [-3], [0], [5], [127]]).astype(dtype)
    by = np.array([-1, 0, 1, 7, 8, 16, 63, 64]).astype(dtype)
    shift = node("BitShift", ["x", "by"], ["y"], direction=direction)
    want = np.left_shift(x, by) if direction == "LEFT" else np.right_shift(x, by)
    assert np.array_equal(command.save([shift], x, opset=28, by=by).run(), want)


@pytest.mark.parametrize(
    ("op", "operands", "function"),
    [
        ("Expm1", 1, math.expm1),
        ("Log1p", 1, math.log1p),
        ("SwiGLU", 2, lambda x: x * x / (1 + math.exp(-x))),
        ("GeGLU", 2, lambda x: x * x * (1 + math.erf(x / math.sqrt(2))) / 2),
    ],
)
def test_functions_of_the_newest_opsets(command, op, operands, function):
    x = np.float32([-0.9, -1e-8, 1e-8, 0.5, 3])
    y = command.save([node(op, ["x"] * operands, ["y"])], x, opset=29).run()
    np.testing.assert_allclose(y, [function(float(each)) for each in x], rtol=1e-5)


def test_gelu_is_accurate_everywhere(command):
    x = np.float32([*np.linspace(-15, 15, 30001), 1e-20, 1e4, -1e4, 3e38, -3e38, np.inf])
    want = [float(each) * math.erfc(-float(each) / math.sqrt(2)) / 2 for each in x]
    y = command.save([node("Gelu", ["x"], ["y"])], x, opset=20).run()
    np.testing.assert_allclose(y, want, rtol=3e-7, atol=1e-7)


def test_attention_is_fused_behind_a_softmax_of_opset_11(command):
    nodes = [
        node("Transpose", ["x"], ["keys"], perm=[0, 1, 3, 2]),
        node("MatMul", ["x", "keys"], ["scores"]),
        node("Softmax", ["scores"], ["weights"], axis=3),
        node("MatMul", ["weights", "x"], ["y"]),
    ]
    x = normal(1, 2, 9, 8)
    weights = np.exp(x @ x.swapaxes(2, 3))
    want = weights / weights.sum(-1, keepdims=True) @ x
    np.testing.assert_allclose(command.save(nodes, x, opset=11).run(), want, atol=1e-5)
    assert "_Attention" in command.call(verb="explain").stdout
