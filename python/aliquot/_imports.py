"""Acts on modules as they are imported, without importing them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher:
    """Calls `callback` with each of the named modules, now or as soon as it has been imported."""

    def __init__(self, names: Collection[str], callback: Callable[[ModuleType], None]) -> None:
        self._names = names
        self._callback = callback

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        for name in self._names:
            if module := sys.modules.get(name):
                self._callback(module)

    def stop(self) -> None:
        self._names = ()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._names:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader is not None:
                    spec.loader = _NotifyingLoader(spec, self._notify)  # type: ignore[assignment]
                return spec
        return None

    def _notify(self, module: ModuleType) -> None:
        if module.__name__ in self._names:
            self._callback(module)


class ImportTrigger:
    """Calls `callback` once, just before the first of the named modules is imported.

    The watcher that the callback returns then sees that import.
    """

    def __init__(self, names: Collection[str], callback: Callable[[], ImportWatcher]) -> None:
        self._names = names
        self._callback = callback

    def start(self) -> None:
        if any(name in sys.modules for name in self._names):
            self._callback()
        else:
            sys.meta_path.insert(0, self)

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._names or self not in sys.meta_path:
            return None
        self.stop()
        return self._callback().find_spec(name, path, target)


class _NotifyingLoader:
    """Stands in for a spec's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, notify: Callable[[ModuleType], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._notify = notify

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._notify(module)
