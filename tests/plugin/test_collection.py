"""What the command selects, and under which ids."""

import pytest

from ampcheck.findings import CHECKS

ID = "model.py::runs[t4-fp16]"
USUAL_TEST = "def test_usual():\n    assert 1 + 1 == 2\n"
TWO_CASES = """
import ampcheck, torch
small, large = (
    ampcheck.Case(
        name=name,
        make_model=lambda: torch.nn.Linear(2, 2),
        make_data=lambda: [torch.ones(2)],
        compute_loss=lambda model, batch: model(batch).sum(),
        AMPCHECK={"profiles": "t4", "modes": "fp16", "checks": "runs"},
    )
    for name in ("small", "large [x]")
)
"""


def test_without_its_flag_the_plugin_imports_no_torch_and_prints_nothing(project):
    project.write("test_it.py", "import sys\ndef test_it():\n    assert 'torch' not in sys.modules")
    run = project.pytester.runpytest_subprocess("-q")
    run.assert_outcomes(passed=1)
    assert "ampcheck" not in run.stdout.str() + run.stderr.str()


def test_the_default_matrix_is_ordered_by_target_then_check(project):
    project.model(profiles=None, modes=None, checks=None)
    assert project.ids("--ampcheck", "model") == [
        f"model.py::{check}[{profile}-{mode}]"
        for profile in ("cpu", "gtx1080ti", "t4", "a100")
        for mode in ("fp16", "bf16")
        for check in CHECKS
        if check not in ("outputs", "full_size", "long_run", "equivalence")  # They need more.
    ]


def test_k_selects_checks_by_name(project):
    project.model(checks=None)
    ids = project.ids("--ampcheck=model.py", "-k", "runs or parity or gradients or scaler")
    assert ids == [f"model.py::{check}[t4-fp16]" for check in CHECKS[:4]]


def test_typed_it_runs_only_the_checks_unless_a_path_is_given(project):
    project.model()
    project.write("test_it.py", USUAL_TEST)
    assert project.ids("--ampcheck", "model.py") == [ID]
    assert project.ids("--ampcheck", "model.py", "test_it.py") == ["test_it.py::test_usual", ID]


def test_from_addopts_it_adds_the_checks_and_typed_options_replace_it(project):
    project.model()
    project.model("other.py")
    project.write("test_it.py", USUAL_TEST)
    project.pytester.makeini("[pytest]\naddopts = --ampcheck model --ampcheck-profile t4")
    assert project.ids() == ["test_it.py::test_usual", ID]
    assert project.ids(ID) == [ID]
    typed = project.ids("--ampcheck", "other", "--ampcheck-profile", "v100")
    assert typed == ["other.py::runs[v100-fp16]"]


def test_every_printed_id_selects_its_own_test(project):
    project.write("mes modèles/cases.py", TWO_CASES)
    project.write("train.py", "raise SystemExit('a script is not imported')")
    script = ["--ampcheck-script", "train.py --sizes '[1, 2]'", "--ampcheck-script", "train.py"]
    ids = project.ids("--ampcheck=.", *script, "--ampcheck-profile=h100", "-k", "runs and fp16")
    assert ids == [
        "mes modèles/cases.py::small::runs[h100-fp16]",
        "mes modèles/cases.py::large %5Bx%5D::runs[h100-fp16]",
        "train.py::--sizes '%5B1, 2%5D'::runs[h100-fp16]",
        "train.py::runs[h100-fp16]",
    ]
    for printed in ids:
        assert project.ids("--ampcheck", printed) == [printed]


def test_a_module_named_twice_is_checked_once(project):
    project.model()
    assert project.ids("--ampcheck=model", "--ampcheck=.", f"--ampcheck={ID}") == [ID]


def test_files_outside_the_root_keep_distinct_ids(project, monkeypatch):
    project.model("a/model.py")
    project.model("b/model.py")
    monkeypatch.chdir(project.write("root/pytest.ini", "[pytest]").parent)
    assert project.ids("--ampcheck=../a/model.py", "--ampcheck=../b") == [
        f"../a/{ID}",
        f"../b/{ID}",
    ]


def test_the_command_line_wins_over_the_module_and_that_over_the_ini_file(project):
    project.model(modes=None, checks=None)
    project.pytester.makeini(
        "[pytest]\nampcheck_profiles = k80\nampcheck_modes = BF16\nampcheck_checks = parity"
    )
    assert project.ids("--ampcheck=model") == ["model.py::parity[t4-bf16]"]
    typed = ["--ampcheck-profile=RTX 3090,a10", "--ampcheck-profile=l4", "--ampcheck-mode=tf32"]
    assert project.ids("--ampcheck=model", *typed) == [
        f"model.py::parity[{profile}-tf32]" for profile in ("rtx3090", "a10", "l4")
    ]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("pytest.ini", "[pytest]\r\nampcheck_modes =\r\n  FP32  # the reference\r\n  bfloat16\r\n"),
        ("setup.cfg", "[tool:pytest]\nampcheck_modes = ['fp32', 'bf16']"),
        (
            "pyproject.toml",
            '[tool.pytest.ini_options]\nampcheck_modes = ["fp32", "bf16"]\nampcheck_steps = 3\n'
            'ampcheck_ignore = {forward-overflow = "known"}',
        ),
    ],
)
def test_ini_files(project, file, text):
    project.model(modes=None)
    project.write(file, text)
    assert project.ids("--ampcheck=model") == [f"model.py::runs[t4-{m}]" for m in ("fp32", "bf16")]


def test_a_users_profile_is_found_beside_the_module(project):
    project.model("nets/model.py", profiles="mine.toml")
    project.write("nets/mine.toml", 'extends = "t4"')
    assert project.ids("--ampcheck=nets") == ["nets/model.py::runs[mine-fp16]"]
