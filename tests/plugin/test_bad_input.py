import pytest


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--ampcheck-profile=a1000", "Did you mean 'a100'"),
        ("--ampcheck-mode=bf61", "Unknown mode 'bf61'"),
        ("--ampcheck-steps=many", "--ampcheck-steps must be a whole number"),
        ("--ampcheck-steps=1000000000", "from 1 to 10,000"),
        ("--ampcheck-require-gpu", "A GPU is required"),
        ("--ampcheck-json=model.py/out.json", "--ampcheck-json: cannot write"),
        ("--ampcheck-html=.", "is a folder"),
        ("--ampcheck-baseline=missing.json", "Cannot read the baseline"),
        ("--ampcheck-baseline=model.py", "is damaged"),
        ("--override-ini=ampcheck_stepz=3", "Did you mean 'ampcheck_steps'"),
    ],
)
def test_a_bad_option_is_refused_before_the_module_is_imported(project, option, message):
    project.model(extra="open('imported', 'w').close()")
    run = project.run("--ampcheck=model.py", option)
    assert run.ret == pytest.ExitCode.USAGE_ERROR
    assert message in run.stderr.str()
    assert not (project.path / "imported").exists()


def test_a_report_of_nothing_is_refused(project):
    run = project.run("--ampcheck-json=out.json")
    assert run.ret == pytest.ExitCode.USAGE_ERROR
    assert "needs --ampcheck" in run.stderr.str()


def test_broken_modules_are_errors_that_neither_stop_the_others_nor_escape_k(project):
    project.model()
    project.write("unimportable.py", "import no_such_package\ndef make_model(): ...")
    project.model("skips.py", extra="import pytest; pytest.importorskip('no_such_package')")
    project.model("setting.py", stepz=3)
    project.model("card.py", profiles="t44")
    project.write("empty/notes.py", "# make_model lives elsewhere")
    reasons = {
        "modle.py": "Did you mean 'model.py'",
        "unimportable.py": "no_such_package",
        "skips.py": "no_such_package",
        "setting.py": "Did you mean 'steps'",
        "card.py": "Did you mean 't4'",
        "empty": "No model module in",
        "model.py::rnus": "Did you mean 'runs'",
    }
    modules = [f"--ampcheck={name}" for name in (*reasons, "model.py")]
    run = project.run(*modules, "-k", "runs and t4", "--ampcheck-json=out.json")
    run.assert_outcomes(passed=1, errors=len(reasons))
    assert run.ret == pytest.ExitCode.TESTS_FAILED
    assert "INTERNALERROR" not in run.stdout.str()
    errors = {r["id"]: r["reason"] for r in project.report()["results"] if r["outcome"] == "error"}
    for name, reason in reasons.items():
        assert reason in errors[f"{name.partition('::')[0]}::load"]
