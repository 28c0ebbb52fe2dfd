"""The user's project: the script that is running, and whether its source has changed since."""

import ast
import hashlib
import os
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ampcheck.cases.source import ScriptSource
from ampcheck.hooks.sites import is_users
from ampcheck.report.places import relative


@dataclass(frozen=True)
class Project:
    """The folder in which a job was started, and what followed `python` on its command line."""

    root: Path
    command: list[str]

    @classmethod
    def of(cls, source: ScriptSource, root: Path) -> Self:
        start = ["-m", source.module] if source.module else [relative(str(source.path), root)]
        return cls(root, [*start, *source.arguments])

    @classmethod
    def running(cls) -> Self:
        """The command is empty where no script of the user's is running, as in a notebook."""
        main = sys.modules["__main__"]
        file, spec = getattr(main, "__file__", None), getattr(main, "__spec__", None)
        if file is None or not is_users(file):
            return cls(Path.cwd(), [])
        module = spec and spec.name.removesuffix(".__main__")
        path, arguments = Path(os.path.abspath(file)), tuple(sys.argv[1:])
        return cls.of(ScriptSource(path=path, arguments=arguments, module=module), Path.cwd())


def imported_sources(root: Path) -> dict[str, str]:
    """A digest of each of the project's files that this process has imported."""
    # Through __dict__, since a library's lazy module may import something for any attribute.
    names = (getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values()))
    paths = {Path(name).absolute() for name in names if isinstance(name, str) and is_users(name)}
    own = (path for path in paths if path.suffix == ".py" and path.is_relative_to(root))
    return {relative(str(path), root): _digest(path) for path in sorted(own)}


def has_changed(sources: dict[str, str], imported_now: Collection[str], root: Path) -> bool:
    """Whether one of the job's files has been edited, or the script now imports a further one."""
    is_edited = any(_digest(root / name) != digest for name, digest in sources.items())
    return is_edited or any(name not in sources for name in imported_now)


def _digest(path: Path) -> str:
    """Comments and layout do not count, because changing them mends nothing."""
    try:
        code = ast.unparse(ast.parse(path.read_bytes()))
    except (OSError, SyntaxError, ValueError):
        return ""
    return hashlib.sha256(code.encode()).hexdigest()
