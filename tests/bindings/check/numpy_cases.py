"""Planted faults in NumPy programs, and right programs that look like them."""

import ctypes

import aliquot
import numpy as np
from cases import case, run_all


@case
def comparison_of_unwritten_floats():
    r"""read of unwritten memory: bytes \[72, 80\) of input 0 \(float64\[10\].* in numpy.greater"""
    a = np.empty(10)  # Made
    a[:9] = 1
    assert (a > 0).any()  # Caught


@case
def sum_of_unwritten_integers():
    r"""read of unwritten memory: .*int16\[3, 2\].* in numpy.add.reduce"""
    a = np.empty_like(np.zeros((3, 4), np.int16))  # Made
    a[:, ::2] = 1
    np.sum(a[::-1, 1::2])  # Caught


@case
def rows_stacked_on_an_empty_one():
    r"""read of unwritten memory: bytes \[0, 24\) .* in numpy.argmax"""
    rows = np.vstack([np.empty(3), np.ones(3)])  # Made
    rows.argmax()  # Caught


@case
def unwritten_floats_that_became_integers():
    r"""read of unwritten memory: bytes \[8, 20\) of input 0 \(int32\[5\].* in numpy.add.reduce"""
    a = np.empty(5)
    a[:2] = 1
    with np.errstate(invalid="ignore"):
        a.astype(np.int32).sum()  # Made, Caught


@case
def unwritten_bytes_that_were_copied():
    r"""read of unwritten memory: .*uint8\[9\].* in numpy.not_equal"""
    joined = np.concatenate([np.ones(3, np.uint8), np.empty(8, np.uint8)[[0, 1, 2, 3, 4, 5]]])
    np.not_equal(joined.copy(), 0)  # Caught


@case
def one_unwritten_element_in_a_loop():
    r"""read of unwritten memory: bytes \[16, 24\) .* in numpy.ndarray.__getitem__"""
    steps = np.empty(3, int)  # Made
    steps[:2] = 1
    assert steps[0] == steps[1]
    assert steps[2] > 0  # Caught


@case
def unwritten_mask():
    r"""read of unwritten memory: .* input 1 \(bool\[4\].* in numpy.ndarray.__getitem__"""
    np.ones((2, 4))[0, np.empty(4, bool)]  # Made, Caught


@case
def unwritten_input_of_a_library_function():
    r"""read of unwritten memory: .* in numpy.subtract"""
    a = np.empty(4, np.int32)  # Made
    a[:3] = 1
    np.diff(a)  # Caught


@case
def determinant_of_half_a_matrix():
    r"""read of unwritten memory: bytes \[16, 32\) .* in numpy.det"""
    a = np.empty((2, 2))  # Made
    a[0] = 1
    with np.errstate(invalid="ignore"):
        np.linalg.det(a)  # Caught


@case
def read_after_free():
    r"""read after free: bytes \[0, 24\) of input 1 .* in numpy.add"""
    a = np.arange(4)  # Made
    view = a[1:]
    a.resize(1000, refcheck=False)
    _ = 1 + view  # Caught


@case
def write_after_the_free_of_a_large_block():
    r"""write after free: bytes \[1000, 1004\)"""
    address = np.empty(65 << 20, np.uint8).ctypes.data  # Made
    np.ones(1000)
    ctypes.memset(address + 1000, 0, 4)


def windows():
    return np.lib.stride_tricks.sliding_window_view(np.arange(8.0)[::-1], 3, writeable=True)


@case
def windows_scaled_in_place():
    r"""overlapping elements: bytes \[-48, 0\) of the output \(float64\[6, 3\].* numpy.multiply"""
    frames = windows()
    frames *= np.hanning(3)  # Caught


@case
def windows_sorted_in_place():
    r"""overlapping elements: .* in numpy.sort"""
    windows().sort(axis=1)  # Caught


@case
def windows_as_the_output_of_a_method():
    r"""overlapping elements: .* in numpy.add.accumulate"""
    np.add.accumulate(np.ones((6, 3)), axis=1, out=windows())  # Caught


@case
def windows_assigned():
    r"""overlapping elements: .*float64\[5, 3\].* in numpy.ndarray.__setitem__"""
    windows()[1:] = [1, 2, 3]  # Caught


@case
def repeated_rows_assigned_through_a_mask():
    r"""overlapping elements: bytes \[0, 24\) .* in numpy.ndarray.__setitem__"""
    rows = np.lib.stride_tricks.as_strided(np.zeros(3), (3, 3), (0, 8))  # Made
    rows[np.eye(3, dtype=bool)] = 1  # Caught


@case
def windows_copied_to():
    r"""overlapping elements: .* in numpy.copyto"""
    np.copyto(windows(), 0, where=np.eye(6, 3, dtype=bool))  # Caught


@case
def writes_that_give_each_element_of_windows_one_value():
    frames, copy = windows(), windows().copy()
    for each in (frames, copy):
        each += 1
        np.sin(each, out=each)
        each[each < 0] = 0
        each[:] = each * 2
        np.copyto(each, each + 1)
    assert np.array_equal(frames, copy)
    frames[0] = frames[::3] = [1, 2, 3]
    interleaved = np.lib.stride_tricks.as_strided(np.zeros(8), (3, 2), (16, 24))
    interleaved += np.arange(2)


@case
def what_numpy_defines():
    a, mask = np.empty(8), np.arange(8) < 4
    a[:4] = 1
    np.add(a, 1, out=a, where=mask)
    assert a[:4].sum() == a.sum(where=mask) == np.where(mask, a, 0).sum() == 8
    assert (np.ma.masked_array(a, ~mask) * 2).sum() == 16
    np.full(100, 0x7FFA, np.int16).sum()
    assert a[3] + a.copy()[[0, 1]].sum() + a.astype("f4")[:4].sum() == 14
    gray = np.empty((9, 4), np.uint8)
    gray[:] = 127
    assert gray[:, 1].max() == 127
    b = np.ones((3, 3))
    np.matmul(b, b, out=b)
    b[1:] += b[:-1]


def verdict(function):
    try:
        aliquot.check_aliasing(function, np.arange(8.0) ** 2, out=np.zeros(8))
    except aliquot.CheckError as error:
        return str(error)
    return ""


def raw(array, count):
    return (ctypes.c_double * count).from_address(array.ctypes.data)


@case
def kit():
    def reverses(x, out):
        for i in range(len(x)):
            out[i] = x[-1 - i]

    def overruns(x, out):
        count = -(-len(x) // 8) * 8
        raw(out, count)[:] = [1] * count

    def peeks(x, out):
        out[:] = [value > 0 for value in raw(x, len(x) + 1)[1:]]

    def drops_tail(x, out):
        out[: len(x) // 8 * 8] = 1

    def trusts_scratch(x, out):
        out[:] = [value > 0 for value in memoryview(np.empty(len(x)))]

    assert verdict(np.negative) == ""
    assert "with 'out' in the memory of 'x': gives other bytes [32, 64) of 'out'" in verdict(
        reverses
    )
    assert "size 1: writes outside 'out', within its bytes [8, 64)" in verdict(overruns)
    assert "reads past an input: bytes [56, 64) of 'out'" in verdict(peeks)
    assert "size 1: leaves bytes [0, 8) of 'out' unwritten" in verdict(drops_tail)
    assert "from unwritten memory" in verdict(trusts_scratch)


if __name__ == "__main__":
    run_all()
