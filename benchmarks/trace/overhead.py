"""Measures what recording adds to a step, by running a command with and without a trace in turn.

python benchmarks/trace/overhead.py model build/aliquot MODEL [run's options]
python benchmarks/trace/overhead.py host WORKLOAD
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

WORKLOADS = Path(__file__).parents[1] / "allocator" / "host_workloads.py"


def model_step_ms(arguments: list[str], tracing: list[str]) -> float:
    command = [arguments[0], "run", *arguments[1:], "--repeat", "20", "--json", *tracing]
    return float(min(json.loads(subprocess.check_output(command))["step_ms"]))


def host_step_ms(arguments: list[str], tracing: list[str]) -> float:
    command = [sys.executable, "-m", "aliquot", *tracing, str(WORKLOADS), *arguments]
    report = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    return 1000 * float(report["user_s_per_step"] + report["system_s_per_step"])


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("kind", choices=["model", "host"])
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    step_ms = model_step_ms if options.kind == "model" else host_step_ms
    plain: list[float] = []
    traced: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(options.rounds):
            plain.append(step_ms(options.arguments, []))
            traced.append(step_ms(options.arguments, ["--trace", f"{folder}/run.trace"]))
    for name, times in (("plain", plain), ("traced", traced)):
        print(f"{name:7}best {min(times):.2f} ms, median {statistics.median(times):.2f} ms")
    print(f"added to the best: {min(traced) / min(plain) - 1:+.1%}")


if __name__ == "__main__":
    main()
