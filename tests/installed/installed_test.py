"""The installed libraries, after their tree has been moved, as CMake and pkg-config find them."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ["ALIQUOT_COMMAND"]).parent


def run(*command, **variables):
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    staged = tmp_path_factory.mktemp("staged")
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", staged)
    (command,) = staged.rglob("bin/aliquot")
    return command.parents[1].rename(tmp_path_factory.mktemp("elsewhere") / "moved")


def test_cmake_finds_the_package_and_takes_its_standard(prefix, tmp_path):
    source = Path(__file__).with_name("consumer")
    run("cmake", "-GNinja", "-S", source, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    assert run(tmp_path / "build_and_run") == "0 bytes of arena, 0 copied\n"
    run(tmp_path / "pmr")
    run(tmp_path / "c_api")


def test_pkg_config_gives_all_that_every_public_header_needs(prefix, tmp_path):
    (folder,) = prefix.rglob("pkgconfig")
    names = [path.stem for path in folder.iterdir()]
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", *names, PKG_CONFIG_PATH=folder))
    headers = sorted((prefix / "include").rglob("*.h"))
    included = [f"--include={path.relative_to(prefix / 'include')}" for path in headers]
    example = ROOT / "docs/examples/bindings/own_allocator.cc"
    run("c++", "-std=c++20", *included, example, "-o", tmp_path / "program", *flags)
    run(tmp_path / "program", LD_LIBRARY_PATH=folder.parent)
