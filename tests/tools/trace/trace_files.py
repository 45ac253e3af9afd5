"""Writes traces as docs/trace-format.md describes them, and runs `aliquot trace` on them."""

import json
import os
import subprocess
from pathlib import Path

import pytest

FIXTURE = Path(__file__).with_name("version1.trace")
TRAINING = FIXTURE.with_name("version2.trace")  # Two steps of Adam on mapped weights.
MAGIC = b"\x89ALIQUOT\r\n"
FIELDS = (
    *("time", "address", "bytes", "stack", "tensor", "type", "place", "node", "op", "slot"),
    *("source", "source_bytes", "source_tensor", "reason", "step", "thread"),
)
TEXT_FIELDS = {"tensor", "type", "node", "op", "source_tensor"}
KINDS = (
    *("pool_grew", "pool_shrank", "failure", "step_begin", "step_end", "op_begin", "op_end"),
    *("hold", "drop", "allocate", "release", "slice", "join", "forward", "refused", "copy"),
)
ARENA, OUTPUT = 1, 2
READ_LATER, NOT_CONTIGUOUS = 8, 13
BASE = 0x7F00_0000_0000
HOSTILE = '=1+1,"</script><img src=x onerror=alert(1)>\x1b[2J\n\\é'.encode() + b"\xff"


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


class Trace:
    """Events are a microsecond apart, and their addresses count from BASE."""

    def __init__(self):
        self.data = bytearray(MAGIC + varint(1) + varint(77) + varint(10**18))
        self.row = dict.fromkeys(FIELDS, 0)
        self.texts = {b"": 0}
        self.frames = {}
        self.step = -1

    def text(self, text):
        text = text.encode() if isinstance(text, str) else text
        if text not in self.texts:
            self.texts[text] = len(self.texts)
            self.data += b"\x02" + varint(len(text)) + text
        return self.texts[text]

    def stack(self, calls):
        """`calls` holds (file, function, line), outermost first."""
        caller = 0
        for file, function, line in calls:
            frame = (caller, self.text(file), self.text(function), line)
            if frame not in self.frames:
                self.frames[frame] = len(self.frames) + 1
                self.data += b"\x03" + b"".join(map(varint, frame))
            caller = self.frames[frame]
        return caller

    def add(self, kind, offset=0, size=0, stack=(), **fields):
        row = dict.fromkeys(FIELDS, 0)
        row.update({k: self.text(v) if k in TEXT_FIELDS else v for k, v in fields.items()})
        row.update(address=BASE + offset, bytes=size, stack=self.stack(stack))
        row.update(time=self.row["time"] + 1000, step=self.step + 1, thread=1)
        changes = [row[field] - self.row[field] for field in FIELDS]
        self.data += bytes([13 + KINDS.index(kind)])
        self.data += varint(sum(1 << bit for bit, change in enumerate(changes) if change))
        self.data += b"".join(varint(2 * c if c > 0 else -2 * c - 1) for c in changes if c)
        self.row = row

    def next_step(self):
        if self.step >= 0:
            self.add("step_end")
        self.step += 1
        self.add("step_begin")

    def save(self, path):
        path.write_bytes(self.data + b"\x01")
        return path


SHARING_PEAK = 7168


def sharing_trace(name="big"):
    """One step with each kind of sharing. The peak is a, b and `name`: 1024 + 2048 + 4096."""
    trace = Trace()

    def add(kind, offset, size, node, op, **fields):
        named = {"node": node, "op": op, "tensor": node, "type": f"uint8[{size}]"}
        trace.add(kind, offset, size, place=ARENA, **named, **fields)

    trace.next_step()
    trace.add("hold", 0, 8192, place=ARENA)
    add("allocate", 0, 1024, "a", "Conv", source=BASE, source_bytes=3072)
    add("allocate", 1024, 2048, "b", "Conv", source=BASE, source_bytes=3072)
    add("join", 0, 3072, "ab", "Concat")
    add("forward", 0, 3072, "relu", "Relu", source=BASE, source_tensor="ab")
    trace.add("op_begin", node=name, op="Pad")
    add("refused", 0, 4096, name, "Pad", source=BASE, source_tensor="relu", reason=READ_LATER)
    add("allocate", 4096, 4096, name, "Pad")
    add("copy", 4096, 3072, name, "Pad", source_tensor="relu", reason=NOT_CONTIGUOUS)
    trace.add("op_end", node=name, op="Pad")
    trace.add("release", 0, 3072)
    add("slice", 5120, 1024, "part", "Slice", source=BASE + 4096, source_tensor=name)
    trace.add("release", 4096, 1024)
    trace.add("release", 6144, 2048)
    add("allocate", 0, 512, "last", "Add")
    trace.add("release", 5120, 1024)
    trace.add("step_end")
    return trace


def loop_trace(steps=12, marked=True, leak=64):
    """Weights, a cache that warms up, temporaries, and `leak` bytes kept in each iteration."""
    trace = Trace()

    def allocate(offset, size, line):
        library = ("/usr/lib/python3/dist-packages/torch/nn.py", "forward", 900)
        trace.add("allocate", offset, size, [("train.py", "<module>", line), library])

    trace.add("pool_grew", size=1 << 20)
    allocate(0, 50_000, 3)
    for step in range(steps):
        if marked:
            trace.next_step()
        if step < 2:
            allocate(60_000 + 10_000 * step, 10_000, 5)
        for layer in range(5):
            allocate(100_000 + 1000 * layer, 1000, 7)
        if leak:
            allocate(200_000 + leak * step, leak, 9)
        for layer in range(5):
            trace.add("release", 100_000 + 1000 * layer, 1000)
    return trace


def require(found, name):
    """Skips a test whose reader is not installed, or fails it under ALIQUOT_REQUIRE_READERS=1."""
    if not found:
        stop = pytest.fail if os.environ.get("ALIQUOT_REQUIRE_READERS") == "1" else pytest.skip
        stop(f"{name} is not installed")
    return found


def aliquot(*arguments, status=0):
    command = [os.environ["ALIQUOT_COMMAND"], *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def summary(trace, *options):
    return json.loads(aliquot("trace", "summary", trace, "--json", *options))


def export(trace, form, folder, *options):
    output = folder / f"export.{form}"
    aliquot("trace", "export", trace, "--format", form, "--output", output, *options)
    return output
