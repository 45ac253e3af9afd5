#!/usr/bin/env python3
"""Runs allocator_benchmark under each malloc, and prints a table of CPU time an iteration."""

import argparse
import collections
import json
import subprocess
from pathlib import Path

from compare_hosts import ALLOCATORS, environment_for


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the built allocator_benchmark")
    lifetimes = sorted(Path(__file__).with_name("lifetimes").glob("*.csv"))
    parser.add_argument("lifetimes", nargs="*", default=lifetimes, help="CSV files to replay")
    parser.add_argument("--filter", default="", help="a pattern for the cases, such as pair")
    options = parser.parse_args()

    rows: dict[str, list[float]] = collections.defaultdict(list)
    for allocator in ALLOCATORS:
        source = "arena" if allocator == "aliquot" else "malloc"
        command = [options.program, "--benchmark_format=json", *options.lifetimes]
        command += [f"--benchmark_filter=^{source}/.*{options.filter}", "--benchmark_min_time=0.1"]
        output = subprocess.check_output(command, env=environment_for(allocator))
        for case in json.loads(output)["benchmarks"]:
            rows[case["name"].removeprefix(f"{source}/")].append(case["cpu_time"])

    print(f"{'ns':45}" + "".join(f"{name:>14}" for name in ALLOCATORS))
    for name, times in rows.items():
        print(f"{name:45}" + "".join(f"{time:14,.0f}" for time in times))


if __name__ == "__main__":
    main()
