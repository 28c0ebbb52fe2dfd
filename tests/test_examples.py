"""The examples fail as the manual says, and its fixes mend them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import ampcheck

ROOT = Path(__file__).parents[1]


def account(folder, script):
    # The manual's 300 healthy steps would show nothing more than 10 do.
    (folder / "late_nan.py").write_text(script.replace("300", "10").replace("320", "14"))
    command = [sys.executable, "-m", "ampcheck", "run", "--profile", "t4", "late_nan.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr


@pytest.mark.slow
def test_the_page_on_nans_leads_from_the_finding_to_the_fix(tmp_path):
    page, script = ((ROOT / name).read_text() for name in ("docs/nan.md", "examples/late_nan.py"))
    shown, faulty, mended = re.findall(r"^```text\n(.*?)\n```$", page, flags=re.M | re.S)
    told, figures = account(tmp_path, script), re.compile(r"(?<= )[\d,]+\d|\s+")
    assert figures.sub("", shown) in figures.sub("", told)
    fixed = script.replace(faulty.replace("\n", "\n        "), mended)
    assert "error" not in account(tmp_path, fixed)


def test_the_served_model_fails_for_its_one_long_text():
    path = ROOT / "examples/serving.py"
    (result,) = ampcheck.check(path, profiles="t4", modes="fp16_true", checks=["outputs"]).results
    assert result.outcome == "failed" and "example 7 of batch 2" in result.reason
    assert "the check passes" in result.findings[0].fix
