import pytest

from ampcheck.drivers.processes.preload import _library_imports


def imports_of(folder, monkeypatch, **files):
    monkeypatch.syspath_prepend(folder)
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text)
    return list(_library_imports(folder / "train.py", set()))


def test_libraries_are_found_through_the_users_modules_which_do_not_run(tmp_path, monkeypatch):
    train = "import json, my_layers, not_installed\nfrom torch import nn"
    layers = "import train\nimport jinja2\nraise SystemExit"
    found = imports_of(tmp_path, monkeypatch, train=train, my_layers=layers)
    assert found == ["import jinja2", "from torch import nn"]


@pytest.mark.parametrize(
    "statement, ahead",
    [
        ('os.environ["HF_HOME"] = "here"', ["import os; os.environ['HF_HOME'] = 'here'"]),
        ('os.environ["HF_HOME"] = find_home()', [None]),
        ("sys.path.insert(0, 'vendored')", [None]),
        ('rank = os.environ["RANK"]', []),
    ],
)
def test_what_could_change_an_import_is_repeated_or_stops_it(
    tmp_path, monkeypatch, statement, ahead
):
    train = f"import os, sys\n{statement}\nimport jinja2"
    assert imports_of(tmp_path, monkeypatch, train=train) == [*ahead, "import jinja2"]
