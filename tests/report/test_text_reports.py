import json
import math
import os
import re
from dataclasses import replace

import pytest

from ampcheck.errors import InputError
from ampcheck.report import github
from ampcheck.report.causes import find_causes
from ampcheck.report.files import check_writable, is_json_report, write_atomically
from ampcheck.report.json_report import render_json
from ampcheck.report.result import Result, without_minor_advice
from ampcheck.report.terminal import overall_verdict, summary_lines
from ampcheck.report.text import failure_text

HOSTILE = "a|b <img src=x> [c](d) 100%\r\n::error::forged\x1b[2J ##[error]forged"


def summary(results, root):
    return "\n".join(summary_lines(results, root, 80, lambda text, state: text))


def test_a_failure_tells_all_that_the_user_needs(result, finding, tmp_path):
    failure = result("runs", "t4", finding(), reason="The loss is NaN (FP32 gives 2).")
    assert failure_text(failure, tmp_path, "Also on: a100-fp16").splitlines() == [
        "The loss is NaN (simulated; FP32 gives 2).",
        "",
        "model.py:2 in head",
        "    return x.exp() < 1",
        "exp gave 91,204.",
        "",
        "Fix: Use float32.",
        "Also on: a100-fp16",
        "To accept it, add this setting to the model's file: "
        'AMPCHECK = {"ignore": {"forward-overflow": "your reason"}}',
        "More: ampcheck's docs/findings.md#forward-overflow",
    ]


def test_a_fault_in_a_library_gives_both_lines(result, finding, tmp_path):
    inside = finding(library_file="/env/site-packages/lib/layer.py", library_line=7)
    text = failure_text(result("runs", "t4", inside), tmp_path)
    assert "    return x.exp() < 1\nwhich leads to lib/layer.py:7" in text


def test_one_faulty_line_is_one_cause_across_checks_and_profiles(result, finding):
    results = [
        result(check, profile, finding(f"{check}-code"))
        for profile in ("t4", "a100")
        for check in ("parity", "gradients")
    ]
    results.append(result("scaler", "t4", finding("third", fix="Unscale first.")))
    results.append(result("parity", "t4", finding("parity-code"), file="other/model.py"))
    assert [cause.affected for cause in find_causes(results)] == [
        "parity, gradients on t4-fp16, a100-fp16",
        "scaler on t4-fp16",
        "parity on t4-fp16",
    ]


def test_a_cause_with_other_figures_elsewhere_says_whose_it_shows(result, finding):
    results = [result("speed", name, finding(fix=f"{name}'s gain")) for name in ("t4", "a100")]
    (cause,) = find_causes(results)
    assert cause.scope() == "In speed on t4-fp16, a100-fp16. The figures shown are from t4-fp16."


def test_the_matrix_gives_each_row_its_evidence_and_marks_estimates(result, finding, tmp_path):
    warning = finding("slow", severity="warning")
    results = [
        result("runs", "cpu", evidence="measured"),
        result("speed", "cpu", evidence="measured", metrics={"speedup": 1.5}),
        result("runs", "t4"),
        result("speed", "t4", warning, evidence="estimated", metrics={"speedup": 0.9}),
        result("runs", "k80", outcome="skipped", reason="It lacks the mode."),
    ]
    assert summary(results, tmp_path).splitlines()[:12] == [
        "No fault found: of 4 checks, 3 passed, 1 warned. Skipped: 1 more.",
        "",
        "1. warning: slow at model.py:2 in head",
        "    exp gave 91,204.",
        "    Fix: Use float32.",
        "    In speed on t4-fp16.",
        "",
        "model.py",
        "  profile  mode  evidence   runs  speed",
        "  cpu      fp16  measured   ok    ok 1.50x",
        "  t4       fp16  simulated  ok    warn ~0.90x",
        "  k80      fp16  skipped: It lacks the mode.",
    ]


def test_one_list_holds_all_models_causes_with_wrong_numbers_first(result, finding, tmp_path):
    results = [
        result("tensor_cores", "t4", finding("unaligned-dimension"), file="first.py"),
        result("runs", "t4", finding("low-headroom", severity="warning", line=1), file="first.py"),
        result("scaler", "t4", finding("direct-step", module="2"), file="second.py"),
    ]
    text = summary(results, tmp_path)
    assert re.findall(r"^\d\. .*", text, re.M) == [
        "1. failed: direct-step at model.py:2 in module `2`",
        "2. failed: unaligned-dimension at model.py:2 in head",
        "3. warning: low-headroom at model.py:1 in head",
    ]
    assert text.index("In second.py: scaler on t4-fp16.") < text.index("  profile")


def test_a_scripts_arguments_appear_once(result, finding, tmp_path):
    results = [
        replace(result(check, "t4", finding(fix=check), file=f"train.py::{words}"), is_script=True)
        for words in ("--lr 3e-4", "--lr 5e-5")
        for check in ("runs", "parity")
    ]
    text = summary(results, tmp_path)
    assert (text.count("--lr 3e-4"), text.count("--lr 5e-5")) == (1, 1)
    assert "In train.py #2: runs" in text
    assert "train.py::--lr 5e-5 (#2)" in text


def test_a_run_that_was_stopped_has_no_clean_verdict(result):
    sentence, _ = overall_verdict([result("runs", "t4")], complete=False)
    assert sentence.startswith("No verdict: the run was stopped early")


