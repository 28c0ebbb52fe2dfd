"""`Result`, which pairs a verdict with its test. Every report is built from results."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from numbers import Integral
from typing import Any, Self

from ampcheck.verdict import Finding, Verdict


@dataclass(frozen=True, kw_only=True)
class Result:
    """A verdict, together with the test that produced it."""

    id: str
    case: str
    check: str
    profile: str = ""
    mode: str = ""
    device: str = ""
    """The device's own name, which distinguishes two processors that share the profile `cpu`."""
    verdict: Verdict
    position: int = 0
    """The test's index in the collection, since xdist's results arrive in any order."""
    is_script: bool = False

    @property
    def case_id(self) -> str:
        """The test id without its last part. Unlike `case`, it is unique across files."""
        return self.id.rpartition("::")[0]

    @property
    def name(self) -> str:
        return self.id.rpartition("::")[2]

    @property
    def target(self) -> str:
        return f"{self.profile}-{self.mode}"

    @property
    def is_red(self) -> bool:
        return self.verdict.is_red

    @property
    def evidence(self) -> str:
        """How the verdict was obtained, or "" if the check was skipped or met an error."""
        return "" if self.verdict.outcome in ("skipped", "error") else self.verdict.evidence

    def metric(self, name: str) -> float | None:
        """Returns the metric, or None if it is missing or not finite."""
        value = self.verdict.metrics.get(name)
        return value if isinstance(value, int | float) and math.isfinite(value) else None

    def pack(self) -> dict[str, Any]:
        """Returns the result as plain data, which xdist can send to the controller."""
        return plain(asdict(self))

    @classmethod
    def unpack(cls, packed: Mapping[str, Any]) -> Self:
        findings = tuple(Finding(**finding) for finding in packed["verdict"]["findings"])
        return cls(**{**packed, "verdict": Verdict(**{**packed["verdict"], "findings": findings})})


def plain(value: Any) -> Any:
    """Converts a value to types that JSON and xdist can carry. NaN and infinities become None."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        # An undecodable file name holds lone surrogates, which cannot be encoded.
        return value.encode("utf-8", "backslashreplace").decode()
    if isinstance(value, Mapping):
        return {str(key): plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [plain(entry) for entry in value]
    if isinstance(value, Integral):
        return int(value)
    if hasattr(value, "__float__"):
        return float(value) if math.isfinite(value) else None
    return str(value)


def without_minor_advice(results: list[Result]) -> list[Result]:
    """Drops the advice that gains under 2%, which is shown only with -v.

    Advice that made a check fail is always kept.
    """

    def shortened(result: Result) -> Result:
        findings = result.verdict.findings
        shown = tuple(
            each for each in findings if each.severity == "error" or not each.gains_little
        )
        return replace(result, verdict=replace(result.verdict, findings=shown))

    return list(map(shortened, results))


def case_labels(results: list[Result]) -> dict[str, str]:
    """Maps each case's id to a short label, without a script's arguments, which may be long."""
    labels = {r.case_id: r.id.partition("::")[0] if r.is_script else r.case_id for r in results}
    counts, seen = Counter(labels.values()), Counter[str]()
    for case, label in labels.items():
        seen[label] += 1
        if counts[label] > 1:
            labels[case] = f"{label} #{seen[label]}"
    return labels


def by_case(results: list[Result]) -> dict[str, list[Result]]:
    cases: dict[str, list[Result]] = {}
    for result in results:
        cases.setdefault(result.case_id, []).append(result)
    return cases


def unchecked_cases(results: list[Result]) -> list[str]:
    """Returns a message for each case whose selected checks were all skipped.

    A case that is new since the other revision has rightly nothing to be compared with.
    """
    return [
        f"Nothing was checked in {case}: all its checks were skipped, so the run fails."
        for case, own in by_case(results).items()
        if all(result.verdict.outcome == "skipped" for result in own)
        and not any(result.verdict.is_new_case for result in own)
    ]
