"""The examples fail as the manual says, and its fixes mend them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import ampcheck

ROOT = Path(__file__).parents[1]


def command(folder, line):
    words = [sys.executable, "-m", *line.split()]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True)


@pytest.mark.slow
def test_the_page_on_nans_leads_from_the_finding_to_the_fix(tmp_path):
    page, script = ((ROOT / name).read_text() for name in ("docs/nan.md", "examples/late_nan.py"))
    shown, faulty, mended = re.findall(r"^```text\n(.*?)\n```$", page, flags=re.M | re.S)
    record, replay = re.findall(r"^```\n(ampcheck re.*)\n```$", page, flags=re.M)
    (path := tmp_path / "examples/late_nan.py").parent.mkdir()
    path.write_text(script)
    figures = re.compile(r"(?<= )[\d,]+\d|\s+")
    assert figures.sub("", shown) in figures.sub("", command(tmp_path, record).stderr)
    assert command(tmp_path, replay).returncode == 1
    path.write_text(script.replace(faulty.replace("\n", "\n        "), mended))
    assert command(tmp_path, replay).returncode == 0


def test_the_served_model_fails_for_its_one_long_text():
    path = ROOT / "examples/serving.py"
    (result,) = ampcheck.check(path, profiles="t4", modes="fp16_true", checks=["outputs"]).results
    assert result.outcome == "failed" and "example 7 of batch 2" in result.reason
    assert "the check passes" in result.findings[0].fix
