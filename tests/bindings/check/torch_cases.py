"""Planted faults in PyTorch programs, and right programs that look like them."""

import contextlib
import copy
import ctypes
import multiprocessing
import threading

import aliquot
import numpy as np
import torch
from cases import case, run_all
from torch import nn

library = torch.library.Library("planted", "DEF")


def op(schema):
    def define(function):
        library.define(function.__name__ + schema)
        library.impl(function.__name__, function, "CPU")
        return getattr(torch.ops.planted, function.__name__)

    return define


def raw(tensor, count):
    """What an extension sees."""
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(tensor.data_ptr()))


@contextlib.contextmanager
def refused(error=RuntimeError, *parts):
    try:
        yield
    except error as raised:
        assert all(part in str(raised) for part in parts), raised
    else:
        raise AssertionError("nothing was raised")


# Saved tensors.


@case
def saved_input_through_data():
    r"""saved tensor changed: bytes \[4, 8\) .* aten::mul saved .*float32\[4\].* in MulBackward0"""
    x = torch.ones(4)  # Made
    loss = (torch.ones(4, requires_grad=True) * x).sum()
    x.data[1] = 5
    loss.backward()  # Caught


@case
def saved_output_through_numpy():
    r"""saved tensor changed: bytes \[8192, 9216\) .* aten::exp saved"""
    y = torch.ones(5000, requires_grad=True).exp()  # Made
    y.detach().numpy()[2100] = 0
    y.sum().backward()  # Caught


@case
def saved_batch_is_a_reused_numpy_buffer():
    r"""saved tensor changed: .* aten::linear saved"""
    batch = np.ones((2, 5, 3), np.float32)  # Made
    loss = nn.Linear(3, 2)(torch.from_numpy(batch)).sum()
    batch[:] = 2
    loss.backward()  # Caught


@case
def saved_weight_is_assigned():
    r"""saved tensor changed: .* aten::mul saved"""
    w = torch.ones(4, requires_grad=True)
    loss = (w * w).sum()
    w.data = w.data * 2
    loss.backward()  # Caught


@case
def saved_batch_is_shared_as_a_loaders_is():
    r"""saved tensor changed: .* aten::mul saved"""
    batch = torch.ones(4).share_memory_()
    loss = (torch.ones(4, requires_grad=True) * batch).sum()
    batch.numpy()[:] = 2
    loss.backward()  # Caught


@case
def saved_statistics_of_a_frozen_batch_norm():
    r"""saved tensor changed: .* aten::batch_norm saved"""
    norm = nn.BatchNorm1d(3).eval()  # Made
    loss = norm(torch.ones(2, 3)).sum()
    norm.running_var.data += 1
    loss.backward()  # Caught


@case
def shared_weights_that_another_process_trains():
    layer = nn.Linear(2, 2).share_memory()
    loss = layer(torch.ones(2, requires_grad=True)).sum()
    worker = multiprocessing.get_context("fork").Process(target=layer.weight.data.zero_)
    worker.start()
    worker.join()
    loss.backward()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        twice = 2 * x
        ctx.save_for_backward(twice)
        return x * x, twice

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient * ctx.saved_tensors[0]


@case
def saved_by_a_function_and_changed_by_an_extension():
    r"""saved tensor changed: bytes \[0, 8\) .* Square saved .* in SquareBackward"""
    y, twice = Square.apply(torch.ones(4, requires_grad=True))
    ctypes.memset(twice.data_ptr(), 0, 8)
    y.sum().backward()


@case
def changes_that_autograd_does_not_mind():
    w, x = torch.ones(4, requires_grad=True), torch.ones(2, 4)
    for _ in range(2):
        loss = (w * x[0]).square().sum() + (w + x[1]).sum()
        x.data[1] += 1
        loss.backward(retain_graph=True)
        w.data -= 0.1 * w.grad
    y = w * x[0]
    y.data -= 1
    y.backward(y.data)
    loss = (w * x).sum()
    x += 1
    with refused(RuntimeError, "modified by an inplace operation"):
        loss.backward()


# Schemas.


@op("(Tensor x) -> Tensor")
def spoils(x):
    raw(x, 4)[2] = 7
    return x + 1


@op("(Tensor x) -> Tensor")
def views(x):
    return torch.from_numpy(x.numpy()[1:])


@op("(Tensor x, Tensor(a!) out, int extra) -> ()")
def doubles(x, out, extra):
    raw(out, len(x) + extra)[:] = np.resize(2 * x.numpy(), len(x) + extra)


@op("(Tensor x) -> Tensor")
def drops_tail(x):
    y = torch.empty(len(x), dtype=torch.int32)
    y[:-1] = 1
    return y


@op("(Tensor x, Tensor(a!) cache, int at) -> Tensor(a!)")
def appends(x, cache, at):
    cache[at] = x
    return cache


@op("(Tensor(a) x, Tensor y) -> Tensor(a)")
def views_the_other(x, y):
    return y.view(-1)


WORKSPACE = np.zeros(4, np.float32)


