"""Compares each result with an earlier JSON report, and fails it if it has regressed."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from ampcheck import __version__
from ampcheck.errors import InputError
from ampcheck.report.json_report import SCHEMA
from ampcheck.report.result import Result
from ampcheck.verdict import Evidence, Finding, Outcome, Verdict

MAX_BYTES = 256 * 2**20
NOISE_MULTIPLE = 2
"""A measured time's margin is widened by this multiple of the two runs' combined noise."""
_REMEDY = "Write a new one with --ampcheck-json."
_CODES = {"speed": "speed-regression", "memory": "memory-regression"}
_LOAD_DEPENDENT = {"slow-data-loader"}
"""Warnings that depend on a time measured on this machine, even in an estimated verdict."""
_NEW = "New since the baseline:"
_ACCEPT = (
    "If the change is intended, write a new baseline: run again with --ampcheck-json, and without "
    "--ampcheck-baseline."
)


@dataclass(frozen=True, kw_only=True)
class Watched:
    """A metric that is compared with the baseline, and the fraction by which it may get worse."""

    metric: str
    label: str
    unit: str
    measured_margin: float
    estimated_margin: float = 0.02
    higher_is_better: bool = False


# The step time varies with the machine's load, so it has a wider margin than the speed-up, which is
# a ratio within one run.
_WATCHED = {
    "speed": (
        Watched(
            metric="speedup",
            label="speed-up",
            unit="x",
            measured_margin=0.15,
            higher_is_better=True,
        ),
        Watched(metric="step_ms", label="step time", unit=" ms", measured_margin=0.5),
    ),
    "memory": (Watched(metric="peak_mib", label="peak memory", unit=" MiB", measured_margin=0.05),),
}


class Baseline:
    """The results of an earlier report, which later results are compared with.

    baseline = read_baseline(Path("baseline.json"))
    verdict = baseline.judge(result, ignored=lambda finding: None)
    """

    def __init__(self, results: list[Result], version: str) -> None:
        self.version = version
        """The ampcheck version that wrote it. Other versions may estimate and warn differently."""
        self._by_id = {_key(r.id): r for r in results} | {r.id: r for r in results}
        self._by_case: dict[str, list[Result]] = {}
        for result in results:
            self._by_case.setdefault(_key(result.case), []).append(result)

    def entry(self, result: Result) -> Result | None:
        """Returns the same test's earlier result, even if its file or the rootdir has moved."""
        alike = [old for old in self._of_case(result) if _key(old.name) == _key(result.name)]
        same = self._by_id.get(result.id) or self._by_id.get(_key(result.id))
        return same or (alike[0] if len(alike) == 1 else None)

    def judge(self, result: Result, ignored: Callable[[Finding], str | None]) -> Verdict:
        """Returns the result's verdict, turned into a failure if it is worse than the baseline."""
        verdict = result.verdict
        if verdict.outcome not in ("passed", "xfailed"):
            return verdict
        earlier = self.entry(result)
        is_timed = result.check == "speed" and verdict.evidence == "measured"
        if self.version != __version__ and not is_timed:
            return verdict
        worse = _regressions(earlier, result) if earlier and not self.refusal(result) else []
        worse = [finding for finding in worse if not ignored(finding)]
        new = [finding for finding in self._new_findings(earlier, result) if not ignored(finding)]
        if not worse and not new:
            return verdict
        reasons = [finding.message for finding in worse]
        if new:
            codes = ", ".join(dict.fromkeys(finding.code for finding in new))
            reasons.append(f"{_NEW} {codes}.")
        rest = [finding for finding in verdict.findings if finding not in new]
        findings = (
            *worse,
            *(replace(finding, severity="error", new=True) for finding in new),
            *rest,
        )
        return replace(verdict, outcome="failed", reason=" ".join(reasons), findings=findings)

    def refusal(self, result: Result) -> str | None:
        """Returns the reason if this result's figures cannot be compared with the baseline's."""
        earlier = self.entry(result)
        if not earlier or result.check not in _WATCHED:
            return None
        if not (earlier.verdict.metrics and result.verdict.metrics):
            return None
        then, now = earlier.verdict.evidence, result.verdict.evidence
        if then == now and (now != "measured" or _key(earlier.device) == _key(result.device)):
            return None
        return (
            f"Refused to compare speed and memory from different devices: the baseline's were "
            f"{_origin(earlier)}, and these were {_origin(result)}."
        )

    def _of_case(self, result: Result) -> list[Result]:
        return self._by_case.get(_key(result.case), [])

    def _new_findings(self, earlier: Result | None, result: Result) -> list[Finding]:
        if result.check == "speed" and result.verdict.evidence == "measured":
            return []  # These warnings come and go with the machine's load.
        looked = earlier is not None and earlier.verdict.outcome not in ("skipped", "error")
        before = [earlier] if earlier and looked else self._of_case(result)
        # Lines are not compared, because an edit above a finding does not make it new.
        known = {(_key(f.code), f.module) for old in before for f in old.verdict.findings}
        findings = [f for f in result.verdict.findings if f.code not in _LOAD_DEPENDENT]
        return [f for f in findings if f.severity != "info" and (f.code, f.module) not in known]


