#!/usr/bin/env python3
"""Runs ONNX models side by side in aliquot, ONNX Runtime, OpenVINO, ncnn and MNN.

    PYTHONPATH=build/python compare_runtimes.py MODEL.onnx... [--threads N] [--chart FILE.svg]

Each runtime loads and runs a model through its Python package, in a process of its own, and all are
measured alike, in MiB: `peak` is the most that the whole process had resident, `grown` is that
above its imports and inputs, and `private` is the anonymous memory that it has gained at the end.
`counted` is the sum of the sizes that aliquot reports. The processes take turns at short runs of
steps, and the fastest step counts. On one thread times are CPU time.

Beside each model lies an .npz file with its inputs by name. If that lacks the expected outputs,
ONNX Runtime's stand in for them. The exit status is 1 if aliquot's outputs are off. ncnn and MNN
compute in float32, on files that their own converters make first, and take only float32 inputs.
"""

import argparse
import importlib
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

BASELINE = "ONNX Runtime"
CACHED = "aliquot --cache-dir"
COUNTED = ["weight_bytes", "state_bytes", "cache_bytes", "arena_bytes", "unplanned_bytes"]
MIB = 1 << 20
Arrays = dict[str, Any]
Step = Callable[[Arrays], tuple[list[Any], float]]  # Gives the outputs, and the MiB it reports.


class Trial(NamedTuple):
    model: Path
    inputs: list[str]
    cache: str  # A folder, which has the converted models too.
    threads: int


class Figures(NamedTuple):
    peak: float
    grown: float
    private: float
    counted: float
    load_ms: float
    step_ms: float


def load_aliquot(aliquot: Any, trial: Trial, prefer: str = "speed", cached: bool = False) -> Step:
    cache = trial.cache if cached else None
    model = aliquot.Model(trial.model, threads=trial.threads, prefer=prefer, cache_dir=cache)

    def step(inputs: Arrays) -> tuple[list[Any], float]:
        outputs = model.run(inputs)
        return list(outputs.values()), sum(getattr(outputs.stats, key) for key in COUNTED) / MIB

    return step


def load_onnxruntime(onnxruntime: Any, trial: Trial, arena: bool = True) -> Step:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = trial.threads
    options.enable_cpu_mem_arena = options.enable_mem_pattern = arena
    session = onnxruntime.InferenceSession(trial.model, options, ["CPUExecutionProvider"])
    return lambda inputs: (session.run(None, inputs), np.nan)


def load_openvino(openvino: Any, trial: Trial) -> Step:
    settings = {"INFERENCE_NUM_THREADS": trial.threads, "INFERENCE_PRECISION_HINT": "f32"}
    settings |= {"ENABLE_HYPER_THREADING": True, "ENABLE_CPU_PINNING": False}
    request = openvino.Core().compile_model(trial.model, "CPU", settings).create_infer_request()
    return lambda inputs: (list(request.infer(inputs, share_inputs=True).values()), np.nan)


def convert_for_ncnn(trial: Trial, shapes: list[list[int]]) -> list[str]:
    import onnx
    import pnnx

    copy = f"{trial.cache}/model.onnx"  # It writes beside its input, and reads no external data.
    onnx.save(onnx.load(trial.model), copy)
    listed = ",".join(str(shape).replace(" ", "") for shape in shapes)
    return [str(Path(pnnx.__file__).with_name("pnnx")), copy, f"inputshape={listed}", "fp16=0"]


def load_ncnn(ncnn: Any, trial: Trial) -> Step:
    net = ncnn.Net()
    net.opt.num_threads = trial.threads
    for kind in "fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage", "vulkan_compute":
        setattr(net.opt, f"use_{kind}", False)
    if net.load_param(f"{trial.cache}/model.ncnn.param") or net.load_model(
        f"{trial.cache}/model.ncnn.bin"
    ):
        raise ValueError("it was not converted")

    def step(inputs: Arrays) -> tuple[list[Any], float]:
        with net.create_extractor() as extractor:
            for name, array in zip(net.input_names(), inputs.values(), strict=True):
                extractor.input(name, ncnn.Mat(array[0]))
            return [
                np.array(extractor.extract(name)[1])[None] for name in net.output_names()
            ], np.nan

    return step


