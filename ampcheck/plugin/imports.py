"""Keeps pytest from rewriting the asserts of ampcheck's own modules, and of Hypothesis's.

It does that to every module of a plugin's package. With no cache, as in CI, that takes seconds.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


class _PlainImports:
    """A finder for `sys.meta_path`, where it stands before pytest's."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_plain = name.startswith(("ampcheck.", "hypothesis."))
        return PathFinder.find_spec(name, path) if is_plain else None


def import_plainly() -> None:
    """Installs the finder. Modules that are already imported are not affected."""
    others = [finder for finder in sys.meta_path if finder is not _PlainImports]
    sys.meta_path[:] = [_PlainImports, *others]
