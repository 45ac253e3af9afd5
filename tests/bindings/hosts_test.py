"""The hooks, each inside its real host."""

import importlib.util
import json
import subprocess

import pytest


def needs(*modules):
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


pytestmark = needs("numpy")


def test_numpy_on_every_thread_and_across_installations(run):
    source = """
        import gc, numpy as np, aliquot
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(1)
        older = pool.submit(np.arange, 1000).result()
        with aliquot.installed():
            assert aliquot.hooked() == ("numpy",)
            kept = pool.submit(np.ones, 1 << 20).result()
            assert aliquot.stats().live_bytes == 8 << 20
            older.resize(5000, refcheck=False)
            assert older[999] == 999
            del older
        before = aliquot.stats().allocations
        later = np.ones(1 << 20)
        assert aliquot.stats().allocations == before and aliquot.hooked() == ()
        assert kept.sum() == 1 << 20
        del kept
        assert aliquot.stats().live_bytes == 0
        assert aliquot.trim() >= 8 << 20
        aliquot.install()
        outlives_the_interpreter = np.ones(1000)
    """
    assert run(source, hooked=False).stderr == ""


def test_numpy_zeros_are_zero_and_not_resident(run):
    run("""
        import numpy as np
        def resident(): return int(open("/proc/self/statm").read().split()[1]) * 4096
        for size in (10, 5000, 3_000_001):
            np.full(size, 7.0)
            assert not np.zeros(size).any()
        before = resident()
        for _ in range(2):
            np.zeros(1 << 30, np.uint8)
        assert resident() - before < 64 << 20
        grown = np.fromiter(iter(range(100_000)), np.int64)
        assert (grown == np.arange(100_000)).all()
    """)


def test_numpy_carries_on_past_the_limit(run):
    source = """
        import numpy as np, aliquot
        kept = []
        try:
            for _ in range(100): kept.append(np.ones(1 << 17))
        except MemoryError:
            print(len(kept))
        kept.clear()
        assert np.ones(1 << 20).sum() == 1 << 20
        assert aliquot.stats().peak_held_bytes <= 10 << 20
    """
    result = run(source, "--memory-limit", "10M")
    assert result.stdout == "9\n"
    assert "1 refused" in result.stderr


def test_numpy_with_little_address_space(run):
    run("""
        import resource, numpy as np
        used = int(open("/proc/self/statm").read().split()[0]) * 4096
        resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20), resource.RLIM_INFINITY))
        for mebibytes in range(10, 170, 30):
            assert np.ones(mebibytes << 20, np.uint8)[-1] == 1
        try:
            np.ones(1 << 30, np.uint8)
        except MemoryError:
            assert np.ones(1 << 20).all()
        else:
            raise AssertionError
    """)


def test_check_names_the_line_of_an_overrun(run):
    source = """\
        import ctypes, numpy as np
        assert np.isnan(np.empty(100)).all() and not np.zeros(100).any()
        array = np.ones(4, np.float32)
        ctypes.memset(array.ctypes.data, 0, {})
    """
    assert "found no faults" in run(source.format(16), "--check").stderr
    report = run(source.format(20), "--check", status=1).stderr
    assert "overrun" in report
    assert "script.py:3" in report


def test_trace_has_the_stack_of_the_peak(run, build, tmp_path):
    source = """
        import numpy as np
        def make_big(): return np.empty(1 << 20)
        make_big()
    """
    run(source, "--trace", "run.trace")
    command = [build / "aliquot", "trace", "summary", tmp_path / "run.trace", "--json"]
    summary = subprocess.check_output(command, text=True)
    assert 8 << 20 <= json.loads(summary)["peak_bytes"] < 9 << 20
    assert b"make_big" in (tmp_path / "run.trace").read_bytes()


@needs("torch")
def test_torch(run):
    """In one process, since importing PyTorch is slow."""
    source = """
        import copy, pickle, torch, aliquot
        from torch.utils.data import DataLoader, TensorDataset

        def train():
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8))
            data = TensorDataset(torch.randn(8, 3, 32, 32))
            for (batch,) in DataLoader(data, 4, num_workers=2, multiprocessing_context="fork"):
                model(batch).relu().square().mean().backward()
            return model[0].weight.grad

        expected = train()
        older = torch.ones(1000).to_mkldnn()
        with aliquot.installed(memory_limit="100M"):
            assert "torch" in aliquot.hooked()
            del older
            assert torch.equal(train(), expected) and aliquot.stats().allocations > 10
            try:
                torch.empty(1 << 30)
            except RuntimeError as error:
                assert "can't allocate memory" in str(error)
            else:
                raise AssertionError
            with torch.autograd.profiler.profile(profile_memory=True) as profile:
                kept = torch.ones(1 << 20)
            assert max(event.cpu_memory_usage for event in profile.function_events) == 4 << 20
            blocked = kept.to_mkldnn()
            assert aliquot.stats().live_bytes >= 8 << 20
            for duplicate in (copy.deepcopy, lambda tensor: pickle.loads(pickle.dumps(tensor))):
                before = aliquot.stats().live_bytes
                twin = duplicate(kept)
                assert aliquot.stats().live_bytes - before == 4 << 20 and torch.equal(twin, kept)
                del twin
        del blocked
        assert torch.equal(copy.deepcopy(kept), kept)
        assert torch.equal(train(), expected) and kept.sum() == 1 << 20

        with aliquot.installed(check=True):
            assert torch.empty(100).isnan().all()

        parts, joined = aliquot.Scope([(1, 2, 3), (1, 4, 3)], torch.bfloat16, axis=1).torch()
        for part in parts:
            torch.rand(part.shape, out=part)
        assert torch.equal(joined, torch.cat(parts, 1)) and joined.data_ptr() == parts[0].data_ptr()
    """
    assert "aliquot:" not in run(source, hooked=False).stderr


@needs("onnxruntime")
def test_a_worker_hooks_a_host_that_imports_another(run):
    source = """
        import subprocess, sys
        subprocess.run([sys.executable, "-c", "import onnxruntime, numpy; numpy.ones(9)"])
    """
    assert "1 worker hooked numpy, onnxruntime" in run(source).stderr


@needs("torch")
def test_torch_without_a_compiler_keeps_its_allocator(run, tmp_path):
    env = {"CXX": "no-such-compiler", "XDG_CACHE_HOME": str(tmp_path)}
    result = run("import torch; print(int(torch.ones(3).sum()))", env=env)
    assert result.stdout == "3\n"
    assert "torch keeps its own allocator" in result.stderr
    assert "no-such-compiler" in result.stderr


@needs("onnx", "onnxruntime")
def test_onnxruntime(run):
    source = """
        import numpy as np, onnx.parser, onnxruntime, aliquot
        model = onnx.parser.parse_model('''
            <ir_version: 8, opset_import: ["": 17]>
            g (int64[1] n) => (float[1] y) {
                ones = ConstantOfShape <value = float[1] {1}> (n)
                y = ReduceSum(ones)
            }''')
        session = onnxruntime.InferenceSession(model.SerializeToString())
        try:
            session.run(None, {"n": np.array([1 << 28])})
        except Exception as error:
            print(error)
        shrink = onnxruntime.RunOptions()
        shrink.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        assert session.run(None, {"n": np.array([1 << 22])}, shrink)[0] == 1 << 22
        assert aliquot.stats().peak_live_bytes >= 16 << 20
    """
    result = run(source, "--memory-limit", "100M")
    assert "bad_alloc" in result.stdout
    assert "hooked numpy, onnxruntime" in result.stderr
