"""What a model makes its process hold: the reported sizes, the limits and the weight cache."""

import fcntl
import json
import os
import re
import resource
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from glob import glob

import aliquot
import pytest
from targets import LEAST_TARGET

np = pytest.importorskip("numpy")
onnx = pytest.importorskip("onnx")

MIB = 1 << 20
HELD = ["weight_bytes", "state_bytes", "cache_bytes", "arena_bytes", "unplanned_bytes"]


def save(path, text, weights, **options):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    onnx.save(model, path, **options)
    return path


def integers(*shape, seed=0, last=2049):
    """Sums of their products are exact in any order. The last is too long for 16 bits."""
    values = np.random.default_rng(seed).integers(-3, 4, shape, np.int8).astype(np.float32)
    values.flat[-1] = last if values.size > 10_000 else 0
    return values


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """A tied table of 64 MiB whose sizes need padding, two equal layers, and a causal mask."""
    text = """(int64[n] ids) => (float[1, ?] logits, float[n, ?] rows) {
        rows = Gather(table, ids)
        wide = MatMul(rows, first)
        same = MatMul(rows, second)
        keys = Transpose(same)
        scores = MatMul(wide, keys)
        size = Shape(scores)
        ones = ConstantOfShape <value = float[1] {1}> (size)
        mask = Trilu(ones)
        masked = Mul(scores, mask)
        top = ReduceMax(masked)
        sign = Sign(top)
        last = ReduceMax <axes = [0]> (rows)
        signed = Mul(last, sign)
        logits = Gemm <transB = 1> (signed, table)
    }"""
    layer = integers(250, 4000, seed=1)
    weights = {"table": integers(67_000, 250), "first": layer, "second": layer}
    return save(tmp_path_factory.mktemp("decoder") / "decoder.onnx", text, weights), weights


@pytest.fixture
def small(tmp_path):
    def write(seed=0, rows=4, **options):
        text = f"(float[{rows}, 200] x) => (float[?, ?] y) {{ h = MatMul(x, w) y = ReduceMax(h) }}"
        return save(tmp_path / "small.onnx", text, {"w": integers(200, 300, seed=seed)}, **options)

    return write


def check(path, seed=0, **options):
    x = integers(4, 200, seed=9)
    outputs = aliquot.Model(path, **options).run({"x": x})
    assert outputs["y"].item() == (x @ integers(200, 300, seed=seed)).max()
    return outputs.stats


@pytest.fixture
def command(build, tmp_path):
    def start(*words, env=None, **options):
        return subprocess.run(
            [build / "aliquot", "run", "--json", *words],
            cwd=tmp_path,
            env=os.environ | (env or {}),
            capture_output=True,
            text=True,
            timeout=120,
            **options,
        )

    return start


PRELUDE = """
    import json, sys, numpy as np, aliquot, aliquot._runtime
    def status(key):
        return int(open("/proc/self/status").read().split(key + ":")[1].split()[0]) << 10
"""


def test_the_sizes_add_up_to_the_growth_of_the_process(run, decoder):
    script = """
    before = status("VmRSS")
    model = aliquot.Model(sys.argv[1])
    print(json.dumps({"loading": status("VmHWM") - before}))
    for lengths in ([1500] * 2, [*range(3, 300, 7), 1600]):
        for length in lengths:
            stats = model.run({"ids": np.arange(length)}).stats
        sizes = {"grown": status("VmRSS") - before, "peak": status("VmHWM")}
        print(json.dumps(vars(stats) | sizes))
    """
    output = run(PRELUDE + script, args=[decoder[0]], hooked=False).stdout
    load, fixed, changing = map(json.loads, output.splitlines())
    once = decoder[1]["table"].nbytes + decoder[1]["first"].nbytes
    assert load["loading"] < once + 24 * MIB
    for report in (fixed, changing):
        assert once <= report["weight_bytes"] < 1.04 * once
        held = sum(report[key] for key in HELD)
        assert report["grown"] == pytest.approx(held, abs=0.1 * held + 16 * MIB)
        assert report["resident_bytes"] == pytest.approx(report["peak"], abs=2 * MIB)


