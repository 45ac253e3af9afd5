"""A decoder's logits, time for each token and memory, beside ONNX Runtime's on the same file.

    decoding.py MODEL agree [--tokens 40] [--batch 2]
    decoding.py MODEL time [--past 16 1000] [--threads N] [--grouped FILE]
    decoding.py MODEL growth [--tokens 500]
    decoding.py MODEL prompt [--tokens 1000 2000 4000]

The past, an encoder's output and the prompts are random. On one thread times are CPU time, and the
runners take turns, so the ratios hold on a busy machine. Each size is of a process of its own.
`--grouped` adds ONNX Runtime on the same model from onnxruntime-genai's builder, with one buffer.
"""

import argparse
import copy
import multiprocessing
import resource
import statistics
import time
from typing import Any, Self

import aliquot
import numpy as np
import onnx
from numpy.typing import NDArray

STATE, PLAIN, PEER = RUNNERS = ["state", "plain loop", "ONNX Runtime"]
GROUPED = "shared buffer"
HEAD_WIDTH = 64  # Where a file leaves it free.
ENCODED = 1500  # Positions, as whisper has.
MIB = 1 << 20


def inputs_of(path: str) -> dict[str, list[int]]:
    graph = onnx.load(path, load_external_data=False).graph
    dims = {each.name: each.type.tensor_type.shape.dim for each in graph.input}
    return {name: [dim.dim_value or HEAD_WIDTH for dim in shape] for name, shape in dims.items()}


def load(path: str, runner: str, threads: int) -> Any:
    if runner != PEER:
        return aliquot.Model(path, threads=threads)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options)


def random_tokens(count: int, batch: int = 1, seed: int = 0) -> NDArray[Any]:
    return np.random.default_rng(seed).integers(0, 100, (batch, count))


class Generation:
    """One runner's way through a batch of sequences. Sequence i is padded by i on the left."""

    def __init__(
        self, inputs: dict[str, list[int]], model: Any, runner: str, length: int = 0, batch: int = 1
    ) -> None:
        self.inputs, self.model, self.runner, self.length = inputs, model, runner, length
        self.stats: list[aliquot.StepStats] = []
        self.state = model.new_state() if runner == STATE else None
        self.held: dict[str, NDArray[Any]] = {}
        random = np.random.default_rng(0)
        for name, shape in sorted(inputs.items()):
            if name.startswith("past") or name == "encoder_hidden_states":
                sizes = [batch, *shape[1:-2], ENCODED if "encoder" in name else length, shape[-1]]
                holder = self.held if self.state is None else self.state
                holder[name] = random.standard_normal(sizes, dtype=np.float32)

    def step(self, tokens: NDArray[Any]) -> Any:
        """Reads the tokens, and gives the logits of the last."""
        batch, count = tokens.shape
        first, self.length = self.length, self.length + count
        positions = np.arange(self.length) - np.arange(batch)[:, None]
        feeds = {
            "input_ids": tokens,
            "attention_mask": (positions >= 0).astype(np.int64),
            "position_ids": np.maximum(positions[:, first:], 0),
            "cache_position": np.arange(first, self.length),
            "encoder_attention_mask": np.ones((batch, ENCODED), np.int64),
            "use_cache_branch": np.array([first > 0]),
        }
        feeds = {name: feed for name, feed in feeds.items() if name in self.inputs} | self.held
        if self.runner == PEER:
            names = [output.name for output in self.model.get_outputs()]
            outputs = dict(zip(names, self.model.run(None, feeds), strict=True))
        else:
            outputs = self.model.run(feeds, state=self.state)
            self.stats.append(outputs.stats)
        for name, value in outputs.items():
            if name.startswith("present") and value.size > 0:
                self.held[name.replace("present", "past_key_values")] = value
        return outputs["logits"][:, -1]

    def truncate(self, length: int) -> None:
        self.length = length
        if self.state is not None:
            self.state.truncate(length)
        for name in [name for name in self.held if "encoder" not in name]:
            self.held[name] = self.held[name][..., :length, :].copy()

    def clone(self) -> Self:
        clone = copy.copy(self)
        clone.state, clone.held = copy.copy(self.state), dict(self.held)
        return clone


