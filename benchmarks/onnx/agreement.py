#!/usr/bin/env python3
"""Says how far aliquot's outputs are from ONNX Runtime's, and how far those are from its own with
its optimisations off, which is the yardstick for quantised and chaotic models.

    PYTHONPATH=build/python agreement.py MODEL.onnx... [--spectrum]

Beside each model lies an .npz file with its inputs by name. The exit status is 1 if a distance is
more than twice the yardstick, and more than a thousandth.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import aliquot
import numpy as np
import onnxruntime

FRAME = 1024


def run_onnxruntime(path: Path, feeds: dict[str, Any], optimized: bool) -> list[Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return list(onnxruntime.InferenceSession(path, options).run(None, feeds))


def log_spectrum(sound: Any) -> Any:
    frames = np.lib.stride_tricks.sliding_window_view(sound.ravel(), FRAME)[:: FRAME // 4]
    return np.log(np.abs(np.fft.rfft(frames * np.hanning(FRAME))) + 1e-4)


def distance(got: Any, want: Any, spectrum: bool) -> float:
    """The largest difference over the largest value, or the mean difference of log spectra."""
    if got.shape != want.shape:
        return np.inf
    if spectrum:
        return float(np.abs(log_spectrum(got) - log_spectrum(want)).mean())
    difference = np.abs(np.subtract(got, want, dtype=float)).max(initial=0)
    return float(difference / (np.abs(want).max(initial=0) or 1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--spectrum", action="store_true", help="for sound with a chaotic phase")
    args = parser.parse_args()
    agree = True
    print(f"{'model':20}  aliquot  ONNX Runtime unoptimised")
    for path in args.models:
        model = aliquot.Model(str(path))
        data = np.load(path.with_suffix(".npz"))
        feeds = {each.name: data[each.name] for each in model.inputs if each.name in data}
        expected = run_onnxruntime(path, feeds, optimized=True)
        ours, theirs = (
            np.max([distance(*pair, args.spectrum) for pair in zip(outputs, expected, strict=True)])
            for outputs in (
                model.run(feeds).values(),
                run_onnxruntime(path, feeds, optimized=False),
            )
        )
        print(f"{path.stem:20}{ours:9.1e}{theirs:26.1e}", flush=True)
        agree &= bool(ours <= max(2 * theirs, 1e-3))
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
