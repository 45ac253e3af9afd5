"""ONNX Runtime's InferenceSession on aliquot, against the real one."""

import json
import subprocess
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from aliquot.onnxruntime import InferenceSession
from onnxruntime.capi import onnxruntime_pybind11_state as errors

X = np.float32([[1, 2, 3, 4]])
SEQUENCE = """(float[2, 2] x) => (float[2, 2] y) {
    all = SequenceConstruct(x)
    y = ConcatFromSequence <axis = 0> (all)
}"""


def save(path, text, weights=(), **options):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17], producer_name: "mill", '
        f'metadata_props: ["voice": "alto"]> g {text}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights)
    onnx.save(model, path, **options)
    return path


@pytest.fixture
def layer(tmp_path):
    def write(**options):
        text = """(float[n, 4] x) => (float[1, ?] y, float[n, 4] z) {
            hidden = MatMul(x, w)
            wide = Concat <axis = 0> (hidden, hidden)
            y = ReduceMax <axes = [0]> (wide)
            z = Neg(x)
        }"""
        weights = [("w", np.random.default_rng(0).standard_normal((4, 3000), np.float32))]
        return save(tmp_path / "layer.onnx", text, weights, **options)

    return write


def assert_same(session, path, names=None, feeds=None):
    feeds = feeds or {"x": X}
    wanted = onnxruntime.InferenceSession(path).run(names, feeds)
    got = session.run(names, feeds)
    assert type(got) is list
    for ours, theirs in zip(got, wanted, strict=True):
        assert ours.dtype == theirs.dtype and ours.flags.writeable
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("form", [str, lambda path: path, lambda path: path.read_bytes()])
def test_it_answers_and_describes_as_the_real_one(layer, form):
    path = layer()
    providers = onnxruntime.get_available_providers()
    ours, theirs = (
        each(form(path), providers=providers)
        for each in (InferenceSession, onnxruntime.InferenceSession)
    )
    assert isinstance(ours, onnxruntime.InferenceSession)
    assert_same(ours, path)
    assert_same(ours, path, ["z"], {"x": [[1, 2, 3, 4]]})
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        got, wanted = (
            [(arg.name, arg.type, arg.shape) for arg in getattr(each, method)()]
            for each in (ours, theirs)
        )
        assert got == wanted
    assert ours.get_outputs()[0].shape == [1, 3000]
    meta = ours.get_modelmeta()
    assert (meta.custom_metadata_map, meta.producer_name) == ({"voice": "alto"}, "mill")
    assert ours.get_providers() == theirs.get_providers()
    assert ours.fallback_reason is None


@pytest.mark.parametrize(
    "names, feeds",
    [
        (None, {"x": X.astype(np.float64)}),
        (None, {"x": X[0]}),
        (None, {"x": X[:, :3]}),
        (None, {"x": X, "other": X}),
        (["other"], {"x": X}),
        (None, {}),
        (None, {"x": "text"}),
    ],
)
def test_a_wrong_call_raises_what_the_real_one_does(layer, names, feeds):
    ours = InferenceSession(path := layer())
    with pytest.raises(Exception) as theirs:  # noqa: B017
        onnxruntime.InferenceSession(path).run(names, feeds)
    with pytest.raises(theirs.type):
        ours.run(names, feeds)
    assert ours.fallback_reason is None


def test_a_wrong_file_raises_what_the_real_one_does(tmp_path):
    with pytest.raises(errors.NoSuchFile):
        InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(errors.InvalidProtobuf):
        InferenceSession(b"\x08 no model")


def test_a_missing_op_falls_back(tmp_path):
    path = save(tmp_path / "list.onnx", SEQUENCE)
    session = InferenceSession(path)
    assert "SequenceConstruct" in session.fallback_reason
    assert_same(session, path, feeds={"x": X.reshape(2, 2)})


def test_an_initializer_in_the_options_is_honoured(layer):
    options, ones = onnxruntime.SessionOptions(), np.ones((4, 3000), np.float32)
    value = onnxruntime.OrtValue.ortvalue_from_numpy(ones)
    options.add_initializer("w", value)
    session = InferenceSession(layer(), options)
    assert "add_initializer" in session.fallback_reason
    assert session.run(["y"], {"x": X})[0].max() == 10


@pytest.mark.parametrize("external", [False, True])
def test_it_falls_back_in_mid_run_after_its_files_are_gone(layer, tmp_path, external):
    session = InferenceSession(layer(save_as_external_data=external, location="weights"))
    (wanted,) = session.run(["y"], {"x": X})
    for file in tmp_path.iterdir():
        file.unlink()
    feeds = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(X)}
    (got,) = session.run_with_ort_values(["y"], feeds)
    np.testing.assert_allclose(got.numpy(), wanted, atol=1e-5)
    assert "run_with_ort_values" in session.fallback_reason


def at(array):
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data