def convert_for_mnn(trial: Trial, shapes: list[list[int]]) -> list[str]:
    """Its command would also send a report to its makers, so this calls the module behind that."""
    script = "import sys, _tools; _tools.mnnconvert(sys.argv)"
    files = ["--modelFile", str(trial.model), "--MNNModel", f"{trial.cache}/model.mnn"]
    return [sys.executable, "-c", script, "-f", "ONNX", *files]


def load_mnn(mnn: Any, trial: Trial) -> Step:
    settings = {"backend": 0, "precision": "high", "numThread": trial.threads}
    manager = mnn.nn.create_runtime_manager((settings,))
    net = mnn.nn.load_module_from_file(
        f"{trial.cache}/model.mnn", trial.inputs, [], runtime_manager=manager
    )

    def step(inputs: Arrays) -> tuple[list[Any], float]:
        fed = [mnn.expr.const(x, list(x.shape), mnn.expr.NCHW) for x in inputs.values()]
        plain = [mnn.expr.convert(y, mnn.expr.NCHW) for y in net.forward(fed)]
        return [np.array(y.read()) for y in plain], np.nan

    return step


# The module that holds each runtime's code, and how to load a model with its package.
RUNTIMES: dict[str, tuple[str, Callable[[Any, Trial], Step]]] = {
    BASELINE: ("onnxruntime", load_onnxruntime),
    "ONNX Runtime, no arena": ("onnxruntime", partial(load_onnxruntime, arena=False)),
    "OpenVINO": ("openvino", load_openvino),
    "ncnn": ("ncnn", load_ncnn),
    "MNN": ("MNN", load_mnn),
    "aliquot": ("aliquot._runtime", load_aliquot),
    "aliquot --prefer memory": ("aliquot._runtime", partial(load_aliquot, prefer="memory")),
    CACHED: ("aliquot._runtime", partial(load_aliquot, cached=True)),
}
# The command that makes a runtime's own file.
CONVERTERS = {"ncnn": convert_for_ncnn, "MNN": convert_for_mnn}
COLOURS = ["#80868b", "#c4c7cb", "#e0a458", "#7fb069", "#b5739d", "#3d7dca", "#17426f", "#8fc1f2"]


def status_mib(key: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0]) / 1024


def serve(runtime: str, trial: Trial, parent: Connection) -> None:
    """Loads the model, runs steps for as many seconds as it is sent, and reports when sent None."""
    module, load = RUNTIMES[runtime]
    importlib.import_module(module)
    clock = time.process_time if trial.threads == 1 else time.perf_counter
    with np.load(trial.model.with_suffix(".npz")) as data:
        inputs = {name: data[name] for name in trial.inputs}
    resident, anonymous = status_mib("VmRSS"), status_mib("RssAnon")
    start = clock()
    step = load(sys.modules[module.partition(".")[0]], trial)
    load_ms, step_ms = 1000 * (clock() - start), np.inf
    outputs: list[Any] = []
    while (seconds := parent.recv()) is not None:
        end = clock() + seconds
        while True:
            outputs.clear()
            start = clock()
            outputs, counted = step(inputs)
            step_ms = min(step_ms, 1000 * (clock() - start))
            if clock() >= end:
                break
        parent.send(None)
    peak, private = status_mib("VmHWM"), status_mib("RssAnon") - anonymous
    figures = Figures(peak, peak - resident, private, counted, load_ms, step_ms)
    parent.send((figures, [np.asarray(output) for output in outputs]))


