"""The JSON report."""

import json
from dataclasses import asdict, dataclass, field, fields
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from ampcheck import __version__
from ampcheck.report.places import relative
from ampcheck.report.result import Result, plain
from ampcheck.verdict import Evidence, Finding, Outcome

SCHEMA = 1


@dataclass(frozen=True, kw_only=True)
class Record:
    """One entry of the report: one check of one case, on one profile and in one mode."""

    id: str
    case: str
    check: str
    profile: str
    mode: str
    device: str
    outcome: Outcome
    evidence: Evidence
    reason: str
    metrics: dict[str, float | None]
    findings: tuple[Finding, ...]
    series: dict[str, Any] = field(repr=False)
    """The curves that the HTML report draws. The JSON report leaves them out."""


def record_of(result: Result) -> Record:
    values = vars(result) | vars(result.verdict)
    return Record(**{each.name: values[each.name] for each in fields(Record)})


def render_json(results: list[Result], root: Path, complete: bool) -> str:
    """Returns the report as JSON text. `complete` is False if the run was stopped early."""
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
    entry = {name: value for name, value in vars(record_of(result)).items() if name != "series"}
    return entry | {"findings": [_finding(finding, root) for finding in entry["findings"]]}


def _finding(finding: Finding, root: Path) -> dict[str, Any]:
    return {**asdict(finding), "file": finding.file and relative(finding.file, root)}
