"""State that is carried from step to step, against ONNX Runtime fed its own outputs."""

import copy
import json
import resource
import runpy
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import aliquot
import pytest

np = pytest.importorskip("numpy")
pytest.importorskip("onnxruntime")

from decoders import (  # noqa: E402
    Builder,
    as_past,
    assert_close,
    decoder,
    random_past,
    reference,
    tokens,
)

KEYS = "past_key_values.0.key"


class Generation:
    """A state, and beside it the past that the reference has reached."""

    def __init__(self, path, batch=1, model=None, masked=True):
        self.model, self.reference = model or aliquot.Model(path), reference(path)
        self.batch, self.masked = batch, masked
        self.state, self.past = self.model.new_state(), random_past(self.model, 0, batch)

    def step(self, count=1, seed=0):
        total = self.state.length + count if self.masked else None
        feeds = tokens(count, total, batch=self.batch, seed=seed + self.state.length)
        outputs, wanted = self.model.run(feeds, state=self.state), self.reference(feeds | self.past)
        assert list(outputs) == ["logits"]
        assert_close(outputs["logits"], wanted["logits"])
        self.past = as_past(wanted)
        assert outputs.stats.state_bytes == sum(part.nbytes for part in self.past.values())
        return outputs.stats


@pytest.mark.parametrize(
    "style", ["sdpa", "eager", "bmm", "Attention", "GroupQueryAttention", "unknown"]
)
@pytest.mark.parametrize("batch", [1, 2])
def test_generations_agree_after_truncating_and_from_clones(tmp_path, style, batch):
    run = Generation(decoder(tmp_path, style), batch)
    run.step(9)
    copied = [run.step().copied_bytes for _ in range(30)]
    assert (copied[-1] > copied[0]) == (style == "unknown")

    run.state.truncate(20)
    run.past = {name: part[:, :, :20] for name, part in run.past.items()}
    assert (run.step().copied_bytes == copied[0]) == (style != "unknown")
    branches = [(run.state.clone(), run.past) for _ in range(2)]
    for seed, (run.state, run.past) in enumerate(branches):
        run.step(seed=100 * seed)
        branches[seed] = run.state, run.past
    for run.state, run.past in branches:
        run.step()
        assert_close(run.state[KEYS], run.past[KEYS])

    run.state.reset()
    run.batch, run.past = 3, random_past(run.model, 0, 3)
    assert run.state.nbytes == run.state.length == 0
    run.step(2)


@pytest.mark.parametrize("style", ["sdpa", "eager", "Attention", "GroupQueryAttention"])
@pytest.mark.parametrize("cache", ["float16", "float32"])
def test_a_decoder_of_16_bits_reads_its_cache_where_it_lies(tmp_path, style, cache):
    run = Generation(decoder(tmp_path, style, floats="float16", cache=cache))
    early = [run.step(count) for count in (9, 1)][-1]
    late = [run.step(count) for count in (300, 70, 1)][-1]
    assert late.copied_bytes == early.copied_bytes
    assert late.arena_bytes + late.unplanned_bytes < late.state_bytes / 4
    assert run.state[KEYS].dtype == cache


def test_a_generation_keeps_three_plans_and_resizes_the_last(tmp_path):
    """For no past, for one row, and for more, also where that equals the heads or their width."""
    run = Generation(decoder(tmp_path, heads=6, kv_heads=3))
    sizes = [run.step().cache_bytes for _ in range(20)]
    assert max(sizes) < 3.5 * sizes[0]


def test_the_example_generates_the_likeliest_tokens(tmp_path):
    example = runpy.run_path(Path(__file__).parents[2] / "docs/examples/decoding/generate.py")
    path, text = decoder(tmp_path), [3, 1, 4]
    model, whole = aliquot.Model(path), reference(path)
    for token in islice(example["generate"](model, list(text)), 6):
        feeds = tokens(1, len(text)) | {"input_ids": np.array([text])} | random_past(model, 0)
        assert token == whole(feeds)["logits"][0, -1].argmax()
        text.append(token)


