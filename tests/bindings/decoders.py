"""Tiny seeded decoders as PyTorch's exporters write them, with ONNX Runtime as the reference."""

import aliquot
import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

LOWEST = float(np.finfo(np.float32).min)
END = 2**63 - 1
VOCABULARY = 50


class Builder:
    """`g.Relu("x")` adds a node and gives its output. Anything but a name becomes a constant."""

    def __init__(self, floats="float32"):
        self.floats = np.dtype(floats)
        self.random = np.random.default_rng(0)
        self.nodes, self.constants, self.inputs = [], [], []

    def __getattr__(self, op):
        def add(*inputs, out=None, **attributes):
            names = [out] if isinstance(out, str) else out or [f"{op}{len(self.nodes)}"]
            inputs = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            self.nodes.append(helper.make_node(op, inputs, names, **attributes))
            return names[0] if len(names) == 1 else names

        return add

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(self.floats) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def normal(self, *shape):
        return self.random.standard_normal(shape, dtype=np.float32)

    def input(self, name, shape, dtype="float32"):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, code, shape))
        return name

    def linear(self, x, inputs, outputs):
        return self.MatMul(x, self.normal(inputs, outputs) / np.sqrt(inputs))

    def size(self, x, axis):
        return self.Shape(x, start=axis, end=axis + 1)

    def save(self, folder, *outputs):
        outputs = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "g", self.inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", 24), helper.make_opsetid("com.microsoft", 1)]
        path = folder / "model.onnx"
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        path.write_bytes(model.SerializeToString())
        return path


