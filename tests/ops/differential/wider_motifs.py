"""Motifs beyond plain networks: control flow, quantisation, recurrence and the rarer ops."""

import math

import numpy as np
from graph_builder import BOOL, F32, I64, Value, need
from motifs import CHANNELS, activation, batch_norm, binary, conv, gate, linear, window
from onnx import helper


def declared(value):
    return helper.make_tensor_value_info(
        value.name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.rank
    )


def body(b, x, inputs=(), before=(), copies=1):
    """A graph that takes x to its own shape, and may read any outer value. Its outputs are copies
    of `before` and of the result."""
    nodes, values = len(b.nodes), len(b.values)

    def mix(b, v):
        return conv(b, v, v.shape[1], same=True) if v.rank == 4 else linear(b, v, v.shape[-1])

    y = x
    for motif in b.random.choices([activation, binary, gate, batch_norm, mix], k=b.between(0, 3)):
        y = motif(b, y)
    need(y.shape == x.shape)
    outputs = [b.op("Identity", each) for each in [*before, *[y] * copies]]
    graph = helper.make_graph(
        b.nodes[nodes:], b.name("g"), list(map(declared, inputs)), list(map(declared, outputs))
    )
    del b.nodes[nodes:], b.values[values:]
    return graph


def branch(b, x):
    need(x.dtype == F32 and x.rank and x.size)
    flag = np.array(b.chance(0.5))
    condition = b.feed((), array=flag) if b.chance(0.7) else b.constant(flag, BOOL)
    return b.stated("If", [condition], [x], then_branch=body(b, x), else_branch=body(b, x))[0]


def loop(b, x):
    need(x.dtype == F32 and x.rank and x.size)
    trips = b.between(int(b.dynamic), 3)  # ONNX Runtime takes any shape for a body that never runs.
    stacks = trips > 0 and x.rank < 5 and b.chance(0.3)
    turn, going, carried = (
        Value(b.name("t"), I64, ()),
        Value(b.name("t"), BOOL, ()),
        x._replace(name=b.name("t")),
    )
    graph = body(b, carried, [turn, going, carried], [going], 1 + stacks)
    like = [x] + [x._replace(shape=(trips, *x.shape))] * stacks
    return b.pick(b.stated("Loop", [b.ints(trips), b.constant(True, BOOL), x], like, body=graph))


def scan(b, x):
    need(x.dtype == F32 and x.rank >= 2 and x.size and x.shape[0] <= 16)
    total, row = (Value(b.name("t"), F32, x.shape[1:]) for _ in range(2))
    graph = body(b, row, [total, row])
    graph.node.append(helper.make_node("Add", [total.name, graph.output[0].name], [b.name("t")]))
    graph.output.insert(0, declared(total._replace(name=graph.node[-1].output[0])))
    directions = {
        "scan_input_directions": [b.between(0, 1)],
        "scan_output_directions": [b.between(0, 1)],
    }
    return b.pick(
        b.stated(
            "Scan",
            [b.weights(total.shape), x],
            [total, x],
            body=graph,
            num_scan_inputs=1,
            **directions,
        )
    )


def rarer_function(b, x):
    need(x.dtype == F32)
    op = b.pick(["Atan", "Asinh", "Celu", "Mish", "Sinh", "Cosh", "Asin", "Acos", "Tan", "Mean"])
    if op == "Mean":
        return b.op(op, x, b.weights(x.shape))
    return b.op(op, x if op in ("Atan", "Asinh", "Celu", "Mish") else b.op("Sin", x))


def rarer_norm(b, x):
    need(x.dtype == F32 and x.rank >= 2 and x.size and not b.special)
    kind = b.pick(["group", "rms", "lp", "logsumexp", "pool"])
    if kind == "group":
        groups = b.pick([g for g in range(1, x.shape[1] + 1) if x.shape[1] % g == 0])
        need(b.opset >= 21 and x.rank >= 3 and math.prod(x.shape[1:]) > 3 * groups)
        inputs = [x, b.weights(x.shape[1:2]), b.weights(x.shape[1:2])]
        return b.stated("GroupNormalization", inputs, [x], num_groups=groups)[0]
    if kind == "rms":
        return b.op("RMSNormalization", x, b.weights(x.shape[-1:]))
    if kind == "lp":
        return b.op("LpNormalization", b.op("Sigmoid", x), axis=b.axis(x), p=b.between(1, 2))
    if kind == "logsumexp":
        return b.reduce("ReduceLogSumExp", x, [b.axis(x)])
    need(x.rank == 4)
    return b.op("LpPool", x, kernel_shape=[b.between(1, d) for d in x.shape[2:]], p=b.between(1, 2))


