"""Scopes and plans from Python."""

import ctypes
import gc

import aliquot
import pytest

np = pytest.importorskip("numpy")


def test_writing_the_fields_makes_the_concatenation():
    parts, joined = aliquot.Scope([(2, 3), (0, 3), (4, 3)], np.float64).numpy()
    gc.collect()
    for index, part in enumerate(parts):
        np.add(np.zeros(part.shape), index, out=part)
    assert np.array_equal(joined, np.concatenate(parts))
    assert joined[:, 0].tolist() == [0, 0, 2, 2, 2, 2]
    assert np.shares_memory(joined, parts[2])


def test_padded_fields_are_aligned_with_zeros_between():
    parts, joined = aliquot.Scope([3, (2, 2)], "int32", padded=True).numpy()
    for part in parts:
        part[...] = 1
        assert part.ctypes.data % 64 == 0
    assert joined.tolist() == [1] * 3 + [0] * 13 + [1] * 4 + [0] * 12


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint64", "float16", "complex64", "float32"])
def test_dlpack_and_the_buffer_protocol_show_the_same_memory(dtype):
    field = aliquot.Scope([(2, 3)], np.dtype(dtype)).fields[0]
    np.asarray(field)[...] = np.arange(6).reshape(2, 3)
    viewed = np.from_dlpack(field)
    assert (viewed.dtype, viewed.shape) == (field.dtype, field.shape)
    del field
    assert viewed.tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(("copy", "flags"), [(True, 2), (False, 0), (None, 0)])
def test_dlpack_marks_a_copy_as_one(copy, flags):
    capsule = aliquot.Scope([(2, 3)]).fields[0].__dlpack__(max_version=(1, 0), copy=copy)
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    assert ctypes.c_uint64.from_address(address + 24).value == flags


def test_the_backing_goes_with_its_last_view():
    with aliquot.installed():
        before = aliquot.stats().live_bytes
        scope = aliquot.Scope([1000, 24])
        view, unused = np.from_dlpack(scope.fields[1]), scope.joined.__dlpack__()
        del scope, unused
        assert aliquot.stats().live_bytes == before + 4096
        del view
        assert aliquot.stats().live_bytes == before


@pytest.mark.parametrize(
    ("shapes", "options", "error", "message"),
    [
        ([], {}, ValueError, "field"),
        ([(2, 3), (2, 4)], {}, ValueError, "differ off axis 0"),
        ([(2, 3), (2, 4)], {"axis": 1}, ValueError, "interleaved"),
        ([(2,)], {"axis": 1}, ValueError, "no axis 1"),
        ([-1], {}, ValueError, "negative"),
        ([2], {"dtype": "str"}, TypeError, "no element type str"),
    ],
)
def test_bad_scopes(shapes, options, error, message):
    with pytest.raises(error, match=message):
        aliquot.Scope(shapes, **options)


def test_plans_reuse_bytes_and_are_validated():
    buffers = [(0, 2, 64), (1, 3, 32), aliquot.Buffer(2, 4, 64, id="last")]
    plan = aliquot.plan(buffers)
    assert (plan.height, plan.lower_bound, plan.outcome) == (96, 96, "optimal")
    assert aliquot.validate_plan(buffers, plan.offsets) == 96
    assert aliquot.plan(buffers, capacity=95, time_limit=5).outcome == "impossible"
    with pytest.raises(ValueError, match="last.*overlap"):
        aliquot.validate_plan(buffers, [0, 64, 32])
    with pytest.raises(ValueError, match="negative"):
        aliquot.plan([(0, 1, -5)])


def test_installing_twice_is_refused():
    with aliquot.installed(), pytest.raises(RuntimeError, match="already installed"):
        aliquot.install()
