"""Applies the `ignore` setting, so that a fault that is accepted hides no other."""

from dataclasses import dataclass, replace

from ampcheck.checks import Check
from ampcheck.diagnosis.repair import keeping, overflowing_modules, without
from ampcheck.numerics.experiment import Experiment
from ampcheck.run.plan import Submodule
from ampcheck.verdict import Finding, Verdict


@dataclass(frozen=True)
class Judged:
    """A check's verdict, and how far the check came."""

    verdict: Verdict
    experiment: Experiment
    """In it, the modules and lines whose faults were accepted stay in FP32."""
    is_complete: bool
    """False where a fault, accepted or not, kept the check from its end."""

    @property
    def beyond(self) -> Experiment | None:
        """What a check that needs this one goes on with, if it can."""
        return self.experiment if self.is_complete and self.verdict.outcome == "passed" else None


def judge(check: Check, experiment: Experiment) -> Judged:
    """Reads the check's verdicts up to the first that the user has not accepted.

    One fault often masks the next: after a NaN everything is NaN. So the check starts again with
    the accepted module or line in FP32, where that is possible.
    """
    accepted: list[Verdict] = []
    verdicts = iter(check.verdicts(experiment))
    while (verdict := next(verdicts, None)) is not None:
        marked = _marked(verdict, experiment)
        if verdict.outcome != "failed" or marked.outcome == "failed":
            return Judged(_joined(marked, accepted), experiment, verdict.outcome != "failed")
        accepted.append(marked)
        if check.is_numeric and (beyond := _without(verdict.findings[0], experiment)):
            experiment, verdicts = beyond, iter(check.verdicts(beyond))
    return Judged(_joined(accepted[0], accepted), experiment, is_complete=False)


def _without(cause: Finding, experiment: Experiment) -> Experiment | None:
    """The experiment with the place at fault in FP32. None where that would show nothing new."""
    if (beyond := without(experiment, cause)) is experiment:
        return None
    if isinstance(beyond.in_fp32[-1], Submodule):  # Each further one would cost another round.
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
    """With the accepted findings as notes. A failure that has no other passes."""
    findings, reasons = [], []
    for finding in verdict.findings:
        if reason := _reason(finding, experiment):
            message = f"{finding.message} Accepted: {reason}"
            finding = replace(finding, severity="info", message=message)
            reasons.append(reason)
        findings.append(finding)
    if not reasons:
        return verdict
    findings.sort(key=lambda finding: finding.severity != "error")
    marked = replace(verdict, findings=tuple(findings))
    if verdict.outcome == "failed" and findings[0].severity != "error":
        return replace(marked, outcome="passed", reason=f"{verdict.reason} Accepted: {reasons[0]}")
    return marked


def _joined(last: Verdict, accepted: list[Verdict]) -> Verdict:
    """The last verdict, with each finding that was accepted on the way to it."""
    if not accepted:
        return last
    findings: dict[object, Finding] = {}
    for verdict in (last, *accepted) if last.is_red else (*accepted, last):
        for finding in verdict.findings:
            findings.setdefault((finding.code, finding.file, finding.line, finding.module), finding)
    if last.outcome == "passed":  # The figures to show are those of the code as it is.
        first = accepted[0]
        metrics, series = last.metrics | first.metrics, first.series or last.series
        last = replace(first, metrics=metrics, series=series)
    return replace(last, findings=tuple(findings.values()))
