#!/usr/bin/env python3
"""The peak resident set of scripts with awkward habits, under glibc and under aliquot.

Each habit runs in a process of its own, forked after NumPy is imported. Sizes are in MiB. aliquot
must be importable. The exit status is 1 if any peak is above 1.1 times glibc's and 16 MiB.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import random
import re
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

KIB, MIB = 1 << 10, 1 << 20


def ones(size: int) -> Any:
    return np.ones(size, np.uint8)


def frees_then_grows_elsewhere(scale: float) -> object:
    arrays = [ones(40 * MIB) for _ in range(int(25 * scale))]
    del arrays
    return b"x" * int(1000 * MIB * scale)


def sparse_zeros(scale: float) -> object:
    arrays = [np.zeros(3 * MIB, np.uint8) for _ in range(int(300 * scale))]
    for array in arrays:
        array[MIB] = 1
    return arrays


def small_zeros(scale: float) -> object:
    return [np.zeros(60 * KIB, np.uint8) for _ in range(int(8000 * scale))]


def unwritten_after_written(scale: float) -> object:
    size = int(500 * MIB * scale)
    for _ in range(3):
        ones(size)
    return np.zeros(size, np.uint8), [np.empty(MIB, np.uint8) for _ in range(500)], ones(size)


def mostly_unwritten_buffer(scale: float) -> object:
    size = int(200 * MIB * scale)
    for _ in range(5):
        ones(size)
    buffer = np.empty(size, np.uint8)
    buffer[:MIB] = 1
    return buffer, ones(size)


def keeps_unwritten_beside_temporaries(scale: float) -> object:
    kept = []
    for _ in range(int(40 * scale)):
        ones(3 * MIB)
        kept += [np.empty(3 * MIB, np.uint8) for _ in range(10)]
    return kept


def survivors(scale: float, size: int) -> object:
    pairs = [(ones(3 * MIB), ones(size)) for _ in range(int(200 * scale))]
    kept = [small for _, small in pairs]
    del pairs
    return kept, ones(int(500 * MIB * scale))


def small_survivors(scale: float) -> object:
    kept = [ones(4000) for _ in range(int(100_000 * scale))][::10]
    return kept, [ones(20_000) for _ in range(int(10_000 * scale))]


def tiny_arrays(scale: float) -> object:
    return [np.zeros(2) for _ in range(int(1_000_000 * scale))]


def growing_temporaries(scale: float) -> object:
    kept = []
    for step in range(20):
        temporary = ones(int((80 + 12 * step) * MIB * scale))
        kept.append(ones(MIB))
        del temporary
    return kept


def resizes(scale: float) -> object:
    array, walls = ones(int(300 * MIB * scale)), []
    for _ in range(3):
        walls.append(ones(MIB))
        array.resize(array.size + 8 * MIB, refcheck=False)
    return array, walls


def arrays_after_objects(scale: float) -> object:
    """The objects leave holes in malloc's heap."""
    kept = [b"x" * (2000 + i % 2) for i in range(int(200_000 * scale))][49::50]
    return kept, [ones(20_000) for _ in range(int(18_000 * scale))]


