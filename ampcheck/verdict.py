"""What a check returns. Plain data, so that reports and xdist can carry it."""

from dataclasses import dataclass, field
from typing import Any, Literal

Outcome = Literal["passed", "failed", "skipped", "xfailed", "error"]
Evidence = Literal["measured", "simulated", "estimated"]
Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that is wrong or worth knowing: what it is, where, and what to do about it."""

    code: str
    """Stable, and described in docs/findings.md."""
    message: str
    fix: str
    severity: Severity = "error"
    file: str | None = None
    line: int | None = None
    """The user's own line."""
    module: str | None = None
    op: str | None = None
    library_file: str | None = None
    library_line: int | None = None
    """For a fault inside a library, its line. `file` and `line` then say what led there."""
    tried: bool = False
    """Whether the fix was applied and the case rerun. `fix` says what came of it."""
    gain: float | None = None
    """For advice on speed: the estimated factor by which the fix makes a step faster."""

    @property
    def gains_little(self) -> bool:
        """Whether this is advice that gains under 2%, which is within any estimate's error."""
        return self.gain is not None and self.gain < 1.02


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What one check concluded about one case, on one profile and in one mode."""

    outcome: Outcome
    reason: str = ""
    """What was seen, what was allowed and at which step, or why the check did not look."""
    evidence: Evidence = "simulated"
    metrics: dict[str, float | None] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    """The cause of a failure comes first."""
    series: dict[str, Any] = field(default_factory=dict)
    """Data for charts.

    parity: `loss`, `reference_loss` and `allowed` (the band's half width), one value a step.
    scaler: `scale`, one value a step, and `skipped`, the steps whose update was skipped.
    speed: `rounds_ms`, the step's time in each round, where it was measured.
    runs: `ranges`, a list of {module, op, smallest, largest}, and the dtype's `limits`
    as {smallest, largest}.
    """

    @property
    def is_red(self) -> bool:
        return self.outcome in ("failed", "error")
