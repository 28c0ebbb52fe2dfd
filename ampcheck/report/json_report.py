"""The JSON report."""

import json
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from ampcheck import __version__
from ampcheck.report.places import relative
from ampcheck.report.result import Result, plain
from ampcheck.verdict import Finding

SCHEMA = 1


def render_json(results: list[Result], root: Path, complete: bool) -> str:
    document = {
        "schema": SCHEMA,
        "versions": versions(),
        "complete": complete,
        "results": [_entry(result, root) for result in results],
    }
    return json.dumps(plain(document), indent=1, allow_nan=False) + "\n"


def versions() -> dict[str, str]:
    try:
        return {"ampcheck": __version__, "torch": version("torch")}
    except PackageNotFoundError:  # A build from source may have no metadata.
        return {"ampcheck": __version__}


def _entry(result: Result, root: Path) -> dict[str, Any]:
    verdict = result.verdict
    return {
        "id": result.id,
        "case": result.case,
        "check": result.check,
        "profile": result.profile,
        "mode": result.mode,
        "device": result.device,
        "outcome": verdict.outcome,
        "evidence": verdict.evidence,
        "reason": verdict.reason,
        "metrics": verdict.metrics,
        "findings": [_finding(finding, root) for finding in verdict.findings],
    }


def _finding(finding: Finding, root: Path) -> dict[str, Any]:
    return {**asdict(finding), "file": finding.file and relative(finding.file, root)}
