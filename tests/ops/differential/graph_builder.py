"""Builds a seeded random ONNX graph node by node, and holds the result."""

import math
import random
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

F32, F64, I32, I64, BOOL = map(np.dtype, ["float32", "float64", "int32", "int64", "bool"])
MAX_ELEMENTS = 400_000
DATA, WEIGHTS, PARAMETER = "x", "w", "p"  # How the name of a feed begins.
# Before these opsets, the later inputs were attributes.
WERE_ATTRIBUTES = {
    "Clip": (11, ["min", "max"]),
    "Pad": (11, ["pads", "value"]),
    "Slice": (10, ["starts", "ends", "axes", "steps"]),
    "Split": (13, ["split"]),
    "Squeeze": (13, ["axes"]),
    "Unsqueeze": (13, ["axes"]),
    "ReduceSum": (13, ["axes"]),
    **{
        f"Reduce{op}": (18, ["axes"])
        for op in ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare"]
    },
}


def names_read(node):
    """Its inputs, and whatever its bodies read."""
    inner = [each for attribute in node.attribute for each in attribute.g.node]
    return set(node.input).union(*map(names_read, inner))


class Value(NamedTuple):
    name: str
    dtype: np.dtype
    shape: tuple

    @property
    def rank(self):
        return len(self.shape)

    @property
    def size(self):
        return math.prod(self.shape)


class Case(NamedTuple):
    nodes: list
    constants: dict
    feeds: dict
    outputs: list  # Of Values.
    opset: int
    dynamic: bool  # Whether the inputs' dimensions are left open.

    def model(self):
        read = set().union(*map(names_read, self.nodes)) | {v.name for v in self.outputs}

        def declare(name, dtype, shape):
            return helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(dtype), shape
            )

        graph = helper.make_graph(
            self.nodes,
            "random",
            [
                declare(k, a.dtype, [None] * a.ndim if self.dynamic else a.shape)
                for k, a in self.feeds.items()
            ],
            [declare(v.name, v.dtype, [None] * v.rank) for v in self.outputs],
            [numpy_helper.from_array(a, k) for k, a in self.constants.items() if k in read],
        )
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def is_well_formed(case):
    """Whether ONNX's inference takes these feeds, and finds no tensor empty."""
    known = {k: a for k, a in case.feeds.items() if a.size <= 16}
    rest = {k: a for k, a in case.feeds.items() if k not in known}
    model = case._replace(constants=case.constants | known, feeds=rest, dynamic=False).model()
    try:
        graph = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True).graph
    except onnx.shape_inference.InferenceError:
        return False
    dims = [d for v in [*graph.value_info, *graph.output] for d in v.type.tensor_type.shape.dim]
    return all(d.dim_value > 0 for d in dims if d.HasField("dim_value"))


class Misfit(Exception):
    """The motif does not apply to this value."""


def need(condition):
    if not condition:
        raise Misfit


