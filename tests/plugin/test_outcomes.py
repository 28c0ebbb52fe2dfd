"""Real runs of tiny models, from the command to the exit status and the reports."""

import json
from xml.etree import ElementTree

import pytest

JSON = "--ampcheck-json=out.json"
NOTE_THE_PROCESS = """
import os
build = make_model
def make_model():
    open(f"{os.path.dirname(__file__)}/built-by-{os.getpid()}", "w").close()
    return build()
"""


def test_every_outcome_is_pytests_own(project):
    project.model(checks="runs, speed", profiles="gtx1080ti", modes="fp16, bf16")
    project.model("overflow.py", overflows=True)
    project.model("wrong.py", extra="def compute_loss(model, batch): return 1 / 0")
    run = project.run("--ampcheck=.", JSON, "--junitxml=out.xml", "-rs")
    run.assert_outcomes(passed=1, xfailed=1, skipped=2, failed=1, errors=1)
    assert project.outcomes() == {
        "model.py::runs[gtx1080ti-fp16]": "passed",
        "model.py::speed[gtx1080ti-fp16]": "xfailed",
        "model.py::runs[gtx1080ti-bf16]": "skipped",
        "model.py::speed[gtx1080ti-bf16]": "skipped",
        "overflow.py::runs[t4-fp16]": "failed",
        "wrong.py::runs[t4-fp16]": "error",
    }
    run.stdout.fnmatch_lines(["*gtx1080ti  fp16  simulated  ok*xfail ~*x", "SKIPPED*model.py*8.0*"])
    suite = ElementTree.parse(project.path / "out.xml").find("testsuite")
    assert (suite.get("failures"), suite.get("errors")) == ("1", "1")
    speed = suite.find("testcase[@name='speed[gtx1080ti-fp16]']")
    properties = {entry.get("name"): entry.get("value") for entry in speed.iter("property")}
    assert properties["ampcheck.evidence"] == "estimated"
    assert float(properties["ampcheck.speedup"]) > 0


def test_one_cause_is_told_once_and_annotated_on_github(project, monkeypatch):
    model = project.model(overflows=True, profiles="t4, v100, a100")
    line = next(n for n, text in enumerate(model.read_text().splitlines(), 1) if "1e6" in text)
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(project.path))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(project.write("summary.md", "earlier\n")))
    run = project.run("--ampcheck=model", "--junitxml=out.xml")
    run.assert_outcomes(failed=3)
    assert run.stdout.str().count("* 1e6 / 1e6") == 1
    run.stdout.fnmatch_lines([f"model.py:{line}*", "Fix: *", "Also on: v100-fp16, a100-fp16"])
    (annotation,) = [text for text in run.outlines if text.startswith("::error")]
    assert annotation.startswith(f"::error file=model.py,line={line},")
    assert (project.path / "summary.md").read_text().startswith("earlier\n## ampcheck")
    failures = ElementTree.parse(project.path / "out.xml").iter("failure")
    assert ["* 1e6 / 1e6" in failure.text for failure in failures] == [True] * 3


def test_a_case_that_was_only_skipped_fails_the_run(project):
    project.model()
    project.model("unchecked.py", modes="bf16")
    run = project.run("--ampcheck=.")
    run.assert_outcomes(passed=1, skipped=1)
    assert run.ret == pytest.ExitCode.TESTS_FAILED
    run.stdout.fnmatch_lines(["Nothing was checked in unchecked.py*"])


def test_x_writes_the_reports_and_lf_reruns_the_failure(project):
    project.model("a/model.py")
    project.model("b/model.py", overflows=True)
    project.model("c/model.py")
    project.run("--ampcheck=.", "-x", JSON, "--ampcheck-html=new/out.html")
    assert list(project.outcomes().values()) == ["passed", "failed"]
    assert project.report()["complete"] is False
    assert "stopped early" in (project.path / "new/out.html").read_text(encoding="utf-8")
    project.run("--ampcheck=.", "--lf", JSON)
    assert project.outcomes() == {"b/model.py::runs[t4-fp16]": "failed"}


