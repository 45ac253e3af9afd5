"""Which motifs make up a random graph, and how often."""

import contextlib
import random

import attention_motifs as a
import motifs as m
import wider_motifs as w
from graph_builder import BOOL, F32, F64, I32, I64, Builder, Case, Misfit, pruned

COMMON = {
    m.activation: 5,
    m.binary: 4,
    m.gate: 2,
    m.infinite_at_zero: 1.5,
    m.concat: 2.5,
    m.split: 1.5,
    m.slice_: 1.5,
    m.reduction: 1.5,
    m.softmax: 1,
    m.batch_norm: 2,
    m.other_norm: 0.7,
    m.pad: 1,
    m.reshape: 1,
    m.index: 0.7,
    m.layer_norm: 0.3,
    m.from_shape: 0.4,
    w.rarer_function: 1,
    w.rarer_norm: 0.7,
    w.branch: 0.7,
    w.loop: 0.7,
    w.nonzero: 1.5,
}
IMAGE = {
    **COMMON,
    m.conv: 10,
    m.conv_transpose: 1.5,
    m.pool: 3,
    m.resize: 2,
    m.shuffle: 1.5,
    m.residual: 2,
    m.excite: 1,
    m.linear: 0.5,
    w.narrow_weights: 1.5,
    w.quantized: 4,
    w.sample: 0.5,
}
# Ops whose rows follow from the rows near them.
LOCAL = {
    m.conv: 6,
    m.residual: 4,
    m.pool: 2,
    m.activation: 2,
    m.conv_transpose: 1.5,
    m.resize: 1.5,
    m.pad: 1,
    m.batch_norm: 1,
    m.binary: 1,
    m.concat: 1,
    m.split: 0.5,
    m.shuffle: 0.5,
    m.other_norm: 0.5,
}
SEQUENCE = {
    **COMMON,
    m.linear: 8,
    m.attention: 4,
    m.feed_forward: 3,
    m.layer_norm: 4,
    m.product: 2,
    m.reshape: 2,
    m.conv: 1,
    w.narrow_weights: 2,
    w.exact_in_16_bits: 3,
    w.quantized: 4,
    a.written_out: 6,
    a.onnx_op: 6,
    a.onnx_runtime_op: 1.5,
    w.fused_by_onnx_runtime: 1,
    w.packed_nibbles: 1,
    w.recurrent: 1.5,
    w.einsum: 1,
    w.scan: 0.7,
    w.tied_table: 0.5,
}
GENERIC = {
    **COMMON,
    m.exact: 8,
    m.index: 5,
    m.reshape: 4,
    m.linear: 2,
    m.product: 2,
    m.reduction: 4,
    w.select: 4,
    w.einsum: 1,
}


def image_shape(b):
    return (
        b.pick([1, 1, 1, 2, 3, 4]),
        b.pick(m.CHANNELS),
        *[b.pick([1, 2, 4, 5, 7, 8, 9, 12, 14, 17]) for _ in range(2)],
    )


def generic_shape(b):
    return tuple(
        b.pick([1, 1, 2, 3, 4, 5, 8, 17] + [0] * b.special) for _ in range(b.between(0, 4))
    )


# Each family's share of the seeds, its motifs, the shape of its first input, and whether its feeds
# hold special values.
FAMILIES = {
    "image": (8, IMAGE, image_shape, False),
    "large": (
        1,
        IMAGE,
        lambda b: (b.pick([1, 1, 2, 5]), b.pick([3, 16, 24]), b.between(28, 56), b.between(28, 56)),
        False,
    ),
    # Large enough to run by bands of rows.
    "tall": (
        1,
        LOCAL,
        lambda b: (1, b.pick([1, 3, 16]), b.between(100, 220), b.between(24, 40)),
        False,
    ),
    "volume": (
        2,
        IMAGE,
        lambda b: (
            b.between(1, 3),
            b.pick(m.CHANNELS),
            *b.pick([[b.between(1, 40)], [b.between(1, 7) for _ in range(3)]]),
        ),
        False,
    ),
    "sequence": (
        4,
        SEQUENCE,
        lambda b: (
            *b.pick([[], [1], [1], [2], [3]]),
            b.pick([1, 5, 16, 33, 64, 70, 130]),
            b.pick(m.CHANNELS),
        ),
        False,
    ),
    "generic": (2, GENERIC, generic_shape, False),
    "extreme": (2, GENERIC, generic_shape, True),
    "extreme-image": (1, IMAGE, image_shape, True),
}


def generate(seed, family=None):
    family = (
        family or random.Random(~seed).choices(list(FAMILIES), [f[0] for f in FAMILIES.values()])[0]
    )
    _, motifs, first_shape, special = FAMILIES[family]
    b = Builder(seed, special)
    x = b.feed(
        first_shape(b),
        b.pick([F32, F32, F32, F64, I32, I64, I64, BOOL]) if motifs is GENERIC else F32,
    )
    b.values.append(x)
    plan = b.random.choices(list(motifs), list(motifs.values()), k=60)
    if motifs is IMAGE and b.chance(0.8):
        plan[:0] = [m.conv]
    left = b.between(1, 3) if special else b.between(2, 10)
    for motif in plan:
        nodes, values = len(b.nodes), len(b.values)
        try:
            x = motif(b, x if b.chance(0.85) else b.pick(b.values))
            left -= 1
        except Misfit:
            del b.nodes[nodes:], b.values[values:]
        if left == 0:
            break
    if motifs is LOCAL or (
        motifs is IMAGE and b.chance(0.6)
    ):  # A last convolution reads any padding lanes.
        with contextlib.suppress(Misfit):
            x = m.conv(b, x, same=True)
    others = [b.pick(b.values) for _ in range(b.pick([0, 0, 0, 1, 1, 3]))]
    presents = [v for v in b.presents if v in b.values] * b.chance(0.7)
    outputs = list(dict.fromkeys([x, *others, *presents]))
    case = pruned(Case(b.nodes, b.constants, b.feeds, outputs, b.opset, b.dynamic))
    return family, case, {v.name: v for v in b.values}, b.pick([1, 1, 1, 2, 3])