def reference(path):
    """A function from feeds to outputs by name."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def assert_close(got, wanted):
    assert got.shape == wanted.shape
    tolerance = 2e-2 if wanted.dtype == np.float16 else 1e-4
    np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)


def check(path, feeds, **options):
    """Runs a model with sharing on and off against the reference, and returns the first outputs."""
    outputs = aliquot.Model(path, **options).run(feeds)
    unshared = aliquot.Model(path, alias=False, forward=False, plan=False, **options).run(feeds)
    for name, wanted in reference(path)(feeds).items():
        assert_close(outputs[name], wanted)
        np.testing.assert_array_equal(outputs[name], unshared[name])
    return outputs


def decoder(
    folder,
    style="sdpa",
    *,
    heads=4,
    kv_heads=2,
    width=16,
    window=None,
    floats="float32",
    cache=None,
):
    """Two layers. With a `window`, the cache keeps only so many rows, and there is no padding. If
    its type `cache` is not that of the other `floats`, it is cast on the way in and out."""
    g = Builder(floats)
    cache_type = cache or floats
    to_floats, to_cache = (
        helper.np_dtype_to_tensor_dtype(np.dtype(t)) for t in (floats, cache_type)
    )
    ids = g.input("input_ids", ["batch", "count"], "int64")
    if not window:
        padding = g.input("attention_mask", ["batch", "total"], "int64")
    hidden = heads * width
    x = g.Gather(g.normal(VOCABULARY, hidden), ids)
    pasts = [
        g.input(f"past_key_values.{layer}.{kind}", ["batch", kv_heads, "past", width], cache_type)
        for layer in range(2)
        for kind in ("key", "value")
    ]
    presents = [name.replace("past_key_values", "present") for name in pasts]

    first = g.Squeeze(g.size(pasts[0], 2))
    total = g.Add(first, g.Squeeze(g.size(ids, 1)))
    keys = g.Range(0, total, 1)
    queries = g.Unsqueeze(g.Range(first, total, 1), [0, 1, 3])
    mask = g.LessOrEqual(keys, queries)
    if window:
        mask = g.And(mask, g.GreaterOrEqual(keys, g.Sub(queries, window)))
    else:
        mask = g.And(mask, g.Unsqueeze(g.Cast(padding, to=9), [1, 2]))

    def by_heads(x):
        return g.Transpose(g.Reshape(x, [0, 0, -1, width]), perm=[0, 2, 1, 3])

    def repeated(x):
        x = g.Expand(g.Unsqueeze(x, [2]), [1, 1, heads // kv_heads, 1, 1])
        return g.Reshape(x, [0, heads, -1, width])

    def by_bmm(q, k, v):
        def merged(x):
            return g.Reshape(x, g.Concat([-1], g.Shape(x, start=2), axis=0))

        def split(x):
            return g.Reshape(x, g.Concat([-1, heads], g.Shape(x, start=1), axis=0))

        scores = g.Mul(g.MatMul(merged(q), g.Transpose(merged(k), perm=[0, 2, 1])), 0.25)
        slopes = g.Tile(g.normal(heads, 1, 1) / 100, g.Concat(g.size(q, 0), [1, 1], axis=0))
        scores = g.Add(g.Mul(slopes, g.Cast(keys, to=1)), scores)
        scores = g.Add(split(scores), g.Mul(g.Cast(g.Not(mask), to=1), LOWEST))
        return split(g.MatMul(g.Softmax(merged(scores), axis=2), merged(v)))

    def written_out(q, k, v, past, present):
        cache = []
        for fresh, old, name in zip((k, v), past, present, strict=True):
            whole = g.Concat(old, by_heads(fresh), axis=-2)
            if window:
                g.Slice(whole, [-window], [END], [2], out=name)
            elif style == "bmm":
                whole = g.Cast(whole, to=1, out=name)
            else:
                whole = g.nodes[-1].output[0] = name
            cache.append(repeated(whole))
        if style == "bmm":
            return g.Reshape(
                g.Transpose(by_bmm(by_heads(q), *cache), perm=[0, 2, 1, 3]), [0, 0, -1]
            )
        if style == "sdpa":
            flat = g.Concat([-1], g.Shape(cache[0], start=2), axis=0)
            turned = g.Transpose(g.Reshape(cache[0], flat), perm=[0, 2, 1])
            back = g.Concat(g.Shape(cache[0], end=2), g.Shape(turned, start=1), axis=0)
            scores = g.MatMul(g.Mul(by_heads(q), 0.5), g.Mul(g.Reshape(turned, back), 0.5))
            weights = g.Softmax(g.Add(scores, g.Where(mask, 0.0, -np.inf)))
            weights = g.Where(g.IsNaN(weights), 0.0, weights)
        else:
            scores = g.Div(g.MatMul(by_heads(q), g.Transpose(cache[0], perm=[0, 1, 3, 2])), 4.0)
            scores = g.Mul(g.Tanh(g.Div(scores, 3.0)), 3.0)
            scores = g.Add(scores, g.Where(mask, 0.0, float(np.finfo(floats).min)))
            weights = g.Cast(g.Softmax(g.Cast(scores, to=1)), to=to_floats)
            if style == "unknown":
                weights = g.Sqrt(weights)
        return g.Reshape(g.Transpose(g.MatMul(weights, cache[1]), perm=[0, 2, 1, 3]), [0, 0, -1])

    for layer in range(2):
        q, k, v = (g.linear(x, hidden, count * width) for count in (heads, kv_heads, kv_heads))
        past, present = pasts[2 * layer :][:2], presents[2 * layer :][:2]
        if cache_type != floats:
            past = [g.Cast(name, to=to_floats) for name in past]
            present = [f"narrow {name}" for name in present]
        out = [f"y{layer}", *present]
        if style == "Attention":
            g.Attention(q, k, v, mask, *past, q_num_heads=heads, kv_num_heads=kv_heads, out=out)
        elif style == "GroupQueryAttention":
            last = g.Cast(g.Sub(g.ReduceSum(padding, [1], keepdims=0), 1), to=6)
            g.GroupQueryAttention(
                *(q, k, v) if layer else (g.Concat(q, k, v, axis=2), "", ""),
                *(*past, last, g.Cast(g.Squeeze(g.size(padding, 1)), to=6)),
                **{"num_heads": heads, "kv_num_heads": kv_heads},
                **({"local_window_size": 5} if layer else {}),
                domain="com.microsoft",
                out=out,
            )
        else:
            g.Identity(written_out(q, k, v, past, present), out=out[0])
        x = g.Add(x, g.linear(out[0], hidden, hidden))
    for name in presents if cache_type != floats else []:
        g.Cast(f"narrow {name}", to=to_cache, out=name)
    return g.save(folder, g.Identity(g.linear(x, hidden, VOCABULARY), out="logits"), *presents)


def tokens(count, total=None, *, batch=1, seed=0):
    """The feeds for `count` more tokens, of `total` in all; with no mask if that is None."""
    ids = {"input_ids": np.random.default_rng(seed).integers(0, VOCABULARY, (batch, count))}
    return ids if total is None else ids | {"attention_mask": np.ones((batch, total), np.int64)}


def random_past(model, length, batch=1):
    random = np.random.default_rng(length)
    return {
        name: random.standard_normal((batch, shape[1], length, shape[3]), np.float32).astype(dtype)
        for name, dtype, shape, _ in model.inputs
        if name.startswith("past")
    }


def as_past(outputs):
    return {
        name.replace("present", "past_key_values"): value
        for name, value in outputs.items()
        if name.startswith("present")
    }
