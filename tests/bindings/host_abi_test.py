"""bindings/python/host_abi.h agrees with the headers of NumPy and ONNX Runtime."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def expect_to_hold(header, claims, *folders):
    source = f'#include <{header}>\n#include "bindings/python/host_abi.h"\n'
    source += "using namespace aliquot::python;\n"
    source += "".join(f"static_assert({claim});\n" for claim in claims)
    includes = [f"-I{folder}" for folder in (ROOT, *folders)]
    command = ["c++", "-std=c++20", "-fsyntax-only", *includes, "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True)


def test_numpy():
    include = Path(pytest.importorskip("numpy").get_include())
    table = (include / "numpy" / "__multiarray_api.h").read_text()
    index = re.search(r"define PyDataMem_DefaultHandler .*PyArray_API\[(\d+)\]", table)[1]
    members = {"name": "name", "version": "version", "context": "allocator.ctx"}
    members |= {name: f"allocator.{name}" for name in ("malloc", "calloc", "realloc", "free")}
    claims = [
        f"kNumpyDefaultHandler == {index}",
        "sizeof(NumpyHandler) == sizeof(PyDataMem_Handler)",
        *(
            f"offsetof(NumpyHandler, {ours}) == offsetof(PyDataMem_Handler, {theirs})"
            for ours, theirs in members.items()
        ),
    ]
    expect_to_hold("numpy/ndarraytypes.h", claims, include, sysconfig.get_path("include"))


def test_onnxruntime():
    header = next(Path(sys.prefix, "include").glob("onnxruntime/**/onnxruntime_c_api.h"), None)
    if header is None:
        pytest.skip("needs the headers of ONNX Runtime")
    functions = ("CreateEnv", "CreateCpuMemoryInfo", "ReleaseEnv", "RegisterAllocator")
    claims = [
        *(f"kOrt{name} * sizeof(void*) == offsetof(OrtApi, {name})" for name in functions),
        "kOrtLogWarnings == ORT_LOGGING_LEVEL_WARNING",
        "kOrtDeviceAllocator == OrtDeviceAllocator",
        "kOrtDefaultMemory == OrtMemTypeDefault",
    ]
    expect_to_hold(header.name, claims, header.parent)
