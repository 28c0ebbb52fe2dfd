"""Applies the `ignore` setting in such a way that an accepted fault cannot hide another."""

from dataclasses import dataclass, replace

from ampcheck.checks import Check
from ampcheck.diagnosis.repair import keeping, overflowing_modules, without
from ampcheck.numerics.experiment import Experiment
from ampcheck.run.plan import Submodule
from ampcheck.verdict import ACCEPTED, Finding, Verdict


@dataclass(frozen=True)
class Judged:
    """A check's verdict, and how far the check got."""

    verdict: Verdict
    experiment: Experiment
    """The experiment, with the modules and lines of the accepted faults kept in FP32."""
    is_complete: bool
    """Whether the check compared everything, and found no fault that was not accepted."""

    @property
    def experiment_for_dependents(self) -> Experiment | None:
        """The experiment that dependent checks continue with, or None if they cannot run."""
        return self.experiment if self.is_complete else None


def judge(check: Check, experiment: Experiment) -> Judged:
    """Runs a check up to the first fault that the user has not accepted.

    One fault often masks the next: after a NaN, everything is NaN. So after each accepted fault the
    check starts again, if possible, with that module or line in FP32.
    """
    accepted: list[Verdict] = []
    verdicts = iter(check.verdicts(experiment))
    while (verdict := next(verdicts, None)) is not None:
        marked = _marked(verdict, experiment)
        if verdict.outcome != "failed" or marked.outcome == "failed":
            return Judged(_joined(marked, accepted), experiment, verdict.outcome == "passed")
        accepted.append(marked)
        if check.has_fixes and (beyond := _with_fault_in_fp32(verdict.findings[0], experiment)):
            experiment, verdicts = beyond, iter(check.verdicts(beyond))
    return Judged(_joined(accepted[0], accepted), experiment, is_complete=False)


def _with_fault_in_fp32(cause: Finding, experiment: Experiment) -> Experiment | None:
    """Returns the experiment with the faulty place in FP32, or None if that shows nothing new."""
    if (beyond := without(experiment, cause)) is experiment:
        return None
    # Add the other accepted overflows now, since each would cost one more restart.
    if isinstance(beyond.in_fp32[-1], Submodule):
        alike = overflowing_modules(experiment, cause)
        beyond = keeping(
            beyond, [m for m in alike if _reason(replace(cause, module=m.name), beyond)]
        )
    if beyond.mixed.is_broken:
        return beyond if experiment.mixed.is_broken else None
    return beyond if beyond.mixed.dtypes else None


def _reason(finding: Finding, experiment: Experiment) -> str | None:
    return experiment.settings.ignored(finding, experiment.target)


def _marked(verdict: Verdict, experiment: Experiment) -> Verdict:
    """Turns the accepted findings into notes. A failure with no other error becomes a pass."""
    findings, reasons = [], []
    for finding in verdict.findings:
        if reason := _reason(finding, experiment):
            finding = finding.accept(reason)
            reasons.append(reason)
        findings.append(finding)
    if not reasons:
        return verdict
    findings.sort(key=lambda finding: finding.severity != "error")
    marked = replace(verdict, findings=tuple(findings))
    if verdict.outcome == "failed" and findings[0].severity != "error":
        return replace(marked, outcome="passed", reason=f"{verdict.reason} {ACCEPTED} {reasons[0]}")
    return marked


def _joined(last: Verdict, accepted: list[Verdict]) -> Verdict:
    """Returns the last verdict, together with the findings that were accepted before it."""
    if not accepted:
        return last
    findings: dict[object, Finding] = {}
    for verdict in (last, *accepted) if last.is_red else (*accepted, last):
        for finding in verdict.findings:
            findings.setdefault((finding.code, finding.file, finding.line, finding.module), finding)
    # Report the figures of the user's code as it is, not those of the FP32 rerun.
    if last.outcome == "passed":
        first = accepted[0]
        metrics, series = last.metrics | first.metrics, first.series or last.series
        last = replace(first, metrics=metrics, series=series)
    return replace(last, findings=tuple(findings.values()))