@pytest.mark.parametrize("tied", [True, False])
def test_a_table_that_the_file_repeats_transposed_is_never_held_twice(run, decoder, tmp_path, tied):
    text = "(int64[2] ids) => (float[2, ?] y) { rows = Gather(table, ids) y = MatMul(rows, head) }"
    table = decoder[1]["table"][: None if tied else 5000]
    head = table.T.copy()
    head[-1, -1] += not tied
    path = save(tmp_path / "twice.onnx", text, {"table": table, "head": head})
    script = """
    before = status("VmRSS")
    np.save("y", aliquot.Model(sys.argv[1]).run({"ids": [-1, 7]})["y"])
    print(status("VmHWM") - before)
    """
    assert int(run(PRELUDE + script, args=[path], hooked=False).stdout) < table.nbytes + 24 * MIB
    assert np.array_equal(np.load(tmp_path / "y.npy"), table[[-1, 7]] @ head)


@pytest.mark.parametrize(
    ("dtype", "nodes"),
    [
        ("float16", "rows = Gather(table, ids) head = Transpose(table) y = MatMul(rows, head)"),
        (
            "float16",
            """all = Cast <to = 1> (table) rows = Gather(all, ids)
            head = Transpose(all) y = MatMul(rows, head)""",
        ),
        ("float16", "rows = Gather(table, ids) y = Gemm <transB = 1> (rows, table)"),
        (
            "int8",
            """codes = Gather(table, ids) rows = DequantizeLinear(codes, one)
            wide = DequantizeLinear(table, one) head = Transpose(wide) y = MatMul(rows, head)""",
        ),
    ],
)
def test_a_narrow_table_that_is_tied_is_held_once(tmp_path, dtype, nodes):
    text = f"(int64[2] ids) => (float[2, ?] z) {{ {nodes} z = Cast <to = 1> (y) }}"
    table = integers(3000, 50, last=1)
    weights = {"table": table.astype(dtype), "one": np.array(1, np.float32)}
    outputs = aliquot.Model(save(tmp_path / "tied.onnx", text, weights)).run({"ids": [-1, 7]})
    assert np.array_equal(outputs["z"], table[[-1, 7]] @ table.T)
    assert outputs.stats.weight_bytes < 1.3 * weights["table"].nbytes


def test_branches_that_share_their_weights_never_hold_them_twice(run, decoder, tmp_path):
    text = """(int64[2] ids, bool c) => (float[2, ?] y) { y = If(c) <
        then_branch = a () => (float[2, ?] p) { u = Gather(table, ids) p = MatMul(u, head) },
        else_branch = b () => (float[2, ?] q) {
            v = Gather(table, ids) w = Neg(v) q = MatMul(w, head) }>
    }"""
    table = decoder[1]["table"]
    path = save(tmp_path / "merged.onnx", text, {"table": table, "head": table.T.copy()})
    script = """
    before = status("VmRSS")
    model = aliquot.Model(sys.argv[1])
    np.save("y", [model.run({"ids": [-1, 7], "c": np.array(c)})["y"] for c in (True, False)])
    print(status("VmHWM") - before)
    """
    assert int(run(PRELUDE + script, args=[path], hooked=False).stdout) < table.nbytes + 24 * MIB
    product = table[[-1, 7]] @ table.T
    assert np.array_equal(np.load(tmp_path / "y.npy"), [product, -product])


