"""Calls a function once a module has been imported, without importing that module."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ampcheck.hooks.patching import Patches


def after_import(patches: Patches, name: str, then: Callable[[ModuleType], object]) -> None:
    """Calls `then` with the module: now, or when it is imported before `patches` is closed."""
    if (module := sys.modules.get(name)) is not None:
        then(module)
        return
    finder = _Waiting(name, then)
    sys.meta_path.insert(0, finder)
    patches.callback(sys.meta_path.remove, finder)


class _Waiting:
    """Lets the other finders find one module, and has its loader call back."""

    def __init__(self, name: str, then: Callable[[ModuleType], object]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, *arguments: Any, **options: Any) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(name, *arguments) for each in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _CallingBack(spec.loader, self._then)  # type: ignore[assignment]
        return spec


class _CallingBack:
    def __init__(self, loader: Any, then: Callable[[ModuleType], object]) -> None:
        self._loader, self._then = loader, then

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._then(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
