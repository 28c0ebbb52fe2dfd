"""The manual's commands and snippets work, and its lists are complete."""

import ast
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from ampcheck.cases.settings import SETTING_NAMES, make_settings
from ampcheck.findings import CODES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), flags=re.M | re.S)


SNIPPETS = {f"{p.stem}-{n}": text for p in PAGES for n, text in enumerate(blocks(p, "python"))}
MODULES = {name: text for name, text in SNIPPETS.items() if "make_model" in text}
TESTS = {name: text for name, text in SNIPPETS.items() if "def test_" in text}


def run_pytest(*arguments, cwd):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


@pytest.mark.slow
def test_the_model_modules_and_tests_pass(tmp_path):
    for name, text in MODULES.items():
        (tmp_path / f"{name.replace('-', '_')}.py").write_text(text)
    (tmp_path / "test_snippets.py").write_text("\n".join(TESTS.values()))
    done = run_pytest("--ampcheck=.", "--ampcheck-steps=4", "test_snippets.py", cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    assert all(name.replace("-", "_") in done.stdout for name in MODULES)


@pytest.mark.parametrize("name", sorted(SNIPPETS.keys() - MODULES.keys() - TESTS.keys()))
def test_another_snippet_runs(name):
    if "ampcheck.nox" in SNIPPETS[name]:
        pytest.importorskip("nox")
    exec(SNIPPETS[name], names := {})
    make_settings(**names.get("AMPCHECK", {}))


@pytest.mark.slow
def test_the_readmes_first_verdicts_are_what_it_shows():
    readme = PAGES[0].read_text()
    healthy, broken = re.findall(r"bin/pytest (--ampcheck .*)", readme)
    assert run_pytest(*shlex.split(healthy), cwd=ROOT).returncode == 0
    done = run_pytest(*shlex.split(broken), cwd=ROOT)
    assert done.returncode == 1
    figures_left_out = re.compile(r"[\d,.]*\d|\s+")
    for line in blocks(PAGES[0], "text")[0].splitlines():
        assert figures_left_out.sub("", line.removesuffix("...")) in figures_left_out.sub(
            "", done.stdout
        )


def test_every_option_in_the_manual_exists():
    known = run_pytest("--help", cwd=ROOT).stdout
    named = {o for page in PAGES for o in re.findall(r"--ampcheck[a-z-]*[a-z]", page.read_text())}
    assert len(named) > 8
    assert [option for option in named if option not in known] == []


def test_every_setting_is_described():
    page = (ROOT / "docs/running.md").read_text()
    assert [name for name in SETTING_NAMES if f"`{name}`" not in page] == []


def test_codes_agree_between_the_source_the_list_and_the_manual():
    sections = re.findall(r"^### (\S+)$", (ROOT / "docs/findings.md").read_text(), flags=re.M)
    assert sorted(sections) == sorted(CODES)
    nodes = [
        n for path in ROOT.glob("ampcheck/**/*.py") for n in ast.walk(ast.parse(path.read_text()))
    ]
    assert set(CODES) <= {node.value for node in nodes if isinstance(node, ast.Constant)}
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    given = [each.value for call in calls for each in call.keywords if each.arg == "code"]
    given += [call.args[1] for call in calls if getattr(call.func, "id", "") == "finding"]
    assert {node.value for node in given if isinstance(node, ast.Constant)} <= set(CODES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)$", linked.read_text(), flags=re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
