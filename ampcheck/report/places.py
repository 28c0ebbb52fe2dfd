"""Formats a finding's location for the reader."""

import linecache
from pathlib import Path

from ampcheck.verdict import Finding


def relative(file: str, root: Path) -> str:
    """Returns the file's path relative to `root`, or unchanged if the file is outside it."""
    path = root / file
    for base in (root, root.resolve()):
        if path.is_relative_to(base):
            return path.relative_to(base).as_posix()
    return file


def place(finding: Finding, root: Path) -> str:
    """Returns the finding's line and module, as in "model.py:41 in encoder.ff"."""
    line = _with_line(relative(finding.file, root), finding.line) if finding.file else ""
    if not finding.module:
        return line
    # A Sequential's children are named by numbers, which would be confusing on their own.
    module = f"module `{finding.module}`" if finding.module[0].isdigit() else finding.module
    return f"{line} in {module}".strip()


def library_place(finding: Finding) -> str:
    """Returns the finding's line inside a library, without the path to site-packages."""
    if not finding.library_file:
        return ""
    inside = Path(finding.library_file).as_posix().rpartition("-packages/")[2]
    return _with_line(inside, finding.library_line)


def source_line(file: str | None, line: int | None, root: Path) -> str:
    if not file or not line:
        return ""
    path = str(root / file)
    linecache.checkcache(path)
    return linecache.getline(path, line).strip()


def docs_page(finding: Finding) -> str:
    return f"docs/findings.md#{finding.code}"


def _with_line(file: str, line: int | None) -> str:
    return f"{file}:{line}" if line else file
