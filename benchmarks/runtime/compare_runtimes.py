#!/usr/bin/env python3
"""Runs ONNX models side by side in aliquot, ONNX Runtime and OpenVINO.

    PYTHONPATH=build/python compare_runtimes.py MODEL.onnx... [--threads N] [--chart FILE.svg]

Each runtime loads and runs a model through its Python package, in a new process, and all are
measured alike, in MiB: `peak` is the most that the whole process had resident, `grown` is that
above its imports, and `private` is its anonymous memory at the end. The runtimes take turns for
several rounds, and the best of each figure counts.

Beside each model lies an .npz file with its inputs by name. If that lacks the expected outputs,
ONNX Runtime's stand in for them. The exit status is 1 if a runtime's outputs are off.
"""

import argparse
import importlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

BASELINE = "ONNX Runtime"
CACHED = "aliquot --cache-dir"
Arrays = dict[str, Any]
Step = Callable[[Arrays], list[Any]]


class Trial(NamedTuple):
    model: str
    folder: str  # Has the inputs and the cache, and gets the outputs.
    threads: int
    seconds: float


class Figures(NamedTuple):
    peak: float
    grown: float
    private: float
    load_ms: float
    step_ms: float


def load_aliquot(aliquot: Any, trial: Trial, prefer: str = "speed", cached: bool = False) -> Step:
    cache = f"{trial.folder}/cache" if cached else None
    model = aliquot.Model(trial.model, threads=trial.threads, prefer=prefer, cache_dir=cache)
    return lambda inputs: list(model.run(inputs).values())


def load_onnxruntime(onnxruntime: Any, trial: Trial, arena: bool = True) -> Step:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = trial.threads
    options.enable_cpu_mem_arena = options.enable_mem_pattern = arena
    session = onnxruntime.InferenceSession(trial.model, options, ["CPUExecutionProvider"])
    return lambda inputs: list(session.run(None, inputs))


def load_openvino(openvino: Any, trial: Trial) -> Step:
    settings = {"INFERENCE_NUM_THREADS": trial.threads, "INFERENCE_PRECISION_HINT": "f32"}
    settings |= {"ENABLE_HYPER_THREADING": True, "ENABLE_CPU_PINNING": False}
    request = openvino.Core().compile_model(trial.model, "CPU", settings).create_infer_request()
    return lambda inputs: list(request.infer(inputs, share_inputs=True).values())


# The module that holds each runtime's code, and how to load a model with its package.
RUNTIMES: dict[str, tuple[str, Callable[[Any, Trial], Step]]] = {
    BASELINE: ("onnxruntime", load_onnxruntime),
    "ONNX Runtime, no arena": ("onnxruntime", partial(load_onnxruntime, arena=False)),
    "OpenVINO": ("openvino", load_openvino),
    "aliquot": ("aliquot._runtime", load_aliquot),
    "aliquot --prefer memory": ("aliquot._runtime", partial(load_aliquot, prefer="memory")),
    CACHED: ("aliquot._runtime", partial(load_aliquot, cached=True)),
}
COLOURS = ["#80868b", "#c4c7cb", "#e0a458", "#3d7dca", "#17426f", "#8fc1f2"]


def status_mib(key: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0]) / 1024


def measure(runtime: str, trial: Trial) -> Figures:
    """Runs in the new process."""
    module, load = RUNTIMES[runtime]
    importlib.import_module(module)
    inputs = dict(np.load(f"{trial.folder}/inputs.npz"))
    imports = status_mib("VmRSS")
    start = time.perf_counter()
    step = load(sys.modules[module.partition(".")[0]], trial)
    load_seconds = time.perf_counter() - start
    seconds: list[float] = []
    outputs: list[Any] = []
    while len(seconds) < 3 or sum(seconds[1:]) < trial.seconds:
        outputs.clear()
        start = time.perf_counter()
        outputs = step(inputs)
        seconds.append(time.perf_counter() - start)
    peak, private = status_mib("VmHWM"), status_mib("RssAnon")
    np.savez(f"{trial.folder}/outputs.npz", *outputs)
    return Figures(peak, peak - imports, private, load_seconds * 1000, min(seconds) * 1000)


