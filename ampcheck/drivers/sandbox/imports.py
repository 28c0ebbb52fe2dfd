"""Lets a script import the modules that it has written.

Python's importers call `posix` and `_io` directly, and not the functions that are redirected.
"""

import os
import site
import sys
import sysconfig
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from ampcheck.drivers.sandbox import rules
from ampcheck.drivers.sandbox.overlay import Overlay
from ampcheck.drivers.sandbox.redirection import Redirected, Rule


def redirect_imports() -> None:
    system, files = sys.modules[os.name], sys.modules["_io"]
    importer = vars(import_module("importlib._bootstrap_external"))
    importer["_os"] = _with_rules(system, stat=_stat, listdir=rules.list_folder)
    importer["_io"] = _with_rules(files, open_code=rules.read, FileIO=rules.open_file)
    vars(import_module("zipimport"))["_io"] = importer["_io"]


def _with_rules(module: Any, **chosen: Rule) -> SimpleNamespace:
    functions = {name: _outside_libraries(getattr(module, name), chosen[name]) for name in chosen}
    return SimpleNamespace(**vars(module) | functions)


def _outside_libraries(original: Any, rule: Rule) -> Callable[..., Any]:
    """Installed libraries are thousands of files, for which the overlay would be too slow."""
    folders = sysconfig.get_path("stdlib"), *site.getsitepackages()
    libraries = tuple(folder + os.sep for folder in folders if folder != sys.prefix)
    redirected = Redirected(original, rule, 0, "path")

    def call(path: Any, *args: Any) -> Any:
        is_installed = isinstance(path, str) and (path + os.sep).startswith(libraries)
        return original(path, *args) if is_installed else redirected(path, *args)

    return call


def _stat(overlay: Overlay, original: Any, path: str) -> Any:
    """An importer lists a folder again when its time changes, so the latest layer's counts."""
    return max(map(original, overlay.layers(path)), key=lambda found: found.st_mtime_ns)
