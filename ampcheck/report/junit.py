"""Converts a result to JUnit properties. pytest escapes them when it writes the XML."""

from pathlib import Path

from ampcheck.report.places import place
from ampcheck.report.result import Result, plain


def junit_properties(result: Result, root: Path) -> list[tuple[str, object]]:
    verdict = result.verdict
    properties = [
        ("case", result.case),
        ("check", result.check),
        ("profile", result.profile),
        ("mode", result.mode),
        ("device", result.device),
        ("evidence", result.evidence),
        *((name, result.metric(name)) for name in verdict.metrics),
        *(("finding", f"{f.severity} {f.code} {place(f, root)}".strip()) for f in verdict.findings),
    ]
    return [(f"ampcheck.{name}", plain(v)) for name, v in properties if v not in (None, "")]
