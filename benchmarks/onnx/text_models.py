#!/usr/bin/env python3
"""Compares aliquot with ONNX Runtime on text encoders, over batch sizes and sequence lengths.

    text_models.py build/aliquot MODEL.onnx...

A MODEL takes input_ids and, if it likes, attention_mask and token_type_ids. Both runtimes use one
thread. The exit status is 1 if an output is off by more than 2e-4 of its largest value.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from numpy.typing import NDArray

Feeds = dict[str, NDArray[np.int64]]
SHAPES = [(1, 1), (1, 16), (3, 37), (1, 128), (4, 64)]
STEPS = 5
TOLERANCE = 2e-4


def make_feeds(names: list[str], batch: int, length: int) -> Feeds:
    """Random tokens, with each row shorter than the one before."""
    lengths = np.linspace(length, (length + 1) // 2, batch).astype(np.int64)
    known = {
        "input_ids": np.random.default_rng(0).integers(1000, 20000, (batch, length)),
        "attention_mask": (np.arange(length) < lengths[:, None]).astype(np.int64),
        "token_type_ids": np.zeros((batch, length), np.int64),
    }
    return {name: known[name] for name in names}


def run_aliquot(command: str, model: Path, feeds: Feeds) -> tuple[NDArray[Any], dict[str, Any]]:
    """The first output, and the report."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["--json", "--threads=1", f"--repeat={STEPS}", f"--output-dir={folder}"]
        for name, values in feeds.items():
            np.save(f"{folder}/{name}.npy", values)
            options.append(f"--input={name}={folder}/{name}.npy")
        report = subprocess.check_output([command, "run", str(model), *options])
        return np.load(f"{folder}/output_0.npy"), json.loads(report)


def run_peer(session: Any, feeds: Feeds) -> tuple[NDArray[Any], float]:
    """The first output, and the fastest step in milliseconds."""
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        output = session.run(None, feeds)[0]
        times.append(time.perf_counter() - start)
    return output, 1000 * min(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command")
    parser.add_argument("models", type=Path, nargs="+")
    args = parser.parse_args()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1

    sound = True
    for model in args.models:
        session = onnxruntime.InferenceSession(model, options)
        print(f"{model}\n  shape      error  arena MiB  unplanned  aliquot ms  ONNX Runtime ms")
        for batch, length in SHAPES:
            feeds = make_feeds([value.name for value in session.get_inputs()], batch, length)
            got, report = run_aliquot(args.command, model, feeds)
            want, peer_ms = run_peer(session, feeds)
            same_shape = got.shape == want.shape
            error = float(np.abs(got - want).max() / np.abs(want).max()) if same_shape else np.inf
            sound = sound and error <= TOLERANCE
            print(
                f"  {batch} x {length:<3} {error:8.1e} {report['arena_bytes'] / 2**20:10.2f}"
                f" {report['unplanned_bytes']:10} {min(report['step_ms']):11.1f} {peer_ms:16.1f}",
                flush=True,
            )
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
