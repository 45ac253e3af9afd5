#!/usr/bin/env python3
"""Runs ONNX models side by side in aliquot, ONNX Runtime and OpenVINO.

    compare_runtimes.py build/aliquot MODEL.onnx... [--threads N] [--chart FILE.svg]

Beside each model lies an .npz file with its inputs and expected outputs, by name. Each runtime
runs in a new process, in turn, for several rounds; the fastest step counts. A peer's memory is
what its resident set grows by in its steps, once the model is loaded; or, if that is more because
it set the memory aside at load, the pages that change with the input. Outputs are left out.
"""

import argparse
import ctypes
import json
import multiprocessing
import os
import re
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

MIB = 1 << 20
PAGE = 4096
TOLERANCE = 2e-4  # Of the largest expected value.
BASELINE = "ONNX Runtime"
Arrays = dict[str, Any]
Step = Callable[[Arrays], list[Any]]


@dataclass(frozen=True)
class Trial:
    command: str
    model: Path
    inputs: Arrays
    expected: Arrays
    threads: int
    steps: int


@dataclass(frozen=True, order=True)
class Figures:
    step_ms: float
    memory_bytes: int
    error: float
    copied_bytes: int | None = None


def relative_error(trial: Trial, outputs: list[Any]) -> float:
    pairs = zip(outputs, trial.expected.values(), strict=True)
    return max(float(np.abs(got - want).max() / np.abs(want).max()) for got, want in pairs)


def run_aliquot(trial: Trial, prefer: str) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        command = [trial.command, "run", str(trial.model), "--json", "--output-dir", folder]
        command += [f"--threads={trial.threads}", f"--repeat={trial.steps}", f"--prefer={prefer}"]
        for index, (name, array) in enumerate(trial.inputs.items()):
            np.save(f"{folder}/input_{index}.npy", array)
            command += ["--input", f"{name}={folder}/input_{index}.npy"]
        report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        outputs = [np.load(f"{folder}/output_{k}.npy") for k in range(len(trial.expected))]
    memory = report["arena_bytes"] + report["unplanned_bytes"]
    error = relative_error(trial, outputs)
    return Figures(min(report["step_ms"]), memory, error, report["copied_bytes"])


def load_onnxruntime(trial: Trial) -> Step:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = trial.threads
    session = onnxruntime.InferenceSession(trial.model, options, ["CPUExecutionProvider"])
    return lambda inputs: list(session.run(None, inputs))


def load_openvino(trial: Trial) -> Step:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": trial.threads, "INFERENCE_PRECISION_HINT": "f32"}
    settings |= {"ENABLE_HYPER_THREADING": True, "ENABLE_CPU_PINNING": False}
    request = openvino.Core().compile_model(trial.model, "CPU", settings).create_infer_request()
    return lambda inputs: list(request.infer(inputs, share_inputs=True).values())