def einsum(b, x):
    need(x.dtype == F32 and 1 <= x.rank <= 4 and x.size)
    sizes = dict(zip("abcd", x.shape, strict=False))
    left = "".join(sizes)
    sizes["z"] = b.between(1, 9)
    right = b.random.sample(list(sizes), b.between(1, min(3, len(sizes))))
    letters = sorted({*left, *right})
    result = b.random.sample(letters, b.between(1, len(letters)))
    like = Value("", F32, tuple(sizes[each] for each in result))
    other = b.weights(tuple(sizes[each] for each in right), like.size**0.5 / x.size**0.5)
    equation = f"{left},{''.join(right)}->{''.join(result)}"
    need(b.opset >= 12 and not b.dynamic)  # ONNX Runtime would broadcast a summed axis of 1.
    return b.stated("Einsum", [x, other], [like], equation=equation)[0]


def select(b, x):
    """They compare values, so they only read feeds."""
    need(x.name in b.feeds and x.dtype != BOOL and x.rank and x.size and not b.special)
    axis = b.axis(x)
    size = x.shape[axis]
    kind = b.pick(["top", "scatter", "onehot"])
    if kind == "top":
        count = b.ints([b.between(1, size)])
        return b.pick(b.op("TopK", x, count, axis=axis, largest=b.between(0, 1), outputs=2))
    if kind == "onehot":
        indices = b.op("ArgMax", x, axis=axis)
        return b.op("OneHot", indices, b.ints(size), b.constant([-1, 2]), axis=b.axis(x))
    indices = b.constant(b.numbers.integers(-size, size, x.shape), I64)
    reduction = b.pick(["add", "mul", "max", "min"][: 4 if b.opset >= 18 else 2])
    return b.op(
        "ScatterElements",
        x,
        indices,
        b.weights(x.shape, dtype=x.dtype),
        axis=axis,
        reduction=reduction,
    )


def sample(b, x):
    need(x.dtype == F32 and x.rank == 4 and x.size and not b.special)
    need(min(x.shape[2:]) > 1 and not b.dynamic)  # ONNX Runtime cannot reflect on one pixel.
    grid = b.weights((x.shape[0], b.between(1, 6), b.between(1, 6), 2), 0.7, fed=0.5)
    return b.op(
        "GridSample",
        x,
        grid,
        align_corners=b.between(0, 1),
        padding_mode=b.pick(["zeros", "border", "reflection"]),
    )


def recurrent(b, x):
    need(x.dtype == F32 and x.rank == 3 and x.size and x.shape[1] <= 33)
    op, gates = b.pick([("LSTM", 4), ("GRU", 3), ("RNN", 1)])
    direction = b.pick(["forward", "reverse", "bidirectional"])
    ways, hidden = 1 + (direction == "bidirectional"), b.pick([1, 5, 16, 24])
    steps, batch, width = x.shape
    inputs = [
        b.weights((ways, gates * hidden, width), width**-0.5),
        b.weights((ways, gates * hidden, hidden), hidden**-0.5),
        b.weights((ways, 2 * gates * hidden)) if b.chance(0.7) else None,
        b.constant(b.numbers.integers(1, steps + 1, batch), np.int32) if b.chance(0.3) else None,
        b.weights((ways, batch, hidden), fed=0.5),
    ][: b.between(2, 5)]
    reset = b.between(0, 1) if op == "GRU" else None
    return b.pick(
        b.op(
            op,
            x,
            *inputs,
            outputs=2,
            direction=direction,
            hidden_size=hidden,
            linear_before_reset=reset,
        )
    )


def tied_table(b, x):
    need(x.dtype == F32 and x.rank >= 2 and 0 < x.shape[-1] <= 130)
    words = b.pick([7, 64, 100])
    table = b.weights((words, x.shape[-1]), x.shape[-1] ** -0.5)
    ids = b.feed(x.shape[:-1], array=b.numbers.integers(-words, words, x.shape[:-1]))
    return b.op("MatMul", b.op("Add", x, b.op("Gather", table, ids)), b.op("Transpose", table))


def codes(b, shape):
    """Of 7 bits, since ONNX Runtime's products saturate on more without VNNI."""
    return b.constant(b.numbers.integers(-63, 64, shape), np.int8)


