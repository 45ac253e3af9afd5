"""`aliquot.GrowingScope` in place of concatenating in a loop."""

import json
import subprocess

import aliquot
import pytest

np = pytest.importorskip("numpy")


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_it_equals_concatenation_and_copies_nothing(axis):
    random = np.random.default_rng(0)
    scope = aliquot.GrowingScope(axis)
    parts = [np.moveaxis(random.random((count, 2, 3)), 0, axis) for count in (0, 4, 1, 0, 300)]
    results = [scope.append(part) for part in parts]
    for count, result in enumerate(results, 1):
        np.testing.assert_array_equal(result, np.concatenate(parts[:count], axis))
    assert np.shares_memory(results[1], scope.numpy())
    assert (len(scope), scope.copied_bytes) == (305, 0)


def test_clones_windows_and_truncations():
    scope = aliquot.GrowingScope()
    before = scope.append([1, 2, 3])
    clone = scope.clone()
    scope.drop(1)
    clone.truncate(2)
    assert scope.append([4]).tolist() == [2, 3, 4]
    assert clone.append([5]).tolist() == [1, 2, 5]
    assert before.tolist() == [1, 2, 3]
    assert (scope.copied_bytes, clone.copied_bytes) == (0, 16)


def test_misuse_changes_nothing():
    scope = aliquot.GrowingScope(axis=1)
    with pytest.raises(ValueError, match="no axis 1"):
        scope.append(np.ones(3))
    with pytest.raises(ValueError, match="nothing was appended"):
        scope.numpy()
    scope.append(np.ones((2, 1)))
    with pytest.raises(ValueError, match=r"float32 of shape \(2, 1\).* to float64"):
        scope.append(np.ones((2, 1), np.float32))
    with pytest.raises(ValueError, match=r"other sizes are \(2,\)"):
        scope.append(np.ones((3, 1)))
    with pytest.raises(ValueError, match="of 1"):
        scope.truncate(2)
    assert scope.numpy().tolist() == [[1], [1]]


def test_it_grows_under_a_limit_on_address_space(run):
    source = """
        import resource, numpy, aliquot
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (64 << 20),) * 2)
        scope = aliquot.GrowingScope()
        try:
            while True:
                scope.append(numpy.full((1, 1 << 18), len(scope) % 251, numpy.uint8))
        except MemoryError:
            rows = scope.numpy()
        assert len(rows) >= 4 * 24
        assert all((row == index % 251).all() for index, row in enumerate(rows))
    """
    run(source, hooked=False)


def test_the_limit_the_counters_and_the_trace_of_the_process_see_it(run, build, tmp_path):
    source = f"""
        import numpy, pytest, aliquot
        rows = numpy.ones((64, 4096), numpy.float32)
        with aliquot.installed(memory_limit="32MiB", trace="{tmp_path}/t.trace"):
            scope = aliquot.GrowingScope()
            with pytest.raises(MemoryError):
                for _ in range(200):
                    scope.append(rows)
            held = len(scope) // 64
            assert 30 <= held <= 32 and aliquot.stats().live_bytes >> 20 == held
            scope.drop(64 * 10 + 32)
            scope.truncate(64 * 5)
            assert aliquot.stats().live_bytes >> 20 == 5
            view = scope.append(rows)
            del scope
            assert aliquot.stats().live_bytes >> 20 == 6
            del view
            assert aliquot.stats().live_bytes >> 20 == 0
    """
    run(source, hooked=False)
    words = [build / "aliquot", "trace", "summary", tmp_path / "t.trace", "--json"]
    assert 30 <= json.loads(subprocess.check_output(words))["peak_bytes"] >> 20 <= 32


def test_it_takes_and_gives_pytorch_tensors():
    torch = pytest.importorskip("torch")
    scope = aliquot.GrowingScope(axis=2)
    parts = [torch.randn(2, 3, count, 4).bfloat16() for count in (0, 5, 1, 1)]
    for part in parts:
        keys = scope.append(part)
    assert torch.equal(keys, torch.cat(parts, 2))
    assert keys.data_ptr() == scope.torch().data_ptr()
    with pytest.raises(ValueError, match="gradient"):
        scope.append(parts[1].requires_grad_())
