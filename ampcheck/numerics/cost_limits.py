"""Makes sure that each limit that the user set is either enforced or reported as unchecked."""

from dataclasses import replace

from ampcheck.cases.settings import Settings
from ampcheck.hardware.modes import FP32
from ampcheck.hardware.target import Target
from ampcheck.verdict import Finding, Verdict

_LIMITS = {
    "memory": ("max_memory_mib", "max_memory_ratio"),
    "speed": ("min_speedup",),
    "tensor_cores": ("min_tensor_core_share",),
}


def without_a_figure(check: str, settings: Settings, verdict: Verdict) -> Verdict:
    """Turns a skip into an error if the user set a limit that has no figure to be checked against.

    This is for a check that applies, but could neither measure nor estimate. Without the error, a
    CI gate on that limit would pass whatever the step costs.
    """
    limits = _limits_set(check, settings)
    if not limits or verdict.outcome != "skipped":
        return verdict
    reason = f"You set {limits}, which cannot be checked. {verdict.reason}"
    return replace(verdict, outcome="error", reason=reason)


def with_unchecked_limits(
    check: str, settings: Settings, target: Target, verdict: Verdict
) -> Verdict:
    """Adds a warning if a limit was not enforced, as on a GPU where no speed-up is expected."""
    limits = _limits_set(check, settings)
    expects_no_gain = check == "speed" and target.mode == FP32 and verdict.outcome == "passed"
    if not limits or not (verdict.outcome in ("skipped", "xfailed") or expects_no_gain):
        return verdict
    why = (
        ("The mode fp32 is not expected to give a speed-up.")
        if expects_no_gain
        else verdict.reason.partition("\n")[0]
    )
    finding = Finding(
        code="limit-not-checked",
        severity="warning",
        message=f"You set {limits}, which was not enforced here. {why}",
        fix="Check a profile and a mode to which the limit applies, or ignore limit-not-checked.",
    )
    if reason := settings.ignored(finding, target):
        finding = finding.accept(reason)
    return replace(verdict, findings=(*verdict.findings, finding))


def _limits_set(check: str, settings: Settings) -> str:
    return " and ".join(name for name in _LIMITS.get(check, ()) if settings.is_set(name))