def regression_of(verdict: Verdict) -> str | None:
    """Returns a few words on what changed, if the verdict fails only because of a baseline."""
    if verdict.outcome != "failed" or not verdict.findings:
        return None
    code = verdict.findings[0].code
    changes = {_CODES["speed"]: "slower than baseline", _CODES["memory"]: "larger than baseline"}
    return f"new {code}" if verdict.findings[0].new else changes.get(code)


def _key(name: str) -> str:
    """Normalises case, spaces and backslashes, since a baseline may have been edited by hand."""
    return "".join(name.lower().replace("\\", "/").split())


def _origin(result: Result) -> str:
    if result.verdict.evidence == "measured":
        return f"measured on {result.device or 'an unnamed device'}"
    return f"{result.verdict.evidence} for {result.profile}"


def _regressions(earlier: Result, result: Result) -> list[Finding]:
    measured = result.verdict.evidence == "measured"
    noise = (earlier.metric("noise") or 0) + (result.metric("noise") or 0)
    for watched in _WATCHED.get(result.check, ()):
        then, now = earlier.metric(watched.metric), result.metric(watched.metric)
        if not then or not now:
            continue
        if watched.metric == "speedup" and earlier.verdict.outcome == "xfailed":
            continue  # No speed-up was expected, so the figure was only overhead and noise.
        margin = watched.estimated_margin
        if measured:
            margin = watched.measured_margin + NOISE_MULTIPLE * noise
        limit = then / (1 + margin) if watched.higher_is_better else then * (1 + margin)
        if now < limit if watched.higher_is_better else now > limit:
            then_text, now_text, allowed = (f"{v:,.4g}{watched.unit}" for v in (then, now, limit))
            message = (
                f"The {watched.label} went from {then_text} in the baseline to {now_text}, "
                f"and the limit is {allowed}."
            )
            return [Finding(code=_CODES[result.check], message=message, fix=_ACCEPT)]
    return []


def read_baseline(path: Path) -> Baseline:
    """Reads a JSON report as a baseline. Raises `InputError` if it is unreadable or damaged."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")
        # Given bytes, json detects a byte-order mark and UTF-16, which PowerShell writes.
        document = json.loads(path.read_bytes())
        return Baseline(_results(document), _version(document))
    except OSError as error:
        raise InputError(f"Cannot read the baseline {path}: {error.strerror}. {_REMEDY}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"The baseline {path} is damaged: {error}. {_REMEDY}") from None


def _results(document: Any) -> list[Result]:
    if not isinstance(document, dict) or "schema" not in document:
        raise ValueError('it has no "schema", so it is not a report of ampcheck')
    if document["schema"] != SCHEMA:
        raise ValueError(f"its schema is {document['schema']!r}, and this version reads {SCHEMA}")
    if document.get("complete") is False:
        raise ValueError("the run that wrote it was stopped early")
    entries = _field(document, "results", list, "the report")
    if not entries:
        raise ValueError("it holds no results")
    return [_result(entry, f"result {number}") for number, entry in enumerate(entries, 1)]


def _version(document: dict[str, Any]) -> str:
    versions = document.get("versions")
    return str(versions.get("ampcheck", __version__)) if isinstance(versions, dict) else __version__


def _result(entry: Any, where: str) -> Result:
    names = {k: _field(entry, k, str, where) for k in ("id", "case", "check", "profile", "mode")}
    verdict = Verdict(
        outcome=_choice(entry, "outcome", get_args(Outcome), where),
        evidence=_choice(entry, "evidence", get_args(Evidence), where),
        metrics=_metrics(_field(entry, "metrics", dict, where), where),
        findings=tuple(_finding(f, where) for f in _field(entry, "findings", list, where)),
    )
    return Result(**names, device=str(entry.get("device") or ""), verdict=verdict)


def _finding(entry: Any, where: str) -> Finding:
    code = _field(entry, "code", str, f"a finding of {where}")
    module = entry.get("module")
    return Finding(code=code, module=module and str(module), message="", fix="")


def _metrics(metrics: dict[str, Any], where: str) -> dict[str, float | None]:
    for name in ("noise", *(watched.metric for each in _WATCHED.values() for watched in each)):
        value = metrics.get(name)
        if value is not None and (type(value) not in (int, float) or not 0 <= value < math.inf):
            raise ValueError(f"{name} in {where} is {value!r:.40}, not a number of 0 or more")
    return metrics


def _choice(entry: Any, key: str, valid: tuple[str, ...], where: str) -> Any:
    value = _field(entry, key, str, where).strip().lower()
    if value not in valid:
        raise ValueError(f"the {key} of {where} is {value!r:.40}, not one of {', '.join(valid)}")
    return value


def _field(entry: Any, key: str, kind: type, where: str) -> Any:
    if not isinstance(entry, dict) or not isinstance(entry.get(key), kind):
        raise ValueError(f'{where} has no "{key}" of type {kind.__name__}')
    return entry[key]
