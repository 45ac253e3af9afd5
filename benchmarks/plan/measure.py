"""Times `aliquot plan`, which validates each plan, on files or on seeded problems.

python benchmarks/plan/measure.py files [--disguise SEED] FILE.csv... [-- plan's options]
python benchmarks/plan/measure.py tight [--kinds KIND...] [--counts N...] [--seeds FIRST LAST]
python benchmarks/plan/measure.py random [--counts N...] [--live N] [-- plan's options]
"""

import argparse
import csv
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from problems import HEIGHT, TIGHT, Buffer, disguise, random_lifetimes


class Result(NamedTuple):
    outcome: str
    buffers: int
    height: int
    lower_bound: int
    seconds: float
    cpu_seconds: float
    megabytes: float

    def __str__(self) -> str:
        return (
            f"{self.buffers:7} buffers  {self.outcome:13} {self.height:13} "
            f"{self.height / self.lower_bound - 1:+8.3%} {self.seconds:7.3f} s "
            f"{self.cpu_seconds:7.3f} CPU s {self.megabytes:4.0f} MB"
        )


def plan(command: list[str], buffers: list[Buffer]) -> Result:
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as file:
        file.write("id,lower,upper,size\n")
        file.writelines(f"{i},{a},{b},{size}\n" for i, (a, b, size) in enumerate(buffers))
        file.flush()
        start = time.perf_counter()
        with subprocess.Popen([*command, file.name], stdout=subprocess.PIPE) as process:
            _, _, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
            report = process.communicate()[0]
    if not report:
        sys.exit("aliquot plan failed")
    return Result(
        **json.loads(report),
        seconds=seconds,
        cpu_seconds=usage.ru_utime + usage.ru_stime,
        megabytes=usage.ru_maxrss * 1024 / 1e6,
    )


def measure_files(command: list[str], options: argparse.Namespace) -> None:
    total = 0.0
    for path in options.files:
        with path.open(newline="") as file:
            buffers = [
                Buffer(*(int(row[k]) for k in Buffer._fields)) for row in csv.DictReader(file)
            ]
        if options.disguise is not None:
            buffers = disguise(random.Random(options.disguise), buffers)
        result = plan(command, buffers)
        total += result.cpu_seconds
        print(f"{path.stem:24}{result}")
    print(f"total {total:.2f} CPU s")


def measure_tight(command: list[str], options: argparse.Namespace) -> None:
    command = [*command, f"--capacity={HEIGHT}", f"--time-limit={options.time_limit}"]
    seeds = range(options.seeds[0], options.seeds[1] + 1)
    for kind in options.kinds:
        for count in options.counts:
            results = [plan(command, TIGHT[kind](random.Random(seed), count)) for seed in seeds]
            if any(result.outcome == "impossible" for result in results):
                sys.exit(f"{kind} {count}: a problem that has a plan was called impossible")
            seconds = [result.seconds for result in results]
            print(
                f"{kind:12}{count:5} buffers: {sum(r.height <= HEIGHT for r in results)} of "
                f"{len(results)} fit, median {statistics.median(seconds):.2f} s, "
                f"longest {max(seconds):.2f} s",
                flush=True,
            )


def measure_random(command: list[str], options: argparse.Namespace) -> None:
    for count in options.counts:
        print(plan(command, random_lifetimes(random.Random(0), count, options.live)))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--command", default=os.environ.get("ALIQUOT_COMMAND", "build/aliquot"))
    modes = parser.add_subparsers(required=True, prog="measure.py")
    files = modes.add_parser("files")
    files.add_argument("files", nargs="+", type=Path)
    files.add_argument("--disguise", type=int, metavar="SEED", help=disguise.__doc__)
    files.set_defaults(measure=measure_files)
    tight = modes.add_parser("tight")
    tight.add_argument("--kinds", nargs="+", choices=TIGHT, default=list(TIGHT))
    tight.add_argument("--counts", nargs="+", type=int, default=[100, 400, 1250])
    tight.add_argument("--seeds", nargs=2, type=int, default=[100, 104])
    tight.add_argument("--time-limit", type=float, default=10)
    tight.set_defaults(measure=measure_tight)
    large = modes.add_parser("random")
    large.add_argument("--counts", nargs="+", type=int, default=[1000, 10_000, 100_000])
    large.add_argument("--live", type=int, default=30)
    large.set_defaults(measure=measure_random)
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options = parser.parse_args(sys.argv[1:split])
    options.measure([options.command, "plan", "--json", *sys.argv[split + 1 :]], options)


if __name__ == "__main__":
    main()
