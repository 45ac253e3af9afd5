"""A decoder's time for each token and its memory, beside ONNX Runtime's on the same file.

    decoding.py MODEL time [--past 16 1000] [--threads N]
    decoding.py MODEL growth [--tokens 500]
    decoding.py MODEL prompt [--tokens 1000 2000 4000]

The past is random, and so are the tokens. On one thread times are CPU time, and the runners take
turns, so the ratios hold on a busy machine. Each size is of a process of its own.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

import aliquot
import numpy as np
import onnx

Arrays = dict[str, Any]
Step = Callable[[int], Any]  # Reads so many tokens, and gives the logits.
RUNNERS = ["state", "plain loop", "ONNX Runtime"]
MIB = 1 << 20


def inputs_of(path: str) -> dict[str, list[int]]:
    graph = onnx.load(path, load_external_data=False).graph
    return {i.name: [d.dim_value for d in i.type.tensor_type.shape.dim] for i in graph.input}


def load(path: str, runner: str, threads: int) -> Any:
    if runner != "ONNX Runtime":
        return aliquot.Model(path, threads=threads)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options)


def start(
    inputs: dict[str, list[int]], model: Any, runner: str, length: int, stats: list[Any]
) -> Step:
    random = np.random.default_rng(0)
    past: Arrays = {
        name: random.standard_normal((1, shape[1], length, shape[3]), dtype=np.float32)
        for name, shape in inputs.items()
        if name.startswith("past")
    }
    state = model.new_state() if runner == "state" else None
    while state is not None and past:
        name, value = past.popitem()
        state[name] = value

    def step(count: int) -> Any:
        nonlocal length
        length += count
        feeds: Arrays = {
            "input_ids": random.integers(0, 100, (1, count)),
            "attention_mask": np.ones((1, length), np.int64),
            "position_ids": np.arange(length - count, length)[None],
        }
        feeds = {name: feed for name, feed in feeds.items() if name in inputs} | past
        if runner == "ONNX Runtime":
            names = [output.name for output in model.get_outputs()]
            outputs: Any = dict(zip(names, model.run(None, feeds), strict=True))
        else:
            outputs = model.run(feeds, state=state)
            stats.append(outputs.stats)
        for name in past:
            past[name] = outputs[name.replace("past_key_values", "present")]
        return outputs["logits"]

    return step


def compare_times(path: str, pasts: list[int], threads: int, tokens: int) -> None:
    clock = time.process_time if threads == 1 else time.perf_counter
    inputs = inputs_of(path)
    models = {runner: load(path, runner, threads) for runner in RUNNERS[1:]}
    for past in pasts:
        stats: dict[str, list[Any]] = {runner: [] for runner in RUNNERS}
        steps = {
            runner: start(inputs, models.get(runner, models["plain loop"]), runner, past, each)
            for runner, each in stats.items()
        }
        times: dict[str, list[float]] = {runner: [] for runner in RUNNERS}
        faults: dict[str, list[int]] = {runner: [] for runner in RUNNERS}
        for _ in range(tokens):
            logits = []
            for runner, step in steps.items():
                before = clock(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
                logits.append(step(1))
                times[runner].append(1000 * (clock() - before[0]))
                faults[runner].append(
                    resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before[1]
                )
            for ours in logits[:-1]:
                np.testing.assert_allclose(ours, logits[-1], atol=1e-4 * np.abs(ours).max())
        for runner in RUNNERS:
            ms = statistics.median(times[runner])
            planning = statistics.median([each.plan_ms for each in stats[runner]] or [0])
            print(
                f"past {past:5}  {runner:12} {ms:7.1f} ms  "
                f"{ms / statistics.median(times['ONNX Runtime']):.2f}x  "
                f"planning {planning:.2f} ms  {statistics.median(faults[runner]):.0f} faults"
            )


def status_bytes(key: str) -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith(key))


def measure_growth(path: str, runner: str, counts: list[int]) -> None:
    """The peak of the resident set over these steps, above what it was after two tokens."""
    inputs = inputs_of(path)
    step = start(inputs, load(path, runner, 1), runner, 0, [])
    step(1), step(1)
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = status_bytes("VmRSS")
    for count in counts:
        step(count)
    row = sum(4 * shape[1] * shape[3] for name, shape in inputs.items() if name.startswith("past"))
    print(
        f"{sum(counts):5} tokens  {runner:12} +{(status_bytes('VmHWM') - before) / MIB:.1f} MiB, "
        f"for a cache of {row * sum(counts) / MIB:.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("measure", choices=["time", "growth", "prompt"])
    parser.add_argument("--past", type=int, nargs="+", default=[16, 1000])
    parser.add_argument("--tokens", type=int, nargs="+")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=RUNNERS)
    args = parser.parse_args()
    if args.measure == "time":
        return compare_times(args.model, args.past, args.threads, (args.tokens or [15])[0])
    for tokens in args.tokens or ([500] if args.measure == "growth" else [1000, 2000, 4000]):
        counts = [1] * tokens if args.measure == "growth" else [tokens]
        for runner in args.runners:
            process = multiprocessing.get_context("spawn").Process(
                target=measure_growth, args=(args.model, runner, counts)
            )
            process.start()
            process.join()


if __name__ == "__main__":
    main()