def layer_shape(b, x):
    """The op, the shape of its weights, their axis of outputs, and its attributes."""
    if x.rank != 4:
        need(x.rank >= 2 and x.shape[-1] <= 600)
        return "MatMul", (x.shape[-1], b.pick([*CHANNELS, 130])), 1, {}
    groups = b.pick([1, 1, x.shape[1]])
    kernel, attributes = window(b, x.shape[2:], pooling=False)
    shape = (b.pick(CHANNELS) if groups == 1 else groups, x.shape[1] // groups, *kernel)
    need(math.prod(shape) * x.size < 1e9)
    return "Conv", shape, 0, {"group": groups, **attributes}


def narrow_weights(b, x):
    need(x.dtype == F32 and x.size and b.opset >= 13)
    op, shape, axis, attributes = layer_shape(b, x)
    size = (math.prod(shape) / shape[axis]) ** -0.5
    if b.chance(0.4):
        weights = b.op("Cast", b.constant(b.array(shape, scale=size), np.float16), to=1)
    else:
        each = b.pick([(), shape[axis : axis + 1]])
        scale = b.constant(b.numbers.uniform(0.01, 0.03, each) * size)
        weights = b.op(
            "DequantizeLinear", codes(b, shape), scale, *[codes(b, each)] * b.chance(0.5), axis=axis
        )
    return b.op(op, x, weights, **attributes)


def exact_in_16_bits(b, x):
    """Matrices that are large enough to be held in half their width."""
    need(x.dtype == F32 and x.rank >= 2 and 16 <= x.shape[-1] <= 600 and x.size)
    width, wide = x.shape[-1], 2**14 // x.shape[-1] + b.between(1, 70)
    for shape in (width, wide), (wide, width):
        array = b.array(shape, scale=shape[0] ** -0.5)
        bfloat16 = (array.view(np.uint32) & 0xFFFF0000).view(F32)
        x = b.op("MatMul", x, b.constant(b.pick([bfloat16, array.astype(np.float16)])))
        x = b.op("Relu", x) if b.chance(0.5) else x
    return x


def quantized(b, x):
    """It reads a feed, and its scales are powers of two, so that no rounding can go either way."""
    need(x.name in b.feeds and x.dtype == F32 and x.size and b.opset >= 13 and not b.special)
    dtype = b.pick([np.uint8, np.uint8, np.int8])

    def grid(power):
        return b.constant(2.0**power), b.constant(
            b.between(0, 20) + 110 * (dtype == np.uint8), dtype
        )

    scale, zero = grid(-5)
    x = b.op("QuantizeLinear", x, scale, zero)
    for layer in range(b.between(1, 3)):
        op, shape, axis, attributes = layer_shape(b, x)
        each = b.pick([(), shape[axis : axis + 1]])
        weights = (
            codes(b, shape),
            b.constant(np.full(each, 2.0**-8)),
            b.constant(np.zeros(each), np.int8),
        )
        out = grid(layer - 4)
        form = b.pick(["operator", "dequantized", "integer"])
        if form == "operator":
            x = b.op("QLinear" + op, x, scale, zero, *weights, *out, **attributes)
        else:
            if form == "integer":
                y = b.op("Cast", b.op(op + "Integer", x, weights[0], zero, **attributes), to=1)
                y = b.op("Mul", y, b.constant(b.constants[scale.name] * 2.0**-8))
            else:
                real = b.op("DequantizeLinear", x, scale, zero)
                y = b.op(op, real, b.op("DequantizeLinear", *weights, axis=axis), **attributes)
            x = b.op("QuantizeLinear", b.op("Relu", y) if b.chance(0.5) else y, *out)
        scale, zero = out
    return b.op("DequantizeLinear", x, scale, zero)


def packed_nibbles(b, x):
    need(x.dtype == F32 and x.rank >= 2 and x.size and x.shape[-1] <= 600 and not b.special)
    k, n, block = x.shape[-1], b.pick([*CHANNELS, 130]), b.pick([16, 32, 128])
    blocks = -(-k // block)

    def nibbles(*shape):
        return b.constant(b.numbers.integers(0, 256, shape), np.uint8)

    inputs = [
        x,
        nibbles(n, blocks, block // 2),
        b.constant(b.numbers.uniform(0.1, 0.3, n * blocks) * k**-0.5),
        *[nibbles(n * -(-blocks // 2))] * b.chance(0.5),
    ]
    like = x._replace(shape=(*x.shape[:-1], n))
    sizes = {"K": k, "N": n, "bits": 4, "block_size": block}
    return b.stated("MatMulNBits", inputs, [like], domain="com.microsoft", **sizes)[0]


def fused_by_onnx_runtime(b, x):
    need(x.dtype == F32 and x.rank == 3 and x.size and x.shape[-1] > 3 and not b.special)
    op = b.pick(["BiasGelu", "FastGelu", "QuickGelu", "Skip", "SkipSimplified"])
    rows = [b.weights(x.shape[-1:]) for _ in range(3)]
    if op.endswith("Gelu"):
        inputs = rows[: op != "QuickGelu"]
    else:
        inputs = [activation(b, x), *rows[: b.between(1, 3 if op == "Skip" else 2)]]
        op += "LayerNormalization"
    return b.stated(op, [x, *inputs], [x], domain="com.microsoft")[0]


def nonzero(b, x):
    """What follows has a shape that depends on values."""
    need(x.name in b.feeds and x.dtype == F32 and x.rank >= 2 and x.size and b.opset >= 11)
    flags = b.array(x.shape[:1], BOOL)
    flags[0] = True
    flags, count = b.feed(flags.shape, array=flags), int(flags.sum())
    like = x._replace(shape=(count, *x.shape[1:]))
    if b.chance(0.5):
        return b.stated("Compress", [x, flags], [like], axis=0)[0]
    rows = b.stated("NonZero", [flags], [Value("", I64, (1, count))])[0]
    return b.op("GatherND", x, b.op("Transpose", rows))
