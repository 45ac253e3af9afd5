"""Attention as decoders are exported: written out, or as one op."""

import numpy as np
from graph_builder import BOOL, F32, I64, Value, need
from motifs import linear


def is_sequence(x):
    return x.dtype == F32 and x.rank == 3 and x.size and x.shape[1] <= 160


def positions(b, x):
    """Along the axis 2 of x, made from its shape."""
    size = b.op("Gather", b.op("Shape", x), b.constant(2, I64))
    bounds = [b.constant(0, I64), size, b.constant(1, I64)]
    return b.stated("Range", bounds, [Value("", I64, x.shape[2:3])])[0]


def condition(b, queries, keys, past):
    """Which keys each query may see. It can leave a query none."""
    rows = b.op("Add", positions(b, queries), b.constant(past, I64))
    rows, columns = b.op("Unsqueeze", rows, b.constant([1], I64)), positions(b, keys)
    unpadded = b.array((keys.shape[0], 1, 1, keys.shape[2]), BOOL)
    unpadded[..., 0] |= b.chance(0.8)
    tests = [
        lambda: b.op("LessOrEqual", columns, rows),
        lambda: b.op("Not", b.op("Less", rows, columns)),
        lambda: b.op("Greater", columns, b.op("Sub", rows, b.constant(b.between(1, 40), I64))),
        lambda: b.op(b.pick(["Equal", "Less", "GreaterOrEqual"]), rows, columns),
        lambda: b.feed(unpadded.shape, array=unpadded),
    ]
    allowed = b.pick(tests)()
    for _ in range(b.pick([0, 0, 1, 1, 2, 5])):
        allowed = b.commute(b.pick(["And"] * 4 + ["Or"]), allowed, b.pick(tests)())
    return allowed


def masked(b, scores, allowed):
    low, zero = b.constant(b.pick([-np.inf, -30, np.finfo(F32).min])), b.constant(0)

    def choose(value):
        if b.chance(0.5):
            return b.op("Where", allowed, value, low)
        return b.op("Where", b.op("Not", allowed), low, value)

    mask = choose(scores if (replaces := b.chance(0.4)) else zero)
    scores = mask if replaces else b.commute("Add", scores, mask)
    b.hide(mask, scores)  # Whether a sum of such numbers overflows depends on its precision.
    return scores


def written_out(b, x):
    """With a past, shared heads, scales, a cap and masks, each rightly or nearly so."""
    need(is_sequence(x) and b.opset >= 13)
    shared, copies, depth = b.between(1, 3), b.pick([1, 1, 2, 3]), b.pick([4, 8, 10, 17])
    past = b.pick([None, None, 0, 1, 7, 70])

    def split_heads(count):
        y = b.op("Reshape", linear(b, x, count * depth), b.constant([0, 0, count, depth], I64))
        return b.op("Transpose", y, perm=[0, 2, 1, 3])

    def cached():
        y = split_heads(shared)
        if past is not None:
            y = b.op("Concat", b.feed((x.shape[0], shared, past, depth)), y, axis=b.pick([2, -2]))
            b.presents.append(y)
        if copies == 1:
            return y
        axis = b.pick([2] * 5 + [1])
        y = b.op("Unsqueeze", y, b.constant([axis], I64))
        y = b.op("Expand", y, b.constant([copies if i == axis else 1 for i in range(5)], I64))
        return b.op("Reshape", y, b.constant([0, shared * copies, -1, depth], I64))

    def scaled(y):
        factor = b.constant(b.pick([0.5, 0.7, 0.7, -0.5]))
        return b.pick(
            [lambda: y, lambda: b.commute("Mul", y, factor), lambda: b.op("Div", y, factor)]
        )()

    q, k, v = split_heads(shared * copies), cached(), cached()
    scores = scaled(b.op("MatMul", scaled(q), scaled(b.op("Transpose", k, perm=[0, 1, 3, 2]))))
    if b.chance(0.2):
        scores = scaled(b.op("Tanh", scores))
    for _ in range(b.pick([0, 1, 1, 1, 2, 3])):
        if b.chance(0.25):
            bias = tuple(b.pick([1, d]) for d in scores.shape)
            scores = b.commute("Add", scores, b.weights(bias, fed=0.7))
            b.hide(scores)
        else:
            scores = masked(b, scores, condition(b, q, k, past or 0))
    weights = b.op("Softmax", scores, axis=b.pick([-1] * 8 + [3, 2]))
    if b.chance(0.5):
        weights = b.op("Where", b.op("IsNaN", weights), b.constant(0), weights)
    mixed = b.op("Transpose", b.op("MatMul", weights, scaled(v)), perm=[0, 2, 1, 3])
    return b.op("Reshape", mixed, b.constant([0, 0, -1], I64))


def onnx_op(b, x):
    need(is_sequence(x) and b.opset >= 23 and not b.special)
    shared, depth, past = b.between(1, 2), b.pick([4, 8, 10]), b.pick([0, 0, 1, 70])
    heads = shared * b.between(1, 3)
    q, k, v = (linear(b, x, count * depth) for count in (heads, shared, shared))
    if b.chance(0.4):
        angles = [b.weights((*x.shape[:2], depth // 2)) for _ in range(2)]
        q = b.op("RotaryEmbedding", q, *angles, num_heads=heads, interleaved=b.between(0, 1))
    mask = b.weights((x.shape[1], past + x.shape[1]), fed=0.5) if b.chance(0.4) else None
    pasts = [b.feed((x.shape[0], shared, past, depth)) for _ in range(2 if past else 0)]
    presents = [p._replace(shape=(*p.shape[:2], past + x.shape[1], depth)) for p in pasts]
    return b.stated(
        "Attention",
        [q, k, v, mask, *pasts],
        [q, *presents],
        q_num_heads=heads,
        kv_num_heads=shared,
        is_causal=b.between(0, 1),
    )[0]


def onnx_runtime_op(b, x):
    need(is_sequence(x) and not b.special)
    batch, length, _ = x.shape
    grouped, shared, depth = b.chance(0.5), b.between(1, 2), b.pick([8, 16])
    heads = shared * (b.between(1, 3) if grouped else 1)
    q, k, v = (linear(b, x, count * depth) for count in (heads, shared, shared))
    common = {"domain": "com.microsoft", "num_heads": heads}
    if not grouped:
        causal = b.between(0, 1)
        return b.stated("MultiHeadAttention", [q, k, v], [q], unidirectional=causal, **common)[0]
    need(not b.dynamic)  # The lengths would have to follow the shapes.
    past = b.pick([0, 5, 70]) if batch == 1 or length == 1 else 0
    pasts = [b.feed((batch, shared, past, depth)) for _ in range(2)]
    lengths = [np.full(batch, past + length - 1, np.int32), np.array(past + length, np.int32)]
    present = Value("", F32, (batch, shared, past + length, depth))
    return b.stated(
        "GroupQueryAttention",
        [q, k, v, *pasts, *(b.feed(a.shape, array=a) for a in lengths)],
        [q, present, present],
        kv_num_heads=shared,
        local_window_size=b.pick([-1, -1, 4]),
        **common,
    )[0]