@op("(Tensor x) -> Tensor")
def reuses(x):
    return torch.from_numpy(WORKSPACE).copy_(x)


@op("(Tensor x, int depth) -> Tensor")
def recurses(x, depth):
    return recurses(x, depth - 1) if depth else x + 1


@case
def undeclared_write():
    r"""undeclared write: bytes \[8, 12\) of argument 'x' .* in planted::spoils"""
    x = torch.ones(4)  # Made
    spoils(x)  # Caught


@case
def undeclared_alias():
    r"""undeclared alias: bytes \[0, 12\) of the result .* argument 'x'.* in planted::views"""
    x = torch.ones(4)  # Made
    views(x)  # Caught


@case
def alias_of_another_argument_than_is_declared():
    r"""undeclared alias: .* argument 'y'.* in planted::views_the_other"""
    views_the_other(torch.ones(4), torch.ones(4))  # Made, Caught


@case
def result_overwrites_the_last_one():
    r"""undeclared alias: .* the result of its last call.* in planted::reuses"""
    reuses(torch.ones(4))
    first = reuses(torch.ones(4))
    reuses(torch.zeros(4))  # Caught
    assert not first.any()


@case
def write_into_a_sibling_slice():
    r"""write outside output: bytes \[16, 20\) of argument 'out' .* in planted::doubles"""
    whole = torch.zeros(8)  # Made
    doubles(torch.ones(4), whole[:4], 1)  # Caught


@case
def write_between_the_elements_of_a_column():
    r"""write outside output: bytes \[4, 16\) of argument 'out'"""
    doubles(torch.ones(4), torch.zeros(4, 2)[:, 0], 0)  # Made, Caught


@case
def write_into_a_scopes_next_field():
    r"""write outside output: bytes \[16, 24\) of argument 'out'"""
    (first, _), _ = aliquot.Scope([4, 4]).torch()  # Made
    doubles(torch.ones(4), first, 2)  # Caught


@case
def write_past_a_block():
    r"""overrun: bytes \[16, 20\) .* in planted::doubles"""
    out = torch.zeros(4)  # Made
    doubles(torch.ones(4), out, 1)  # Caught


@case
def unwritten_result():
    r"""unwritten output: bytes \[396, 400\) of the result \(int32\[100\].* planted::drops_tail"""
    drops_tail(torch.ones(100)).sum()  # Caught


@case
def unwritten_out():
    r"""unwritten output: bytes \[12, 16\) of argument 'out'"""
    doubles(torch.ones(4), torch.empty(4), -1)  # Made, Caught


@case
def ops_that_keep_to_their_schemas():
    whole, cache = torch.empty(8), torch.empty(5, 4)
    doubles(torch.ones(4), whole[4:], 0)
    doubles(whole[4:], whole[:4], 0)
    doubles(whole, whole, 0)
    recurses(recurses(whole, 1), 1)
    assert appends(whole[:4], cache, 0)[:1].sum() == 32


# Overlaps.


@case
def product_over_its_own_input():
    r"""overlapping operands: bytes \[0, 36\) of argument 'out' .* 'self'.* in aten::mm"""
    a = torch.rand(3, 3)  # Made
    torch.mm(a, a, out=a)  # Caught


@case
def shifted_columns():
    r"""overlapping operands: .* of argument 'self' .* 'other'.* in aten::add_"""
    a = torch.ones(3, 4)  # Made
    a[:, 1:] += a[:, :-1]  # Caught


@case
def frames_scaled_in_place():
    r"""overlapping elements: bytes \[8, 56\) of argument 'self' \(float32\[7, 4\].* aten::mul_"""
    frames = torch.rand(16).unfold(0, 4, 2)  # Made
    frames *= torch.hann_window(4)  # Caught


@case
def function_applied_twice_to_frames():
    r"""overlapping elements: .* in aten::sin_"""
    torch.rand(16).unfold(0, 4, 2).sin_()  # Made, Caught


@case
def frames_as_the_output():
    r"""overlapping elements: .* of argument 'out' .* in aten::add"""
    torch.add(torch.rand(7, 4), 1, out=torch.zeros(16).unfold(0, 4, 2))  # Made, Caught


@case
def expanded_rows_filled_through_a_mask():
    r"""overlapping elements: bytes \[0, 16\) .* in aten::masked_fill_"""
    torch.zeros(1, 4).expand(3, 4).masked_fill_(torch.eye(3, 4).bool(), 1)  # Made, Caught


@case
def writes_that_give_each_element_of_frames_one_value():
    frames = torch.randn(16).unfold(0, 4, 2)
    copy = frames.clone()
    for each in (frames, copy):
        each.relu_().copy_(each * 2).masked_fill_(each > 1, 3).clamp_(max=2)
        each[each == 0] = 5
        each.t_().unsqueeze_(0)
    assert torch.equal(frames, copy)
    torch.ones(4).expand(3, 4).zero_().fill_(2)
    torch.ones(16).unfold(0, 4, 4).sin_()
    with refused(RuntimeError, "single memory location"):
        torch.ones(4).expand(3, 4).sin_()


