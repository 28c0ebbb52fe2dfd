"""Imports the libraries that a user's file imports, without running any of the user's code."""

import ast
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ampcheck.cases.revision import is_installed
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import user_site

_SETS_A_CONSTANT = r"os\.environ(\['\w+'\] = '[^']*'|\.setdefault\('\w+', '[^']*'\))"
_SHAPES_IMPORTS = (
    r"environ(\[.*\] \S?= |\.(update|setdefault|pop)| \|=)|del .*environ|putenv|load_dotenv"
    r"|sys\.path(?!\.append)"
)


def preload(file: Path) -> bool:
    """Imports the file's libraries. Returns False if it had to stop before the end."""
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
    """Records the libraries' modules that a run imports after it has started."""

    def __init__(self) -> None:
        self._before = set(sys.modules)
        self._last: list[str] | None = None
        Patches().wrap(type(os.environ), "__setitem__", self._set_variable)

    def _set_variable(self, original: Any, variables: Any, name: str, value: str) -> None:
        """Ends the list when the user's code sets a variable, which later imports may read."""
        site = user_site()
        if site.file and not site.library_file and variables.get(name) != value:
            self._last = self._last or list(sys.modules)
        original(variables, name, value)

    def names(self) -> list[str]:
        new = (name for name in self._last or list(sys.modules) if name not in self._before)
        specs = ((name, getattr(sys.modules.get(name), "__spec__", None)) for name in new)
        return [
            name
            for name, spec in specs
            if spec and spec.name == name and is_installed(Path(spec.origin or ""))
        ]


def _library_imports(file: Path, seen: set[Path]) -> Iterator[str | None]:
    """Yields the import statements in order, following the user's own modules.

    It yields None where the code changes the environment or `sys.path`.
    """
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
        elif not isinstance(statement, ast.FunctionDef | ast.ClassDef):
            text = ast.unparse(statement)
            if re.fullmatch(_SETS_A_CONSTANT, text):
                yield f"import os; {text}"
            elif re.search(_SHAPES_IMPORTS, text):
                yield None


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
        elif is_installed(place):
            yield text
            continue
        else:
            folder = place.parent
        for depth in range(1, len(parts) + 1):
            module = folder.joinpath(*parts[:depth])
            yield from _library_imports(module / "__init__.py", seen)
            yield from _library_imports(Path(f"{module}.py"), seen)


def _place_of(name: str) -> Path | None:
    """Returns a top-level module's path, or None for Python's and ampcheck's own."""
    if name in sys.stdlib_module_names or name == "ampcheck":
        return None
    try:
        spec = find_spec(name)
    except (ImportError, ValueError):
        return None
    places = [*(spec.submodule_search_locations or ()), spec.origin] if spec else []
    return next((Path(place) for place in places if place), None)
