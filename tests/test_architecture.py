"""The source keeps the shape that docs/architecture.md describes."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

from ampcheck.checks import REGISTRY
from ampcheck.findings import CHECKS

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "ampcheck"
SHARED = {"errors", "verdict", "findings", "text", "interrupts", "installed", "__version__"}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def layers():
    """The folders and top-level files of the manual's table, from the lowest up."""
    page = (ROOT / "docs/architecture.md").read_text()
    return re.findall(r"^\| `(\w+)(?:/|\.py)` \|", page.partition("\n## ")[0], flags=re.M)


def imported_by(path):
    """Wherever the import stands: inside a function and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_every_folder_is_in_the_table_and_imports_only_from_above():
    order = layers()
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= set(order)
    for module, path in MODULES.items():
        layer = [*module.split("."), ""][1]
        if layer in order:
            used = {n.split(".")[1] for n in imported_by(path) if n.startswith("ampcheck.")}
            if module == "ampcheck.virtual.gpu":
                used -= {"integrations"}  # It puts the virtual GPU together, with their patches.
            assert used <= {*order[: order.index(layer) + 1], *SHARED}, path


def test_no_import_circle():
    def modules_used(path):
        return {n if n in MODULES else n.rpartition(".")[0] for n in imported_by(path)}

    graph = {name: modules_used(path) & MODULES.keys() for name, path in MODULES.items()}
    # The package names its public objects for type checkers, and gives others its version.
    del graph["ampcheck"]
    assert set(TopologicalSorter(graph).static_order()) == set(MODULES)


def test_checks_holds_checks():
    assert tuple(REGISTRY) == CHECKS
    assert {path.stem for path in PACKAGE.glob("checks/[!_]*.py")} == set(CHECKS)


def test_every_module_says_what_it_is():
    assert [n for n, p in MODULES.items() if not ast.get_docstring(ast.parse(p.read_text()))] == []


def test_only_the_plugin_knows_pytest():
    knowing = {
        path.relative_to(ROOT).parts[1]
        for path in MODULES.values()
        if any(name.split(".")[0] in ("pytest", "_pytest") for name in imported_by(path))
    }
    assert knowing == {"plugin"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def private_names(path):
    """What the file imports from torch, reads or patches although its name is private."""
    yield from (n for n in imported_by(path) if n.startswith("torch") and "._" in n)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if ast.unparse(node.value) not in ("self", "cls", "super()", "aten"):
                yield node.attr
        elif isinstance(node, ast.Call) and re.search(
            r"(wrap|\.set|attr)$", ast.unparse(node.func)
        ):
            names = (getattr(argument, "value", None) for argument in node.args[1:2])
            yield from (name for name in names if isinstance(name, str) and is_private(name))


def test_one_file_names_what_is_private_to_torch_and_checks_it_all():
    not_torchs = (
        r"_ampcheck\w+|_(asdict|replace|make|getframe|exit|callback|target|fixtureinfo|make_stats)"
        r"|_hypothesis_internal_use_settings"
    )
    private = MODULES["ampcheck.hooks.private"]
    for path in set(MODULES.values()) - {private}:
        own = set(re.findall(r"self\.(_\w+)|$", path.read_text()))
        names = {n for n in private_names(path) if not re.fullmatch(not_torchs, n)}
        assert names <= own, path
    calls = [n for n in ast.walk(ast.parse(private.read_text())) if isinstance(n, ast.Call)]
    checked = [call.args[1].value for call in calls if ast.unparse(call.func) == "_require"]
    assert set(private_names(private)) <= set(" ".join(checked).split())
