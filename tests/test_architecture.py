"""Imports follow the table in docs/architecture.md."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
SHARED = {"errors", "verdict", "codes"}


def allowed_imports():
    page = (ROOT / "docs/architecture.md").read_text()
    rows = re.findall(r"^\| `(\w+)/` \|.*\|(.*)\|$", page, flags=re.M)
    return {folder: set(re.findall(r"\w+", others)) for folder, others in rows}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_every_folder_is_in_the_table_and_imports_only_from_above():
    allowed = allowed_imports()
    assert set(allowed) == {path.parent.name for path in ROOT.glob("ampcheck/*/__init__.py")}
    for position, (folder, others) in enumerate(allowed.items()):
        assert others <= set(list(allowed)[:position]), folder
        for path in (ROOT / "ampcheck" / folder).rglob("*.py"):
            used = {
                name.split(".")[1] for name in imported_by(path) if name.startswith("ampcheck.")
            }
            assert used <= others | SHARED | {folder, "__version__"}, path


def test_only_the_plugin_knows_pytest():
    knowing = {
        path.relative_to(ROOT).parts[1]
        for path in ROOT.glob("ampcheck/**/*.py")
        if any(name.split(".")[0] in ("pytest", "_pytest") for name in imported_by(path))
    }
    assert knowing == {"plugin"}