def test_ctrl_c_writes_the_report(project):
    project.model("a.py")
    project.model("b.py", extra="def make_model(): raise KeyboardInterrupt")
    run = project.run("--ampcheck=.", JSON, no_reraise_ctrlc=True)
    assert run.ret == pytest.ExitCode.INTERRUPTED
    assert project.outcomes() == {"a.py::runs[t4-fp16]": "passed"}
    assert project.report()["complete"] is False


def test_a_crash_of_ampcheck_is_an_error_with_its_traceback(project, monkeypatch):
    monkeypatch.setattr("ampcheck.api.examination.Examination.verdict", lambda *_: 1 / 0)
    project.model()
    run = project.run("--ampcheck=model", JSON, "--tb=short")
    run.assert_outcomes(errors=1)
    run.stdout.fnmatch_lines(["*in examine"])
    assert "ZeroDivisionError" in project.report()["results"][0]["reason"]


def test_a_case_is_closed_before_the_next_one_opens(project, monkeypatch):
    from ampcheck.api.examination import Examination

    calls = []

    def note(name):
        method = getattr(Examination, name)
        monkeypatch.setattr(Examination, name, lambda *given: calls.append(name) or method(*given))

    note("__init__")
    note("close")
    project.model("a.py", checks="runs, parity")
    project.model("b.py")
    project.run("--ampcheck=.").assert_outcomes(passed=3)
    assert calls == ["__init__", "close"] * 2


def test_a_baseline_passes_the_same_model_and_fails_a_larger_one(project):
    model = project.model(checks="memory", batch_size=2**16)
    project.run("--ampcheck=model", "--ampcheck-json=base.json")
    gate = ["--ampcheck=model", "--ampcheck-baseline=base.json", JSON]
    assert project.run(*gate).ret == pytest.ExitCode.OK
    unmatched = project.run(*gate, "--ampcheck-profile=a100")
    assert unmatched.ret == pytest.ExitCode.TESTS_FAILED
    unmatched.stdout.fnmatch_lines(["The baseline holds none of these tests*"])
    model.write_text(model.read_text().replace("16)", "512)").replace("(16,", "(512,"))
    project.run(*gate).assert_outcomes(failed=1)
    assert project.report()["results"][0]["findings"][0]["code"] == "memory-regression"


def test_measured_speed_reaches_pytest_benchmark(project):
    project.model(checks="speed", profiles="cpu, t4", modes="fp16, bf16", min_speedup=0)
    run = project.run("--ampcheck=model", "--benchmark-json=timings.json")
    (timing,) = json.loads((project.path / "timings.json").read_text())["benchmarks"]
    assert timing["fullname"] == "model.py::speed[cpu-bf16]"
    assert "was not used" not in run.stdout.str() + run.stderr.str()


@pytest.mark.slow
def test_xdist_gives_the_same_report_and_keeps_a_case_on_one_worker(project):
    for folder in ("a", "b"):
        settings = {"checks": "runs, parity, gradients", "profiles": "t4, a100"}
        project.model(f"{folder}/model.py", folder == "b", NOTE_THE_PROCESS, **settings)
    project.pytester.runpytest_subprocess("--ampcheck=.", "-n2", "--ampcheck-json=two.json")
    builders = [len(list(project.path.glob(f"{folder}/built-by-*"))) for folder in ("a", "b")]
    assert builders == [1, 1]
    project.run("--ampcheck=.", JSON)
    two = {result["id"]: result["outcome"] for result in project.report("two.json")["results"]}
    assert list(two.items()) == list(project.outcomes().items())
    assert {"passed", "failed"} <= set(two.values())


def test_a_steps_prints_do_not_bury_its_failure(project):
    talking = "def make_data():\n    print(*range(50), sep='\\n')\n    return [torch.randn(8, 8)]"
    project.model(overflows=True, extra=talking)
    brief, whole = (project.run("--ampcheck=model.py", flag).outlines for flag in ("-q", "-v"))
    assert "49" in brief and "0" not in brief
    assert any(line.endswith("earlier lines: -v shows them)") for line in brief)
    assert "0" in whole