def take_turns(names: list[str], trial: Trial, turns: list[float]) -> dict[str, Any]:
    """The figures and outputs of each runtime. One that fails shows why, and is left out."""
    context = multiprocessing.get_context("spawn")
    servers: dict[str, Connection] = {}
    replies: dict[str, Any] = dict.fromkeys(names)
    for seconds in [*turns, None]:
        for name in list(replies):
            if name not in servers:
                servers[name], theirs = context.Pipe()
                context.Process(target=serve, args=(name, trial, theirs), daemon=True).start()
                theirs.close()
            try:
                servers[name].send(seconds)
                replies[name] = servers[name].recv()
            except (EOFError, OSError):
                print(f"{name} failed on {trial.model}", file=sys.stderr)
                del replies[name]
    for process in multiprocessing.active_children():
        process.join()
    return replies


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
    """The figures and the error of each runtime that can run the model."""
    import onnx

    graph = onnx.load(model, load_external_data=False).graph
    data = np.load(model.with_suffix(".npz"))
    names = [name for name in RUNTIMES if name not in args.skip]
    with tempfile.TemporaryDirectory() as cache:
        trial = Trial(model, [x.name for x in graph.input if x.name in data], cache, args.threads)
        inputs = [data[name] for name in trial.inputs]
        if any(x.dtype != np.float32 for x in inputs):
            names = [name for name in names if name not in CONVERTERS]
        for name in CONVERTERS.keys() & names:
            command = CONVERTERS[name](trial, [list(x.shape) for x in inputs])
            subprocess.run(command, capture_output=True, check=False)  # Loading tells of a failure.
        if CACHED in names:
            take_turns([CACHED], trial, [0])
        replies = take_turns(names, trial, [args.seconds / args.rounds] * args.rounds)
    if BASELINE not in replies:
        raise SystemExit(1)
    if CACHED in replies and "aliquot" in replies:
        cached, plain = ([x.tobytes() for x in replies[name][1]] for name in (CACHED, "aliquot"))
        if cached != plain:
            raise SystemExit(f"the cache changes the outputs of {model}")
    expected = [data[y.name] for y in graph.output if y.name in data] or replies[BASELINE][1]
    return {
        name: (figures, relative_error(outputs, expected))
        for name, (figures, outputs) in replies.items()
    }


def file_mib(model: Path) -> float:
    """With the external data that lies beside it under its name."""
    return sum(file.stat().st_size for file in model.parent.glob(model.name + "*")) / MIB


def draw(results: dict[str, dict[str, Figures]], file: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "text.parse_math": False, "font.size": 9})
    titles = {"peak": "Whole process at its peak (MiB)", "step_ms": "Step (ms)"}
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
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5, help="the turns of each runtime")
    parser.add_argument("--seconds", type=float, default=1.0, help="of steps, in all its turns")
    parser.add_argument("--tolerance", type=float, default=2e-4, help="of the largest output")
    parser.add_argument("--skip", action="append", default=[], choices=list(RUNTIMES)[1:])
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()

    results: dict[str, dict[str, Figures]] = {}
    agree = True
    header = "   peak  grown private counted  load ms  step ms  ratio   error"
    for model in args.models:
        row = compare(model, args)
        title = f"{model.stem}, {file_mib(model):.0f} MiB"
        print(f"\n{title:28}{header}")
        results[model.stem] = {name: figures for name, (figures, _) in row.items()}
        for name, (each, error) in row.items():
            agree &= error <= args.tolerance or not name.startswith("aliquot")
            counted = "" if np.isnan(each.counted) else f"{each.counted:.0f}"
            print(
                f"  {name:26}{each.peak:7.0f}{each.grown:7.0f}{each.private:8.0f}{counted:>8}"
                f"{each.load_ms:9.0f}{each.step_ms:9.2f}"
                f"{each.step_ms / row[BASELINE][0].step_ms:7.2f}{error:8.0e}",
                flush=True,
            )
    print()
    for name in list(RUNTIMES)[1:]:
        if pairs := [(row[name], row[BASELINE]) for row in results.values() if name in row]:
            peak = statistics.geometric_mean(ours.peak / base.peak for ours, base in pairs)
            step = statistics.geometric_mean(ours.step_ms / base.step_ms for ours, base in pairs)
            print(f"{name}: {peak:.2f} of {BASELINE}'s peak, and {step:.2f} of its time")
    if args.chart:
        draw(results, args.chart)
    return 0 if agree else 1


if __name__ == "__main__":
    raise SystemExit(main())
