#!/usr/bin/env python3
"""Runs each workload plain and under `python -m aliquot --models`, in processes of their own.

It needs the command espeak-ng, and these. piper and fastembed download their models.

    pip install onnxruntime pillow opencv-python-headless huggingface-hub rapidocr magika
    pip install faster-whisper piper-tts fastembed silero-vad torch
    pip install --no-deps rapidocr-onnxruntime
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from workloads import APPS

THREAD_COUNTS = (
    "ORT_INTRA_OP_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)
ENVIRONMENT = (
    os.environ
    | dict.fromkeys((*THREAD_COUNTS, "ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"), "1")
    | {"TOKENIZERS_PARALLELISM": "false"}
)


def run(name: str, *launcher: str) -> dict:
    command = [sys.executable, *launcher, str(Path(__file__).with_name("workloads.py")), name]
    return json.loads(subprocess.check_output(command, env=ENVIRONMENT))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=list(APPS), help=", ".join(APPS))
    growths, times = [], []
    for name in parser.parse_args().names:
        plain, ours = run(name), run(name, "-m", "aliquot", "--models")
        if ours["exact"] != plain["exact"]:
            sys.exit(f"{name}: the answers differ")
        np.testing.assert_allclose(ours["close"], plain["close"], atol=0.02)
        start = plain["start_mib"]
        growths.append((ours["peak_mib"] - start) / (plain["peak_mib"] - start))
        times.append(ours["cpu_s"] / plain["cpu_s"])
        keys = ("start_mib", "peak_mib", "rest_mib", "cpu_s")
        print(name, *(f"{key} {plain[key]} -> {ours[key]};" for key in keys), flush=True)
    print(f"Growth {geometric_mean(growths):.2f}, CPU time {geometric_mean(times):.2f} of plain")


if __name__ == "__main__":
    main()
