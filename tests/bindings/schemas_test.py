"""Walks the schemas of the installed ONNX and ONNX Runtime. Each attribute and input of an op that
aliquot has is read, or else refused by its name."""

import re

import aliquot
import numpy as np
import onnx
import pytest
from conftest import ROOT
from onnx import AttributeProto, helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

MANUAL = (ROOT / "docs/onnx.md").read_text()
OLDEST, NEWEST = map(int, re.search(r"opsets (\d+) to (\d+)", MANUAL).groups())
LISTED = set(re.findall(r"\w+", MANUAL[MANUAL.index("| Family") : MANUAL.index("These stay out")]))
SOME_VALUE = {
    AttributeProto.INT: 1,
    AttributeProto.FLOAT: 0.5,
    AttributeProto.STRING: "other",
    AttributeProto.INTS: [1],
    AttributeProto.FLOATS: [0.5],
    AttributeProto.STRINGS: ["Tanh"] * 3,
    AttributeProto.TENSOR: numpy_helper.from_array(np.float32([1])),
}
# Their operands are graphs, or exactly one of their attributes. Other tests have them.
UNWALKED = {"Constant", "If", "Loop", "Scan"}
# The attributes and the inputs without which a node does not load, or does not read the others. An
# array is a constant input, and None any other.
NEEDS = {
    "Einsum": {"equation": "i,i,i"},
    **{op: {"hidden_size": 1} for op in ("GRU", "LSTM", "RNN", "DynamicQuantizeLSTM")},
    "GatherBlockQuantized": {"data": np.zeros((1, 64), np.uint8)},
    "GroupQueryAttention": {"do_rotary": 1, "local_window_size": 1}
    | dict.fromkeys(["cos_cache", "sin_cache"]),
    "MatMulNBits": {"K": 16, "N": 1, "bits": 4, "block_size": 16, "zero_points": np.uint8([8])},
    "MultiHeadAttention": dict.fromkeys(["key", "value"]),
}
OUTPUTS = {"EmbedLayerNormalization": 2}  # The second is all that reads the mask.


def schemas():
    """ONNX's in each opset that aliquot reads, and ONNX Runtime's own."""
    found = {}
    for name in {each.name for each in onnx.defs.get_all_schemas() if not each.domain}:
        for opset in range(OLDEST, NEWEST + 1):
            each = onnx.defs.has(name, opset) and onnx.defs.get_schema(name, opset)
            if each and not each.deprecated:
                found[f"{name}-{each.since_version}"] = each
    for each in get_all_operator_schema():
        if each.domain == "com.microsoft" or not (each.domain or onnx.defs.has(each.name)):
            found[f"{each.domain}.{each.name}"] = each
    return found


def element_type(formal):
    known = [
        t for t in ("float", "int64", "int32", "uint8", "bool") if f"tensor({t})" in formal.types
    ]
    return getattr(onnx.TensorProto, [*known, "float"][0].upper())


def refusal_of(schema, attributes, inputs, probed=None):
    """Empty if the node loads. The input `probed` is made by an op that nobody has."""
    needs = NEEDS.get(schema.name, {})
    names = [each.name if each.name in inputs else "" for each in schema.inputs]
    names += names[-1:] * 2 * (schema.max_input > len(names))
    outputs = [f"y{i}" for i in range(OUTPUTS.get(schema.name, max(schema.min_output, 1)))]
    node = helper.make_node(schema.name, names, outputs, domain=schema.domain)
    node.attribute.extend(attributes.values())
    probes = [helper.make_node("Probe", [], [probed], domain="test")] if probed else []
    given = [each for each in schema.inputs if each.name in inputs - {probed}]
    constants = {each.name for each in given if needs.get(each.name) is not None}
    graph = helper.make_graph(
        [*probes, node],
        "g",
        [
            helper.make_tensor_value_info(each.name, element_type(each), None)
            for each in given
            if each.name not in constants
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(needs[name], name) for name in constants],
    )
    opset = NEWEST if schema.domain else max(schema.since_version, OLDEST)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    try:
        aliquot.Model(model.SerializeToString())
    except (ValueError, NotImplementedError) as error:
        return str(error)
    return ""


def some(name, attribute):
    return helper.make_attribute(name, SOME_VALUE[int(attribute.type)])


def faults_of(schema):
    needs = NEEDS.get(schema.name, {})
    attributes = {
        name: helper.make_attribute(name, needs[name]) if name in needs else some(name, each)
        for name, each in schema.attributes.items()
        if each.required or name in needs
    }
    optional = {each.name for each in schema.inputs if each.option.name == "Optional"} - set(needs)
    inputs = {each.name for each in schema.inputs} - optional
    inputs |= {n for n in optional if f"'{n}'" not in refusal_of(schema, attributes, inputs | {n})}
    if refusal := refusal_of(schema, attributes, inputs):
        return [refusal]
    faults = [
        f"the input {name} is not read"
        for name in inputs & optional
        if "test.Probe" not in refusal_of(schema, attributes, inputs, probed=name)
    ]
    for name, each in schema.attributes.items():
        if name in attributes:
            continue
        default = AttributeProto.FromString(each._default_value)
        if default.type and (refusal := refusal_of(schema, attributes | {name: default}, inputs)):
            faults.append(f"{name} at its default: {refusal}")
        refusal = refusal_of(schema, attributes | {name: some(name, each)}, inputs)
        if refusal and not re.search(rf"\b{name}\b", refusal):
            faults.append(f"{name}: {refusal}")
    return faults


def is_known(schema):
    return "unsupported ops" not in refusal_of(schema, {}, {each.name for each in schema.inputs})


KNOWN = {key: each for key, each in sorted(schemas().items()) if is_known(each)}


def test_each_op_in_the_manual_is_known():
    assert LISTED & {each.name for each in schemas().values()} <= {s.name for s in KNOWN.values()}


@pytest.mark.parametrize("domain", ["", "com.microsoft"])
def test_each_attribute_and_input_is_read_or_refused_by_name(domain):
    walked = {k: s for k, s in KNOWN.items() if s.domain == domain and s.name not in UNWALKED}
    assert len(walked) > 20
    faults = [f"{key}: {fault}" for key, each in walked.items() for fault in faults_of(each)]
    assert not faults, "\n".join(faults)


def test_the_walk_finds_an_input_that_is_not_read(monkeypatch):
    monkeypatch.delitem(OUTPUTS, "EmbedLayerNormalization")
    faults = faults_of(KNOWN["com.microsoft.EmbedLayerNormalization"])
    assert faults == ["the input mask is not read"]
