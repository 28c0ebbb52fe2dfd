"""Formats a failure as plain text: what was seen, the line at fault, and the fix."""

import json
import re
from pathlib import Path

from ampcheck.report.places import docs_page, library_place, place, source_line
from ampcheck.report.result import Result
from ampcheck.verdict import Finding


def failure_text(result: Result, root: Path, also: str = "") -> str:
    """Returns the full text of a failed test. `also` names other tests with the same cause."""
    verdict = result.verdict
    blocks = [headline(result)]
    if verdict.findings:
        cause, *others = verdict.findings
        blocks.append(finding_text(cause, root, told=verdict.reason))
        advice = [f"Fix: {cause.fix}" if cause.fix else "", also]
        acceptance = _acceptance(cause, result.is_script) if verdict.outcome == "failed" else ""
        blocks.append(_lines(*advice, acceptance))
        blocks += [_also_found(other, root) for other in others if other.severity == "error"]
    else:
        blocks.append(also)
    return printable("\n\n".join(filter(None, blocks)))


def headline(result: Result) -> str:
    """Returns the verdict's reason. A failure's reason also gets its label, such as "simulated"."""
    verdict = result.verdict
    reason = verdict.reason or next((finding.message for finding in verdict.findings), "")
    if verdict.outcome != "failed" or verdict.evidence in reason.lower():
        return reason
    first, newline, rest = reason.partition("\n")
    if aside := re.fullmatch(r"(.* )\(([^()]*)\)\.?", first):
        return f"{aside[1]}({verdict.evidence}; {aside[2]}).{newline}{rest}"
    return f"{first.removesuffix('.')} ({verdict.evidence}).{newline}{rest}"


def finding_text(finding: Finding, root: Path, told: str = "") -> str:
    """Returns the location, its source line and the message, unless `told` contains the message."""
    source = source_line(finding.file, finding.line, root)
    library = library_place(finding)
    library_source = source_line(finding.library_file, finding.library_line, root)
    return _lines(
        place(finding, root),
        source and f"    {source}",
        library and f"which leads to {library}",
        library_source and f"    {library_source}",
        "" if finding.message in told else finding.message,
    )


def printable(text: str) -> str:
    """Escapes control characters and workflow commands in text that came from the user.

    Otherwise the text could control the terminal, or the CI runner that reads the log.
    """
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]", lambda m: ascii(m[0])[1:-1], text)
    return re.sub(r"(?m)^(\s*)::", r"\1\\::", text).replace("##[", "##\\[")


def first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


def _also_found(finding: Finding, root: Path) -> str:
    fix = finding.fix and f"Fix: {finding.fix}"
    return _lines(f"Also found: {finding.code}", finding_text(finding, root), fix)


def _acceptance(finding: Finding, is_script: bool) -> str:
    setting = "AMPCHECK = " + json.dumps({"ignore": {finding.code: "your reason"}})
    advice = f"To accept it, add this setting to the model's file: {setting}"
    if is_script:
        advice = f"To accept it, add to pytest.ini: ampcheck_ignore = {finding.code}: your reason"
    if finding.code == "not-equivalent":  # A rule in a file would hide every later change too.
        advice = f'To accept it for one run, add: -o "ampcheck_ignore={finding.code}: your reason"'
    if finding.code.endswith("-regression"):  # Ignoring one would switch the comparison off.
        advice = ""
    return _lines(advice, f"More: ampcheck's {docs_page(finding)}")


def _lines(*lines: str) -> str:
    return "\n".join(filter(None, lines))
