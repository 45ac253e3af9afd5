#!/usr/bin/env python3
"""Serves requests of ever new shapes, with aliquot and ONNX Runtime each in a process of its own.

aliquot must be importable. A text model gets random batch sizes and lengths. Without a model, a
small convolutional network gets random image sizes. The two take turns at each request, on one
thread, and are timed by the CPU time of their processes. Growth is that of the resident set, from
after loading to its peak.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import onnx

Feeds = dict[str, Any]
TOLERANCE = 2e-4


def write_convolutions(path: Path) -> None:
    random = np.random.default_rng(0)
    nodes, weights = [], []
    for layer, (inputs, outputs) in enumerate(pairwise([3, 16, 32, 32, 64, 64, 128])):
        kernel = random.standard_normal((outputs, inputs, 3, 3), np.float32) / (2 * inputs**0.5)
        weights.append(onnx.numpy_helper.from_array(kernel, f"w{layer}"))
        window = {"pads": [1] * 4, "strides": [2 - layer % 2] * 2}
        nodes.append(
            onnx.helper.make_node("Conv", [f"x{layer}", f"w{layer}"], [f"y{layer}"], **window)
        )
        nodes.append(onnx.helper.make_node("Relu", [f"y{layer}"], [f"x{layer + 1}"]))
    nodes.append(onnx.helper.make_node("GlobalAveragePool", nodes[-1].output, ["y"]))
    x = onnx.helper.make_tensor_value_info("x0", onnx.TensorProto.FLOAT, [1, 3, "h", "w"])
    y = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1, 128, 1, 1])
    graph = onnx.helper.make_graph(nodes, "convolutions", [x], [y], weights)
    opsets = [onnx.helper.make_opsetid("", 17)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9), path)


def mebibytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def load(runtime: str, path: Path) -> Callable[[Feeds], tuple[Any, float]]:
    """Gives a function from feeds to the first output and the milliseconds of planning."""
    if runtime == "aliquot":
        import aliquot

        model = aliquot.Model(path)

        def run(feeds: Feeds) -> tuple[Any, float]:
            outputs = model.run(feeds)
            return next(iter(outputs.values())), outputs.stats.plan_ms

        return run
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda feeds: (session.run(None, feeds)[0], 0)


def serve(runtime: str, path: Path, requests: Connection) -> None:
    run = load(runtime, path)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak of loading.
    loaded = mebibytes("VmRSS")
    while feeds := requests.recv():
        start = time.process_time()
        output, planning = run(feeds)
        requests.send((output.flat[:4096], 1000 * (time.process_time() - start), planning))
        del output
    requests.send((loaded, mebibytes("VmHWM") - loaded))


def make_feeds(random: np.random.Generator, names: list[str], options: argparse.Namespace) -> Feeds:
    if options.model is None:
        return {names[0]: random.standard_normal((1, 3, *random.integers(64, 321, 2)), np.float32)}
    shape = [random.integers(low, high + 1) for low, high in (options.batch, options.length)]
    tokens = random.integers(1000, 20000, shape)
    return {
        name: tokens if "input" in name else np.full(shape, int("mask" in name)) for name in names
    }


def compare(path: Path, options: argparse.Namespace) -> bool:
    names = [value.name for value in onnx.load(path, load_external_data=False).graph.input]
    context = multiprocessing.get_context("spawn")
    servers = {}
    for runtime in ("aliquot", "onnxruntime"):
        servers[runtime], theirs = context.Pipe()
        context.Process(target=serve, args=(runtime, path, theirs), daemon=True).start()
    random = np.random.default_rng(0)
    times: dict[str, list[list[float]]] = {runtime: [] for runtime in servers}
    error = 0.0
    for _ in range(options.requests):
        feeds = make_feeds(random, names, options)
        outputs = []
        for runtime, server in servers.items():
            server.send(feeds)
            output, *milliseconds = server.recv()
            outputs.append(output)
            times[runtime].append(milliseconds)
        error = max(error, np.abs(outputs[0] - outputs[1]).max() / np.abs(outputs[1]).max())
    print(f"{'':12}  mean ms  planning  loaded MiB  growth MiB")
    for runtime, server in servers.items():
        server.send(None)
        (step, planning), (loaded, growth) = np.mean(times[runtime], axis=0), server.recv()
        print(f"{runtime:12}{step:9.2f}{planning:10.2f}{loaded:12.1f}{growth:12.1f}")
    print(f"largest relative difference: {error:.0e}")
    return error <= TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, nargs="?")
    parser.add_argument("--requests", type=int, default=300)
    parser.add_argument("--batch", type=int, nargs=2, default=(1, 4), metavar=("LEAST", "MOST"))
    parser.add_argument("--length", type=int, nargs=2, default=(8, 128), metavar=("LEAST", "MOST"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = options.model or Path(folder, "convolutions.onnx")
        if options.model is None:
            write_convolutions(path)
        return 0 if compare(path, options) else 1


if __name__ == "__main__":
    raise SystemExit(main())
