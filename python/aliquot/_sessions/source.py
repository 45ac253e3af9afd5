"""A session's model, kept within reach in case ONNX Runtime has to load it after all."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator

from aliquot._core import format_size

_MAX_OPEN_FILES = 16  # A model may have a file for each tensor.


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class _KeptFile:
    def __init__(self, path: str, keeps_open: bool) -> None:
        self.path = path
        self._version = _version(os.stat(path))
        self._descriptor = os.open(path, os.O_RDONLY) if keeps_open else None
        if self._descriptor is not None:
            closing = weakref.finalize(self, os.close, self._descriptor)
            closing.atexit = False  # type: ignore[misc]

    def is_at(self, path: str) -> bool:
        try:
            return _version(os.stat(path)) == self._version
        except OSError:
            return False

    def copy_to(self, target: str) -> None:
        source = self.path if self._descriptor is None else f"/proc/self/fd/{self._descriptor}"
        if not self.is_at(source):
            raise OSError(f"{self.path} has changed since the session was made")
        os.makedirs(os.path.dirname(target), exist_ok=True)
        shutil.copyfile(source, target)


class Source:
    """Programs often delete a model's file, or change folder, once they have their session."""

    def __init__(self, model: str | bytes, is_path: bool) -> None:
        self.given = model
        self.is_path = is_path
        self.name = os.fsdecode(model) if is_path else f"a model of {format_size(len(model))}"
        self._files: list[_KeptFile] = []

    def keep(self, external_files: Iterable[str]) -> None:
        if self.is_path:
            paths = [os.path.join(os.getcwd(), path) for path in (self.name, *external_files)]
            self._files = [_KeptFile(path, i < _MAX_OPEN_FILES) for i, path in enumerate(paths)]

    @contextlib.contextmanager
    def as_it_was(self) -> Iterator[str | bytes]:
        """The path or the bytes. Raises OSError if a file was written over in place."""
        if not self._files:
            yield self.given
        elif all(file.is_at(file.path) for file in self._files):
            yield self._files[0].path
        else:
            home, name = os.path.split(self._files[0].path)
            with tempfile.TemporaryDirectory() as folder:
                for file in self._files:
                    file.copy_to(os.path.join(folder, os.path.relpath(file.path, home)))
                yield os.path.join(folder, name)