def test_a_cache_holds_bodies_and_narrow_weights_and_serves_a_state(tmp_path):
    text = """(float[4, 200] x, bool c, float[?, 300] past) => (float[?, 300] present, float y) {
        w = DequantizeLinear(codes, scale)
        h = If(c) <
            then_branch = a () => (float[4, 300] p) { p = MatMul(x, w) },
            else_branch = b () => (float[4, 300] q) { q = MatMul(x, other) }>
        present = Concat <axis = 0> (past, h)
        y = ReduceSum <keepdims = 0> (present)
    }"""
    x, other = integers(4, 200), integers(200, 300, seed=2)
    codes = integers(200, 300, seed=1, last=1)
    weights = {"codes": codes.astype(np.int8), "scale": np.array(2, np.float32), "other": other}
    path = save(tmp_path / "branches.onnx", text, weights)
    for _ in ("cold", "warm"):
        model = aliquot.Model(path, cache_dir=tmp_path / "cache")
        state = model.new_state()
        for choice in (True, False):
            outputs = model.run({"x": x, "c": np.array(choice)}, state=state)
        assert np.array_equal(state["past"], np.vstack([2 * x @ codes, x @ other]))
        assert outputs.stats.weight_bytes == 0 and outputs.stats.mapped_bytes > other.nbytes


def test_processes_that_race_for_a_cache_share_one_file(decoder, command, tmp_path):
    def report(_):
        done = command(decoder[0], "--cache-dir", "cache")
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)

    with ThreadPoolExecutor(3) as pool:
        assert all(each["weight_bytes"] == 0 for each in pool.map(report, range(3)))
    assert len(os.listdir(tmp_path / "cache")) == 1


def test_a_warm_cache_gives_the_same_bits_without_private_memory(run, decoder, tmp_path):
    path, weights = decoder
    ids = np.array([0, 66_999, 12_345])
    plain = aliquot.Model(path).run({"ids": ids})
    assert np.array_equal(plain["rows"], weights["table"][ids])
    assert np.array_equal(plain["logits"][0], weights["table"] @ plain["rows"].max(0))
    aliquot.Model(path, cache_dir=tmp_path / "cache")
    script = """
    import resource
    before = status("RssAnon")
    resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + (32 << 20),) * 2)
    outputs = aliquot.Model(sys.argv[1], cache_dir="cache").run({"ids": [0, 66_999, 12_345]})
    assert status("RssAnon") - before < 16 << 20
    assert outputs.stats.weight_bytes == 0 and outputs.stats.mapped_bytes > 64 << 20
    np.save("logits", outputs["logits"])
    """
    run(PRELUDE + script, args=[path], hooked=False)
    assert np.load(tmp_path / "logits.npy").tobytes() == plain["logits"].tobytes()


@pytest.mark.parametrize("external", [False, True])
def test_a_cache_follows_what_its_model_holds_and_not_where_it_is(small, tmp_path, external):
    cache = tmp_path / "cache"
    for seed in (0, 1):
        (tmp_path / "data").unlink(missing_ok=True)
        path = small(seed, save_as_external_data=external, location="data")
        assert check(path, seed, cache_dir=cache).mapped_bytes > 0
    made = {file.stat().st_ino for file in cache.iterdir()}
    copy = shutil.copytree(tmp_path, tmp_path / "copy", ignore=lambda *_: ["cache", "copy"])
    for file in cache.iterdir():
        os.utime(file)
    renamed = (copy / path.name).rename(copy / "other.onnx")
    check(renamed, 1, cache_dir=cache, prefer="memory", threads=2)
    assert len(made) == 2 and {file.stat().st_ino for file in cache.iterdir()} == made
    fetched = aliquot.Model(path, fetch="h", cache_dir=cache).run({"x": integers(4, 200)})
    assert fetched["h"].shape == (4, 300)


def test_a_cache_sees_writes_through_a_mapping(small, tmp_path):
    path = small(save_as_external_data=True, location="data")
    weights = np.memmap(tmp_path / "data", np.float32, "r+", shape=(200, 300))
    for seed in (1, 2):  # Only the first write changes the file's times.
        weights[:] = integers(200, 300, seed=seed)
        check(path, seed, cache_dir=tmp_path / "cache")