class SharedBuffer(Generation):
    """GroupQueryAttention, writing `present` over a `past` that has room for `more` tokens."""

    def __init__(self, path: str, threads: int, length: int, more: int) -> None:
        super().__init__(inputs_of(path), load(path, PEER, threads), GROUPED, length)
        self.binding = self.model.io_binding()
        for name, past in self.held.items():
            room = self.held[name] = np.pad(past, [(0, 0), (0, 0), (0, more), (0, 0)])
            buffer = "cpu", 0, np.float32, room.shape, room.ctypes.data
            self.binding.bind_input(name, *buffer)
            self.binding.bind_output(name.replace("past_key_values", "present"), *buffer)

    def step(self, tokens: NDArray[Any]) -> Any:
        self.length += tokens.shape[1]
        mask = np.ones((1, self.length), np.int64)
        self.binding.bind_cpu_input("input_ids", tokens)
        self.binding.bind_cpu_input("attention_mask", mask)
        self.binding.bind_output("logits")
        self.model.run_with_iobinding(self.binding)
        return self.binding.get_outputs()[-1].numpy()[:, -1]


def relative_error(ours: NDArray[Any], theirs: NDArray[Any]) -> float:
    error = float(np.abs(ours - theirs).max() / np.abs(theirs).max())
    if not error < 1e-3:
        raise SystemExit(f"the logits differ by {error:.1e} of the largest")
    return error


def compare_logits(path: str, tokens: int, batch: int) -> None:
    """Generates greedily, goes back half of the way, and goes on from two clones in turn."""
    inputs = inputs_of(path)
    runs = [Generation(inputs, load(path, name, 1), name, batch=batch) for name in (STATE, PEER)]
    errors = []

    def generate(pair: list[Generation], ids: NDArray[Any], steps: int) -> None:
        for _ in range(steps):
            ours, theirs = (run.step(ids) for run in pair)
            errors.append(relative_error(ours, theirs))
            ids = theirs.argmax(1)[:, None]

    generate(runs, random_tokens(9, batch), tokens)
    copied = [stats.copied_bytes for stats in runs[0].stats]
    for run in runs:
        run.truncate(9 + tokens // 2)
    branches = [runs, [run.clone() for run in runs]]
    for seed in range(4):
        generate(branches[seed % 2], random_tokens(1, batch, seed), 2)
    print(
        f"{len(errors)} steps agree to {max(errors):.1e} of the largest logit; "
        f"the first token copies {copied[1]} bytes, and the last {copied[-1]}"
    )


def compare_times(path: str, pasts: list[int], threads: int, tokens: int, grouped: str) -> None:
    clock = time.process_time if threads == 1 else time.perf_counter
    inputs = inputs_of(path)
    ours, theirs = load(path, PLAIN, threads), load(path, PEER, threads)
    for past in pasts:
        runs = [Generation(inputs, theirs if n == PEER else ours, n, past) for n in RUNNERS]
        runs += [SharedBuffer(grouped, threads, past, tokens)] if grouped else []
        times: dict[str, list[float]] = {run.runner: [] for run in runs}
        faults: dict[str, list[int]] = {run.runner: [] for run in runs}
        for seed in range(tokens):
            ids, logits = random_tokens(1, seed=seed), []
            for run in runs:
                before = clock(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
                logits.append(run.step(ids))
                times[run.runner].append(1000 * (clock() - before[0]))
                after = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
                faults[run.runner].append(after - before[1])
            for each in logits[:-1]:
                relative_error(each, logits[-1])
        for run in runs:
            ms = statistics.median(times[run.runner])
            planning = statistics.median([each.plan_ms for each in run.stats] or [0])
            print(
                f"past {past:5}  {run.runner:13} {ms:7.1f} ms  "
                f"{ms / statistics.median(times[PEER]):.2f}x  "
                f"planning {planning:.2f} ms  {statistics.median(faults[run.runner]):.0f} faults"
            )


def status_bytes(key: str) -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith(key))


def measure_growth(path: str, runner: str, counts: list[int]) -> None:
    """The peak of the resident set over these steps, above what it was after the first token."""
    inputs = inputs_of(path)
    run = Generation(inputs, load(path, runner, 1), runner)
    run.step(random_tokens(1))
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = status_bytes("VmRSS")
    for count in counts:
        run.step(random_tokens(count))
    own = [shape for name, shape in inputs.items() if name.startswith("past") and "enc" not in name]
    cache = 4 * sum(counts) * sum(int(np.prod(shape[1:-2])) * shape[-1] for shape in own)
    print(
        f"{sum(counts):5} tokens  {runner:12} +{(status_bytes('VmHWM') - before) / MIB:.1f} MiB, "
        f"for a cache of {cache / MIB:.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("measure", choices=["agree", "time", "growth", "prompt"])
    parser.add_argument("--past", type=int, nargs="+", default=[16, 1000])
    parser.add_argument("--tokens", type=int, nargs="+")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--grouped", default="")
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=RUNNERS)
    args = parser.parse_args()
    if args.measure == "agree":
        return compare_logits(args.model, (args.tokens or [40])[0], args.batch)
    if args.measure == "time":
        return compare_times(
            args.model, args.past, args.threads, (args.tokens or [15])[0], args.grouped
        )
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
