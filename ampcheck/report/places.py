"""Where a finding points, as a reader wants to see it."""

import linecache
from pathlib import Path

from ampcheck.verdict import Finding


def relative(file: str, root: Path) -> str:
    path = root / file
    for base in (root, root.resolve()):
        if path.is_relative_to(base):
            return path.relative_to(base).as_posix()
    return file


def place(finding: Finding, root: Path) -> str:
    """Such as "model.py:41 in encoder.ff"."""
    line = _with_line(relative(finding.file, root), finding.line) if finding.file else ""
    if not finding.module:
        return line
    # The children of a Sequential are named by numbers, which mean nothing by themselves.
    module = f"module `{finding.module}`" if finding.module[0].isdigit() else finding.module
    return f"{line} in {module}".strip()


def library_place(finding: Finding) -> str:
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