@pytest.mark.parametrize("external", [False, True])
def test_a_model_that_changes_as_it_loads_poisons_no_cache(small, tmp_path, external):
    """The load has hashed its files and waits for the lock, when they are written over."""

    def write(seed):
        (tmp_path / "data").unlink(missing_ok=True)
        path = small(seed, save_as_external_data=external, location="data")
        return path, (tmp_path / "data" if external else path)

    other = write(1)[1].read_bytes()
    path, weights = write(0)
    own, cache = weights.read_bytes(), tmp_path / "cache"
    check(path, cache_dir=cache)
    (file,) = cache.iterdir()
    draft = file.rename(file.with_suffix(".weights.part"))
    with ThreadPoolExecutor(1) as pool, draft.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        load = pool.submit(aliquot.Model, path, cache_dir=cache)
        while sum(os.path.realpath(fd) == str(draft) for fd in glob("/proc/self/fd/*")) < 2:
            assert not load.done()
        weights.write_bytes(other)
    with pytest.raises(ValueError, match="it changed while it was being read"):
        load.result()
    weights.write_bytes(own)
    check(path, 0, cache_dir=cache)


def test_a_damaged_cache_is_made_again(small, tmp_path):
    path, cache = small(), tmp_path / "cache"
    check(path, cache_dir=cache)
    (file,) = cache.iterdir()
    whole = file.read_bytes()
    damaged = [whole[:size] for size in (0, 40, 200, len(whole) - 1)]
    damaged += [whole[:at] + b"\x7f" * 4 + whole[at + 4 :] for at in (0, 8, 16, 70, 150, 9000)]
    for content in damaged:
        file.write_bytes(content)
        file.with_suffix(".weights.part").write_bytes(whole * 2)
        assert check(path, cache_dir=cache).mapped_bytes > 0
        assert file.read_bytes()[4096:] == whole[4096:] and os.listdir(cache) == [file.name]


def test_a_model_outlives_its_files(small, tmp_path):
    path, feeds = small(), {"x": integers(4, 200)}
    plain, mapped = aliquot.Model(path), aliquot.Model(path, cache_dir=tmp_path / "cache")
    expected = plain.run(feeds)["y"]
    path.write_bytes(b"")
    shutil.rmtree(tmp_path / "cache")
    assert plain.run(feeds)["y"] == mapped.run(feeds)["y"] == expected
    assert os.listdir(tmp_path) == [path.name]


def test_the_command_shares_a_cache_with_python_but_not_with_another_cpu(small, command, tmp_path):
    path = small()
    check(path, cache_dir=tmp_path / "cache")
    (file,) = (tmp_path / "cache").iterdir()
    made = file.stat().st_ino
    report = json.loads(command(path.name, "--cache-dir", "cache", "--repeat", "2").stdout)
    assert report["weight_bytes"] == 0 < report["mapped_bytes"] < report["resident_bytes"]
    assert len(report["plan_ms"]) == 2 and file.stat().st_ino == made
    for folder, flags in {"plain": [], "mapped": ["--cache-dir", "cache"]}.items():
        done = command(
            path, "--output-dir", folder, *flags, env={"ALIQUOT_MAX_TARGET": LEAST_TARGET}
        )
        assert done.returncode == 0, done.stderr
    assert np.load(tmp_path / "plain/output_0.npy") == np.load(tmp_path / "mapped/output_0.npy")


def test_a_cache_that_cannot_be_written_costs_a_warning(small, command, tmp_path):
    path = small()
    with pytest.warns(RuntimeWarning, match="could not be cached"):
        assert check(path, cache_dir=path / "cache").mapped_bytes == 0

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    done = command(path, "--cache-dir", "cache", preexec_fn=fill_the_disk)
    assert done.returncode == 0 and "warning" in done.stderr
    assert json.loads(done.stdout)["weight_bytes"] > 0 and os.listdir(tmp_path / "cache") == []