def use_bindings(session):
    """Each way to bind, and what a program sees after it."""
    x, z, binding = X.copy(), np.zeros_like(X), session.io_binding()
    binding.bind_input("x", *at(x))
    binding.bind_output("z", *at(z))
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    yield from binding.copy_outputs_to_cpu()
    kept = binding.get_outputs()[1]
    x += 1
    session.run_with_iobinding(binding)
    yield from (z.copy(), np.array(kept.numpy()))
    binding.bind_ortvalue_input("x", binding.get_outputs()[0])
    binding.clear_binding_outputs()
    binding.bind_ortvalue_output("z", onnxruntime.OrtValue.ortvalue_from_numpy(z))  # In place.
    session.run_with_iobinding(binding)
    yield z
    binding.bind_cpu_input("x", np.tile(X, (3, 1)))
    for mistake in session.run_with_iobinding, lambda _: binding.bind_cpu_input("other", X):
        with pytest.raises(RuntimeError):
            mistake(binding)
    binding.bind_output("z")
    session.run_with_iobinding(binding)
    yield from binding.copy_outputs_to_cpu()


def test_bindings_on_the_host_run_on_aliquot(layer):
    session = InferenceSession(path := layer())
    wanted = use_bindings(onnxruntime.InferenceSession(path))
    for got, want in zip(use_bindings(session), wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5, strict=True)
    assert session.fallback_reason is None


def test_a_binding_goes_on_after_its_session_falls_back(tmp_path):
    text = "(float[n] a, float[n] b) => (float[m] y) { y = Concat <axis = 0> (a, b) }"
    session = InferenceSession(save(tmp_path / "join.onnx", text))
    early = session.io_binding()
    for binding, count in (early, 4), (early, 1), (early, 2), (None, 3):
        binding = binding or session.io_binding()
        binding.bind_cpu_input("a", X[0])
        binding.bind_cpu_input("b", X[0, :count])
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        assert binding.copy_outputs_to_cpu()[0].tolist() == [*X[0], *X[0, :count]]
        assert (session.fallback_reason is None) == (count == 4)


def test_a_step_that_only_the_real_one_takes_falls_back(tmp_path):
    text = "(float[n] a, float[n] b) => (float[m] y) { y = Concat <axis = 0> (a, b) }"
    path = save(tmp_path / "join.onnx", text)
    session = InferenceSession(path)
    assert_same(session, path, feeds={"a": X[0], "b": X[0]})
    assert session.fallback_reason is None
    assert_same(session, path, feeds={"a": X[0], "b": X[0, :1]})
    assert "'n'" in session.fallback_reason


def test_terminate_stops_a_run_and_the_session_goes_on(tmp_path):
    text = """(int64 n, float[1, 4] x) => (float[1, 4] y) {
        y = Loop(n, "", x) <body = turn (int64 i, bool go, float[] u) => (bool on, float[] v) {
            on = Identity(go)
            v = Neg(u)
        }>
    }"""
    session, options = (
        InferenceSession(save(tmp_path / "loop.onnx", text)),
        onnxruntime.RunOptions(),
    )
    threading.Timer(0.1, setattr, [options, "terminate", True]).start()
    with pytest.raises(errors.Fail, match="terminate"):
        session.run(None, {"n": np.array(2**62), "x": X}, options)
    options.terminate = False
    np.testing.assert_array_equal(session.run(None, {"n": np.array(3), "x": X}, options)[0], -X)
    assert session.fallback_reason is None


PROGRAM = """
    import multiprocessing, sys, numpy as np
    from onnxruntime import InferenceSession

    def use(path, shape):
        InferenceSession(path).run(None, {"x": np.ones(shape, np.float32)})

    if __name__ == "__main__":
        use(sys.argv[1], (500, 4))
        spawn = multiprocessing.get_context("spawn")
        worker = spawn.Process(target=use, args=["list.onnx", (2, 2)])
        worker.start()
        worker.join()
        sys.exit(worker.exitcode)
"""


def test_an_unchanged_program_says_where_each_model_ran(layer, run, build, tmp_path):
    save(tmp_path / "list.onnx", SEQUENCE)
    lines = run(PROGRAM, "--models", "--trace", "t", args=[layer().name]).stderr
    assert "layer.onnx ran on aliquot\n" in lines
    assert "list.onnx ran on ONNX Runtime: unsupported ops: ConcatFromSequence" in lines
    summary = subprocess.check_output(
        [build / "aliquot", "trace", "summary", tmp_path / "t", "--json"]
    )
    assert 500 * 3000 * 4 <= json.loads(summary)["peak_bytes"] < 3 * 500 * 3000 * 4
    assert b"hidden" in summary
    assert "with --models" in run(PROGRAM, args=["layer.onnx"]).stderr
    refused = run(PROGRAM, "--models", "--memory-limit=2M", args=["layer.onnx"], status=1)
    assert "refused" in refused.stderr


def test_the_flag_is_not_mentioned_for_a_model_that_would_fall_back(run, tmp_path):
    save(tmp_path / "list.onnx", SEQUENCE)
    assert (
        "--models"
        not in run("import onnxruntime; onnxruntime.InferenceSession('list.onnx')").stderr
    )


def test_the_package_lives_beside_the_library(layer, run, build):
    script = "import ctypes, sys, aliquot; ctypes.CDLL(sys.argv[1]); aliquot.Model(sys.argv[2])"
    run(script, args=[build / "ops/libaliquot-runtime.so", layer()], hooked=False)