def idle_threads(scale: float) -> object:
    """A pool of 320, whatever the scale."""
    count = 320
    turn, end = threading.Lock(), threading.Barrier(count)

    def work(rng: random.Random) -> None:
        with turn:
            for _ in range(100):
                ones(rng.randrange(64 * KIB))
        end.wait()

    threads = [threading.Thread(target=work, args=[random.Random(i)]) for i in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return threads


def torch_sparse_rows(scale: float) -> object:
    """A cache of keys, made for 4,096 tokens, that holds 32."""
    import torch

    cache = torch.empty(int(64 * scale), 4096, 1024)
    cache[:, :32] = 1
    return cache


def sklearn_on_frames(scale: float) -> object:
    pandas = importlib.import_module("pandas")
    decomposition = importlib.import_module("sklearn.decomposition")
    rng, rows = np.random.default_rng(0), int(500_000 * scale)
    frame = pandas.DataFrame(rng.standard_normal((rows, 32)))
    frame["key"] = [f"key {i}" for i in rng.integers(1000, size=rows)]
    frame = frame.merge(frame.groupby("key").mean(), on="key").drop(columns="key")
    return decomposition.PCA(8).fit_transform(frame.to_numpy())


def seeded(scale: float, seed: int) -> object:
    """Phases, each with its own sizes, lifetimes and touches."""
    rng = random.Random(seed)
    live: list[Any] = []
    for _ in range(8):
        largest = rng.choice([12, 17, 21, 24, 26])
        smallest = largest - rng.choice([0, 2, 8])
        touches = rng.sample(["all", "all", "none", "one", "tenth", "stripes"], rng.randint(1, 3))
        survival = rng.choice([0.05, 0.5, 1])
        budget = min(400 * MIB * scale, 2000 * 2**largest)
        while budget > 0:
            size = int(2 ** rng.uniform(smallest - 0.5, largest))
            budget -= size
            array = rng.choice([np.empty, np.zeros])(size, np.uint8)
            written = {
                "all": slice(None),
                "none": slice(0),
                "one": slice(size // 2, size // 2 + 1),
                "tenth": slice(size // 10),
                "stripes": slice(None, None, 64 * KIB),
            }
            array[written[rng.choice(touches)]] = 1
            if rng.random() < survival:
                live.append(array)
            del array
        survival = rng.choice([0, 0.1, 0.9])
        live = [array for array in live if rng.random() < survival]
    return live


def habits(seeds: list[int]) -> dict[str, Callable[[float], object]]:
    plain = [
        frees_then_grows_elsewhere,
        sparse_zeros,
        small_zeros,
        unwritten_after_written,
        mostly_unwritten_buffer,
        keeps_unwritten_beside_temporaries,
        small_survivors,
        tiny_arrays,
        growing_temporaries,
        resizes,
        arrays_after_objects,
        idle_threads,
    ]
    if importlib.util.find_spec("torch"):
        plain.append(torch_sparse_rows)
    if importlib.util.find_spec("pandas") and importlib.util.find_spec("sklearn"):
        plain.append(sklearn_on_frames)
    return {
        **{habit.__name__: habit for habit in plain},
        **{f"survivors_of_{size}_kib": partial(survivors, size=size * KIB) for size in (48, 300)},
        **{f"seed_{seed}": partial(seeded, seed=seed) for seed in seeds},
    }


def measure_here(name: str, habit: Callable[[], object]) -> None:
    if os.fork() == 0:
        try:
            habit()
            peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
            print(json.dumps([name, int(peak) / KIB, time.process_time()]), flush=True)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.wait()


def measure(*launcher: str) -> dict[str, list[float]]:
    command = [sys.executable, *launcher, __file__, *sys.argv[1:], "--here"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0 or "Traceback" in result.stderr:
        sys.exit(result.stderr)
    return {name: figures for name, *figures in map(json.loads, result.stdout.splitlines())}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the habits whose names start so")
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2, 3])
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        for name, habit in habits(options.seeds).items():
            if name.startswith(tuple(options.names or [""])):
                measure_here(name, partial(habit, options.scale))
        return 0

    glibc, ours = measure(), measure("-m", "aliquot")
    over = [name for name in glibc if ours[name][0] > 1.1 * glibc[name][0] + 16]
    print(f"{'habit':36} {'glibc':>7} {'aliquot':>7}   CPU seconds of each")
    for name, (peak, seconds) in glibc.items():
        figures = f"{peak:7.0f} {ours[name][0]:7.0f}   {seconds:.2f} {ours[name][1]:.2f}"
        print(f"{name:36} {figures}{'   over' if name in over else ''}")
    return 1 if over else 0


if __name__ == "__main__":
    sys.exit(main())
