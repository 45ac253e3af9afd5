"""What the attention ops of ONNX and ONNX Runtime mean, in each of their forms.

The reference is ONNX Runtime, or `attend` for forms that its older releases lack."""

import aliquot
import pytest

np = pytest.importorskip("numpy")
pytest.importorskip("onnxruntime")

from decoders import Builder, assert_close, check  # noqa: E402

ORT = {"domain": "com.microsoft"}
HEADS, KV_HEADS, WIDTH = 4, 2, 32
GROUPED = {"num_heads": HEADS, "kv_num_heads": KV_HEADS, **ORT}


@pytest.fixture
def g():
    return Builder()


def declare(g, feeds):
    return [g.input(name, [None] * x.ndim, x.dtype) for name, x in feeds.items()]


def softmax(scores):
    powers = np.exp(scores)
    total = powers.sum(-1, keepdims=True)
    return powers / np.where(total > 0, total, 1)


def attend(q, k, v, bias):
    """Each operand is [batch, heads, positions, width]."""
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    return softmax(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]) + bias) @ v


def hiding(visible):
    return np.where(visible, 0, -np.inf)


def by_heads(x):
    return x.reshape(*x.shape[:2], -1, WIDTH).swapaxes(1, 2)


@pytest.mark.parametrize("mode", range(4))
def test_each_mode_of_the_scores(tmp_path, g, mode):
    feeds = {name: g.normal(1, 2, 3, 8) for name in "qkv"}
    feeds["mask"] = (g.normal(3, 3) + hiding(np.tri(3, k=-1))).astype(np.float32)
    g.Attention(*declare(g, feeds), softcap=1.5, qk_matmul_output_mode=mode, out=["y", "", "", "s"])
    products = feeds["q"] @ feeds["k"].swapaxes(2, 3) / np.sqrt(8)
    capped = 1.5 * np.tanh(products / 1.5)
    stages = [products, capped, capped + feeds["mask"], softmax(capped + feeds["mask"])]
    outputs = aliquot.Model(g.save(tmp_path, "y", "s")).run(feeds)
    assert_close(outputs["s"], stages[mode])
    assert_close(outputs["y"], stages[3] @ feeds["v"])


@pytest.mark.parametrize("cache", ["none", "past", "padded"])
@pytest.mark.parametrize(
    ("left", "right", "causal"), [(-1, -1, 1), (2, -1, 1), (0, 3, 0), (-1, 1, 0), (2**63 - 1, 4, 1)]
)
def test_windows(tmp_path, g, cache, left, right, causal):
    q, k, v = g.normal(2, 4, 70, 8), g.normal(2, 2, 90, 8), g.normal(2, 2, 90, 8)
    feeds, first, valid = {"q": q, "k": k, "v": v}, 0, 90
    if cache == "past":
        first = 20
        feeds |= {"k": k[:, :, 20:], "v": v[:, :, 20:], "pk": k[:, :, :20], "pv": v[:, :, :20]}
    elif cache == "padded":
        feeds["valid"] = np.array([65, 80])
        valid = feeds["valid"].reshape(2, 1, 1, 1)
        first = valid - 70
    names = declare(g, feeds)
    names[3:3] = [""] * {"none": 0, "past": 1, "padded": 3}[cache]
    y = g.Attention(*names, is_causal=causal, left_window_size=left, right_window_size=right)
    ahead = np.arange(90) - (np.arange(70)[:, None] + first)
    visible = (np.arange(90) < valid) & ((left < 0) | (-ahead <= left))
    visible &= ((right < 0) | (ahead <= right)) & ((causal == 0) | (ahead <= 0))
    got = aliquot.Model(g.save(tmp_path, y)).run(feeds)[y]
    assert_close(got, attend(q, k, v, hiding(visible)))


@pytest.mark.parametrize("keys", [(2, 5, 16), (2, 2, 5, 8)])
@pytest.mark.parametrize("count", [1, 3, 7])
def test_multi_head_attention(tmp_path, g, keys, count):
    feeds = {"q": g.normal(2, count, 16), "k": g.normal(*keys), "v": g.normal(*keys)}
    operands = declare(g, feeds)
    masks = {"ends": np.int32([4, 2]), "flags": np.tri(2, 5, 2, np.int32)}
    masks["offsets"] = np.int32([4, 2, 0, count, 2 * count, 0, 5, 10])
    forms = [(g.normal(48), ""), *(("", name) for name in declare(g, masks))]
    outputs = [
        g.MultiHeadAttention(*operands, *form, num_heads=2, unidirectional=causal, **ORT)
        for form in forms
        for causal in (0, 1)
    ]
    check(g.save(tmp_path, *outputs), feeds | masks)


def test_keys_by_heads_are_not_copied_for_a_bias(tmp_path, g):
    feeds = {"q": g.normal(1, 1, 16), "k": g.normal(1, 2, 900, 8), "v": g.normal(1, 2, 900, 8)}
    y = g.MultiHeadAttention(*declare(g, feeds), g.normal(48), num_heads=2, **ORT)
    assert check(g.save(tmp_path, y), feeds).stats.arena_bytes < feeds["k"].nbytes / 2


