"""What goes on from step to step: random draws, stopping, and limits on a loop that grows."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import aliquot
import pytest

np = pytest.importorskip("numpy")
onnx = pytest.importorskip("onnx")

MIB = 1 << 20
DRAW = "(float[8] x) => (float[8] y) { y = RandomUniformLike(x) }"
EIGHT = {"x": np.zeros(8, "f")}


def load(text, **options):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {text}')
    return aliquot.Model(model.SerializeToString(), **options)


def draws(model, count=1):
    return [model.run(EIGHT)["y"].tobytes() for _ in range(count)]


def test_each_draw_is_new_on_every_thread():
    model = load(DRAW)
    with ThreadPoolExecutor(4) as pool:
        drawn = [each for some in pool.map(draws, [model] * 4, [50] * 4) for each in some]
    assert len(set(drawn + draws(load(DRAW)))) == 201


@pytest.mark.parametrize(
    ("text", "options"), [(DRAW, {"seed": 3}), (DRAW.replace("(x)", " <seed = 3.0> (x)"), {})]
)
def test_a_seed_repeats_the_sequence_from_load_to_load(text, options):
    first, second = (draws(load(text, **options), 5) for _ in range(2))
    assert first == second
    assert len(set(first)) == 5


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_draws_its_own():
    model, (reader, writer) = load(DRAW), os.pipe()
    draws(model)
    if (child := os.fork()) == 0:
        try:
            os.write(writer, draws(model)[0])
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        theirs = pipe.read()
    assert len(theirs) == 32
    assert theirs != draws(model)[0]


def test_each_turn_of_a_loop_draws_anew():
    model = load("""(int64 turns) => (float[?, 8] y) {
        y = Loop(turns, "") <body = body (int64 i, bool go) => (bool on, float[8] row) {
            on = Identity(go)
            row = RandomNormal <shape = [8]> ()
        }>
    }""")
    assert len(np.unique(model.run({"turns": 100})["y"], axis=0)) == 100


def test_ctrl_c_stops_a_step_and_leaves_the_model_usable(request):
    # A shell starts a job in the background with the signal ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    model = load("""(int64 turns, float[8] x) => (float[8] y) {
        y = Loop(turns, "", x) <body = f (int64 i, bool go, float[8] a) => (bool on, float[8] b) {
            on = Identity(go)
            b = Cos(a)
        }>
    }""")
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        model.run(EIGHT | {"turns": 1 << 60})
    np.testing.assert_allclose(model.run(EIGHT | {"turns": 2})["y"], np.cos(1), rtol=1e-6)


def test_a_loop_that_grows_stays_within_the_total_limit():
    text = """(int64 turns, float[n] x) => (float[?] y) {
        y = Loop(turns, "", x) <body = f (int64 i, bool go, float[?] a) => (bool on, float[?] b) {
            on = Identity(go)
            b = Concat <axis = 0> (a, x)
        }>
    }"""
    model = load(text, total_memory_limit=2 * MIB)
    outputs = model.run(EIGHT | {"turns": 3000})
    stats = outputs.stats
    assert outputs["y"].shape == (8 * 3001,)
    assert stats.cache_bytes + stats.arena_bytes + stats.unplanned_bytes <= 2 * MIB
    with pytest.raises(MemoryError):
        model.run({"x": np.zeros(50_000, "f"), "turns": 100})