def run(runtime: str, trial: Trial) -> tuple[Figures, list[Any]] | None:
    """None if the runtime fails, whose last words are shown."""
    command = [sys.executable, __file__, "--measure", runtime, json.dumps(trial)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        print(f"{runtime} failed: {done.stderr.strip()[-200:]}", file=sys.stderr)
        return None
    figures = Figures(*json.loads(done.stdout.splitlines()[-1]))
    return figures, list(np.load(f"{trial.folder}/outputs.npz").values())


def relative_error(outputs: list[Any], expected: list[Any]) -> float:
    """Of the largest expected value. Infinite if a shape differs."""
    errors = [
        np.abs(np.subtract(got, want, dtype=float)).max() / (np.abs(want).max() or 1)
        if got.shape == want.shape
        else np.inf
        for got, want in zip(outputs, expected, strict=True)
        if want.size > 0
    ]
    return float(np.max(errors, initial=0))


def compare(model: Path, args: argparse.Namespace) -> dict[str, tuple[Figures, float]]:
    """The best figures and the error of each runtime that can run the model."""
    import onnx

    graph = onnx.load(model, load_external_data=False).graph
    data = np.load(model.with_suffix(".npz"))
    expected = [data[value.name] for value in graph.output if value.name in data]
    names = [name for name in RUNTIMES if name not in args.skip]
    rounds: dict[str, list[Figures]] = {name: [] for name in names}
    errors = {}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(
            f"{folder}/inputs", **{x.name: data[x.name] for x in graph.input if x.name in data}
        )
        trial = Trial(str(model), folder, args.threads, args.seconds)
        if CACHED in names:
            run(CACHED, trial._replace(seconds=0))
        for name in names * args.rounds:
            if result := run(name, trial):
                expected = expected or (result[1] if name == BASELINE else [])
                rounds[name].append(result[0])
                errors[name] = relative_error(result[1], expected) if expected else np.nan
    return {
        name: (Figures(*map(min, zip(*rounds[name], strict=True))), error)
        for name, error in errors.items()
    }


def draw(results: dict[str, dict[str, Figures]], timed: bool, file: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "text.parse_math": False, "font.size": 9})
    titles = {"peak": "Whole process at its peak (MiB)"}
    titles |= {"step_ms": "Step (ms)"} if timed else {"grown": "Above the imports (MiB)"}
    names = [name for name in RUNTIMES if any(name in row for row in results.values())]
    size = (9, 1.2 + 0.14 * len(results) * (len(names) + 1))
    figure, panels = plt.subplots(1, 2, figsize=size, sharey=True, layout="constrained")
    colours = dict(zip(RUNTIMES, COLOURS, strict=True))
    height = 1 / (len(names) + 1)
    for panel, (key, title) in zip(panels, titles.items(), strict=True):
        baselines = [getattr(row[BASELINE], key) for row in results.values()]
        for index, name in enumerate(names):
            values = [getattr(row.get(name), key, np.nan) for row in results.values()]
            rows = np.arange(len(results)) + (index - (len(names) - 1) / 2) * height
            bars = panel.barh(rows, np.divide(values, baselines), height, color=colours[name])
            bars.set_label(name if panel is panels[0] else "_")
            labels = [f"{value:.{int(key == 'step_ms')}f}" for value in values]
            panel.bar_label(bars, labels, padding=2, size=7)
        panel.set(title=title, xlabel=f"relative to {BASELINE}")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(results)), list(results))
    panels[0].invert_yaxis()
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    figure.savefig(file, metadata={"Date": None, "Creator": None})


def main() -> int:
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(sys.argv[2], Trial(*json.loads(sys.argv[3])))))
        return 0
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="of steps; 0 for memory alone")
    parser.add_argument("--tolerance", type=float, default=2e-4, help="of the largest output")
    parser.add_argument("--skip", action="append", default=[], choices=list(RUNTIMES)[1:])
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()

    results: dict[str, dict[str, Figures]] = {}
    agree = True
    print(f"{'model':20}{'runtime':25}   peak  grown private  load ms  step ms  ratio   error")
    for model in args.models:
        row = compare(model, args)
        if BASELINE not in row:
            return 1
        results[model.stem] = {name: best for name, (best, _) in row.items()}
        for name, (best, error) in row.items():
            agree &= error <= args.tolerance
            print(
                f"{model.stem:20}{name:25}{best.peak:7.0f}{best.grown:7.0f}{best.private:8.0f}"
                f"{best.load_ms:9.0f}{best.step_ms:9.2f}"
                f"{best.step_ms / row[BASELINE][0].step_ms:7.2f}{error:8.0e}",
                flush=True,
            )
    for name in list(RUNTIMES)[1:]:
        if pairs := [(row[name], row[BASELINE]) for row in results.values() if name in row]:
            peak = statistics.geometric_mean(ours.peak / base.peak for ours, base in pairs)
            step = statistics.geometric_mean(ours.step_ms / base.step_ms for ours, base in pairs)
            print(f"{name}: {peak:.2f} of {BASELINE}'s peak, and {step:.2f} of its time")
    if args.chart:
        draw(results, args.seconds > 0, args.chart)
    return 0 if agree else 1


if __name__ == "__main__":
    raise SystemExit(main())
