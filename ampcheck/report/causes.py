"""Groups failures and warnings by their cause, so that each cause is reported once."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from ampcheck.findings import COST_CHECKS, COST_CODES
from ampcheck.report.result import Result, by_case
from ampcheck.verdict import Finding

Kind = Literal["error", "failed", "warning", "note"]
_GRAVITY = {"failed": 0, "error": 0, "warning": 1, "note": 2}


@dataclass(kw_only=True)
class Cause:
    """One finding or error, with all the results that it affects."""

    kind: Kind
    finding: Finding | None
    """The finding, or None for a failure or an error that has only a reason."""
    results: list[Result] = field(default_factory=list)
    varies: bool = False
    """Whether other targets gave the same finding with different figures."""

    @property
    def first(self) -> Result:
        return self.results[0]

    @property
    def is_about_cost(self) -> bool:
        return self.first.check in COST_CHECKS

    @property
    def message(self) -> str:
        return self.finding.message if self.finding else self.first.verdict.reason

    @property
    def account(self) -> list[str]:
        """The paragraphs on what the check saw and what caused it, without any repetition."""
        seen = self.first.verdict.reason if self.kind in ("failed", "error") else ""
        if seen in self.message:
            return [self.message]
        return [seen] if self.message in seen else [seen, self.message]

    @property
    def affected(self) -> str:
        """The affected tests, as in "runs, parity on t4-fp16, a100-fp16; speed on t4-fp16"."""
        targets_of: dict[str, list[str]] = {}
        for result in self.results:
            if result.profile:
                targets_of.setdefault(result.check, []).append(result.target)
        checks_of: dict[str, list[str]] = {}
        for check, targets in targets_of.items():
            checks_of.setdefault(", ".join(targets), []).append(check)
        return "; ".join(f"{', '.join(checks)} on {on}" for on, checks in checks_of.items())

    def scope(self, case: str = "") -> str:
        """Returns the sentence that lists the affected tests. `case` is the name of their case."""
        whose = f" The figures shown are from {self.first.target}." if self.varies else ""
        where = ": ".join(filter(None, [case, self.affected]))
        return where and f"In {where}.{whose}"

    @property
    def elsewhere(self) -> str:
        """The line to add to the first result's text, which names the other affected tests."""
        others = self.results[1:]
        if any(result.check != self.first.check for result in others):
            return f"The same cause affects {self.affected}."
        return f"Also on: {', '.join(result.target for result in others)}" if others else ""


def find_causes(results: list[Result]) -> list[Cause]:
    """Returns the causes of all cases in one list: failures, then warnings, then notes.

    Within each group, causes about time and memory come last. Each failed test belongs to exactly
    one cause.
    """
    causes = [cause for own in by_case(results).values() for cause in _of_one_case(own)]
    return sorted(causes, key=lambda c: (_GRAVITY[c.kind], c.is_about_cost, c.kind == "error"))


def _of_one_case(results: list[Result]) -> list[Cause]:
    causes: list[Cause] = []
    for result in results:
        for kind, finding in _findings_of(result):
            cause = next((c for c in causes if _is_same(c, kind, finding, result)), None)
            if cause is None:
                causes.append(cause := Cause(kind=kind, finding=finding))
            if not cause.results or cause.results[-1] is not result:
                cause.results.append(result)
                cause.varies |= result.check == cause.first.check and finding != cause.finding
    red = [cause.finding for cause in causes if cause.kind == "failed" and cause.finding]
    return [
        cause
        for cause in causes
        if cause.kind != "warning" or not any(_is_alike(cause.finding, other) for other in red)
    ]


def _findings_of(result: Result) -> Iterator[tuple[Kind, Finding | None]]:
    findings = list(result.verdict.findings)
    if result.is_red:
        kind: Kind = "error" if result.verdict.outcome == "error" else "failed"
        yield kind, findings.pop(0) if findings else None
    for finding in findings:
        yield "note" if finding.severity == "info" else "warning", finding


def _is_same(cause: Cause, kind: Kind, finding: Finding | None, result: Result) -> bool:
    if cause.kind != kind:
        return False
    if cause.finding is None and finding is None:
        return cause.first.verdict.reason == result.verdict.reason
    return _is_alike(cause.finding, finding)


def _is_alike(one: Finding | None, other: Finding | None) -> bool:
    """Whether two findings have the same cause.

    One faulty line often fails several checks, each with its own code but with the same fix.
    """
    if one is None or other is None:
        return False
    same_place = (one.file, one.line, one.module) == (other.file, other.line, other.module)
    if one.code == "not-checked" and not (one.line or one.module):
        return same_place and one.message == other.message
    same_fix = bool(one.line) and one.fix == other.fix and one.code not in COST_CODES
    return same_place and (one.code == other.code or same_fix)