def test_a_model_counts_towards_the_limit_and_the_trace_of_its_process(
    run, decoder, build, tmp_path
):
    script = """
    try:
        model = aliquot.Model(sys.argv[1])
    except MemoryError:
        sys.exit(7)
    stats = model.run({"ids": np.arange(100)}).stats
    assert aliquot.stats().peak_live_bytes >= stats.weight_bytes + stats.arena_bytes
    assert aliquot.stats().live_bytes < stats.weight_bytes + stats.arena_bytes
    try:
        model.run({"ids": np.arange(6000)})
    except MemoryError:
        sys.exit(8)
    """
    run(PRELUDE + script, "--memory-limit", "32M", args=[decoder[0]], status=7)
    run(PRELUDE + script, "--memory-limit", "100M", "--trace", "t", args=[decoder[0]], status=8)
    summary = [build / "aliquot", "trace", "summary", tmp_path / "t", "--json"]
    assert json.loads(subprocess.check_output(summary))["peak_bytes"] > decoder[1]["table"].nbytes


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can set groups")
def test_resident_bytes_is_right_for_a_user_with_many_groups(small, command):
    path, ballast = small(), np.ones(100 * MIB, np.uint8)  # Or it would give this process's peak.
    few, many = (
        json.loads(command(path, extra_groups=range(10**9, 10**9 + count)).stdout)["resident_bytes"]
        for count in (0, 1000)
    )
    assert many == pytest.approx(few, abs=4 * MIB) and many < ballast.nbytes


def least_total(attempt):
    with pytest.raises(MemoryError, match="past the total memory limit") as refusal:
        attempt()
    return int(re.search(r"needs at least (\d+) bytes", str(refusal.value))[1])


def test_a_total_limit_covers_the_planning_of_a_large_graph(run, tmp_path):
    nodes = " ".join(f"v{i + 1} = Tanh(v{i})" for i in range(8000))
    path = save(tmp_path / "deep.onnx", f"(float[200, 64] v0) => (float[] v8000) {{ {nodes} }}", {})
    least = least_total(lambda: aliquot.Model(path, total_memory_limit=1))
    script = f"""
    before = status("VmRSS")
    aliquot.Model(sys.argv[1], total_memory_limit={least}).run({{"v0": np.ones((200, 64), "f")}})
    print(status("VmHWM") - before)
    """
    assert int(run(PRELUDE + script, args=[path], hooked=False).stdout) < least + 12 * MIB


def test_a_total_limit_is_refused_at_load_with_the_least_that_fits(small, command, tmp_path):
    path, feeds = small(rows=3000), {"x": integers(3000, 200)}
    least = least_total(lambda: aliquot.Model(path, total_memory_limit=1))
    assert least_total(lambda: aliquot.Model(path, total_memory_limit=least - 1)) == least
    stats = aliquot.Model(path, total_memory_limit=least).run(feeds).stats
    assert 0.9 * least < sum(getattr(stats, key) for key in HELD) <= least
    mapped = least_total(lambda: aliquot.Model(path, total_memory_limit=1, cache_dir=tmp_path))
    assert mapped < least - 0.9 * stats.weight_bytes
    done = command(path, "--total-memory-limit", "100K")
    assert done.returncode == 1 and f"at least {least} bytes" in done.stderr


def test_a_total_limit_holds_while_shapes_change(small):
    path, limit = small(rows="n"), 1 * MIB
    assert least_total(lambda: aliquot.Model(path, total_memory_limit=1000)) > 200 * 300 * 4
    model = aliquot.Model(path, total_memory_limit=limit)
    for rows in range(1, 500, 20):
        stats = model.run({"x": integers(rows, 200)}).stats
        assert sum(getattr(stats, key) for key in HELD) <= limit
    feeds = {"x": integers(5000, 200)}
    least = least_total(lambda: model.run(feeds))
    aliquot.Model(path, total_memory_limit=least).run(feeds)