def test_advice_that_gains_little_is_hidden_unless_it_fails_a_limit(result, finding):
    advice = [
        finding(code, severity="info", gain=gain) for code, gain in [("a", 1.01), ("b", 1.03)]
    ]
    (shown,) = without_minor_advice([result("speed", "t4", finding("c", gain=1.0), *advice)])
    assert [each.code for each in shown.verdict.findings] == ["c", "b"]


def test_users_text_cannot_drive_the_terminal_or_the_runner(result, finding, tmp_path):
    warning = finding("other", message=HOSTILE, severity="warning", line=1)
    results = [result("runs", "t4", finding(message=HOSTILE, module=HOSTILE), warning)]
    for text in (summary(results, tmp_path), failure_text(results[0], tmp_path)):
        assert "forged" in text
        assert not {"\x1b", "\r"} & set(text)
        assert "##[" not in text
        assert not any(line.lstrip().startswith("::") for line in text.splitlines())


def test_an_annotation_is_one_line_on_the_faulty_line(result, finding, tmp_path):
    fault = finding(message="50%\nnext", file=str(tmp_path / "a,b:c.py"))
    results = [result("runs", profile, fault) for profile in ("t4", "a100")]
    assert list(github.annotations(results, tmp_path, tmp_path.parent)) == [
        f"::error file={tmp_path.name}/a%2Cb%3Ac.py,line=2,title=ampcheck%3A forward-overflow"
        "::50%25%0Anext%0AFix: Use float32.%0AIn runs on t4-fp16, a100-fp16."
    ]


def test_users_text_stays_text_in_the_job_summary(result, finding, tmp_path):
    text = github.job_summary([result("runs", "a|b", finding(message=HOSTILE))], tmp_path, [])
    assert r"| a\|b | fp16 | simulated | FAIL |" in text
    assert r"\<img src=x\> \[c\](d)" in text


def test_a_job_summary_stays_within_githubs_limit(result, finding, tmp_path):
    results = [result("runs", "t4", finding(message="é" * 9000), file=f"{n}.py") for n in range(70)]
    text = github.job_summary(results, tmp_path, [])
    assert len(text.encode()) < 2**20
    assert "left out" in text


def test_json_is_valid_with_nan_and_undecodable_names(result, finding, tmp_path):
    metrics = {"a": math.nan, "b": -math.inf, "c": 2}
    text = render_json(
        [result("runs", "t4", finding(module="\udcff"), metrics=metrics)], tmp_path, True
    )
    (entry,) = json.loads(text.encode(), parse_constant=pytest.fail)["results"]
    assert entry["metrics"] == {"a": None, "b": None, "c": 2}
    assert entry["findings"][0]["file"] == "model.py"


def test_a_result_survives_the_trip_from_a_worker(result, finding):
    sent = result("parity", "t4", finding(), series={"loss": [1.0]}, metrics={"drift": 0.5})
    assert Result.unpack(json.loads(json.dumps(sent.pack()))) == sent


def test_a_failed_write_keeps_the_old_report(tmp_path):
    path = tmp_path / "report.json"
    write_atomically(path, "old")
    with pytest.raises(UnicodeEncodeError):
        write_atomically(path, "new \udcff")
    assert path.read_text() == "old"
    assert os.listdir(tmp_path) == ["report.json"]


@pytest.mark.skipif(os.name == "nt", reason="Links need privileges on Windows.")
def test_a_link_to_the_report_stays_a_link(tmp_path):
    (tmp_path / "link").symlink_to("report.json")
    write_atomically(tmp_path / "link", "new")
    assert (tmp_path / "report.json").read_text() == "new"


def test_checking_a_path_leaves_nothing_behind(tmp_path):
    check_writable(tmp_path / "new/folder/report.json", "--ampcheck-json", is_json_report)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("path", "message"),
    [(".", "is a folder"), ("file/report.json", "cannot write"), ("model.py", "Python file")],
)
def test_unwritable_paths(tmp_path, path, message):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message):
        check_writable(tmp_path / path, "--ampcheck-json", is_json_report)


def test_the_summary_opens_with_what_went_wrong(result, finding, tmp_path):
    results = [result("runs", "t4", finding()), result("runs", "a100", outcome="error")]
    first = summary([*results, result("speed", "t4")], tmp_path).splitlines()[0]
    assert first == "Not passed: of 3 checks, 1 failed and 1 met an error."


def test_a_shared_reason_for_no_gain_is_told_once_and_its_figures_when_asked(result, tmp_path):
    reason = "Too small to keep {} busy. Speed-up 0.8."
    results = [
        result("speed", name, outcome="xfailed", reason=reason.format(name))
        for name in ("t4", "a100")
    ]
    short = summary(results, tmp_path)
    assert short.count("Too small to keep the GPU busy.") == 1 and "Speed-up" not in short
    lines = summary_lines(results, tmp_path, 80, lambda text, state: text, verbose=True)
    assert sum("Speed-up 0.8." in line for line in lines) == 2


@pytest.mark.parametrize(("causes", "last"), [(10, "line=10"), (14, "5 more are in")])
def test_no_annotation_is_dropped_unsaid(result, finding, tmp_path, causes, last):
    results = [result("runs", f"gpu{n}", finding(line=n + 1)) for n in range(causes)]
    told = list(github.annotations(results, tmp_path, tmp_path))
    assert len(told) == 10 and last in told[-1]