class Builder:
    """Makes nodes one by one, with the shapes that ONNX's own inference gives."""

    def __init__(self, seed, special):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.pick, self.between = self.random.choice, self.random.randint
        self.special = special  # Whether feeds hold NaN, infinities and extreme integers.
        self.opset = self.pick([9, 10, 11, 12, 13, 14, 17, 17, 18, 19, 20, 20, 22, 23])
        self.late = self.pick([0, 0, 0, 0.15])  # The share of shapes, axes and such that are fed.
        self.dynamic = self.chance(0.35)  # Whether it is to take other sizes too.
        self.presents = []  # Caches with their new rows, which a decoder hands back.
        self.nodes, self.constants, self.feeds, self.values, self.count = [], {}, {}, [], 0

    def chance(self, p):
        return self.random.random() < p

    def name(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def array(self, shape, dtype=F32, scale=1.0):
        if dtype == BOOL:
            return np.asarray(self.numbers.random(shape) < 0.6)
        if dtype.kind == "i":
            return np.asarray(self.numbers.integers(-9, 10, shape), dtype)
        return np.asarray(self.numbers.standard_normal(shape) * scale, dtype)

    def constant(self, array, dtype=F32):
        array, name = np.asarray(array, dtype), self.name("c")
        self.constants[name] = array
        return Value(name, array.dtype, array.shape)

    def ints(self, values):
        return self.parameter(values, I64)

    def parameter(self, values, dtype):
        array = np.asarray(values, dtype)
        return (
            self.feed(array.shape, array=array, role=PARAMETER)
            if self.chance(self.late)
            else self.constant(array, dtype)
        )

    def feed(self, shape, dtype=F32, scale=1.0, array=None, role=DATA):
        if array is None:
            array = self.array(shape, dtype, scale)
            if self.special and array.size and dtype != BOOL and self.chance(0.7):
                if dtype.kind == "i":
                    top = np.iinfo(dtype).max
                    extremes = [top, -top, top - 1, top // 3, top // 1024 + 1]
                else:
                    extremes = self.pick(
                        [
                            [np.nan],
                            [np.inf],
                            [-np.inf],
                            [1e30, -1e30],
                            [0.0, -0.0, 1e-40],
                            [100, -100],
                        ]
                    )
                for _ in range(self.between(1, 3)):
                    array.flat[self.random.randrange(array.size)] = self.pick(extremes)
        name = self.name(role)
        self.feeds[name] = array
        return Value(name, array.dtype, array.shape)

    def weights(self, shape, scale=1.0, dtype=F32, fed=0.08):
        if self.chance(fed):
            return self.feed(shape, array=self.array(shape, dtype, scale), role=WEIGHTS)
        return self.constant(self.array(shape, dtype, scale), dtype)

    def scalar(self, value, x):
        shape = self.pick(
            [(), (), (), (1,), (1,) * x.rank] + [(1,) * (x.rank + 1)] * self.chance(0.1)
        )
        return self.constant(np.full(shape, value), x.dtype)

    def op(self, op, *inputs, outputs=1, **attributes):
        known = self.constants | self.feeds
        since, names = WERE_ATTRIBUTES.get(op, (0, []))
        if self.opset < since:
            attributes |= {
                name: known[v.name].tolist()
                for name, v in zip(names, inputs[1:], strict=False)
                if v
            }
            need(attributes.pop("steps", None) in (None, [1] * len(attributes.get("starts", []))))
            inputs = inputs[:1]
        attributes = {k: v for k, v in attributes.items() if v is not None}
        node = helper.make_node(
            op,
            [v.name if v else "" for v in inputs],
            [self.name("t") for _ in range(outputs)],
            **attributes,
        )
        given = [v for v in inputs if v]
        types = {
            v.name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
            for v in given
        }
        types[""] = onnx.TypeProto()
        data = {
            v.name: numpy_helper.from_array(known[v.name])
            for v in given
            if v.name in known and v.size <= 16
        }
        try:
            inferred = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(op, self.opset), node, types, data
            )
        except (
            onnx.shape_inference.InferenceError,
            onnx.checker.ValidationError,
            onnx.defs.SchemaError,
        ) as error:
            raise Misfit from error
        made = []
        for name in node.output:
            tensor = inferred[name].tensor_type
            need(
                tensor.HasField("shape") and all(d.HasField("dim_value") for d in tensor.shape.dim)
            )
            value = Value(
                name,
                np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type)),
                tuple(d.dim_value for d in tensor.shape.dim),
            )
            need(
                all(d >= (0 if self.special else 1) for d in value.shape)
                and value.size <= MAX_ELEMENTS
                and value.rank <= 6
            )
            made.append(value)
        self.nodes.append(node)
        self.values += made
        return made[0] if outputs == 1 else made

    def stated(self, op, inputs, like, **attributes):
        """For ops whose shapes ONNX does not infer. The outputs have the types of `like`."""
        made = [value._replace(name=self.name("t")) for value in like]
        names = [v.name if v else "" for v in inputs]
        self.nodes.append(helper.make_node(op, names, [v.name for v in made], **attributes))
        self.values += made
        return made

    def hide(self, *values):
        """Keeps later motifs from them."""
        self.values = [v for v in self.values if v not in values]

    def commute(self, op, a, b):
        return self.op(op, *self.pick([(a, b), (b, a)]))

    def axis(self, x, axis=None):
        need(x.rank > 0)
        axis = self.random.randrange(x.rank) if axis is None else axis
        return axis - x.rank * self.chance(0.3 * (self.opset >= 11))

    def partner(self, x):
        """Something that broadcasts with x: an earlier value if there is one."""

        def fits(v):
            return v.dtype == x.dtype and all(
                a == b or 1 in (a, b) for a, b in zip(v.shape[::-1], x.shape[::-1], strict=False)
            )

        earlier = [v for v in self.values if fits(v) and (v != x or self.chance(0.2))]
        if earlier and self.chance(0.65):
            return self.pick(earlier)
        shape = [d if self.chance(0.6) else 1 for d in x.shape][
            self.pick([0, 0, 1, self.between(0, x.rank)]) :
        ]
        return (
            self.feed(tuple(shape), x.dtype)
            if self.chance(0.8 if self.dynamic else 0.3)
            else self.weights(tuple(shape), dtype=x.dtype)
        )

    def reduce(self, op, x, axes, **attributes):
        if not axes and self.chance(0.4):
            return self.op(op, x, noop_with_empty_axes=1, **attributes)
        return self.op(op, x, *([self.ints(axes)] if axes else []), **attributes)


def pruned(case):
    needed, nodes = {v.name for v in case.outputs}, []
    for node in reversed(case.nodes):
        if any(name in needed and name not in case.feeds for name in node.output):
            nodes.insert(0, node)
            needed |= names_read(node)
    return case._replace(nodes=nodes, feeds={k: a for k, a in case.feeds.items() if k in needed})