def test_a_past_can_be_set(tmp_path):
    run = Generation(decoder(tmp_path), batch=2)
    assert run.state[KEYS].shape == (1, 2, 0, 16)
    run.past = random_past(run.model, 11, 2)
    for name in run.state:
        run.state[name] = run.past[name]
    run.state[KEYS][...] = 0  # A copy.
    assert run.state.length == 11
    run.step(3)


def test_a_window_gives_back_what_it_drops(tmp_path):
    run = Generation(decoder(tmp_path, window=8), masked=False)
    stats = [run.step(count) for count in [3, 1, 20, *[1] * 10]]
    assert stats[-1].state_bytes == stats[2].state_bytes
    assert stats[-1].copied_bytes == 0
    assert run.state.length == 34
    assert_close(run.state[KEYS], run.past[KEYS])
    with pytest.raises(ValueError, match="window has dropped"):
        run.state.truncate(30)


def test_states_share_a_model_on_many_threads(tmp_path):
    path = decoder(tmp_path)
    model = aliquot.Model(path)
    runs = [Generation(path, model=model) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: [runs[i].step(1 + i % 2, seed=i) for _ in range(25)], range(4)))


@pytest.mark.parametrize("style", ["sdpa", "Attention", "unknown"])
def test_trees_of_clones_reorders_and_truncations_agree_on_threads(tmp_path, style):
    root = Generation(decoder(tmp_path, style), batch=3)
    root.step(70)

    def branch_of(run):
        branch = copy.copy(run)
        branch.state = run.state.clone()
        return branch

    def wander(trunk, seed):
        random, runs = np.random.default_rng(seed), [trunk]
        for _ in range(40):
            run = runs[random.integers(len(runs))]
            match random.integers(4):
                case 0:
                    runs.append(branch_of(run))
                case 1:
                    order = random.integers(run.batch, size=random.integers(1, 5))
                    run.state.reorder(order.tolist())
                    run.batch, run.past = len(order), {k: a[order] for k, a in run.past.items()}
                case 2:
                    length = int(random.integers(run.state.length // 2, run.state.length)) + 1
                    run.state.truncate(length)
                    run.past = {k: a[:, :, :length] for k, a in run.past.items()}
            run.step(int(random.integers(1, 3)), seed=1000 * seed)
        for run in runs:
            assert_close(run.state[KEYS], run.past[KEYS])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(wander, [branch_of(root) for _ in range(3)], range(3)))
    root.step()


def test_errors_leave_the_state_whole(tmp_path):
    run = Generation(decoder(tmp_path))
    model, state = run.model, run.state
    run.step(4)
    for feeds, message in [
        (tokens(1, 5, batch=2), "'batch' of 2, but in the state's .* it is 1"),
        (tokens(1, 5) | {"input_ids": np.array([[99]])}, "99"),
        (tokens(1, 3), "mask|broadcast"),
        (tokens(1, 5) | {KEYS: run.past[KEYS]}, "cannot be fed too"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.run(feeds, state=state)
    with pytest.raises(ValueError, match=r"float32\[batch, 2, past, 16\], but was given"):
        state[KEYS] = np.zeros((1, 3, 4, 16), np.float32)
    with pytest.raises(KeyError, match="no input 'keys'"):
        state["keys"]
    with pytest.raises(ValueError, match="4 positions to 5"):
        state.truncate(5)
    with pytest.raises(ValueError, match="another model"):
        aliquot.Model(tmp_path / "model.onnx").run(tokens(1, 5), state=state)
    run.step()


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ({"nothing": KEYS}, "no output 'nothing'"),
        ({"present.0.key": "nothing"}, "no input 'nothing'"),
        ({"present.0.key": KEYS, "present.1.key": KEYS}, "two outputs"),
        ({"logits": KEYS}, "cannot be carried"),
    ],
)
def test_wrong_pairs_are_refused(tmp_path, pairs, message):
    with pytest.raises(ValueError, match=message):
        aliquot.Model(decoder(tmp_path)).new_state(pairs)


def test_a_limit_stops_the_growth_and_loses_nothing(tmp_path):
    path = decoder(tmp_path, kv_heads=4, width=32)
    run = Generation(path, model=aliquot.Model(path, total_memory_limit="2MiB"))
    with pytest.raises(MemoryError, match="for states"):
        for _ in range(40):
            stats = run.step(30)
    assert 1 << 19 < stats.state_bytes == run.state.nbytes <= (2 << 20) - stats.weight_bytes
    assert_close(run.state[KEYS], run.past[KEYS])


def test_grouped_query_attention_refuses_sequences_that_are_out_of_step(tmp_path):
    run = Generation(decoder(tmp_path, "GroupQueryAttention"), batch=2)
    run.step(3)
    feeds = tokens(1, 4, batch=2)
    feeds["attention_mask"][1, 2] = 0
    with pytest.raises(ValueError, match="takes no padding"):
        run.model.run(feeds, state=run.state)
    run.step()


def scattering_model(folder, form):
    """Writes one row of a cache, and then gathers from it by an index that may be wrong."""
    g = Builder()
    cache, row = g.input("cache", [1, 4, 500, 8]), g.input("row", [1, 4, 1, 8])
    at, pick = g.input("at", [1], "int64"), g.input("pick", [1], "int64")
    if form == "TensorScatter":
        g.TensorScatter(cache, row, at, out="written")
    elif form == "ScatterND":
        heads = np.stack([np.zeros(4, int), np.arange(4)], 1)
        indices = g.Concat(heads, g.Expand(at, [4, 1]), axis=1)
        g.ScatterND(cache, indices, g.Reshape(row, [4, 8]), out="written")
    else:
        cache, row = (g.Transpose(x, perm=[2, 0, 1, 3]) for x in (cache, row))
        written = g.ScatterND(cache, g.Unsqueeze(at, [1]), row)
        g.Transpose(written, perm=[1, 2, 0, 3], out="written")
    return g.save(folder, g.Gather("written", pick, axis=2, out="y"), "written")


@pytest.mark.parametrize("form", ["TensorScatter", "ScatterND", "transposed"])
def test_a_cache_of_fixed_size_is_updated_in_place(tmp_path, form):
    model = aliquot.Model(scattering_model(tmp_path, form))
    state, wanted = model.new_state(), np.zeros((1, 4, 500, 8), np.float32)

    def feeds(at, pick):
        return {"row": np.full((1, 4, 1, 8), at, np.float32), "at": [at], "pick": [pick]}

    for at in (3, 7, 499):
        outputs = model.run(feeds(at, 3), state=state)
        wanted[:, :, at] = at
        assert (outputs["y"] == 3).all()
        assert outputs.stats.copied_bytes + outputs.stats.unplanned_bytes < 200
    with pytest.raises(ValueError, match="500"):
        model.run(feeds(8, 500), state=state)
    clone = state.clone()
    assert model.run(feeds(9, 9), state=clone).stats.copied_bytes >= wanted.nbytes
    np.testing.assert_array_equal(state["cache"], wanted)
    if form != "transposed":
        assert model.run(feeds(1, 1) | {"cache": wanted}).stats.copied_bytes >= wanted.nbytes


def test_recurrent_state_starts_as_zeros_and_an_encoders_keys_are_kept(tmp_path):
    g = Builder()
    x, h = g.input("x", ["batch", 3]), g.input("h0", [1, "any", 3])
    g.Tanh(g.Add(g.Add(x, h), g.Mul(g.input("keys", [3]), g.input("gain", [1]))), out="hn")
    path = g.save(tmp_path, g.Neg("hn", out="y"), "hn", g.Identity("gain", out="same_gain"))
    model = aliquot.Model(path)
    state = model.new_state()
    assert state.pairs == {"hn": "h0", "same_gain": "gain"}
    x, h = g.normal(2, 3), 0
    state["gain"] = np.float32([2])
    with pytest.raises(ValueError, match="'keys' was not given"):
        model.run({"x": x}, state=state)
    state["keys"] = keys = g.normal(3)
    for _ in range(3):
        h = np.tanh(x + h + 2 * keys)
        out = np.empty((1, 2, 3), np.float32)
        model.run({"x": x}, state=state, out={"y": out})
        assert_close(out[0], -h)


def merged_decoder(folder):
    """As optimum writes one. Without a past it makes an encoder's keys, and with one reads them."""
    from onnx import helper

    g = Builder()
    g.input("x", ["batch", 2, "count", 8]), g.input("encoded", ["batch", 2, "source", 8])
    own = g.input("past_key_values.decoder", ["batch", 2, "past", 8])
    other = g.input("past_key_values.encoder", ["batch", 2, "source", 8])
    choice = g.input("use_cache_branch", [1], "bool")

    def attend(keys):
        return g.MatMul(g.Softmax(g.MatMul("x", g.Transpose(keys, perm=[0, 1, 3, 2]))), keys)

    def branch(keys, read, given):
        outputs = g.Add(attend(keys), attend(read)), keys, given
        values = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(g.nodes[len(done) :], "branch", [], values)
        done[:] = g.nodes
        return graph

    done = []
    encoded = g.Tanh("encoded")
    first = branch(g.Neg("x"), encoded, encoded)
    later = branch(g.Concat(own, g.Neg("x"), axis=2), other, g.Identity(np.zeros((0, 2, 1, 8))))
    g.nodes.clear()
    outputs = ["y", "present.decoder", "present.encoder"]
    return g.save(folder, *g.If(choice, then_branch=later, else_branch=first, out=outputs))


def test_a_merged_decoder_grows_its_own_keys_and_keeps_the_encoders(tmp_path):
    path = merged_decoder(tmp_path)
    model, wanted, normal = aliquot.Model(path), reference(path), Builder().normal
    state, encoded = model.new_state(), normal(2, 2, 30, 8)
    past = {name: normal(2, 2, 1, 8) for name in state}

    def step(count, *, continues, say=False):
        feeds = {"x": normal(2, 2, count, 8), "encoded": encoded}
        chosen = feeds | {"use_cache_branch": np.array([continues])}
        outputs, right = model.run(chosen if say else feeds, state=state), wanted(chosen | past)
        assert_close(outputs["y"], right["y"])
        assert_close(model.run(chosen | past)["y"], right["y"])
        past.update({name: part for name, part in as_past(right).items() if part.size > 0})
        for name in state:
            assert_close(state[name], past[name])
        return outputs.stats.copied_bytes

    step(3, continues=False)
    assert [step(1, continues=True, say=say) for say in (False, True)] == [0, 0]
    state.truncate(2)
    past["past_key_values.decoder"] = past["past_key_values.decoder"][:, :, :2]
    with pytest.raises(ValueError, match="MatMul|multiply|fit"):
        feeds = {"x": normal(2, 2, 1, 8), "encoded": normal(3, 2, 9, 8)}
        model.run(feeds | {"use_cache_branch": [False]}, state=state)
    step(1, continues=True)
    encoded = normal(2, 2, 11, 8)
    step(4, continues=False, say=True)
    assert state.length == 4


def test_the_command_checks_both_branches_of_a_merged_decoder(tmp_path, build):
    words = [build / "aliquot", "check", merged_decoder(tmp_path), "--state", "--repeat=3"]
    assert json.loads(subprocess.check_output([*words, "--json"]))["findings"] == []


def test_an_empty_cache_takes_its_free_sizes_from_the_first_rows(tmp_path):
    g = Builder()
    x = g.input("x", ["batch", 1, 6])
    for name, sizes in {"a": ["width"], "b": ["width"], "c": [None]}.items():
        past = g.input(f"past_{name}", ["batch", "length", *sizes])
        x = g.ReduceSum(g.Concat(past, x, axis=1, out=f"present_{name}"), [1])
    model = aliquot.Model(g.save(tmp_path, x, "present_a", "present_b", "present_c"))
    state = model.new_state()
    sums = [model.run({"x": np.ones((2, 1, 6), np.float32)}, state=state)[x] for _ in range(3)]
    assert_close(sums[-1], np.full((2, 1, 6), 10.0))


def test_layers_that_were_alike_may_part(tmp_path):
    """Their shapes are worked out once for all, as long as they agree."""
    g = Builder()
    a, b, c = (g.input(name, [name]) for name in "abc")
    parts = [a, b, g.Concat(c, c, axis=0), g.Concat(c, g.normal(3), axis=0), g.Neg(a)]
    sizes = [g.Cast(g.Mul(g.Shape(part), 2), to=1) for part in parts]
    sums = [g.Add(g.Add(g.ReduceSum(c), size), float(i)) for i, size in enumerate(sizes)]
    path = g.save(tmp_path, g.Concat(*sums, axis=0, out="y"))
    for later in [(8, 8, 4), (6, 7, 3), (7, 7, 3), (7, 7, 4), (6, 6, 5)]:
        model = aliquot.Model(path)
        for lengths in [(6, 6, 3), later]:
            feeds = {name: g.normal(length) for name, length in zip("abc", lengths, strict=True)}
            assert_close(model.run(feeds)["y"], reference(path)(feeds)["y"])


def test_a_model_with_nothing_to_carry_says_so(tmp_path):
    g = Builder()
    with pytest.raises(ValueError, match="give the pairs"):
        aliquot.Model(g.save(tmp_path, g.Relu(g.input("input", [2]), out="output"))).new_state()


def test_feeding_the_cache_back_faults_in_no_fresh_pages(tmp_path):
    model = aliquot.Model(decoder(tmp_path, kv_heads=4, width=32))
    past, kept = random_past(model, 1000), []
    for length in range(1001, 1025):
        if length == 1005:
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        past = as_past(model.run(tokens(1, length) | past))
        if length == 1001:
            kept = past[KEYS], past[KEYS].copy()
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
    assert faults < 2 * sum(part.nbytes for part in past.values()) / resource.getpagesize()
    np.testing.assert_array_equal(*kept)


def test_the_spare_blocks_of_a_loop_go_with_its_last_outputs(tmp_path):
    model = aliquot.Model(decoder(tmp_path, kv_heads=4, width=32))

    def spare_bytes(keeps_outputs):
        past = random_past(model, 1000)
        for length in range(1001, 1004):
            past = as_past(model.run(tokens(1, length) | past))
        past = past if keeps_outputs else None
        return model.trim()

    assert spare_bytes(True) > 4 * 1000 * 4 * 32 * 4 > spare_bytes(False)


@pytest.mark.parametrize(
    ("style", "way"), [("sdpa", "read where it lies"), ("unknown", "copied for a MatMul")]
)
def test_the_command_explains_checks_and_traces_several_steps(tmp_path, build, style, way):
    path = decoder(tmp_path, style)

    def command(*words):
        return json.loads(subprocess.check_output([build / "aliquot", *words, "--json"]))

    flags = [path, "--state", "--repeat=3", "--dim=count=2", "--dim=past=1000"]
    report = command("explain", *flags, f"--trace={tmp_path}/t.trace")
    assert report["state_bytes"] == 4 * 2 * 1006 * 16 * 4
    assert [output["name"] for output in report["outputs"]] == ["logits"]
    assert len(report["state"]) == 1
    assert report["state"][0].startswith(f"{KEYS} and 3 more: ")
    assert way in report["state"][0]
    assert command("trace", "summary", tmp_path / "t.trace")["peak_bytes"] >= report["state_bytes"]
    checked = command("check", *flags)
    assert checked["findings"] == []
    assert checked["nodes"] >= 2 * command("check", path, "--state")["nodes"]
