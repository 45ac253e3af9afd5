"""Running models on NumPy arrays."""

from concurrent.futures import ThreadPoolExecutor

import aliquot
import pytest

np = pytest.importorskip("numpy")
parser = pytest.importorskip("onnx.parser")

MODEL = """
    <ir_version: 8, opset_import: ["": 17]>
    g (float[n, 3] x) => (float[?, 3] y) {
        positive = Relu(x)
        negated = Neg(x)
        joined = Concat <axis = 0> (positive, negated)
        y = Add(joined, joined)
    }
"""


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(parser.parse_model(MODEL).SerializeToString())
    return path


def sample(rows):
    return np.random.default_rng(rows).standard_normal((rows, 3), np.float32)


def expected(x):
    return 2 * np.concatenate([np.maximum(x, 0), -x])


def test_threads_share_a_model_and_own_their_outputs(path):
    model = aliquot.Model(path)
    assert model.inputs == (aliquot.Input("x", "float32", ("n", 3), True),)
    feeds = [np.asfortranarray(sample(rows)) for rows in range(1, 20)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model.run, [{"x": x} for x in feeds]))
    del model
    for x, outputs in zip(feeds, results, strict=True):
        assert np.array_equal(outputs["y"], expected(x))
        assert outputs.stats.copied_bytes == 0


def test_options_reach_the_model(path):
    x = sample(4)
    assert aliquot.Model(path, alias=False).run({"x": x}).stats.copied_bytes == 2 * x.nbytes
    assert np.array_equal(aliquot.Model(path, fetch=["negated"]).run({"x": x})["negated"], -x)
    with pytest.raises(MemoryError):
        aliquot.Model(path, forward=False, memory_limit="1K").run({"x": sample(1000)})


def test_writes_into_the_callers_array(path):
    x, y = sample(4), np.empty((8, 3), np.float32)
    assert aliquot.Model(path).run({"x": x}, out={"y": y})["y"] is y
    assert np.array_equal(y, expected(x))


def test_graph_def(tmp_path):
    path = tmp_path / "graph.pbtxt"
    path.write_text("""
        node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
        node { name: "y" op: "Neg" input: "x" attr { key: "T" value { type: DT_FLOAT } } }
    """)
    (y,) = aliquot.Model(path).run({"x": np.float32(2)}).values()
    assert (y.shape, y) == ((), -2)


def test_errors_name_their_cause(path):
    model = aliquot.Model(path)
    x = sample(4)
    with pytest.raises(ValueError, match="float64"):
        model.run({"x": x.astype(np.float64)})
    with pytest.raises(TypeError, match=">f4"):
        model.run({"x": x.astype(">f4")})
    with pytest.raises(ValueError, match="no output 'z'"):
        model.run({"x": x}, out={"z": x})
    with pytest.raises(ValueError, match="contiguous"):
        model.run({"x": x}, out={"y": np.empty((3, 8), np.float32).T})
    with pytest.raises(FileNotFoundError):
        aliquot.Model(path.with_name("absent.onnx"))
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(ValueError, match="model.onnx"):
        aliquot.Model(path)
