#!/usr/bin/env python3
"""Runs the workloads of host_workloads.py side by side under several allocators.

Each run is a process of its own, on one thread. The allocators take turns for several rounds, and
the run with the fastest step counts. The peers are Debian's libtcmalloc-minimal4, libmimalloc2.0
and libjemalloc2, and aliquot must be importable. The exit status is 1 if any checksum differs.
"""

from __future__ import annotations

import argparse
import ctypes.util
import json
import os
import statistics
import subprocess
import sys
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
    report = host_workloads.measure(WORKLOADS[workload](), warmup, steps)
    print(json.dumps({**report, "imports_mib": imports / 2**20}))


def environment_for(allocator: str) -> dict[str, str]:
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "MALLOC_CONF": TUNED_JEMALLOC}
    if allocator in PRELOADED:
        library = ctypes.util.find_library(PRELOADED[allocator])
        environment["LD_PRELOAD"] = library or sys.exit(f"{allocator} is not installed")
    return environment


def measure(allocator: str, workload: str, warmup: int, steps: int) -> dict[str, Any]:
    launcher = ["-m", "aliquot"] if allocator == "aliquot" else []
    arguments = [workload, "--here", f"--warmup={warmup}", f"--steps={steps}"]
    result = subprocess.run(
        [sys.executable, *launcher, __file__, *arguments],
        env=environment_for(allocator),
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode != 0 or "keeps its own allocator" in result.stderr:
        sys.exit(f"{workload} failed under {allocator}:\n{result.stderr}")
    report: dict[str, Any] = json.loads(result.stdout)
    report["above_imports_mib"] = report["peak_rss_mib"] - report["imports_mib"]
    return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=DEFAULT_WORKLOADS)
    parser.add_argument("--allocators", nargs="+", choices=ALLOCATORS, default=ALLOCATORS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warmup", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload {', '.join(unknown)}; there are {', '.join(WORKLOADS)}")
    if options.here:
        measure_here(options.workloads[0], options.warmup, options.steps)
        return 0

    status = 0
    memory_ratios = []
    print("  allocator   best ms    CPU ms    faults  MiB above imports")
    for workload in options.workloads:
        print(workload)
        runs: dict[str, list[dict[str, Any]]] = {name: [] for name in options.allocators}
        for name in options.allocators * options.rounds:
            runs[name].append(measure(name, workload, options.warmup, options.steps))
        reports = {name: min(runs[name], key=lambda run: run["min_step_s"]) for name in runs}
        for name, report in reports.items():
            cpu = report["user_s_per_step"] + report["system_s_per_step"]
            print(
                f"  {name:9} {report['min_step_s'] * 1000:9.1f} {cpu * 1000:9.1f}"
                f" {report['minor_faults_per_step']:9.0f} {report['above_imports_mib']:9.1f}",
                flush=True,
            )
        if len({str(run["checksums"]) for name in runs for run in runs[name]}) > 1:
            print("  the checksums differ")
            status = 1
        if {"aliquot", "tcmalloc", "jemalloc"} <= set(reports):
            ours = reports.pop("aliquot")
            time = ours["min_step_s"] / min(report["min_step_s"] for report in reports.values())
            leaner = min(reports[name]["above_imports_mib"] for name in ("tcmalloc", "jemalloc"))
            memory_ratios.append(ours["above_imports_mib"] / leaner)
            print(
                f"  time {time:.2f}x the fastest peer, memory {memory_ratios[-1]:.2f}x the leaner"
            )
    if memory_ratios:
        print(f"memory, geometric mean: {statistics.geometric_mean(memory_ratios):.3f}x")
    return status


if __name__ == "__main__":
    sys.exit(main())
