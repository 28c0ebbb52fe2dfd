import pytest

from ampcheck.cases.locate import locate, locate_script, model_files
from ampcheck.errors import InputError


@pytest.fixture
def project(tmp_path):
    for name in (
        "net.py",
        "net/weights.txt",
        "zoo/__init__.py",
        "zoo/__main__.py",
        "zoo/vision/__init__.py",
        "zoo/vision/resnet.py",
        "zoo/test_resnet.py",
        "zoo/.hidden/old.py",
        "zoo/env/pyvenv.cfg",
        "zoo/env/other.py",
        "mes modèles/train me.py",
    ):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        is_model = path.stem != "__init__"
        path.write_text("raise SystemExit('imported')\n" + "def make_model(): ...\n" * is_model)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("net", "net.py"),
        ("net/", "net"),
        ("zoo.vision.resnet", "zoo/vision/resnet.py"),
        ("zoo/vision/resnet.py", "zoo/vision/resnet.py"),
        ("zoo.vision", "zoo/vision"),
        ("mes modèles/train me.py", "mes modèles/train me.py"),
    ],
)
def test_names_are_found_without_an_import(project, name, path):
    assert locate(name, [project]) == project / path


def test_a_dotted_name_is_found_on_sys_path(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    assert locate("zoo.vision.resnet", [project / "net"]) == project / "zoo/vision/resnet.py"


@pytest.mark.parametrize(
    ("name", "guess"),
    [("zoo.visoin.resnet", "zoo.vision.resnet"), ("zoo/vision/resnt.py", "zoo/vision/resnet.py")],
)
def test_a_missing_module_gets_the_nearest_name(project, name, guess):
    with pytest.raises(InputError, match=f"Did you mean '{guess}'"):
        locate(name, [project])


def test_a_folder_scan_leaves_out_tests_scripts_and_environments(project):
    (project / "zoo/train.py").write_text("loss.backward()")
    assert list(model_files(project / "zoo")) == [project / "zoo/vision/resnet.py"]


@pytest.mark.parametrize(
    ("command", "path", "arguments", "module"),
    [
        ("net.py --name 'a b'", "net.py", ("--name", "a b"), None),
        ("python3 net.py", "net.py", (), None),
        ("mes modèles/train me.py", "mes modèles/train me.py", (), None),
        ("-m zoo.vision.resnet -x", "zoo/vision/resnet.py", ("-x",), "zoo.vision.resnet"),
        ("python -m zoo", "zoo/__main__.py", (), "zoo"),
    ],
)
def test_script_commands(project, command, path, arguments, module):
    script = locate_script(command, project)
    assert (script.path, script.arguments, script.module) == (project / path, arguments, module)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "names no script"),
        ("python -m", "names no script"),
        ("net.py 'open", "No closing quotation"),
        ("nett.py --lr 1", "Did you mean 'net.py'"),
        ("-m zoo.vision", "no __main__.py"),
    ],
)
def test_bad_script_commands(project, command, message):
    with pytest.raises(InputError, match=message):
        locate_script(command, project)
