"""`aliquot trace` on PyTorch's memory snapshots and profiles, here written by hand."""

import gzip
import json
import os
import pickle
import random
import subprocess

import pytest
from trace_files import aliquot, export, loop_trace, summary

MIB = 1 << 20
START = 0x7000_0000_0000


def frames(line, op="add_Tensor"):
    """Innermost first, with C++ among the Python, as `stacks="all"` records them."""
    return [
        {"filename": "??", "line": 0, "name": f"at::_ops::{op}::call(at::Tensor const&)"},
        {"filename": "/env/site-packages/torch/nn/linear.py", "line": 9, "name": "forward"},
        {"filename": "??", "line": 0, "name": "_PyEval_EvalFrameDefault"},
        {"filename": "train.py", "line": line, "name": "main"},
    ]


def segment(at, blocks, device=0, stream=0):
    """`blocks` has (MiB, the line that made it or None if it is free)."""
    return {
        "device": device,
        "address": START + at * MIB,
        "total_size": sum(size for size, _ in blocks) * MIB,
        "stream": stream,
        "segment_pool_id": (0, 0),
        "blocks": [
            {
                "size": size * MIB,
                "requested_size": size * MIB - 100,
                "state": "active_allocated" if line else "inactive",
                "frames": frames(line) if line else [],
            }
            for size, line in blocks
        ],
    }


def action(name, at, size, line=1, **more):
    return {"action": name, "addr": START + at * MIB, "size": size * MIB, "stream": 0} | {
        "frames": frames(line),
        **more,
    }


def partial_history():
    """4 MiB are from before the history. The peak adds 6, and 8 that await another stream."""
    history = [
        action("segment_alloc", 20, 8),
        action("alloc", 20, 8, line=11),
        action("free_requested", 20, 8),
        action("alloc", 4, 6, line=12),
        action("free_completed", 20, 8),
        action("segment_free", 20, 8),
        action("free_completed", 0, 4),
    ]
    for index, event in enumerate(history):
        event["time_us"] = 1_700_000_000_000_000 + index
    return {"segments": [segment(0, [(4, None), (6, 12), (2, None)])], "device_traces": [history]}


def save(tmp_path, data):
    path = tmp_path / "recording"
    path.write_bytes(data if isinstance(data, bytes) else pickle.dumps(data))
    return path


def sizes(rows):
    return {row["name"]: row["bytes"] / MIB for row in rows}


@pytest.mark.parametrize(
    "encode",
    [
        *(lambda data, n=n: pickle.dumps(data, n) for n in (2, 3, 4, 5)),
        lambda data: gzip.compress(pickle.dumps(data)),
        lambda data: json.dumps(data, indent=1).encode("utf-8-sig"),
    ],
)
def test_a_history_that_begins_midway(tmp_path, encode):
    found = summary(save(tmp_path, encode(partial_history())))
    assert (found["peak_bytes"], found["peak_held_bytes"]) == (18 * MIB, 20 * MIB)
    assert (found["allocations"], found["end_bytes"]) == (2, 6 * MIB)
    assert sizes(found["live_at_peak"]) == {
        "train.py:11 (main)": 8,
        "train.py:12 (main)": 6,
        "(no node or stack)": 4,
    }
    assert found["copied_bytes"] is found["peak_resident_bytes"] is found["roles"] is None


def test_every_verb_reads_a_snapshot(tmp_path):
    path = save(tmp_path, partial_history())
    assert sizes(summary(path, "--by", "op")["live_at_peak"]) == {"aten::add": 14, "(no op)": 4}
    assert "cannot group by role" in aliquot("trace", "summary", path, "--by", "role", status=2)
    assert "unknown" in aliquot("trace", "diff", path, loop_trace().save(tmp_path / "t"))
    aliquot("trace", "report", path, "-o", tmp_path / "page.html")
    assert json.loads(export(path, "perfetto", tmp_path).read_text())["traceEvents"]
    assert summary(export(path, "snapshot", tmp_path))["peak_bytes"] == 18 * MIB


def test_devices_and_streams_with_no_history(tmp_path):
    segments = [
        segment(0, [(2, 5), (2, None)]),
        segment(0, [(6, 7)], device=2),
        segment(8, [(4, 8)], device=2, stream=94),
    ]
    path = save(tmp_path, {"segments": segments, "device_traces": [[], [], []]})
    found = summary(path)
    peaks = {each["device"]: each["peak_bytes"] / MIB for each in found["processes"]}
    assert peaks == {"cuda:0": 2, "cuda:2": 10}
    assert sizes(found["streams"]) == {"0": 6, "94": 4}
    assert "no history" in found["remark"]
    assert found["seconds"] is None
    assert summary(path, "--device", "0")["peak_held_bytes"] == 4 * MIB
    assert "cuda:0, cuda:2" in aliquot("trace", "summary", path, "--device", "1", status=2)


