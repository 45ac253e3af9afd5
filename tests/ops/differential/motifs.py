"""The pieces that random graphs are made of: what the passes look for, and their near misses.

A motif takes the builder and a value, and gives a new value or raises Misfit. A new op or pass gets
one, and a weight in families.py.
"""

import math

import numpy as np
from graph_builder import BOOL, F32, I32, I64, Value, need
from onnx import helper, numpy_helper

CHANNELS = [1, 2, 3, 4, 5, 7, 8, 8, 12, 16, 16, 17, 24, 31, 32, 32, 33, 40, 48, 64]


def window(b, spatial, pooling):
    rank = len(spatial)

    def each(options):
        return [b.pick(options)] * rank if b.chance(0.6) else [b.pick(options) for _ in spatial]

    kernel = each([1, 1, 2, 3, 3, 3, 4, 5, 7])
    attributes = {"strides": each([1, 2, 2, 3]) if b.chance(0.35) else None}
    if b.chance(0.12):
        attributes["auto_pad"] = b.pick(["SAME_UPPER", "SAME_LOWER", "VALID"])
        need(all(k <= s for k, s in zip(kernel, spatial, strict=False)))
        need(
            not pooling
            or all(k >= s for k, s in zip(kernel, attributes["strides"] or kernel, strict=False))
        )
        return kernel, attributes
    dilations = each([1, 2, 3, 6]) if b.chance(0.2) else [1] * rank
    reach = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=False)]
    pads = b.pick(
        [[r // 2 for r in reach] * 2] * 3
        + [[0] * 2 * rank, [b.between(0, r + 1) for r in reach * 2]]
    )
    if pooling:
        pads = [min(p, k - 1) for p, k in zip(pads, kernel * 2, strict=False)]
        need(
            all(d <= s for d, s in zip(dilations, spatial, strict=False))
        )  # No window is all padding.
    need(all(s + pads[i] + pads[i + rank] >= reach[i] for i, s in enumerate(spatial)))
    return kernel, {
        **attributes,
        "pads": pads,
        "dilations": dilations if max(dilations) > 1 else None,
    }


def conv(b, x, outputs=None, same=False):
    need(3 <= x.rank <= 5 and x.dtype == F32 and x.size)
    channels = x.shape[1]
    groups = b.pick(
        [1, 1, 1, channels, b.pick([g for g in range(1, channels + 1) if channels % g == 0])]
    )
    if outputs is None:
        outputs = (
            b.pick(CHANNELS + [channels] * 8)
            if groups == 1
            else groups * b.pick([1, 1, 1, 2, channels // groups])
        )
    groups = groups if outputs % groups == 0 else 1
    if same:
        k = b.pick([1, 3])
        kernel, attributes = [k] * (x.rank - 2), {"pads": [k // 2] * 2 * (x.rank - 2)}
    else:
        kernel, attributes = window(b, x.shape[2:], pooling=False)
    shape = (outputs, channels // groups, *kernel)
    need(math.prod(shape) * math.prod(x.shape[2:]) * x.shape[0] < 1e8)
    shared = [k for k, a in b.constants.items() if a.shape == shape and a.dtype == F32]
    w = (
        Value(shared[0], F32, shape)
        if shared and b.chance(0.3)
        else b.weights(shape, math.prod(shape[1:]) ** -0.5)
    )
    bias = [b.weights((outputs,))] if b.chance(0.7) else []
    return b.op(
        "Conv",
        x,
        w,
        *bias,
        group=groups,
        kernel_shape=kernel if b.chance(0.5) else None,
        **attributes,
    )


def conv_transpose(b, x):
    need(3 <= x.rank <= 5 and x.dtype == F32 and x.size)
    rank, channels = x.rank - 2, x.shape[1]
    groups = b.pick([1, 1, 1] + [g for g in (2, channels) if channels % g == 0])
    strides = [b.between(1, 3) for _ in range(rank)]
    kernel = strides if b.chance(0.6) else [b.between(1, 4) for _ in range(rank)]
    attributes = b.pick(
        [
            {},
            {},
            {},
            {"pads": [b.between(0, 2) for _ in range(2 * rank)]},
            {"output_padding": [b.between(0, s - 1) for s in strides]},
            {"dilations": [b.between(1, 3) for _ in range(rank)]},
            {"pads": [b.between(0, 1)] * 2 * rank, "output_padding": [s - 1 for s in strides]},
            {"output_shape": [d * s for d, s in zip(x.shape[2:], strides, strict=False)]},
            {"auto_pad": b.pick(["SAME_UPPER", "SAME_LOWER", "VALID"])},
        ]
    )
    need("output_shape" not in attributes or not b.dynamic)  # ONNX Runtime errs on smaller inputs.
    need("auto_pad" not in attributes or all(k >= s for k, s in zip(kernel, strides, strict=False)))
    each = b.pick(CHANNELS) if groups == 1 else b.between(1, 3)
    bias = [b.weights((each * groups,))] if b.chance(0.7) else []
    return b.op(
        "ConvTranspose",
        x,
        b.weights((channels, each, *kernel), channels**-0.5),
        *bias,
        strides=strides,
        group=groups,
        **attributes,
    )


def batch_norm(b, x):
    need(x.rank >= 2 and x.dtype.kind == "f" and x.size)
    shape = (x.shape[1],)
    variance = b.constant(b.numbers.uniform(0.3, 2, shape), x.dtype)
    return b.op(
        "BatchNormalization",
        x,
        *[b.weights(shape, dtype=x.dtype, fed=0.03) for _ in range(3)],
        variance,
        epsilon=b.pick([None, 1e-3, 0.1]),
    )


def other_norm(b, x):
    need(x.rank >= 2 and x.dtype == F32 and x.size)
    kind = b.pick(["instance", "lrn", "layer", "layer"])
    if kind == "instance":
        need(math.prod(x.shape[2:]) > 3)
        return b.op("InstanceNormalization", x, b.weights(x.shape[1:2]), b.weights(x.shape[1:2]))
    if kind == "lrn":
        need(x.rank == 4 and not b.special)  # ONNX Runtime's running sum never loses an infinity.
        return b.op("LRN", x, size=b.pick([1, 3, 5]), alpha=0.3, beta=b.pick([0.5, 0.75]), bias=1.5)
    axis = b.pick([x.rank - 1] * 3 + [b.between(0, x.rank - 1)])
    need(math.prod(x.shape[axis:]) > 3)
    parameters = [b.weights(x.shape[axis:]) for _ in range(b.between(1, 2))]
    if b.chance(0.2):
        return b.commute(
            "Mul",
            *b.random.sample(
                b.op("LayerNormalization", x, *parameters, axis=axis, epsilon=0.01, outputs=3), 2
            ),
        )
    return b.op("LayerNormalization", x, *parameters, axis=b.axis(x, axis))


def activation(b, x):
    need(x.dtype.kind == "f")
    op = b.pick(
        ["Relu"] * 6
        + [
            "Clip",
            "Clip",
            "LeakyRelu",
            "LeakyRelu",
            "Sigmoid",
            "Tanh",
            "Elu",
            "Selu",
            "HardSigmoid",
            "HardSwish",
            "Gelu",
            "PRelu",
            "Softplus",
            "Softsign",
            "Erf",
            "Abs",
            "Neg",
            "Sin",
            "Cos",
            "Identity",
            "Dropout",
        ]
    )
    if op == "Clip":
        low, high = b.pick(
            [
                (0, 6),
                (-1, 1),
                (0, None),
                (None, 0.5),
                (0.2, None),
                (None, None),
                (1, -1),
                (-np.inf, np.inf),
                (0.5, 0.5),
            ]
        )

        def bound(value):
            if value is None:
                return None
            return (
                b.feed((), array=np.array(value, x.dtype))
                if b.chance(0.15)
                else b.constant(value, x.dtype)
            )

        return b.op(op, x, bound(low), bound(high))
    if op == "PRelu":
        shape = tuple(d if b.chance(0.4) else 1 for d in x.shape)[b.between(0, 1) :]
        return b.op(op, x, b.weights(shape, dtype=x.dtype))
    if op in ("LeakyRelu", "Elu", "HardSigmoid"):
        return b.op(op, x, alpha=b.pick([None, 0.1, 0.0, 2.0, -0.5]))
    return b.op(op, x, approximate=b.pick(["none", "tanh"]) if op == "Gelu" else None)


def infinite_at_zero(b, x):
    """Is finite on real lanes, but not on a block's zero padding."""
    need(x.dtype.kind == "f")
    positive = b.op(
        "Add",
        b.op("Abs", x),
        b.constant(b.numbers.uniform(0.5, 2, x.shape[1:2] + (1,) * (x.rank - 2)), x.dtype),
    )
    op = b.pick(["Log", "Reciprocal", "Sqrt", "Div", "Pow", "Exp"])
    if op == "Exp":
        return b.op(op, b.op("Neg", positive))
    return b.op(
        op,
        *{
            "Div": (x, positive),
            "Pow": (positive, b.scalar(b.pick([-1, -0.5, 0.5, 2, 3, 1.3]), x)),
        }.get(op, (positive,)),
    )


def binary(b, x):
    need(x.dtype != BOOL)
    op = b.pick(["Add", "Add", "Add", "Add", "Sub", "Mul", "Mul", "Max", "Min", "Sum"])
    if op in ("Sum", "Max", "Min") and b.chance(0.5):
        return b.op(op, *[x] + [b.partner(x) for _ in range(b.between(0, 3))])
    return b.commute(op, x, b.partner(x))


def gate(b, x):
    """GELU, SiLU and HardSwish written out, rightly or nearly so."""
    need(x.dtype == F32)

    def near(value):
        return b.scalar(value if b.chance(0.88) else b.pick([value * 1.05, -value, 1, 2]), x)

    inner = x if b.chance(0.9) else b.partner(x)
    kind = b.pick(["gelu", "gelu", "silu", "hardswish"])
    if kind == "gelu":
        argument = b.pick(
            [lambda: b.op("Div", inner, near(2**0.5))] * 2
            + [lambda: b.commute("Mul", inner, near(0.5**0.5))]
        )()
        factors = [x, b.commute(b.pick(["Add"] * 9 + ["Sub"]), b.op("Erf", argument), near(1))]
        if b.chance(0.25):
            return b.commute("Mul", b.op("Div", factors.pop(b.between(0, 1)), near(2)), factors[0])
        factors.append(near(0.5))
    elif kind == "silu":
        factors = [x, b.op("Sigmoid", inner)]
    else:
        factors = [
            x,
            b.op(
                "HardSigmoid",
                inner,
                alpha=b.pick([1 / 6] * 4 + [0.2]),
                beta=b.pick([None, 0.5, 0.4]),
            ),
        ]
    factors += b.pick([[]] * 6 + [[near(1)], [near(2), near(0.5)], [b.partner(x)], [x]])
    b.random.shuffle(factors)
    y = factors[0]
    for factor in factors[1:]:
        y = b.commute("Mul", y, factor)
    return y


def layer_norm(b, x):
    """LayerNormalization written out, rightly or nearly so."""
    need(x.dtype == F32 and x.rank and x.shape[-1] > 3)

    def mean(value):
        axes = [b.axis(x, x.rank - 1)] if b.chance(0.9) else b.pick([[0], [-2, -1], [1]])
        return b.reduce("ReduceMean", value, axes, keepdims=b.pick([None] * 9 + [1, 0]))

    centred = b.op("Sub", x, mean(x)) if b.chance(0.92) else b.op("Sub", mean(x), x)
    square = b.op("Pow", centred if b.chance(0.92) else x, b.scalar(b.pick([2] * 9 + [4]), x))
    root = b.op("Sqrt", b.commute("Add", mean(square), b.scalar(b.pick([1e-5, 1e-2, 1.0]), x)))

    def parameter():
        return b.weights(x.shape[-1:]) if b.chance(0.6) else b.partner(x)

    scaled = b.commute("Mul", b.op("Div", centred, root), parameter())
    return b.op("Add", scaled, parameter()) if b.chance(0.8) else b.op("Add", parameter(), scaled)


def pool(b, x):
    need(3 <= x.rank <= 5 and x.dtype == F32 and x.size)
    op = b.pick(["MaxPool", "AveragePool"] * 3 + ["GlobalAveragePool", "GlobalMaxPool"])
    if op.startswith("Global"):
        return b.op(op, x)
    kernel, attributes = window(b, x.shape[2:], pooling=True)
    if "auto_pad" not in attributes and b.chance(0.4):
        attributes["ceil_mode"] = 1
        for i, size in enumerate(
            x.shape[2:]
        ):  # Inference before opset 22 keeps a window that starts outside.
            stride, pads = (attributes["strides"] or [1] * 3)[i], attributes["pads"]
            reach = (kernel[i] - 1) * (attributes["dilations"] or [1] * 3)[i] + 1
            need(
                b.opset >= 22
                or math.ceil((size + pads[i] + pads[i + x.rank - 2] - reach) / stride) * stride
                < size + pads[i]
            )
    # ONNX Runtime miscounts a rounded-up window before opset 19, and uneven padding from then on.
    is_even = len(set(attributes.get("pads", []))) == 1
    counts_padding = b.chance(0.5) and (is_even if b.opset >= 19 else "ceil_mode" not in attributes)
    if op == "MaxPool" and x.name in b.feeds and not b.special:
        return b.op(op, x, kernel_shape=kernel, outputs=2, **attributes)[0]
    return b.op(
        op,
        x,
        kernel_shape=kernel,
        count_include_pad=int(counts_padding) if op == "AveragePool" else None,
        **attributes,
    )


def is_exact_at_ties(old, new):
    """Whether the peer's float32 scale finds each position that lies on an element or midway."""
    scale = np.float32(new) / np.float32(old)
    return all(
        np.float32(k) / scale == k * old // new for k in range(2 * new) if k * old % new == 0
    )


def resize(b, x):
    need(x.rank == 4 and x.dtype == F32 and x.size)
    # Whether a NaN with a weight of zero spreads is not defined, and the peer differs by path.
    modes = ["nearest", "nearest"] + ["linear", "linear", "cubic"] * (not b.special)
    if b.opset < 11:
        scales = b.parameter(
            [1, 1] + [b.pick([1, 2, 2, 3, 1.5] + [0.5] * (b.opset - 9)) for _ in range(2)], F32
        )
        return b.op("Upsample" if b.opset == 9 else "Resize", x, scales, mode=b.pick(modes[:4]))
    absent = b.constant([]) if b.opset < 13 or b.chance(0.3) else None
    mode = b.pick(modes)
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": b.pick(
            [None, "asymmetric", "align_corners", "pytorch_half_pixel"]
            # It falls exactly between two elements so often that the peer's rounding decides.
            + ["half_pixel_symmetric"] * (b.opset >= 19 and mode != "nearest")
        ),
    }
    if mode == "nearest":
        attributes["nearest_mode"] = b.pick([None, "floor", "floor", "ceil", "round_prefer_ceil"])
    elif b.opset >= 18 and b.chance(0.15):
        attributes["antialias"] = 1
    if mode == "cubic":
        attributes.update(exclude_outside=b.between(0, 1), cubic_coeff_a=b.pick([None, -0.5]))
    front = 2
    if b.opset >= 18 and b.chance(0.15):
        attributes["axes"], front = [2, 3], 0
    if b.chance(0.5):
        scales = [b.pick([2, 2, 1, 0.5, 1.5, 3, 0.75]) for _ in range(2)]
        channels = b.pick([1, 1, 1, 2]) if mode == "nearest" else 1
        return b.op(
            "Resize", x, absent, b.parameter([1, channels][:front] + scales, F32), **attributes
        )
    if not front:
        attributes["keep_aspect_ratio_policy"] = b.pick([None, "not_larger", "not_smaller"])
    sizes = [b.pick([d, 2 * d, b.between(1, 2 * d + 1)]) for d in x.shape[2:]]
    need(mode != "nearest" or (not b.dynamic and all(map(is_exact_at_ties, x.shape[2:], sizes))))
    return b.op(
        "Resize",
        x,
        absent,
        absent if b.opset < 13 else None,
        b.ints(list(x.shape[:front]) + sizes),
        **attributes,
    )


def pad(b, x):
    need(x.rank and x.size and x.dtype != BOOL)
    mode = b.pick(["constant", "constant", "reflect", "edge"] + ["wrap"] * (b.opset >= 19))
    least = -1 if mode == "constant" and b.chance(0.3) else 0
    pads = [
        b.between(least, 2 if mode == "constant" else min(2, d - 1))
        if i % x.rank > 1 or b.chance(0.2)
        else 0
        for i, d in enumerate(x.shape * 2)
    ]
    need(all(d + min(pads[i], 0) + min(pads[i + x.rank], 0) > 0 for i, d in enumerate(x.shape)))
    fill = (
        [b.parameter(b.pick([0, 1.5, -3]), x.dtype)] if mode == "constant" and b.chance(0.5) else []
    )
    if b.opset >= 18 and x.rank > 2 and b.chance(0.2):
        return b.op(
            "Pad",
            x,
            b.ints(pads[2 : x.rank] + pads[x.rank + 2 :]),
            *(fill or [None]),
            b.ints(range(2, x.rank)),
            mode=mode,
        )
    return b.op("Pad", x, b.ints(pads), *fill, mode=mode)


def concat(b, x):
    axis = b.axis(x, 1 if x.rank > 1 and b.chance(0.7) else None)

    def rest(shape):
        return [d for i, d in enumerate(shape) if i != axis % x.rank]

    earlier = [
        v
        for v in b.values
        if v.dtype == x.dtype and v.rank == x.rank and rest(v.shape) == rest(x.shape)
    ]
    parts = [x]
    for _ in range(b.between(0, 3) or 1):
        if b.chance(0.35) and x.rank == 4 and axis % 4 == 1:
            parts.append(conv(b, x, same=True))
        elif earlier and b.chance(0.85):
            parts.append(b.pick(earlier))
        else:
            shape = list(x.shape)
            shape[axis] = b.pick([1, 3, 8, 16] + [0] * b.special)
            parts.append(b.weights(tuple(shape), dtype=x.dtype, fed=0.5))
    b.random.shuffle(parts)
    return b.op("Concat", *parts, axis=axis)


def split(b, x):
    axis = b.axis(x, 1 if x.rank > 1 and b.chance(0.6) else None)
    size = x.shape[axis]
    need(size > 1)
    edges = sorted(
        {
            b.pick([b.between(1, size - 1), size // 2] + list(range(8, size, 8)))
            for _ in range(b.between(1, 2))
        }
    )
    if b.chance(0.25):
        count = b.between(2, 4)
        need(size % count == 0 or b.opset >= 18)
        parts = b.op(
            "Split", x, axis=axis, outputs=count, num_outputs=count if b.opset >= 18 else None
        )
    else:
        parts = b.op(
            "Split", x, b.ints(np.diff([0, *edges, size])), axis=axis, outputs=len(edges) + 1
        )
    if b.chance(0.5):
        return b.pick(parts)
    parts = [b.pick([activation, lambda b, v: v])(b, v) if x.dtype == F32 else v for v in parts]
    b.random.shuffle(parts)
    return b.op("Concat", *parts, axis=axis)


def slice_(b, x):
    need(x.rank)
    axes = (
        [1]
        if x.rank > 1 and b.chance(0.4)
        else b.random.sample(range(x.rank), b.between(1, x.rank))
    )
    rows = []
    for axis in axes:
        size = x.shape[axis]
        first = b.pick(
            [0, 0, b.between(0, size), -b.between(1, size + 1)] + list(range(8, size, 8))
        )
        last = b.pick([size, 2**63 - 1, -1, b.between(0, size + 1)] + list(range(8, size, 8)))
        rows.append(
            b.pick(
                [(first, last, 1)] * 5
                + [(first, last, 2), (-1, -(2**63) + 1, -1), (size - 1, first, -2)]
            )
        )
    starts, ends, steps = zip(*rows, strict=False)
    optional = [b.ints([b.axis(x, a) for a in axes]), b.ints(steps)][
        : b.pick([0, 1, 1, 2, 2, 2, 2])
    ]
    return b.op("Slice", x, b.ints(starts), b.ints(ends), *optional)


def shuffle(b, x):
    """A channel shuffle, rightly or nearly so."""
    need(x.rank == 4 and x.size)
    n, c, h, w = x.shape
    g = b.pick([g for g in range(1, c + 1) if c % g == 0])
    grouped = b.pick(
        [(n, g, c // g, h, w)] * 5
        + [
            (n, g, c // g, w, h),
            (n, g, c // g, h * w, 1),
            (1, n * g, c // g, h, w),
            (n, c, h, w, 1),
        ]
    )
    y = b.op(
        "Transpose",
        b.op("Reshape", x, b.ints(grouped)),
        perm=b.pick([[0, 2, 1, 3, 4]] * 6 + [[0, 2, 1, 4, 3], [1, 0, 2, 3, 4]]),
    )
    return b.op("Reshape", y, b.ints(b.pick([(n, c, h, w), (0, -1, h, w), (n, c, w, h)])))


def reshape(b, x):
    need(x.size)
    kind = b.pick(
        [
            "factor",
            "factor",
            "flatten",
            "unsqueeze",
            "squeeze",
            "transpose",
            "transpose",
            "depth",
            "shape",
        ]
    )
    if kind == "flatten":
        return b.op("Flatten", x, axis=b.between(0, x.rank))
    if kind == "unsqueeze":
        return b.op("Unsqueeze", x, b.ints([b.between((-x.rank - 1) * (b.opset >= 11), x.rank)]))
    if kind == "squeeze":
        need(1 in x.shape)
        return b.op("Squeeze", x, b.ints([b.pick([i for i, d in enumerate(x.shape) if d == 1])]))
    if kind == "transpose":
        return b.op("Transpose", x, perm=b.random.sample(range(x.rank), x.rank) or None)
    if kind == "depth":
        need(x.rank == 4 and x.dtype == F32)
        if b.chance(0.5) and x.shape[1] % 4 == 0:
            return b.op("DepthToSpace", x, blocksize=2, mode=b.pick(["DCR", "CRD"]))
        need(x.shape[2] % 2 == x.shape[3] % 2 == 0)
        return b.op("SpaceToDepth", x, blocksize=2)
    if kind == "shape":  # There and back, by a shape that is computed.
        flat = b.op(
            "Abs" if x.dtype != BOOL else "Not", b.op("Flatten", x, axis=b.between(0, x.rank))
        )
        return b.stated("Reshape", [flat, b.op("Shape", x)], [x])[0]
    shape, left = [], x.size
    for _ in range(b.pick([1, 2, 3, 3, max(x.rank - 1, 0)])):
        shape.append(b.pick([d for d in range(1, 65) if left % d == 0]))
        left //= shape[-1]
    return b.op("Reshape", x, b.ints(shape + [-1]))


def reduction(b, x):
    need(x.rank and x.dtype != BOOL)
    op = "Reduce" + b.pick(["Mean", "Mean", "Mean", "Sum", "Max", "Min", "L2", "L1", "SumSquare"])
    need(x.dtype.kind == "f" or op in ("ReduceSum", "ReduceMax", "ReduceMin"))
    axes = (
        b.pick([[2, 3], [3, 2], [-1, -2]])
        if x.rank == 4 and b.chance(0.5)
        else [
            b.axis(x, a)
            for a in b.random.sample(range(x.rank), b.pick([1, 1, b.between(0, x.rank)]))
        ]
    )
    keep = b.pick([1, 1, 0])
    if x.dtype.kind == "f" and b.chance(0.15):
        op, x = b.pick(["ReduceProd", "ReduceLogSum"]), b.op("Sigmoid", x)
    y = b.reduce(op, x, axes, keepdims=keep)
    return b.commute(b.pick(["Sub", "Mul", "Add"]), x, y) if keep and b.chance(0.6) else y


def softmax(b, x):
    need(x.dtype.kind == "f")
    # Beside an infinity, the standard's formula for LogSoftmax gives NaN, and the peer's -infinity.
    return b.op(
        b.pick(["Softmax", "Softmax", "Softmax" if b.special else "LogSoftmax"]), x, axis=b.axis(x)
    )


def linear(b, x, outputs=None):
    need(x.rank and x.dtype != BOOL and x.shape[-1] <= 600)
    k, n = x.shape[-1], outputs or b.pick(CHANNELS + [x.shape[-1]] * 6 + [65, 128, 130])
    scale = max(k, 1) ** -0.5
    if x.rank == 2 and x.dtype == F32 and b.chance(0.6):
        flip_a, flip_b = b.chance(0.2), b.chance(0.5)
        bias = b.pick([None, (n,), (n,), (1, n), (x.shape[0], 1), (x.shape[0], n), ()])
        return b.op(
            "Gemm",
            b.op("Transpose", x) if flip_a else x,
            b.weights((n, k) if flip_b else (k, n), scale),
            *([] if bias is None else [b.weights(bias)]),
            transA=int(flip_a),
            transB=int(flip_b),
            alpha=b.pick([None, None, 0.5]),
            beta=b.pick([None, None, 2.0, 0.0]),
        )
    y = b.op("MatMul", x, b.weights((k, n), scale, x.dtype))
    return b.commute("Add", y, b.weights((n,), dtype=x.dtype)) if b.chance(0.6) else y


def product(b, x):
    need(x.rank >= 2 and x.dtype != BOOL and max(x.shape[-2:]) <= 300)
    batch = tuple(d if b.chance(0.5) else 1 for d in x.shape[:-2])[b.between(0, 1) :]

    def weights(shape, k):
        return b.weights(shape, max(k, 1) ** -0.5, x.dtype, fed=0.4)

    rows, columns, n = *x.shape[-2:], b.pick(CHANNELS)
    return b.pick(
        [
            lambda: b.op("MatMul", x, weights((*batch, columns, n), columns)),
            lambda: b.op("MatMul", weights((*batch, n, rows), rows), x),
            lambda: b.op("MatMul", x, weights((columns,), columns)),
            lambda: b.op("MatMul", weights((rows,), rows), x),
        ]
    )()


def attention(b, x):
    need(x.rank == 3 and x.dtype == F32 and x.size and x.shape[1] <= 160)
    n, length, width = x.shape
    front = [0, 0] if b.dynamic else [n, length]
    heads, depth = b.pick([1, 2, 3, 4, 6]), b.pick([4, 8, 10])
    if b.chance(0.4):
        qkv = b.op(
            "Split",
            linear(b, x, 3 * heads * depth),
            b.ints([heads * depth] * 3),
            axis=-1,
            outputs=3,
        )
    else:
        qkv = [linear(b, x, heads * depth) for _ in range(3)]
    q, k, v = [
        b.op("Transpose", b.op("Reshape", part, b.ints([*front, heads, depth])), perm=order)
        for part, order in zip(qkv, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=False)
    ]
    scores = b.op("Div", b.op("MatMul", q, k), b.scalar(depth**0.5, x))
    shape = b.pick(
        [
            (n, 1, 1, length),
            (length, length),
            (n, 1, length, length),
            (1, heads, length, length),
            (heads, 1, length),
        ]
    )
    allowed = b.array(shape, BOOL)
    allowed[..., 0] = True
    low = b.pick([-np.inf, -1e4, np.finfo(F32).min])
    scores = b.pick(
        [
            lambda: scores,
            lambda: b.commute(
                "Add", scores, b.feed(shape, array=np.where(allowed, 0, low).astype(F32))
            ),
            lambda: b.op("Where", b.feed(shape, array=allowed), scores, b.constant(low)),
            lambda: b.op(
                "Where",
                b.op("Trilu", b.constant(np.ones((length, length)), BOOL), upper=0),
                scores,
                b.constant(low),
            ),
        ]
    )()
    b.hide(scores)  # Whether a sum of such numbers overflows depends on its precision.
    mixed = b.op("MatMul", b.op("Softmax", scores, axis=b.pick([-1, 3])), v)
    merged = b.op("Reshape", b.op("Transpose", mixed, perm=[0, 2, 1, 3]), b.ints([*front, -1]))
    return b.commute("Add", linear(b, merged, width), x)


def feed_forward(b, x):
    need(x.rank >= 2 and x.dtype == F32 and 0 < x.shape[-1] <= 130)
    return b.commute(
        "Add",
        linear(b, b.pick([gate, activation])(b, linear(b, x, 4 * x.shape[-1])), x.shape[-1]),
        x,
    )


def residual(b, x):
    """Wide in the middle, so that a cut pays."""
    need(x.rank == 4)
    y = conv(b, x, b.pick([32, 48, 64, 72, 100, 128]), same=True)
    for motif in b.random.sample(
        [batch_norm, activation, gate, lambda b, v: conv(b, v, v.shape[1], same=True)],
        b.between(0, 3),
    ):
        y = motif(b, y)
    y = conv(b, y, x.shape[1], same=True)
    return b.commute(
        "Add",
        y,
        b.pick([lambda: x, lambda: conv(b, x, x.shape[1], same=True), lambda: b.partner(y)])(),
    )


def excite(b, x):
    need(x.rank == 4 and x.size)
    pooled = b.op("GlobalAveragePool", x) if b.chance(0.5) else b.reduce("ReduceMean", x, [2, 3])
    return b.commute(
        "Mul",
        x,
        b.op("Sigmoid", conv(b, activation(b, conv(b, pooled, same=True)), x.shape[1], same=True)),
    )


def index(b, x):
    need(x.rank and x.size)
    axis = b.axis(x)
    size = x.shape[axis]

    def indices(shape, dtype=I64):
        array = np.asarray(b.numbers.integers(-size, size, shape), dtype)
        return b.feed(shape, array=array) if b.chance(0.4) else b.constant(array, dtype)

    kind = b.pick(
        ["gather", "gather", "elements", "nd", "scatter", "cumsum", "tile", "expand", "trilu"]
    )
    if kind == "gather":
        return b.op(
            "Gather",
            x,
            indices(b.pick([(), (size,), (3,), (2, 4), (1, 6)]), b.pick([I32, I64])),
            axis=axis,
        )
    if kind == "elements":
        return b.op(
            "GatherElements",
            x,
            indices(tuple(b.pick([d, b.between(1, d)]) for d in x.shape)),
            axis=axis,
        )
    if kind in ("nd", "scatter"):
        rows = b.ints(
            np.array(b.random.sample(range(x.shape[0]), b.between(1, x.shape[0])))[:, None]
        )
        taken = b.op("GatherND", x, rows)
        return (
            taken
            if kind == "nd"
            else b.op("ScatterND", x, rows, b.op("Not" if x.dtype == BOOL else "Neg", taken))
        )
    if kind == "cumsum":
        return b.op("CumSum", x, b.ints(axis), reverse=b.between(0, 1), exclusive=b.between(0, 1))
    if kind == "tile":
        return b.op("Tile", x, b.ints([b.pick([1, 1, 2, 3]) for _ in x.shape]))
    if kind == "expand":
        return b.op(
            "Expand",
            x,
            b.ints(
                [2] * b.chance(0.2)
                + [b.between(1, 4) if d == 1 else b.pick([1, d]) for d in x.shape]
            ),
        )
    need(x.rank >= 2)
    return b.op("Trilu", x, b.ints(b.between(-3, 3)), upper=b.between(0, 1))


def from_shape(b, x):
    """Positions and zeros, as exporters make them from a shape."""
    need(x.rank and x.dtype == F32 and b.opset >= 13)
    shape, size, row, made = (b.name("t") for _ in range(4))
    if b.chance(0.5):
        b.nodes += [
            helper.make_node("Shape", [x.name], [shape]),
            helper.make_node(
                "ConstantOfShape",
                [shape],
                [made],
                value=numpy_helper.from_array(np.array([0.5], F32)),
            ),
        ]
        return b.commute("Add", x, Value(made, F32, x.shape))
    b.nodes += [
        helper.make_node("Shape", [x.name], [shape]),
        helper.make_node("Gather", [shape, b.ints(-1).name], [size]),
        helper.make_node("Range", [b.ints(0).name, size, b.ints(1).name], [row]),
        helper.make_node("Cast", [row], [made], to=1),
    ]
    return b.commute("Mul", x, b.op("Cos", Value(made, F32, x.shape[-1:])))


def exact(b, x):
    """Ops with steps. They only read values that involve no rounding."""
    need(x.name in b.feeds or x.dtype.kind != "f")
    other = b.feed(x.shape[b.between(0, x.rank) :], x.dtype)
    if x.dtype == BOOL:
        return b.pick(
            [
                lambda: b.op(b.pick(["And", "Or", "Xor", "Equal"]), x, other),
                lambda: b.op("Where", x, b.feed(x.shape), b.weights(x.shape[1:])),
                lambda: b.op("Cast", x, to=b.pick([1, 6, 7])),
            ]
        )()
    divisor = b.constant(b.numbers.choice([-7, -2, 1, 3, 5], x.shape[-1:]), x.dtype)
    return b.pick(
        [
            lambda: b.op(
                b.pick(["Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"]), x, other
            ),
            lambda: b.op(b.pick(["Floor", "Ceil", "Round", "Sign", "IsNaN", "Abs", "Neg"]), x),
            lambda: (
                need(x.size)
                or b.op(
                    b.pick(["ArgMax", "ArgMin"]),
                    x,
                    axis=b.axis(x),
                    keepdims=b.between(0, 1),
                    select_last_index=b.between(0, 1),
                )
            ),
            lambda: b.op("Div", x, divisor),
            lambda: b.op("Mod", x, divisor, fmod=int(x.dtype.kind == "f")),
            lambda: b.op("Clip", x, b.constant(-3, x.dtype), b.constant(4, x.dtype)),
            lambda: b.op(
                "Cast", x, to=b.pick([1, 9, 11] + [6, 7] * (x.dtype.kind == "i" or not b.special))
            ),
        ]
    )()
