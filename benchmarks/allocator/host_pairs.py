#!/usr/bin/env python3
"""CPU nanoseconds to allocate and free a block through the table that PyTorch's shim calls.

It compiles a small loop with `c++`. aliquot must be importable.
"""

import ctypes
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aliquot
from aliquot import _core

LOOP = """
#include "_torch/host_table.h"
extern "C" void pairs(const aliquot::python::HostTable* table, size_t bytes, size_t count) {
  for (void* block; count-- > 0; table->free(block)) {
    table->allocate(bytes, &block);
    *static_cast<volatile char*>(block) = 1;
  }
}
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O2", "-shared", "-fPIC", "-I", str(Path(aliquot.__file__).parent)]
        command = ["c++", *flags, "-xc++", "-", "-o", f"{folder}/loop.so"]
        subprocess.run(command, input=LOOP, text=True, check=True)
        pairs = ctypes.CDLL(f"{folder}/loop.so").pairs
    pairs.argtypes = [ctypes.c_size_t] * 3

    def measure(size: int) -> float:
        count = 2_000_000 if size <= 64 << 10 else 50_000
        start = time.thread_time_ns()
        pairs(_core.host_table(), size, count)
        return (time.thread_time_ns() - start) / count

    print("    bytes  1 thread 2 threads")
    with aliquot.installed(), ThreadPoolExecutor(2) as pool:
        for size in (256, 64 << 10, 1 << 20):
            best = [min(max(pool.map(measure, [size] * n)) for _ in range(5)) for n in (1, 2)]
            print(f"{size:9} {best[0]:9.1f} {best[1]:9.1f}")


if __name__ == "__main__":
    main()
