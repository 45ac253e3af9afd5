"""Chains that run by bands of rows, and batches that run as a loop, against ONNX Runtime."""

import numpy as np
import pytest
from networks_test import SHARING_OFF, Net
from onnx import numpy_helper


def banded(net, output):
    """The report with `--prefer memory`, which must take bands, keep its bits and pass `check`."""
    net.save(output)
    report = net.explain("--prefer=memory")
    assert any("bands of" in cut for cut in report["cuts"]), report["cuts"]
    assert report["unplanned_bytes"] == 0
    np.testing.assert_array_equal(report["y"], net.explain("--prefer=memory", *SHARING_OFF)["y"])
    checked = net.command("check", "--prefer=memory", "--threads=2")
    assert checked.returncode == 0, checked.stdout + checked.stderr
    return report


def denoiser(folder, rows):
    net = Net(folder, (1, 3, rows, 160))
    x = net.Relu(net.conv("x", 3, 32, 3))
    for _ in range(3):
        x = net.Relu(net.conv(x, 32, 32, 3))
    return banded(net, net.Sub("x", net.conv(x, 32, 3, 3)))


def test_a_layer_holds_few_rows_beyond_its_overlap(tmp_path):
    layers, row = 4, 32 * 160 * 4
    scratch = 2**18  # Winograd's.
    assert denoiser(tmp_path, 262)["arena_bytes"] < scratch + (2 * layers + 24) * row


def test_a_taller_image_needs_no_more(tmp_path):
    short, tall = denoiser(tmp_path, 131), denoiser(tmp_path, 655)
    assert short["arena_bytes"] < 32 * 131 * 160 * 4 / 2
    assert tall["arena_bytes"] <= 1.25 * short["arena_bytes"]
    assert len(tall["tensors"]) == len(short["tensors"])


@pytest.mark.parametrize("rows", [131, 262])
def test_bands_of_tiles_give_the_bits_of_the_whole(tmp_path, rows):
    net = Net(tmp_path, (1, 3, rows, 81))
    x = net.conv("x", 3, 32, 3)
    x = net.Add(x, net.conv(net.Relu(net.conv(x, 32, 32, 3)), 32, 32, 3))
    x = net.conv(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), 32, 48, 3, pads=[0, 1, 2, 1])
    report = banded(net, net.conv(net.conv(x, 48, 32, 3), 32, 2, 3))
    whole = net.explain()
    assert not any("bands of" in cut for cut in whole["cuts"])
    np.testing.assert_array_equal(report["y"], whole["y"])


def test_narrow_weights_and_codes_take_bands(tmp_path):
    def arena(form):
        net = Net(tmp_path, (1, 3, 240, 240))
        x = "x"
        for inputs, outputs in [(3, 32), (32, 32), (32, 32), (32, 3)]:
            weights = net.weights(outputs, inputs, 3, 3)
            if form == "codes":
                x = net.QuantizeLinear(x, 0.125, np.uint8(128))
                x = net.DequantizeLinear(x, 0.125, np.uint8(128))
                weights = net.DequantizeLinear(np.sign(weights).astype(np.int8), 1 / 16)
            elif form == "halves":
                net.constants.append(numpy_helper.from_array(weights.astype(np.float16), f"w{x}"))
                weights = net.Cast(f"w{x}", to=1)
            x = net.Conv(x, weights, pads=[1] * 4)
        return banded(net, x)["arena_bytes"]

    assert max(arena("halves"), arena("codes")) <= 2 * arena("floats")


def test_explain_says_what_ended_a_chain(tmp_path):
    net = Net(tmp_path, (1, 3, 200, 160))
    x = net.conv(net.conv(net.conv("x", 3, 32, 3), 32, 32), 32, 16, 3, strides=[4, 4])
    cuts = banded(net, net.GlobalAveragePool(x))["cuts"]
    assert "(GlobalAveragePool) needs whole tensors" in cuts[0]


def strides_and_dilations(net):
    x = net.conv(net.conv("x", 3, 40, 5), 40, 40, 3, dilations=[3, 1], pads=[1, 1, 4, 1])
    x = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
    x = net.conv(x, 40, 24, 4, pads=None, auto_pad="SAME_LOWER", strides=[3, 1])
    return net.AveragePool(x, kernel_shape=[3, 2], pads=[1, 1, 1, 0], count_include_pad=1)


def residuals_and_joins(net):
    x = net.conv("x", 3, 32, 3)
    x = net.Relu(net.Add(x, net.conv(net.Relu(net.conv(x, 32, 32, 3)), 32, 32, 3)))
    x = net.Concat(x, net.conv(x, 32, 32, 5, group=32), axis=1)
    return net.conv(net.Mul(x, net.weights(1, 64, 1, 1)), 64, 2, 3)