def test_a_segment_that_expands_and_shrinks_in_parts(tmp_path):
    history = [action("segment_map", 4, 8), action("segment_unmap", 2, 4)]
    segments = [segment(0, [(2, 3)]), segment(6, [(6, None)])]
    found = summary(save(tmp_path, {"segments": segments, "device_traces": [history]}))
    assert (found["peak_held_bytes"], found["end_bytes"]) == (12 * MIB, 2 * MIB)


@pytest.mark.parametrize(("wanted", "cause"), [(8, "fragmentation"), (12, "live")])
def test_why_a_request_ran_out_of_memory(tmp_path, wanted, cause):
    failure = {"action": "oom", "size": wanted * MIB, "device_free": MIB, "frames": frames(30)}
    segments = [segment(0, [(4, None), (10, 3), (5, None)])]
    path = save(tmp_path, {"segments": segments, "device_traces": [[failure]]})
    found = summary(path)["failures"]
    assert (found["cause"], found["last_in"]) == (cause, "train.py:30 (main)")
    assert (found["idle_bytes"], found["largest_gap_bytes"]) == (9 * MIB, 5 * MIB)
    assert f"The cause is {cause}" in aliquot("trace", "summary", path)


def profile():
    def span(category, name, begin, length, **args):
        return {"ph": "X", "cat": category, "name": name, "ts": begin, "dur": length, "args": args}

    def memory(time, address, change, total):
        args = {"Addr": address * MIB, "Bytes": change * MIB, "Total Allocated": total * MIB}
        args |= {"Total Reserved": 20 * MIB, "Device Type": 1, "Device Id": 0}
        return {"ph": "i", "name": "[memory]", "ts": time, "args": args}

    number = {"Sequence number": 7}
    events = [
        memory(3, 100, 2, 7),
        memory(12.5, 200, 4, 11),
        memory(15, 300, -3, 8),
        span("user_annotation", "ProfilerStep#4", 0, 20),
        span("python_function", "nn.Module: Linear_0", 1, 8),
        span("cpu_op", "aten::linear", 2, 5, **number),
        span("cpu_op", "aten::addmm", 2.5, 2, **number),
        span("cpu_op", "autograd::engine::evaluate_function: AddmmBackward0", 10, 4, **number),
        span("cpu_op", "aten::mm", 12, 1),
    ]
    return json.dumps({"traceEvents": [event | {"pid": 1, "tid": 1} for event in events]}).encode()


def test_a_profile_counts_what_was_there_before_it(tmp_path):
    path = save(tmp_path, gzip.compress(profile()))
    found = summary(path, "--by", "op")
    assert (found["peak_bytes"], found["end_bytes"], found["steps"]) == (11 * MIB, 8 * MIB, 1)
    assert sizes(found["live_at_peak"]) == {"(no op)": 5, "aten::mm": 4, "aten::linear": 2}
    assert sizes(summary(path, "--by", "module")["live_at_peak"])["Linear_0"] == 6
    assert sizes(summary(path)["live_at_peak"])["AddmmBackward0"] == 4


def test_nothing_in_a_pickle_is_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for protocol in (2, 4):
        path = save(tmp_path, pickle.dumps({"segments": [MakesFolder()]}, protocol))
        assert "names a class or a function" in aliquot("trace", "summary", path, status=2)
    assert not (tmp_path / "made").exists()


def repetitive():
    """Small, because it shares its parts, but with 25 million events."""
    return {"segments": [], "device_traces": [[{"action": "snapshot"}] * 5000] * 5000}


def nested():
    value = []
    for _ in range(100):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pickle.dumps(partial_history())[:-40], "cut off"),
        (gzip.compress(profile())[:-40], "cut off"),
        (pickle.dumps(nested()), "nested more than 64"),
        (b"[" * 100_000, "nested more than 64"),
        (pickle.dumps(repetitive()), "same parts"),
        (pickle.dumps({"weights": [1.0]}), "neither"),
        (pickle.dumps({"segments": [{"address": -1}]}), "`address`"),
        (pickle.dumps({"segments": []}), "no memory"),
        (b'{"traceEvents": []}', "profile_memory=True"),
        (b"\xfd7zXZ\0", "xz -d"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_recording_is_refused_by_name(tmp_path, content, cause):
    message = aliquot("trace", "summary", save(tmp_path, content), status=2)
    assert "recording: " in message
    assert cause in message


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    path = save(tmp_path, b"\x80\x04")
    os.truncate(path, 3 << 30)
    assert "up to 2.00 GiB" in aliquot("trace", "summary", path, status=2)


def test_no_damage_crashes_the_readers(tmp_path):
    rng = random.Random(3)
    for whole in (pickle.dumps(partial_history()), profile()):
        for _ in range(20):
            data = bytearray(whole)
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
            path = save(tmp_path, bytes(data))
            command = [os.environ["ALIQUOT_COMMAND"], "trace", "report", path, "-o", os.devnull]
            assert subprocess.run(command, capture_output=True, check=False).returncode in (0, 2)
