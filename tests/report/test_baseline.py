import json
from dataclasses import replace

import pytest

from ampcheck.errors import InputError
from ampcheck.report.baseline import read_baseline
from ampcheck.report.json_report import render_json
from ampcheck.report.matrix import Cell


@pytest.fixture
def baseline(tmp_path):
    def make(*results, encoding="utf-8", edit=lambda text: text):
        path = tmp_path / "baseline.json"
        path.write_text(edit(render_json(list(results), tmp_path, True)), encoding=encoding)
        return read_baseline(path)

    return make


def judged(baseline, result):
    return baseline.judge(result, ignored=lambda finding: None)


@pytest.mark.parametrize(
    ("check", "evidence", "then", "now", "outcome"),
    [
        ("speed", "estimated", {"speedup": 2.0}, {"speedup": 1.99}, "passed"),
        ("speed", "estimated", {"speedup": 2.0}, {"speedup": 1.9}, "failed"),
        ("speed", "estimated", {"step_ms": 10}, {"step_ms": 11}, "failed"),
        ("speed", "estimated", {"step_ms": 10}, {"step_ms": 5}, "passed"),
        ("speed", "measured", {"speedup": 2.0}, {"speedup": 1.9}, "passed"),
        ("speed", "measured", {"speedup": 2.0}, {"speedup": 1.5}, "failed"),
        ("speed", "measured", {"speedup": 2.0}, {"speedup": 1.5, "noise": 0.1}, "passed"),
        ("speed", "measured", {"step_ms": 10}, {"step_ms": 20}, "failed"),
        ("memory", "measured", {"peak_mib": 100}, {"peak_mib": 104}, "passed"),
        ("memory", "measured", {"peak_mib": 100}, {"peak_mib": 106}, "failed"),
        ("memory", "estimated", {"peak_mib": None}, {"peak_mib": 106}, "passed"),
    ],
)
def test_only_a_change_beyond_noise_fails(baseline, result, check, evidence, then, now, outcome):
    earlier = baseline(result(check, evidence=evidence, metrics=then))
    assert judged(earlier, result(check, evidence=evidence, metrics=now)).outcome == outcome


def test_a_regression_says_what_was_seen_and_allowed_and_can_be_ignored(baseline, result):
    earlier = baseline(result("memory", evidence="estimated", metrics={"peak_mib": 100}))
    now = result("memory", evidence="estimated", metrics={"peak_mib": 150})
    assert judged(earlier, now).reason == (
        "The peak memory went from 100 MiB in the baseline to 150 MiB, and the limit is 102 MiB."
    )
    assert earlier.judge(now, lambda f: f.code == "memory-regression" and "ok").outcome == "passed"


@pytest.mark.parametrize(
    "then", [{"evidence": "measured", "device": "A"}, {"evidence": "estimated"}]
)
def test_figures_from_another_device_are_not_compared(baseline, result, then):
    earlier = baseline(result("speed", metrics={"speedup": 3}, **then))
    now = result("speed", evidence="measured", device="B", metrics={"speedup": 1})
    assert "measured on B" in earlier.refusal(now)
    assert judged(earlier, now).outcome == "passed"


def test_a_new_warning_fails_and_a_moved_one_does_not(baseline, result, finding):
    earlier = baseline(result("runs", "t4", finding(severity="warning")))
    moved, new = finding(severity="warning", line=9), finding(severity="warning", module="tail")
    assert judged(earlier, result("runs", "t4", moved)).outcome == "passed"
    assert judged(earlier, result("runs", "a100", moved)).outcome == "passed"
    verdict = judged(earlier, result("runs", "t4", moved, new))
    assert (verdict.outcome, verdict.findings[0].module) == ("failed", "tail")


def test_a_moved_file_keeps_its_entry_unless_that_is_ambiguous(baseline, result):
    moved = result(file="new/model.py")
    assert baseline(result()).entry(moved).id == result().id
    assert baseline(result(), result(file="b/model.py")).entry(moved) is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_as_windows_saves_it(baseline, result, encoding):
    def edit(text):
        return text.replace("\n", "\r\n").replace("t4", "T4").replace("fp16", "FP16")

    assert baseline(result(), encoding=encoding, edit=edit).entry(result()).check == "runs"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:-20], "is damaged"),
        (lambda text: "[" * 100_000, "is damaged"),
        (lambda text: "[]", "not a report of ampcheck"),
        (lambda text: text.replace('"schema": 1', '"schema": 2'), "its schema is 2"),
        (lambda text: json.dumps({"schema": 1, "results": []}), "no results"),
        (lambda text: json.dumps({"schema": 1, "results": [3]}), 'result 1 has no "id"'),
        (lambda text: text.replace("2.5", '"fast"'), "speedup in result 1 is 'fast'"),
        (lambda text: text.replace("2.5", "NaN"), "speedup in result 1 is nan"),
        (lambda text: text.replace("passed", "fine"), "the outcome of result 1"),
        (lambda text: text.replace("true", "false"), "stopped early"),
    ],
)
def test_a_damaged_baseline_is_refused(baseline, result, edit, message):
    with pytest.raises(InputError, match=message):
        baseline(result("speed", metrics={"speedup": 2.5}), edit=edit)


def test_the_matrix_says_what_changed_since_the_baseline(baseline, result, finding):
    earlier = baseline(result("memory", "t4", evidence="estimated", metrics={"peak_mib": 100}))
    now = result("memory", "t4", evidence="estimated", metrics={"peak_mib": 200})
    warned = result("memory", "t4", finding("unpriced-op", severity="warning"))
    cells = [Cell(result=replace(each, verdict=judged(earlier, each))) for each in (now, warned)]
    assert [cell.text for cell in cells] == ["FAIL larger than baseline", "FAIL new unpriced-op"]
