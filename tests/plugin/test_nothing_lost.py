"""Reports and baselines survive slips, failures and interruptions."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from processes import wait_for

JSON = "--ampcheck-json=out.json"
RELEASED = Path(__file__).parent / "released"


@pytest.mark.parametrize("option", ["--ampcheck-json", "--ampcheck-html"])
@pytest.mark.parametrize("text", ["weights", '{"lr": 0.1}', "<title>Notes</title>"])
def test_a_file_that_is_no_report_is_never_replaced(project, option, text):
    project.model()
    file = project.write("best.pt", text)
    assert project.run("--ampcheck=model", f"{option}=best.pt").ret == pytest.ExitCode.USAGE_ERROR
    assert file.read_text() == text


def test_a_report_is_replaced_by_a_new_one_but_not_by_an_empty_one(project):
    project.model()
    reports = [JSON, "--ampcheck-html=out.html"]
    for mode in "fp16", "fp32":
        assert project.run("--ampcheck=model", f"--ampcheck-mode={mode}", *reports).ret == 0
    project.run("--ampcheck=model", "-k", "rnus", *reports).stdout.fnmatch_lines(
        ["*left as it is*"]
    )
    assert project.outcomes() == {"model.py::runs[t4-fp32]": "passed"}
    assert "t4-fp32" in (project.path / "out.html").read_text(encoding="utf-8")


def test_a_failed_run_never_becomes_its_own_baseline(project):
    model = project.model(checks="memory", batch_size=2**16)
    project.run("--ampcheck=model", JSON)
    model.write_text(model.read_text().replace("16)", "512)").replace("(16,", "(512,"))
    for _ in range(2):
        project.run("--ampcheck=model", JSON, "--ampcheck-baseline=out.json").assert_outcomes(
            failed=1
        )


def test_a_slow_loader_never_counts_as_new(project):
    model = project.model(checks="speed", batch_size=8)
    project.run("--ampcheck=model", JSON)
    slow = "import time\ndef make_data():\n    while not time.sleep(0.02): yield torch.randn(8, 8)"
    model.write_text(f"{model.read_text()}\n{slow}")
    run = project.run("--ampcheck=model", "--ampcheck-baseline=out.json")
    assert run.ret == 0 and "slow-data-loader" in run.stdout.str()


def test_the_first_releases_files_still_work_and_its_estimates_are_not_compared(project):
    shutil.copytree(RELEASED, project.path, dirs_exist_ok=True)
    options = ["--ampcheck-profile=t4,ours.toml", "--ampcheck-baseline=baseline.json", JSON]
    run = project.run("--ampcheck=job.py", *options)
    assert run.ret == 0 and "is from ampcheck 0.1.0" in run.stdout.str()
    new = {result["id"]: result for result in project.report()["results"]}
    for old in project.report("baseline.json")["results"]:
        assert old.keys() <= new[old["id"]].keys()
        assert old["metrics"].keys() <= new[old["id"]]["metrics"].keys()


@pytest.mark.parametrize(
    "ending", ["raise KeyError", "__import__('pytest').exit('', returncode=0)"]
)
def test_a_session_that_crashed_is_not_complete(project, ending):
    project.model(checks="runs, parity")
    project.write("conftest.py", f"def pytest_runtest_logfinish(): {ending}")
    project.run("--ampcheck=model", JSON)
    assert (len(project.outcomes()), project.report()["complete"]) == (1, False)


@pytest.mark.parametrize(
    ("file", "section"), [("pytest.ini", "ampcheck"), ("setup.cfg", "tool:ampcheck")]
)
def test_a_section_of_our_own_is_refused(project, file, section):
    project.model()
    project.write(file, f"[{section}]\nmin_speedup = 2\n")
    run = project.run("--ampcheck=model")
    assert run.ret == pytest.ExitCode.USAGE_ERROR and f"[{section}] in {file}" in run.stderr.str()


def test_sigterm_cleans_up_and_reports(project, tmp_path, monkeypatch):
    project.model("a.py")
    waits = "def make_model(): open('waiting', 'w').close(); __import__('time').sleep(100)"
    project.model("b.py", extra=waits)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    # As in a background job, SIGINT is ignored.
    ignoring = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"
    (project.path / "conftest.py").write_text(ignoring)
    with subprocess.Popen([sys.executable, "-m", "pytest", "--ampcheck=.", JSON]) as process:
        assert wait_for((project.path / "waiting").exists) and list(tmp_path.glob("ampcheck-*"))
        process.send_signal(signal.SIGTERM)
        process.wait(timeout=60)
    assert process.returncode == pytest.ExitCode.INTERRUPTED
    assert list(project.outcomes()) == ["a.py::runs[t4-fp16]"]
    assert not json.loads(Path("out.json").read_text())["complete"]
    assert not list(tmp_path.glob("ampcheck-*"))
