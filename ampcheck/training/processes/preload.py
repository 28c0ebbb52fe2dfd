"""Imports the libraries that a user's file imports, without running any of the user's code."""

import ast
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ampcheck.training.sites import user_site
from ampcheck.virtual.patching import Patches

_SHAPES_IMPORTS = {"environ", "putenv", "load_dotenv"}


def preload(file: Path) -> bool:
    """False where it had to stop early."""
    for statement in _library_imports(file, set()):
        if statement is None:
            return False
        with suppress(Exception, SystemExit):  # The run meets the same error, and reports it.
            exec(statement, {})
    return True


def import_all(names: Iterable[str]) -> None:
    for name in names:
        with suppress(Exception, SystemExit):
            import_module(name)


class LateImports:
    """The libraries' modules that a run imports only as it goes."""

    def __init__(self) -> None:
        self._before = set(sys.modules)
        self._last: list[str] | None = None
        Patches().wrap(type(os.environ), "__setitem__", self._set_variable)

    def _set_variable(self, original: Any, *args: Any) -> None:
        """What is imported after the user's code has set a variable may depend on it."""
        site = user_site()
        if site.file and not site.library_file:
            self._last = self._last or list(sys.modules)
        original(*args)

    def names(self) -> list[str]:
        new = (name for name in self._last or list(sys.modules) if name not in self._before)
        specs = ((name, getattr(sys.modules.get(name), "__spec__", None)) for name in new)
        return [
            name
            for name, spec in specs
            if spec and spec.name == name and _is_installed(Path(spec.origin or ""))
        ]


def _is_installed(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(path.parts))


def _library_imports(file: Path, seen: set[Path]) -> Iterator[str | None]:
    """In order, through the user's own modules. None from where the environment may change."""
    if file in seen:
        return
    seen.add(file)
    try:
        statements = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return
    for statement in statements:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            yield from _imports_of(statement, file, seen)
        elif _may_shape_imports(statement):
            yield None


def _may_shape_imports(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return False
    names = (ast.unparse(n) for n in ast.walk(statement) if isinstance(n, ast.Name | ast.Attribute))
    return any(name == "sys.path" or name.split(".")[-1] in _SHAPES_IMPORTS for name in names)


def _imports_of(
    statement: ast.Import | ast.ImportFrom, file: Path, seen: set[Path]
) -> Iterator[str | None]:
    for alias in statement.names:
        if isinstance(statement, ast.Import):
            parts, text, level = alias.name.split("."), f"import {alias.name}", 0
        else:
            parts = [*filter(None, (statement.module or "").split(".")), alias.name]
            text, level = f"from {statement.module} import {alias.name}", statement.level
        if level:
            folder = file.parents[min(level, len(file.parents)) - 1]
        elif (place := _place_of(parts[0])) is None:
            continue
        elif _is_installed(place):
            yield text
            continue
        else:
            folder = place.parent
        for depth in range(1, len(parts) + 1):
            module = folder.joinpath(*parts[:depth])
            yield from _library_imports(module / "__init__.py", seen)
            yield from _library_imports(Path(f"{module}.py"), seen)


def _place_of(name: str) -> Path | None:
    """The file or folder of a top-level module, unless it is Python's or ampcheck's."""
    if name in sys.stdlib_module_names or name == "ampcheck":
        return None
    try:
        spec = find_spec(name)
    except (ImportError, ValueError):
        return None
    places = [*(spec.submodule_search_locations or ()), spec.origin] if spec else []
    return next((Path(place) for place in places if place), None)
