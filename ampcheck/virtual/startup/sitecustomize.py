"""Puts a child process on its parent's virtual GPU.

Python imports the first `sitecustomize` module on its path at start-up. This one waits until the
process imports torch, so that a child that never uses torch starts as quickly as ever.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any


class _AfterImport:
    """A finder for `sys.meta_path` that opens the virtual GPU once torch has been imported.

    It also acts on `import ampcheck`. Otherwise one of ampcheck's own modules could be the first to
    import torch, and would be only half imported when the virtual GPU needs it.
    """

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in ("torch", "ampcheck"):
            return None
        sys.meta_path.remove(self)
        spec = find_spec(name)
        # The child may be the Python of another environment, which lacks ampcheck.
        if spec is None or spec.loader is None or find_spec("ampcheck") is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_open(module: ModuleType) -> None:
            execute(module)
            import_module("ampcheck.virtual.children").open_inherited_gpu()

        spec.loader.exec_module = execute_and_open  # type: ignore[method-assign]
        return spec


def _run_the_hidden_sitecustomize() -> None:
    """The environment may have a `sitecustomize` of its own, further down the path."""
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if PathFinder.find_spec("sitecustomize"):
        del sys.modules["sitecustomize"]
        import_module("sitecustomize")


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterImport())
    _run_the_hidden_sitecustomize()
