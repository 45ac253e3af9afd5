"""Builds, caches and loads the libraries that are compiled against the user's own PyTorch."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from aliquot import _core


def hook(torch: ModuleType) -> None:
    """Raises RuntimeError, with the cause, if the shim cannot be built or is not accepted."""
    function = _load(torch, "torch_shim.cpp", ("c10",), "-O2").aliquot_hook_torch
    function.restype = ctypes.c_bool
    if not function(ctypes.c_void_p(_core.host_table())):
        raise RuntimeError("PyTorch already has an allocator of higher priority")


def load_observer(torch: ModuleType, file: str) -> ctypes.CDLL:
    """Raises RuntimeError, with the cause, if this observer of PyTorch's ops cannot be built."""
    return _load(torch, file, ("c10", "torch_cpu"), "-O1")


@functools.cache
def _load(
    torch: ModuleType, file: str, libraries: tuple[str, ...], optimization: str
) -> ctypes.CDLL:
    """Builds a source of this package, which links PyTorch's `libraries`."""
    source = Path(__file__).parent / "_torch" / file
    flags = [optimization, *_flags(torch, libraries)]
    identity = (
        flags,
        str(torch.__version__),
        torch.version.git_version,
        os.uname().machine,
        *(path.read_bytes() for path in (source, *sorted(source.parent.glob("*.h")))),
    )
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    name = f"{source.stem.replace('_', '-')}-{digest}.so"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "aliquot")
    try:
        return ctypes.CDLL(str(cache / name))
    except OSError:
        pass  # It is missing or damaged.
    try:
        cache.mkdir(parents=True, exist_ok=True)
        workspace = tempfile.TemporaryDirectory(dir=cache)
    except OSError:
        workspace = tempfile.TemporaryDirectory()
    with workspace as folder:
        built = Path(folder, name)
        _compile(source, flags, built)
        library = ctypes.CDLL(str(built))
        if built.parent.parent == cache:
            built.replace(cache / name)  # At one stroke, since other processes may be looking.
        return library


def _flags(torch: ModuleType, libraries: tuple[str, ...]) -> list[str]:
    package = Path(torch.__path__[0])
    library = (package / "lib" / "libc10.so").resolve()
    # A wheel keeps its headers inside the package; conda and distributions, in the prefix.
    candidates = [package, library.parent.parent, Path(sys.prefix), Path("/usr")]
    for root in candidates:
        if (root / "include" / "c10" / "core" / "CPUAllocator.h").is_file():
            return [
                *("-std=c++20", "-DNDEBUG", "-shared", "-fPIC"),
                f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
                *("-isystem", str(root / "include")),
                *(str(library.with_name(f"lib{name}.so")) for name in libraries),
            ]
    raise RuntimeError(f"the C++ headers of the PyTorch in {package} are not installed")


def _compile(source: Path, flags: list[str], output: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or [
        next(filter(shutil.which, ["c++", "g++", "clang++"]), "c++")
    ]
    if shutil.which(compiler[0]) is None:
        raise RuntimeError(
            f"its shim must be compiled once, and there is no C++ compiler {compiler[0]!r}; "
            "install g++ or set CXX"
        )
    result = subprocess.run(
        [*compiler, str(source), *flags, "-o", str(output)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if result.returncode != 0:
        raise RuntimeError(f"{compiler[0]} could not compile its shim:\n{result.stderr[:2000]}")
