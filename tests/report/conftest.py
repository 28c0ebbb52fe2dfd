import pytest

from ampcheck.report.result import Result
from ampcheck.verdict import Finding, Verdict


@pytest.fixture
def finding(tmp_path):
    """Makes a finding that points at line 2 of a real file."""
    model = tmp_path / "model.py"
    model.write_text("def forward(x):\n    return x.exp() < 1\n")

    def make(code="forward-overflow", **fields):
        usual = {"message": "exp gave 91,204.", "fix": "Use float32.", "module": "head"}
        return Finding(code=code, **{**usual, "file": str(model), "line": 2, **fields})

    return make


@pytest.fixture
def result():
    def make(check="runs", profile="t4", *findings, file="model.py", device="", **verdict):
        failed = any(finding.severity == "error" for finding in findings)
        verdict = {"outcome": "failed" if failed else "passed", **verdict}
        return Result(
            id=f"{file}::{check}[{profile}-fp16]",
            case="model",
            check=check,
            profile=profile,
            mode="fp16",
            device=device,
            verdict=Verdict(findings=findings, **verdict),
        )

    return make