def grouped_feeds(g, batch, count, past):
    feeds = {"q": g.normal(batch, count, HEADS * WIDTH)}
    feeds |= {name: g.normal(batch, count, KV_HEADS * WIDTH) for name in "kv"}
    feeds |= {name: g.normal(batch, KV_HEADS, past, WIDTH) for name in ("past_k", "past_v")}
    feeds = {name: x.astype(g.floats) for name, x in feeds.items()}
    total = np.array(past + count, np.int32)
    return feeds | {"last": np.full(batch, total - 1), "total": total}


def grouped(g, *inputs, **attributes):
    return g.GroupQueryAttention(
        *inputs, **GROUPED, **attributes, out=["y", "present_k", "present_v"]
    )


@pytest.mark.parametrize("floats", ["float32", "float16"])
@pytest.mark.parametrize("fed", [False, True])
@pytest.mark.parametrize(("batch", "count", "past"), [(2, 4, 0), (2, 1, 0), (2, 1, 3), (1, 3, 2)])
def test_half_of_each_head_turns_by_the_stated_positions(tmp_path, floats, fed, batch, count, past):
    g = Builder(floats)
    feeds, angles = grouped_feeds(g, batch, count, past), g.normal(300, WIDTH // 4)
    tables = {"cos": np.cos(angles).astype(floats), "sin": np.sin(angles).astype(floats)}
    positions = {"positions": g.random.integers(0, 200, (batch, count))}
    inputs = declare(g, feeds) + (declare(g, tables) if fed else list(tables.values()))
    outputs = grouped(g, *inputs, *declare(g, positions), do_rotary=1)
    check(g.save(tmp_path, *outputs), feeds | positions | (tables if fed else {}))


@pytest.mark.parametrize("count", [2, 20])
@pytest.mark.parametrize("smooth", [False, True])
def test_sinks(tmp_path, g, count, smooth):
    feeds = grouped_feeds(g, 1, count, 5)
    sinks = [] if smooth else ["", "", "", "", 3 * g.normal(HEADS)]
    outputs = grouped(g, *declare(g, feeds), *sinks, smooth_softmax=int(smooth))
    check(g.save(tmp_path, *outputs), feeds)


@pytest.mark.parametrize("causal", [0, 1])
def test_no_query_sees_the_padding_of_a_prompt(tmp_path, g, causal):
    feeds = grouped_feeds(g, 2, 5, 0) | {"last": np.int32([2, 4])}
    defaults = {"qk_output": 0, "sliding_window_cache": 0, "k_quant_type": "NONE"}
    grouped(g, *declare(g, feeds), causal=causal, **defaults)
    visible = (np.arange(5) <= feeds["last"].reshape(2, 1, 1, 1)) & (np.tri(5) >= causal)
    wanted = attend(*(by_heads(feeds[name]) for name in "qkv"), hiding(visible))
    assert_close(by_heads(aliquot.Model(g.save(tmp_path, "y")).run(feeds)["y"]), wanted)


@pytest.mark.parametrize("floats", ["float32", "float16"])
@pytest.mark.parametrize("capacity", [0, 4, 7])
def test_a_cache_of_the_size_of_its_window(tmp_path, floats, capacity):
    g, window = Builder(floats), 4
    whole, bias = grouped_feeds(g, 2, 30, 0), g.normal(1, HEADS, 30, 30).astype(floats)
    inputs = [*declare(g, whole), "", "", "", *declare(g, {"bias": bias})]
    outputs = grouped(g, *inputs, local_window_size=window, sliding_window_cache=1)
    model = aliquot.Model(g.save(tmp_path, *outputs))
    q, k, v = (by_heads(whole[name]).astype(float) for name in "qkv")
    wanted = attend(q, k, v, bias + hiding(np.tri(30) - np.tri(30, k=-window))).astype(floats)
    # Rows that hold no position may hold anything.
    keys = values = np.full((2, KV_HEADS, capacity, WIDTH), np.nan, floats)
    capacity, start, held = capacity or window, 0, 0
    for end in 2, 3, 4, 5, 14, 15, 16, 17, 20, 21, 30:
        feeds = {name: whole[name][:, start:end] for name in "qkv"}
        feeds |= {"past_k": keys, "past_v": values, "bias": bias[:, :, start:end, :end]}
        feeds |= {"last": np.int32([end - 1] * 2), "total": np.array(end, np.int32)}
        y, keys, values = model.run(feeds).values()
        assert_close(by_heads(y), wanted[:, :, start:end])
        for _ in range(start, end):
            held = held + 1 if held < capacity else window
        assert keys.shape[2] == capacity
        np.testing.assert_array_equal(keys[:, :, :held], k[:, :, end - held : end])
        start = end
    with pytest.raises(ValueError, match="too short for a window of 4"):
        model.run(feeds | {"past_k": keys[:, :, :3], "past_v": values[:, :, :3]})
