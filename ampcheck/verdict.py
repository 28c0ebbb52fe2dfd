"""The result of a check. It is plain data, so that reports and xdist can serialise it."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

Outcome = Literal["passed", "failed", "skipped", "xfailed", "error"]
Evidence = Literal["measured", "simulated", "estimated"]
Severity = Literal["error", "warning", "info"]
ACCEPTED = "Accepted:"
"""Comes before the user's reason, in the message of a finding that they have accepted."""


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that is wrong or worth knowing: what it is, where, and what to do about it."""

    code: str
    """A stable identifier, such as "forward-overflow". docs/findings.md describes each one."""
    message: str
    fix: str
    severity: Severity = "error"
    file: str | None = None
    line: int | None = None
    """With `file`, the line of the user's own code that is at fault."""
    module: str | None = None
    op: str | None = None
    library_file: str | None = None
    library_line: int | None = None
    """With `library_file`, the line at fault if it is inside a library.

    `file` and `line` are then the user's line that called the library.
    """
    tried: bool = False
    """Whether the case was rerun with the fix applied. If so, `fix` includes the result."""
    gain: float | None = None
    """The estimated factor by which the fix speeds up a step. Only advice on speed has one."""
    accepted: bool = False
    """Whether the `ignore` setting has turned it into a note."""
    new: bool = False
    """Whether it is an error only because the baseline did not have it."""

    def accept(self, reason: str) -> "Finding":
        """Returns the finding as a note that ends in the user's reason for accepting it."""
        message = f"{self.message} {ACCEPTED} {reason}"
        return replace(self, severity="info", message=message, accepted=True)

    @property
    def gains_little(self) -> bool:
        """Whether this is advice with a speed-up under 2%, which is within any estimate's error."""
        return self.gain is not None and self.gain < 1.02


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What one check concluded about one case, on one profile and in one mode."""

    outcome: Outcome
    reason: str = ""
    """What was seen, what was allowed and at which step, or why the check was skipped."""
    evidence: Evidence = "simulated"
    metrics: dict[str, float | None] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    """The findings. If the check failed, the first one is the cause."""
    series: dict[str, Any] = field(default_factory=dict)
    """Data for charts.

    parity: `loss`, `reference_loss` and `allowed` (the band's half width), one value a step.
    equivalence: `loss` and `reference_loss` in FP32, and `against`, the other revision's name.
    scaler: `scale`, one value a step, and `skipped`, the steps whose update was skipped.
    speed: `rounds_ms`, the step's time in each round, where it was measured.
    runs: `ranges`, a list of {module, op, smallest, largest}, and the dtype's `limits`
    as {smallest, largest}.
    A numeric check that passed: `covered`, the phrases of report/covered.py by their key.
    """
    is_new_case: bool = False
    """Whether the check was skipped because the other revision lacks the case."""

    @property
    def is_red(self) -> bool:
        """Whether the check failed or met an error."""
        return self.outcome in ("failed", "error")
