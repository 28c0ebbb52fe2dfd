import codecs

import pytest
from checking import CLASSIFIER, write_model

from ampcheck.errors import InputError
from ampcheck.run.loading import find_cases, load_case


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ("make_modle = make_model; del make_model", "'make_modle'. Did you mean 'make_model'"),
        ("def make_optimiser(model): ...", "'make_optimiser'. Did you mean 'make_optimizer'"),
        ("AMP_CHECK = {}", "'AMP_CHECK'. Did you mean 'AMPCHECK'"),
        ("del make_data", "has no make_data()"),
        ("def train_step(model, batch): ...", "train_step(model, batch, optimizer, scaler)"),
        ("def save_state(*parts): ...", "both save_state and load_state"),
        ("import no_such_package", "No module named 'no_such_package' (at model.py:"),
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit(2)", "SystemExit"),
    ],
)
def test_a_mistake_in_a_module_is_named(changes, told, tmp_path):
    with pytest.raises(InputError) as raised:
        find_cases(write_model(tmp_path, changes))
    assert told in str(raised.value)


def test_a_helper_with_a_similar_name_is_no_mistake(tmp_path):
    changes = "make_models = make_model\ndef make_optimizers(model): ...\n"
    changes += "def train_step(model, batch, optimizer, scaler): make_optimizers(model)"
    assert len(find_cases(write_model(tmp_path, changes))) == 1


def test_cases_add_their_own_settings_to_the_modules(tmp_path):
    changes = """
        import ampcheck
        AMPCHECK = {"steps": 3, "seed": 1}
        one = ampcheck.Case(name="one", make_model=make_model, make_data=make_data)
        own = {"steps": 4}
        more = [one, ampcheck.Case(name="two", make_model=list, make_data=list, AMPCHECK=own)]
    """
    found = {source.name: own for source, own in find_cases(write_model(tmp_path, changes))}
    assert found == {"one": {"steps": 3, "seed": 1}, "two": {"steps": 4, "seed": 1}}


@pytest.mark.parametrize("statement", ["from .layers import WIDTH", "from layers import WIDTH"])
def test_namesakes_in_odd_folders_each_import_their_own_neighbours(statement, tmp_path):
    sources = []
    for width, name in (3, "mon modèle"), (5, "Übung 2"):
        (folder := tmp_path / name / "nets").mkdir(parents=True)
        if "." in statement:
            (folder / "__init__.py").touch()
        (folder / "layers.py").write_text(f"WIDTH = {width}")
        text = f"{CLASSIFIER}{statement}\nmake_model = lambda: nn.Linear(WIDTH, 1)\n"
        (folder / "model.py").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
        sources += [source for source, _ in find_cases(folder / "model.py")]
    assert [load_case(source).make_model().in_features for source in sources * 2] == [3, 5, 3, 5]
