"""The attention op against ONNX Runtime, from each form in which files have it."""

import aliquot
import pytest

np = pytest.importorskip("numpy")
pytest.importorskip("onnxruntime")

from decoders import LOWEST, Builder, check, decoder, random_past, tokens  # noqa: E402


@pytest.mark.parametrize("style", ["sdpa", "eager", "bmm", "Attention", "GroupQueryAttention"])
@pytest.mark.parametrize(("count", "past"), [(1, 0), (1, 70), (3, 17), (7, 0), (150, 33)])
def test_decoders_agree(tmp_path, style, count, past):
    path = decoder(tmp_path, style)
    grouped = style == "GroupQueryAttention"
    batch = 1 if grouped and count > 1 and past > 0 else 2
    feeds = tokens(count, count + past, batch=batch) | random_past(aliquot.Model(path), past, batch)
    if not grouped and count + past > 1:
        # With no past, the first queries of this sequence have no key that counts.
        feeds["attention_mask"][1, : 2 if style != "Attention" or past else 0] = 0
    check(path, feeds, threads=1 + count % 2)


@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(3, 1, 5), (20, 20, 24), (2, 2, 80)])
@pytest.mark.parametrize("count", [1, 5, 20])
def test_heads_of_any_number_and_width(tmp_path, heads, kv_heads, width, count):
    path = decoder(tmp_path, heads=heads, kv_heads=kv_heads, width=width)
    check(path, tokens(count, count + 40) | random_past(aliquot.Model(path), 40))


@pytest.mark.parametrize("style", ["sdpa", "eager", "Attention", "GroupQueryAttention"])
def test_a_prompt_takes_memory_in_proportion_to_its_length(tmp_path, style):
    model = aliquot.Model(decoder(tmp_path, style, heads=2, kv_heads=1))
    stats = model.run(tokens(500, 500) | random_past(model, 0)).stats
    # A mask alone would add a byte for each pair of positions.
    assert stats.arena_bytes + stats.unplanned_bytes < 500 * 2 * 16 * 4 * 6


MASKINGS = {
    "none": lambda g, s: s,
    "bias": lambda g, s: g.Add("bias", s),
    "replaced": lambda g, s: g.Where(g.Not("keep"), -2.0, s),
    "replaced, then bias": lambda g, s: g.Add(g.Where("keep", s, -2.0), "bias"),
    "bias, then replaced": lambda g, s: g.Where("keep", g.Add(s, "bias"), -2.0),
    "mask, then bias": lambda g, s: g.Add(g.Add(s, g.Where("keep", 0.0, LOWEST)), "bias"),
    "bias, then mask": lambda g, s: g.Add(g.Add(s, "bias"), g.Where("keep", -3.0, 0.0)),
    "by groups": lambda g, s: g.Where(g.Equal("rows", "columns"), s, LOWEST),
    "outside a band": lambda g, s: g.Where(
        g.Or(g.Greater("rows", "columns"), g.LessOrEqual(g.Add("rows", 2), "columns")), -1e9, s
    ),
}


@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize("count", [2, 70])
def test_masks(tmp_path, masking, count):
    g = Builder()
    keys = 900
    feeds = {"q": g.normal(2, 3, count, 8), "k": g.normal(2, 3, 8, keys).swapaxes(2, 3).copy()}
    feeds |= {"v": g.normal(2, 3, keys, 12), "bias": g.normal(3, count, keys)}
    feeds |= {"keep": g.normal(2, 3, count, keys) > 0, "columns": np.arange(keys) // 200}
    feeds["rows"] = g.random.integers(0, 6, (count, 1))
    feeds["keep"][0, 1, 1] = False
    for name, value in feeds.items():
        g.input(name, value.shape, value.dtype)
    scores = MASKINGS[masking](g, g.MatMul("q", g.Transpose("k", perm=[0, 1, 3, 2])))
    stats = check(g.save(tmp_path, g.MatMul(g.Softmax(scores), "v")), feeds).stats
    assert count == 2 or stats.arena_bytes < count * keys


def test_shapes_that_do_not_fit_are_refused(tmp_path):
    g = Builder()
    operands = [g.input(name, [1, heads, 5, 8]) for name, heads in {"q": 4, "k": 3, "v": 3}.items()]
    with pytest.raises(ValueError, match=r"keys \[1, 3, 5, 8\].*do not fit the queries"):
        aliquot.Model(g.save(tmp_path, g.Attention(*operands)))
