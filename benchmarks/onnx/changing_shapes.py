#!/usr/bin/env python3
"""Compares one loaded model with ONNX Runtime while its batch size and other free sizes change.

aliquot must be importable. Inputs are seeded random; a mask hides the last quarter of each text.
The exit status is 1 if an output differs by more than 2e-4 of its largest value.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import aliquot
import numpy as np
import onnxruntime

SIZES = [(1, 128), (3, 17), (8, 64), (1, 1), (2, 256), (1, 128)]  # The batch, and any other.
TOLERANCE = 2e-4


def make_feed(random: np.random.Generator, spec: aliquot.Input, batch: int, other: int) -> Any:
    shape = [
        size if isinstance(size, int) else other if axis else batch
        for axis, size in enumerate(spec.shape or ())
    ]
    if spec.dtype.startswith("float"):
        return random.standard_normal(shape).astype(spec.dtype)
    if "mask" in spec.name:
        return np.broadcast_to(np.arange(other) <= other * 3 // 4, shape).astype(spec.dtype)
    return random.integers(0, 2 if "type" in spec.name else 1000, shape, spec.dtype)


def milliseconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return 1000 * (time.perf_counter() - start)


def compare(path: Path, threads: int, steps: int) -> bool:
    model = aliquot.Model(path, threads=threads)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options)
    random = np.random.default_rng(0)
    matches = True
    for batch, other in SIZES:
        feeds = {spec.name: make_feed(random, spec, batch, other) for spec in model.inputs}
        ours, theirs = partial(model.run, feeds), partial(session.run, None, feeds)
        first = milliseconds(ours)
        outputs = ours()
        pairs = zip(outputs.values(), theirs(), strict=True)
        error = max(np.abs(got - want).max() / np.abs(want).max() for got, want in pairs)
        matches &= bool(error <= TOLERANCE)
        best = np.min([[milliseconds(ours), milliseconds(theirs)] for _ in range(steps)], axis=0)
        stats = outputs.stats
        print(
            f"{path.stem:22}{str(next(iter(feeds.values())).shape):20}{error:8.0e}{first:10.1f}"
            f"{best[0]:9.2f}{best[0] / best[1]:7.2f}"
            f"{(stats.arena_bytes + stats.unplanned_bytes) / 2**20:8.2f}{stats.copied_bytes:10}",
            flush=True,
        )
    return matches


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    print(f"{'model':22}{'input':20}   error  first ms       ms  ratio     MiB    copied")
    matches = [compare(path, options.threads, options.steps) for path in options.models]
    return 0 if all(matches) else 1


if __name__ == "__main__":
    raise SystemExit(main())
