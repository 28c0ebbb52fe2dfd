"""The user's project: the script that is running, and whether its source has changed since."""

import ast
import hashlib
import os
import sys
from pathlib import Path

from ampcheck.hooks.sites import is_users
from ampcheck.report.places import relative


def running_command(root: Path) -> list[str]:
    """What followed `python` when this process started, with a path relative to the project."""
    main = sys.modules["__main__"]
    file, spec = getattr(main, "__file__", None), getattr(main, "__spec__", None)
    if file is None or not is_users(file):
        return []
    if spec is not None:
        return ["-m", spec.name.removesuffix(".__main__"), *sys.argv[1:]]
    return [relative(os.path.abspath(file), root), *sys.argv[1:]]


def imported_sources(root: Path) -> dict[str, str]:
    """A digest of each of the project's files that this process has imported."""
    # Through __dict__, since a library's lazy module may import something for any attribute.
    names = (getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values()))
    paths = {Path(name).absolute() for name in names if isinstance(name, str) and is_users(name)}
    own = (path for path in paths if path.suffix == ".py" and path.is_relative_to(root))
    return {relative(str(path), root): _digest(path) for path in sorted(own)}


def has_changed(sources: dict[str, str], root: Path) -> bool:
    return any(_digest(root / name) != digest for name, digest in sources.items())


def _digest(path: Path) -> str:
    """Comments and layout do not count, because changing them mends nothing."""
    try:
        code = ast.unparse(ast.parse(path.read_bytes()))
    except (OSError, SyntaxError, ValueError):
        return ""
    return hashlib.sha256(code.encode()).hexdigest()