@pytest.mark.parametrize("width", [np.float16, "bfloat16"])
def test_exact_weights_are_held_in_16_bits_with_the_same_results(tmp_path, width):
    def exact(*shape):
        values = np.random.default_rng(shape[0]).standard_normal(shape, np.float32)
        if width == "bfloat16":
            return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)
        return values.astype(width).astype(np.float32)

    text = """(int64[n] ids) => (float[n, ?] y) {
        rows = Gather(table, ids)
        wide = MatMul(rows, up)
        hidden = Gemm <transB = 1> (wide, down, bias)
        summed = Add(hidden, rows)
        head = Transpose(table)
        y = MatMul(summed, head)
    }"""
    weights = {"table": exact(900, 320), "up": exact(320, 700), "down": exact(321, 700)[1:]}
    path = save(tmp_path / "exact.onnx", text, weights | {"bias": exact(320)})
    # What is fetched keeps its type.
    narrow, wide = aliquot.Model(path), aliquot.Model(path, fetch=["y", *weights])
    stored = sum(each.nbytes for each in weights.values())
    for length in (1, 5, 40):
        ours, theirs = (model.run({"ids": np.arange(length)}) for model in (narrow, wide))
        assert ours["y"].tobytes() == theirs["y"].tobytes()
        assert (ours.stats.narrowed_bytes, theirs.stats.narrowed_bytes) == (stored / 2, 0)
        assert ours.stats.weight_bytes < 0.55 * stored


def test_a_window_keeps_few_weights_resident_from_the_first_load_on(run, tmp_path):
    layers = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(8))
    text = f"(int64[n] ids) => (float[n, ?] h8) {{ h0 = Gather(table, ids) {layers} }}"
    random = np.random.default_rng(0)
    names = ["table", *(f"w{i}" for i in range(8))]
    weights = {name: random.standard_normal((1600, 1600), np.float32) / 40 for name in names}
    path = save(tmp_path / "deep.onnx", text, weights)
    script = """
    before = status("VmHWM")
    model = aliquot.Model(sys.argv[1], cache_dir="cache", weight_window="8MiB")
    for _ in range(2):
        outputs = model.run({"ids": np.arange(0, 1600, 97)})
    np.save("h8.npy", outputs["h8"])
    print(status("VmHWM") - before)
    """
    wanted = aliquot.Model(path).run({"ids": np.arange(0, 1600, 97)})["h8"]
    for most in (path.stat().st_size / 2, 18 * MIB):
        assert int(run(PRELUDE + script, args=[path], hooked=False).stdout) < most
        assert np.load(tmp_path / "h8.npy").tobytes() == wanted.tobytes()
    with pytest.raises(ValueError, match="needs a cache folder"):
        aliquot.Model(path, weight_window="8MiB")
    with pytest.raises(ValueError, match=r"needs at least \d+ bytes"):
        aliquot.Model(path, cache_dir=tmp_path / "cache", weight_window="1MiB")


def test_a_large_default_is_packed_and_can_still_be_fed(tmp_path):
    text = """(float[4, 200] x, float[200, 300] w, float[1] gain) => (float[4, 300] y) {
        h = MatMul(x, w)
        y = Mul(h, gain)
    }"""
    x, w, other = integers(4, 200), integers(200, 300, seed=1), integers(200, 300, seed=2)
    path = save(tmp_path / "defaults.onnx", text, {"w": w, "gain": np.float32([2])})
    model, from_bytes = aliquot.Model(path), aliquot.Model(path.read_bytes())
    named = aliquot.Model(path.read_bytes(), feed=["w"])
    path.unlink()
    assert [each.name for each in model.inputs] == ["x"]
    assert np.array_equal(model.run({"x": x, "gain": [3]})["y"], 3 * x @ w)
    for each in (model, named):
        assert np.array_equal(each.run({"x": x, "w": other})["y"], 2 * x @ other)
        assert np.array_equal(each.run({"x": x})["y"], 2 * x @ w)
    with pytest.raises(ValueError, match="name it as a feed"):
        from_bytes.run({"x": x, "w": other})
