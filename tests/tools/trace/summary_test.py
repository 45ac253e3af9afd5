"""`aliquot trace summary` and `diff`, and what the reader makes of bad files."""

import json
import os
import random
import subprocess

import pytest
from trace_files import (
    FIXTURE,
    HOSTILE,
    MAGIC,
    SHARING_PEAK,
    TRAINING,
    Trace,
    aliquot,
    loop_trace,
    sharing_trace,
    summary,
)


def sizes(rows):
    return {row["name"]: row["bytes"] for row in rows}


def test_aliases_count_once_and_the_parts_add_up(tmp_path):
    found = summary(sharing_trace().save(tmp_path / "t"))
    assert (found["peak_bytes"], found["events"], found["end_bytes"]) == (SHARING_PEAK, 18, 512)
    assert sizes(found["live_at_peak"]) == {"big": 4096, "relu": 3072}
    held = found["held_at_peak"]
    assert held.pop("held_bytes") == sum(held.values()) == 8192
    assert held["idle_arena_bytes"] == 1024
    assert found["plan"]["arena_bytes"] == SHARING_PEAK


def test_a_version_2_trace_opens():
    found = summary(TRAINING, "--by", "role")
    weights = 4 * (64 * 128 + 128 + 128 * 8 + 8)
    roles = sizes(found["live_at_peak"])
    assert roles["parameter"] == roles["gradient"] == weights
    assert found["process_at_peak"]["mapped_bytes"] == weights
    assert (found["steps"], found["peak_bytes"], found["truncated"]) == (2, 739_484, False)
    assert found["savings"][0]["line"] == "train.py:10 (<module>)"


def test_what_version_1_did_not_measure_is_unknown():
    assert summary(FIXTURE)["peak_resident_bytes"] is None
    assert "The whole process: unknown" in aliquot("trace", "summary", FIXTURE)
    assert "cannot group by role" in aliquot("trace", "summary", FIXTURE, "--by", "role", status=2)


def test_copies_and_refusals_come_with_reasons(tmp_path):
    text = aliquot("trace", "summary", sharing_trace().save(tmp_path / "t"))
    assert "big (Pad): the parts are not contiguous in memory" in text
    assert "big (Pad): a later node or the caller reads it" in text


def test_the_peak_is_that_of_a_byte_by_byte_count(tmp_path):
    rng = random.Random(1)
    for _ in range(10):
        trace, owners, at_peak = Trace(), {}, []
        for _ in range(200):
            kind = rng.choice(["allocate", "release", "release", "forward", "slice"])
            offset, size, node = rng.randrange(300), rng.randrange(60), rng.choice("abcde")
            trace.add(kind, offset, size, node=node)
            for byte in range(offset, offset + size):
                if kind == "release":
                    owners.pop(byte, None)
                elif kind == "allocate" or (kind == "forward" and byte in owners):
                    owners[byte] = node
            at_peak = max(at_peak, list(owners.values()), key=len)
        found = summary(trace.save(tmp_path / "t"))
        assert (found["peak_bytes"], found["end_bytes"]) == (len(at_peak), len(owners))
        assert sizes(found["live_at_peak"]) == {node: at_peak.count(node) for node in at_peak}
        assert found["plan"]["lower_bound_bytes"] == len(at_peak)


@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.parametrize("steps", [8, 500])
def test_a_leak_is_named_by_the_users_line_and_warming_up_is_not(tmp_path, steps, marked):
    growth = summary(loop_trace(steps, marked).save(tmp_path / "t"))["growth"]
    assert [row["name"] for row in growth] == ["train.py:9 (<module>)"]
    assert growth[0].get("bytes_per_step") == (64 if marked else None)
    assert summary(loop_trace(steps, marked, leak=0).save(tmp_path / "t"))["growth"] == []


def test_grouping(tmp_path):
    by_op = summary(sharing_trace().save(tmp_path / "t"), "--by", "op", "--top", 1)
    assert sizes(by_op["live_at_peak"]) == {"Pad": 4096}
    largest = summary(loop_trace().save(tmp_path / "t"), "--by", "stack")["live_at_peak"][0]
    assert largest["name"].endswith("torch/nn.py:900 (forward)\ntrain.py:3 (<module>)")