def enlargements(net):
    x = net.conv("x", 3, 16, 3, strides=[4, 4])
    x = net.ConvTranspose(x, net.weights(16, 16, 4, 4), strides=[2, 2], pads=[1, 1, 1, 1])
    x = net.Resize(net.conv(x, 16, 32, 3), "", [1.0, 1.0, 2.0, 1.0], mode="linear")
    x = net.ConvTranspose(x, net.weights(32, 32, 2, 2), strides=[2, 2])
    return net.DepthToSpace(net.conv(x, 32, 12, 3), blocksize=2)


def padding_and_sizes(net):
    x = net.Pad(net.conv("x", 3, 32), [0, 0, 3, 1, 0, 0, 2, 1], mode="reflect")
    x = net.conv(x, 32, 32, 3, pads=[0, 0, 0, 0])
    sizes = [1, 32, 2 * (net.x.shape[2] + 3), net.x.shape[3]]
    return net.conv(net.Resize(x, "", "", sizes, mode="cubic"), 32, 1, 3)


def a_skip_connection(net):
    skip = net.Relu(net.conv(net.conv("x", 3, 32, 3), 32, 32, 3))
    low = net.MaxPool(skip, kernel_shape=[3, 2], strides=[3, 2], ceil_mode=1)
    low = net.Mul(low, net.GlobalAveragePool(low))
    up = net.Resize(net.conv(low, 32, 32, 3), "", "", [1, 32, *net.x.shape[2:]])
    return net.conv(net.conv(net.Concat(skip, up, axis=1), 64, 32, 3), 32, 1)


@pytest.mark.parametrize(
    "chain",
    [
        strides_and_dilations,
        residuals_and_joins,
        enlargements,
        padding_and_sizes,
        a_skip_connection,
    ],
)
def test_local_ops_give_the_same_image_by_bands(tmp_path, chain):
    net = Net(tmp_path, (1, 3, 203, 188))
    banded(net, chain(net))


def test_a_cheap_image_is_made_twice_for_its_squeeze_and_excite_block(tmp_path):
    net = Net(tmp_path, (1, 3, 203, 188))
    x = net.conv(net.conv(net.conv("x", 3, 64, 3), 64, 64, 5), 64, 16, 3)
    wide = net.conv(x, 16, 128)
    gate = net.Sigmoid(net.conv(net.GlobalAveragePool(wide), 128, 128))
    report = banded(net, net.conv(net.Add(wide, net.Mul(wide, gate)), 128, 2, 3))
    assert report["arena_bytes"] < 128 * 203 * 188 * 4 / 2


def test_a_signal_is_banded_in_time(tmp_path):
    net = Net(tmp_path, (1, 1, 40_001))
    x = net.Tanh(net.Conv("x", net.weights(64, 1, 10), strides=[5]))
    x = net.Tanh(net.Conv(x, net.weights(64, 64, 3), strides=[2]))
    x = net.ConvTranspose(x, net.weights(64, 32, 8), strides=[4], pads=[2, 2])
    banded(net, net.Conv(x, net.weights(1, 32, 7), pads=[3, 3]))


def test_a_large_batch_is_a_loop_on_either_side_of_what_mixes_samples(tmp_path):
    net = Net(tmp_path, (67, 3, 24, 24))
    x = net.conv(net.Tanh(net.conv(net.conv("x", 3, 64, 3), 64, 64, 3)), 64, 4)
    x = net.Sub(x, net.ReduceMean(x, [0]))
    x = net.Reshape(net.conv(net.Tanh(net.conv(x, 4, 64, 3)), 64, 4), [67, -1])
    report = net.check(x)
    assert report["ops"]["_Pieces"] >= 2 and len(report["tensors"]) < 20
    assert report["copied_bytes"] == 0
    assert report["arena_bytes"] < 67 * 64 * 24 * 24 * 4 / 2  # No wide tensor is whole.
    assert net.command("check").returncode == 0


def test_a_batch_may_end_in_a_slice_of_a_list(tmp_path):
    net = Net(tmp_path, (3, 33, 17))
    x = net.ReduceSum(net.MatMul("x", net.weights(17, 130)), [1, 2], keepdims=0)
    net.check(net.Slice(net.Relu(x), [0], [3], [-1]))


def test_every_limit_is_met_down_to_what_prefer_memory_takes(tmp_path):
    net = Net(tmp_path, (1, 1, 125, 37))
    x = net.Add("x", net.conv(net.Erf(net.conv("x", 1, 64, 3)), 64, 1))
    x = net.Resize(x, "", [1.0, 1.0, 3.0, 3.0], mode="linear")
    x = net.ConvTranspose(x, net.weights(1, 7, 1, 1), pads=[1, 1, 1, 1])
    net.save(net.Concat(x, net.weights(1, 1, 373, 109), axis=1))
    least, most = (net.explain(f"--prefer={each}")["arena_bytes"] for each in ("memory", "speed"))
    assert least < most
    for limit in np.linspace(least, most, 12, dtype=int):
        assert net.explain(f"--memory-limit={limit}")["arena_bytes"] <= limit
