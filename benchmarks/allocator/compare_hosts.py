#!/usr/bin/env python3
"""Runs the workloads of host_workloads.py side by side under several allocators.

Each run is a process of its own, on one thread. They take turns step by step, so that the machine's
moods are the same for all, and a ratio of times is the median over those turns, in CPU time. The
peers are Debian's libtcmalloc-minimal4, libmimalloc2.0 and libjemalloc2, and aliquot must be
importable. The exit status is 1 if any checksum differs.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes.util
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from operator import truediv
from pathlib import Path
from typing import Any

from host_workloads import WORKLOADS

PRELOADED = {"tcmalloc": "tcmalloc_minimal", "mimalloc": "mimalloc", "jemalloc": "jemalloc"}
ALLOCATORS = ["glibc", *PRELOADED, "aliquot"]
TUNED_JEMALLOC = "dirty_decay_ms:-1,muzzy_decay_ms:-1,thp:always"
DEFAULT_WORKLOADS = [
    "mobilenet_v2_infer_b16",
    "resnet18_train_b8",
    "bert_small_train_b4",
    "numpy_stencil",
    "bert_mini_train_varlen",
]


def measure_here(workload: str, warmup: int, steps: int) -> None:
    """Imports first, so that the memory of the imports can be told from that of the workload."""
    import host_workloads

    if workload.startswith("numpy"):
        __import__("numpy.random")
    elif workload.startswith(("bert", "gpt2")):
        model = "BertForMaskedLM" if workload.startswith("bert") else "GPT2LMHeadModel"
        getattr(__import__("transformers"), model)
    else:
        __import__("torchvision")
    imports = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    # A stopped process has no background threads that could take the wait for idleness.
    pause = partial(signal.raise_signal, signal.SIGSTOP)
    report = host_workloads.measure(WORKLOADS[workload](), warmup, steps, pause)
    print(json.dumps({**report, "imports_mib": imports / 2**20}))


def environment_for(allocator: str) -> dict[str, str]:
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "MALLOC_CONF": TUNED_JEMALLOC}
    if allocator in PRELOADED:
        library = ctypes.util.find_library(PRELOADED[allocator])
        environment["LD_PRELOAD"] = library or sys.exit(f"{allocator} is not installed")
    return environment


def wait_for_turn_to_end(process: subprocess.Popen[bytes]) -> None:
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)


def measure(allocators: list[str], workload: str, warmup: int, steps: int) -> dict[str, Any]:
    """One round: the report of each allocator."""
    arguments = [workload, "--here", f"--warmup={warmup}", f"--steps={steps}"]
    with contextlib.ExitStack() as stack:
        processes, logs = {}, {}
        for name in allocators:
            launcher = ["-m", "aliquot"] if name == "aliquot" else []
            logs[name] = stack.enter_context(tempfile.TemporaryFile("w+"))
            processes[name] = process = subprocess.Popen(
                [sys.executable, *launcher, __file__, *arguments],
                env=environment_for(name),
                stdout=subprocess.PIPE,
                stderr=logs[name],
            )
            stack.callback(process.kill)
            wait_for_turn_to_end(process)
        reports = {}
        for turn in range(1, steps + 1):
            for name, process in processes.items():
                process.send_signal(signal.SIGCONT)
                if turn < steps and process.returncode is None:
                    wait_for_turn_to_end(process)
                    continue
                output = process.communicate()[0]
                logs[name].seek(0)
                log = logs[name].read()
                if process.returncode != 0 or "keeps its own allocator" in log:
                    sys.exit(f"{workload} failed under {name}:\n{log}")
                reports[name] = json.loads(output)
    return reports


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=DEFAULT_WORKLOADS)
    parser.add_argument("--allocators", nargs="+", choices=ALLOCATORS, default=ALLOCATORS)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--warmup", type=int, default=3)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload {', '.join(unknown)}; there are {', '.join(WORKLOADS)}")
    if options.steps < 1 or options.rounds < 1:
        parser.error("--steps and --rounds must be at least 1")
    if options.here:
        measure_here(options.workloads[0], options.warmup, options.steps)
        return 0

    status = 0
    memory_ratios = []
    print("  allocator   best ms    CPU ms    faults  MiB above imports")
    for workload in options.workloads:
        print(workload)
        rounds = [
            measure(options.allocators, workload, options.warmup, options.steps)
            for _ in range(options.rounds)
        ]
        seconds, memory = {}, {}
        for name in options.allocators:
            runs = [reports[name] for reports in rounds]
            seconds[name] = [step for run in runs for step in run["cpu_s"]]
            memory[name] = statistics.median(r["peak_rss_mib"] - r["imports_mib"] for r in runs)
            best = min(run["min_step_s"] for run in runs)
            faults = statistics.mean(run["minor_faults_per_step"] for run in runs)
            print(
                f"  {name:9} {best * 1000:9.1f} {statistics.median(seconds[name]) * 1000:9.1f}"
                f" {faults:9.0f} {memory[name]:9.1f}"
            )
        if len({str(run["checksums"]) for reports in rounds for run in reports.values()}) > 1:
            print("  the checksums differ")
            status = 1
        if {"aliquot", "tcmalloc", "jemalloc"} <= set(seconds):
            ours = seconds.pop("aliquot")
            time = max(statistics.median(map(truediv, ours, peer)) for peer in seconds.values())
            memory_ratios.append(memory["aliquot"] / min(memory["tcmalloc"], memory["jemalloc"]))
            print(
                f"  time {time:.2f}x the fastest peer, memory {memory_ratios[-1]:.2f}x the leaner",
                flush=True,
            )
    if memory_ratios:
        print(f"memory, geometric mean: {statistics.geometric_mean(memory_ratios):.3f}x")
    return status


if __name__ == "__main__":
    sys.exit(main())
