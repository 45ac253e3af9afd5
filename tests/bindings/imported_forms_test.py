"""What the importer turns into other nodes: 4-bit tensors and a model's own functions."""

import aliquot
import numpy as np
import onnx
import pytest
from decoders import Builder, check
from onnx import TensorProto, helper

ORT = {"domain": "com.microsoft"}


@pytest.fixture
def g():
    return Builder()


def nibbles(g, kind, *shape):
    packed = g.random.bytes((np.prod(shape) + 1) // 2)
    g.constants.append(helper.make_tensor(f"n{len(g.constants)}", kind, shape, packed, raw=True))
    return g.constants[-1].name


@pytest.mark.parametrize("kind", [TensorProto.INT4, TensorProto.UINT4])
@pytest.mark.parametrize("rows", [1, 20])
def test_products_by_dequantized_nibbles_stay_four_bits(tmp_path, g, kind, rows):
    x, k, n = g.input("x", [rows, 200]), 200, 192

    def weights(shape, terms, zeros=True, **attributes):
        zero = [nibbles(g, kind, *terms)] * zeros
        return g.DequantizeLinear(
            nibbles(g, kind, *shape), g.normal(*terms) / 99, *zero, **attributes
        )

    outputs = [
        g.MatMul(x, weights((k, n), (7, n), axis=0, block_size=32)),
        g.MatMul(x, weights((k, n), (n,), zeros=False, axis=1)),
        g.MatMul(x, weights((k, n), (1,))),
        g.Gemm(x, weights((n, k), (n, 4), axis=1, block_size=64), transB=1),
    ]
    stats = check(g.save(tmp_path, *outputs), {"x": g.normal(rows, k)}).stats
    assert stats.weight_bytes < 0.7 * 4 * k * n


def test_nibbles_of_an_odd_shape_are_read(tmp_path, g):
    table = g.DequantizeLinear(nibbles(g, TensorProto.INT4, 3, 5), g.normal(3), axis=0)
    check(g.save(tmp_path, g.Add(g.input("x", [5]), table)), {"x": g.normal(5)})


def test_rows_of_quantized_tables_are_gathered(tmp_path, g):
    ids, n, k = g.input("ids", [2, 3], "int64"), 70, 128
    scales, sizes = g.normal(n, 4), {"block_size": 32, "gather_axis": 0, "quantize_axis": 1, **ORT}
    outputs = []
    for kind in (TensorProto.INT4, TensorProto.UINT4):
        for zeros in ([], [nibbles(g, kind, n, 4)]):
            table = nibbles(g, kind, n, k)
            outputs.append(g.GatherBlockQuantized(table, ids, scales, *zeros, **sizes))
            wide = g.DequantizeLinear(table, scales, *zeros, axis=1, block_size=32)
            outputs.append(g.Gather(wide, ids))
    for bits in (4, 8):
        table = g.random.integers(0, 256, (n, k * bits // 8), np.uint8)
        for zeros in ([], [g.random.integers(0, 256, (n, bits // 2), np.uint8)]):
            outputs.append(g.GatherBlockQuantized(table, ids, scales, *zeros, bits=bits, **sizes))
    deep = nibbles(g, TensorProto.INT4, 32, n, 4)
    across = sizes | {"gather_axis": 1, "quantize_axis": 0}
    outputs.append(g.GatherBlockQuantized(deep, ids, g.normal(1, n, 4), **across))
    check(g.save(tmp_path, *outputs), {"ids": np.array([[0, 69, 64], [-1, 5, 5]])})


def test_a_tied_table_of_nibbles_is_held_once(tmp_path, g):
    n, k = 1024, 128
    codes = g.constant(g.random.integers(0, 256, (n, k // 32, 16), np.uint8))
    scales = g.constant(g.normal(n, k // 32) / 20)
    table, ids = g.Reshape(codes, [n, k // 2]), g.input("ids", [2], "int64")
    rows = g.GatherBlockQuantized(table, ids, scales, bits=4, block_size=32, **ORT)
    y = g.MatMulNBits(rows, codes, scales, K=k, N=n, block_size=32, **ORT)
    stats = check(g.save(tmp_path, y), {"ids": np.array([3, 1000])}).stats
    assert stats.weight_bytes < 1.05 * (n * k / 2 + n * k / 8)


def test_a_refusal_names_the_users_op_and_type(tmp_path, g):
    y = g.QuantizeLinear(g.input("x", [4]), 0.5, nibbles(g, TensorProto.INT4, 1))
    with pytest.raises(NotImplementedError, match=r"\(QuantizeLinear\).* int4"):
        aliquot.Model(g.save(tmp_path, y))
    g = Builder()
    y = g.Attention(
        *(g.input(name, [1, 2, 3, width]) for name, width in zip("qkv", (4, 5, 4), strict=True))
    )
    with pytest.raises(ValueError, match=r"\(Attention\)"):
        aliquot.Model(g.save(tmp_path, y))


FUNCTIONS = """
    <ir_version: 10, opset_import: ["": 18, "own": 1]>
    g (float[4] x, bool c) => (float[4] y, float[4] z) {
        y = own.Twice <slope = 0.5> (x, c)
        z = own.Twice (y, c)
    }
    <domain: "own", opset_import: ["": 18, "own": 1]>
    Twice <slope> (a, c) => (b) {
        t = own.Once <alpha: float = @slope> (a)
        b = If(c) <
            then_branch = yes () => (float[4] u) { u = own.Once <alpha: float = @slope> (t) },
            else_branch = no () => (float[4] v) { v = Add(a, t) }>
    }
    <domain: "own", opset_import: ["": 18]>
    Once <alpha: float = 0.25> (a) => (b) {
        one = Constant <value_float = 1.0> ()
        t = Sub(a, one)
        b = LeakyRelu <alpha: float = @alpha> (t)
    }
"""


@pytest.mark.parametrize("choice", [True, False])
def test_a_models_own_functions_are_called(choice):
    def twice(a, slope):
        def once(a):
            return np.where(a < 1, slope, 1) * (a - 1)

        return once(once(a)) if choice else a + once(a)

    x = np.float32([-3, 0, 1.5, 9])
    outputs = aliquot.Model(onnx.parser.parse_model(FUNCTIONS).SerializeToString()).run(
        {"x": x, "c": choice}
    )
    np.testing.assert_allclose(outputs["y"], twice(x, 0.5))
    np.testing.assert_allclose(outputs["z"], twice(twice(x, 0.5), 0.25))


def test_a_function_that_calls_itself_is_refused():
    text = FUNCTIONS.replace("t = Sub(a, one)", "t = own.Once(a)")
    with pytest.raises(ValueError, match="nested past the limit"):
        aliquot.Model(onnx.parser.parse_model(text).SerializeToString())