@case
def overlaps_that_are_right():
    a, b = torch.rand(4, 4), torch.rand(4, 4)
    torch.add(a, a, out=a)
    torch.cumsum(a, 0, out=a)
    torch.addmm(a, b, b, out=a)
    torch.linalg.inv(b, out=b)
    a[:, 0] += a[:, 1]
    a[:, :3] = a[:, :1]
    a.fill_(a[0, 0])
    torch._foreach_mul_([a, b], [a, b])
    with refused(RuntimeError, "single memory location"):
        a[1:] += a[:-1]


# Unwritten and freed memory.


@case
def comparison_of_unwritten_floats():
    r"""read of unwritten memory: bytes \[1200, 4000\) of argument 'self' .* in aten::gt"""
    x = torch.empty(1000)  # Made
    x[:300] = 1
    assert (x > 0).any()  # Caught


@case
def unwritten_integers_that_were_moved():
    r"""read of unwritten memory: bytes \[0, 64\) .*float32\[20\].* in aten::sum"""
    counts = torch.cat([torch.empty(16, dtype=torch.uint8), torch.ones(4, dtype=torch.uint8)])
    counts.float().sum()  # Caught


@case
def unwritten_mask_on_another_thread():
    r"""read of unwritten memory: .* 'condition' \(bool\[3\].* in aten::where"""

    def pick():
        torch.where(torch.empty(3, dtype=torch.bool), 1, 2)  # Made, Caught

    thread = threading.Thread(target=pick)
    thread.start()
    thread.join()


@contextlib.contextmanager
def deterministic():
    """PyTorch then fills new memory with NaN, or with the largest integer."""
    torch._C._set_deterministic_algorithms(True)  # The public function imports the compiler.
    yield
    torch._C._set_deterministic_algorithms(False)


@case
@deterministic()
def unwritten_floats_that_pytorch_filled():
    r"""read of unwritten memory: bytes \[8, 16\) .* in aten::gt"""
    x = torch.empty_like(torch.ones(4))
    x[:2] = torch.nan
    assert not (x[:2] > 0).any()
    assert not (x > 0).any()


@case
@deterministic()
def grown_integers_that_pytorch_filled():
    r"""read of unwritten memory: bytes \[24, 40\) .*int64\[5\].* in aten::sum"""
    x = torch.arange(3).resize_(5)
    assert x[:3].sum() == 3
    x.sum()


@case
def read_after_free():
    r"""read after free: bytes \[0, 32\) .*int64\[4\].* in aten::sum"""
    array = np.arange(4)  # Made
    tensor = torch.from_numpy(array)
    array.resize(1000, refcheck=False)
    tensor.sum()  # Caught


@case
def unwritten_memory_that_changes_no_result():
    x, ones = torch.empty(4, 4), torch.ones(4, 4)
    x[0] = 1
    x.clone().double().t().contiguous()[:, 0].sum()
    x[torch.tensor([0])].sum()
    torch.where(ones > 0, ones, x).sum()
    torch.addmm(x, ones, ones, beta=0).sum()
    (torch.zeros_like(x) + x.new_ones(4) + ones.type_as(x)).sum()
    torch.empty(3).normal_().sum()
    torch.full((64,), 0x7FFA, dtype=torch.int16).sum()
    x.resize_(100).zero_().sum()


def train():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(2))
    lstm, layer = nn.LSTM(16, 8), nn.TransformerEncoderLayer(8, 2, 8)
    parameters = [*copy.deepcopy(net).parameters(), *net.parameters(), *lstm.parameters()]
    for _ in range(2):
        hidden = lstm(net(torch.randn(2, 2, 6, 6)) + net(torch.randn(2, 2, 6, 6)))[0]
        with torch.autocast("cpu"):
            layer(hidden).float().square().mean().backward()
        for parameter in parameters[4:]:
            parameter.data -= 0.1 * parameter.grad
    return torch.cat([parameter.flatten() for parameter in parameters])


@case
def training():
    global checked_weights
    checked_weights = train()


# The kit.


@case
def kit_on_ops():
    x = torch.rand(4, 4)
    aliquot.check_aliasing(torch.add, x, x + 1, out=torch.empty(4, 4))
    aliquot.check_aliasing(torch.nn.functional.dropout, x)
    with refused(aliquot.CheckError, "with 'out' in the memory of argument 0", "overlapping"):
        aliquot.check_aliasing(torch.mm, x, x + 1, out=torch.empty(4, 4))
    with refused(aliquot.CheckError, "undeclared write"):
        aliquot.check_aliasing(spoils, x[0])


if __name__ == "__main__":
    run_all()
    worker = multiprocessing.get_context("fork").Process(target=saved_input_through_data)
    worker.start()
    worker.join()
    with refused(aliquot.CheckError, "1 fault, 1 in workers"):
        aliquot.uninstall()
    assert torch.equal(train(), checked_weights)