def test_a_range_counts_what_was_already_live(tmp_path):
    trace = loop_trace().save(tmp_path / "t")
    found = summary(trace, "--steps", "3:4")
    assert (found["steps"], found["allocations"]) == (2, 12)
    assert found["peak_bytes"] == found["plan"]["lower_bound_bytes"] == 75_000 + 5 * 64
    assert summary(trace, "--time", ":0.0000035")["peak_bytes"] == 50_000
    for option, value in [("--steps", "40:"), ("--time", "5:")]:
        assert "no event lies in" in aliquot("trace", "summary", trace, option, value, status=2)
    for option, value in [("--steps", "4:2"), ("--steps", "x"), ("--time", "nan:1")]:
        assert "expected" in aliquot("trace", "summary", trace, option, value, status=2)


def test_a_failed_allocation_is_named(tmp_path):
    trace = loop_trace()
    trace.add("failure", size=3 << 30, stack=[("train.py", "f", 11)])
    text = aliquot("trace", "summary", trace.save(tmp_path / "t"))
    assert "1 allocation failed, the last for 3.00 GiB" in text
    assert "at train.py:11 (f)" in text


def test_diff_names_what_changed(tmp_path):
    traces = [loop_trace(leak=leak).save(tmp_path / f"{leak}") for leak in (0, 64)]
    changes = json.loads(aliquot("trace", "diff", *traces, "--json"))["changes"]
    assert changes["live_at_peak"] == [
        {"name": "train.py:9 (<module>)", "op": "", "before_bytes": 0, "after_bytes": 12 * 64}
    ]
    assert "+768 B  train.py:9" in aliquot("trace", "diff", *traces)


def test_names_cannot_drive_the_terminal(tmp_path):
    trace = sharing_trace(HOSTILE).save(tmp_path / "t")
    assert "\x1b" not in aliquot("trace", "summary", trace)
    assert summary(trace)["live_at_peak"][0]["name"] == HOSTILE[:-1].decode() + "?"


def test_a_cut_trace_opens_up_to_its_last_whole_record(tmp_path):
    trace, ends = Trace(), []
    header = len(trace.data)
    for i in range(2):
        trace.add("allocate", 1000 * i, 1000, [("a.py", "f", i)], node=f"node{i}")
        ends.append(len(trace.data))
    path = tmp_path / "t"
    for length in range(header, len(trace.data) + 1):
        path.write_bytes(trace.data[:length])
        found, whole = summary(path), sum(end <= length for end in ends)
        assert (found["truncated"], found["events"]) == (True, whole)
        assert found["peak_bytes"] == 1000 * whole
    assert "cut off" in aliquot("trace", "summary", path)
    assert not summary(trace.save(path))["truncated"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not an aliquot trace"),
        (b'{"traceEvents": []}', "not an aliquot trace"),
        (MAGIC + b"\x03\x00\x00", "format version 3"),
        (MAGIC + b"\x01", "within its header"),
        (MAGIC + b"\x01\x00\x00\x7f", "at byte 13: unknown record type 127"),
        (MAGIC + b"\x01\x00\x00\x16\x10\x02", "not defined"),
        (MAGIC + b"\x01\x00\x00\x02\xff\xff\x7f", "over 4096 bytes"),
        (MAGIC + b"\x01\x00\x00\x01\x01", "follows the end mark"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, content, cause):
    path = tmp_path / "bad.trace"
    path.write_bytes(content)
    message = aliquot("trace", "summary", path, status=2)
    assert "bad.trace" in message
    assert cause in message


def test_no_damage_crashes_a_subcommand(tmp_path):
    rng, path = random.Random(2), tmp_path / "t"
    verbs = [["summary"], ["report", "-o", os.devnull]]
    verbs += [
        ["export", "-o", os.devnull, "--format", f] for f in ("perfetto", "snapshot", "pprof")
    ]
    for attempt in range(50):
        data = bytearray(rng.choice([FIXTURE, TRAINING]).read_bytes())
        data[rng.randrange(len(MAGIC), len(data))] ^= 1 << rng.randrange(7)
        path.write_bytes(data)
        command = [os.environ["ALIQUOT_COMMAND"], "trace", *verbs[attempt % len(verbs)], path]
        assert subprocess.run(command, capture_output=True, check=False).returncode in (0, 2)