def anonymous_bytes() -> int:
    """Resident memory that is neither code, nor a mapped file, nor idle in malloc."""
    ctypes.CDLL(None).malloc_trim(0)
    status = Path("/proc/self/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) * 1024


def changed_bytes(step: Step, inputs: Arrays) -> int:
    """The pages in which a step changes over a tenth of the words. Two forks keep the states."""
    libc = ctypes.CDLL(None)

    def snapshot() -> int:
        return int(libc.fork() or libc.pause())

    def words(memory: IO[bytes], page: int) -> Any:
        return np.frombuffer(os.pread(memory.fileno(), PAGE, page), np.uint32)

    def pages(process: int) -> set[int]:
        maps = Path(f"/proc/{process}/maps").read_text()
        spans = re.findall(r"^(\w+)-(\w+) rw-p", maps, re.MULTILINE)
        return {at for begin, end in spans for at in range(int(begin, 16), int(end, 16), PAGE)}

    before = snapshot()
    _outputs = step(inputs)
    after = snapshot()
    with open(f"/proc/{before}/mem", "rb") as old, open(f"/proc/{after}/mem", "rb") as new:
        changed = sum(
            np.count_nonzero(words(old, page) != words(new, page)) > PAGE / 40
            for page in pages(before) & pages(after)
        )
    for process in (before, after):
        os.kill(process, signal.SIGKILL)
    return int(changed) * PAGE


def measure_peer(trial: Trial, load: Callable[[Trial], Step]) -> Figures:
    step = load(trial)
    before = anonymous_bytes()
    seconds = []
    for _ in range(trial.steps):
        start = time.perf_counter()
        outputs = step(trial.inputs)
        seconds.append(time.perf_counter() - start)
    grown = anonymous_bytes() - before
    error = relative_error(trial, outputs)
    changed = changed_bytes(step, {name: np.flip(x).copy() for name, x in trial.inputs.items()})
    memory = max(grown, changed) - sum(output.nbytes for output in outputs)
    return Figures(min(seconds) * 1000, memory, error)


def run_peer(trial: Trial, load: Callable[[Trial], Step]) -> Figures:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(measure_peer, (trial, load))


RUNTIMES: dict[str, Callable[[Trial], Figures]] = {
    BASELINE: lambda trial: run_peer(trial, load_onnxruntime),
    "OpenVINO": lambda trial: run_peer(trial, load_openvino),
    "aliquot": lambda trial: run_aliquot(trial, "speed"),
    "aliquot --prefer memory": lambda trial: run_aliquot(trial, "memory"),
}


def make_trial(args: argparse.Namespace, model: Path) -> Trial:
    import onnx

    graph = onnx.load(model, load_external_data=False).graph
    data = np.load(model.with_suffix(".npz"))
    inputs = {value.name: data[value.name] for value in graph.input if value.name in data}
    expected = {value.name: data[value.name] for value in graph.output}
    probe = run_aliquot(Trial(args.command, model, inputs, expected, args.threads, 2), "speed")
    steps = max(3, round(args.seconds * 1000 / probe.step_ms))
    return Trial(args.command, model, inputs, expected, args.threads, steps)


def draw(results: dict[str, dict[str, Figures]], file: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "text.parse_math": False, "font.size": 9})
    figure, panels = plt.subplots(1, 2, figsize=(9, 5.6), sharey=True, layout="constrained")
    colours = dict(zip(RUNTIMES, ["#9aa0a6", "#e0a458", "#3d7dca", "#17426f"], strict=True))
    names = list(next(iter(results.values())))
    for panel, key, unit, title in zip(
        panels, ["memory_bytes", "step_ms"], [MIB, 1], ["Memory (MiB)", "Step (ms)"], strict=True
    ):
        for index, name in enumerate(names):
            values = [getattr(row[name], key) for row in results.values()]
            baselines = [getattr(row[BASELINE], key) for row in results.values()]
            rows = np.arange(len(results)) + (index - (len(names) - 1) / 2) * 0.2
            bars = panel.barh(rows, np.divide(values, baselines), 0.2, color=colours[name])
            bars.set_label(name if panel is panels[0] else "_")
            panel.bar_label(bars, [f"{value / unit:.1f}" for value in values], padding=2, size=7)
        panel.set(title=title, xlabel=f"relative to {BASELINE}")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(results)), list(results))
    panels[0].invert_yaxis()
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    figure.savefig(file, metadata={"Date": None, "Creator": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command")
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="of steps, in each round")
    parser.add_argument("--skip", action="append", default=[], choices=list(RUNTIMES)[1:])
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()

    names = [name for name in RUNTIMES if name not in args.skip]
    results: dict[str, dict[str, Figures]] = {}
    print(f"{'model':24}{'runtime':25}{'MiB':>8}{'ms':>9}{'ratio':>7}{'error':>9}{'copied':>10}")
    for model in args.models:
        trial = make_trial(args, model)
        rounds = [[RUNTIMES[name](trial) for name in names] for _ in range(args.rounds)]
        row = results[model.stem] = dict(
            zip(names, map(min, zip(*rounds, strict=True)), strict=True)
        )
        for name, best in row.items():
            copied = "" if best.copied_bytes is None else best.copied_bytes
            print(
                f"{model.stem:24}{name:25}{best.memory_bytes / MIB:8.2f}{best.step_ms:9.2f}"
                f"{best.step_ms / row[BASELINE].step_ms:7.2f}{best.error:9.0e}{copied:10}",
                flush=True,
            )
    for name in names[1:]:
        ratios = [row[name].step_ms / row[BASELINE].step_ms for row in results.values()]
        print(f"{name}: {statistics.geometric_mean(ratios):.3f} of {BASELINE}'s time")
    if args.chart:
        draw(results, args.chart)
    errors = [figures.error for row in results.values() for figures in row.values()]
    return 0 if all(error <= TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    raise SystemExit(main())
