"""Builds the verdicts that several checks have in common."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from ampcheck.diagnosis.causes import explain
from ampcheck.diagnosis.crashes import explain_crash, is_device_mismatch
from ampcheck.diagnosis.locate import finding
from ampcheck.diagnosis.not_finite import explain_not_finite, explain_uncured
from ampcheck.diagnosis.wording import explain_origin
from ampcheck.hardware.modes import FP32
from ampcheck.numerics.comparison import Deviation
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.gradients import uncured_overflows
from ampcheck.numerics.inspecting import inspected
from ampcheck.numerics.measure import Measure
from ampcheck.numerics.rule import differences
from ampcheck.numerics.shadows.names import usual_name
from ampcheck.numerics.shadows.origins import Origins
from ampcheck.run.plan import Plan
from ampcheck.run.record import Crash, Run, SiteKind
from ampcheck.run.refusals import as_possible_causes
from ampcheck.text import listed, number, percent
from ampcheck.verdict import Finding, Outcome, Verdict

WRITTEN_FOR_CUDA = "The step is written for CUDA."
WRITTEN_FOR_BF16 = "The step asks for bfloat16 and uses no enabled scaler."


class Blocked(Exception):
    """Raised when a check cannot proceed because the step raises.

    `verdict` is reported if the `runs` check does not explain the failure.
    """

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


def verdict(
    experiment: Experiment, outcome: Outcome, reason: str, *findings: Finding, **data: Any
) -> Verdict:
    """Returns a verdict that is labelled with the experiment's evidence: measured or simulated."""
    return Verdict(
        outcome=outcome, reason=reason, evidence=experiment.evidence, findings=findings, **data
    )


@contextmanager
def explaining(reason: str) -> Iterator[None]:
    """Adds what the check had found to any exception that diagnosis raises inside the block."""
    try:
        yield
    except Exception as error:
        error.add_note(f"It had found this difference, and was looking for its cause: {reason}")
        raise


@dataclass
class Judgement:
    """Turns one check's measures into verdicts: a failure for each fault, and then a pass.

    judgement = Judgement(experiment)
    yield from judgement.failures(state_measures(experiment))
    yield judgement.passed()
    """

    experiment: Experiment
    metrics: dict[str, float | None] = field(default_factory=dict)
    series: dict[str, Any] = field(default_factory=dict)
    warnings: list[Finding] = field(default_factory=list)
    _training_has_diverged: bool = False

    def failures(self, measures: Iterable[Measure]) -> Iterator[Verdict]:
        """Yields a failed verdict for each fault that the measures find, and collects warnings.

        The caller reads past a failure only if the user has accepted it, so that fault is still in
        the run. If it changes the training, later differences are to be expected. Those that have
        no cause of their own are then only warnings.
        """
        for measure in measures:
            for difference in differences(measure):
                with explaining(difference.reason):
                    cause = explain(difference)
                if self._training_has_diverged and cause.code == "differs-from-fp32":
                    message = f"{difference.reason} The fault that you accepted may be the cause."
                    cause = replace(cause, severity="warning", message=message)
                if cause.severity == "error":
                    yield self._verdict("failed", difference.reason, [cause])
                    self._training_has_diverged |= difference.changes_training
                else:
                    self.warnings.append(cause)

    def passed(self, *warnings: Finding) -> Verdict:
        """Returns the passing verdict, with one warning for each code and place."""
        by_place = {
            (each.code, each.line, each.module): each for each in (*self.warnings, *warnings)
        }
        return self._verdict("passed", "", by_place.values())

    def _verdict(self, outcome: Outcome, reason: str, findings: Iterable[Finding]) -> Verdict:
        data: dict[str, Any] = {"metrics": self.metrics, "series": self.series}
        return verdict(self.experiment, outcome, reason, *findings, **data)


def inconclusive(measure: Measure, part: Deviation, what: str, widest: float) -> list[Finding]:
    """Returns a warning if the controls made the limit so wide that a fault would pass too."""
    if measure.tolerance is not None or part.allowed < widest:
        return []
    message = (
        f"This model magnifies any rounding: {what} differs from FP32's by {percent(part.seen)}, "
        f"and the limit had to be {percent(part.allowed)} because FP32 runs with slightly "
        "perturbed weights differ widely too. A fault could go unnoticed."
    )
    fix = (
        "Check the model with trained weights, a larger batch or a lower learning rate, which "
        "make it less sensitive. Or set loss_tolerance or gradient_tolerance to a limit that you "
        "trust."
    )
    run = measure.comparison.mixed
    site = run.sites.get(SiteKind.MODEL_MADE)
    return [finding(run, "inconclusive", site, message, fix)]


def uncured_failures(experiment: Experiment, **data: Any) -> Iterator[Verdict]:
    """Yields a failure if a gradient is inf or NaN at every loss scale, even in just one step."""
    lowest, steps = uncured_overflows(experiment)
    if steps:
        which = f"step{'s' * (len(steps) > 1)} {listed(list(map(str, steps)), 8)}"
        reason = (
            f"In {which}, a gradient is not finite at any loss scale, although it is finite in "
            "FP32."
        )
        with explaining(reason):
            cause = explain_uncured(experiment, lowest, steps[0])
        yield verdict(experiment, "failed", reason, cause, **data)


def without_training(experiment: Experiment) -> str | None:
    """Returns the reason to skip a training check if the case only runs inference."""
    return (
        None
        if experiment.trains
        else ("The case only computes outputs, so there is no training to check.")
    )


def when(crash: Crash) -> str:
    return "before the first step" if crash.step is None else f"at step {crash.step}"


def in_fp32(experiment: Experiment, run: Run) -> Run:
    """Returns an FP32 run of the same steps, up to the one at which `run` ended."""
    steps = run.steps + (run.crash is not None)
    plan = Plan(mode=FP32, steps=steps, infers=run.plan.infers, extreme=run.plan.extreme)
    plan = replace(plan, goes_on_after=run.plan.goes_on_after, resumes=run.plan.resumes)
    return experiment.run(plan, "FP32 reference", run)


def after_resuming(verdicts: Iterable[Verdict]) -> Iterator[Verdict]:
    """The failures among a resumed run's verdicts, each saying which run it is about."""
    for each in verdicts:
        if each.is_red:
            yield replace(
                each, reason=f"When the script resumes from its checkpoint: {each.reason}"
            )


def broken(experiment: Experiment, run: Run) -> Verdict:
    """Returns the verdict for a run that raised, or has a non-finite loss, weight or output."""
    crash = run.crash
    if crash and crash.is_bad_input:
        return verdict(experiment, "error", crash.message)
    # A device mismatch is real even if FP32 has it too, so the FP32 run cannot excuse it.
    if not (crash and (is_device_mismatch(crash) or crash.is_hang)):
        reference = in_fp32(experiment, run)
        if reference.is_broken and not (reference.crash and is_device_mismatch(reference.crash)):
            return broken_in_fp32(experiment, reference)
    if crash:
        reason = f"The step raises {when(crash)}: {crash.headline}"
        with explaining(reason):
            return verdict(experiment, "failed", reason, explain_crash(experiment, run, crash))
    assert run.not_finite is not None
    step, what, value = run.not_finite.step, run.not_finite.what, run.not_finite.value
    moment = "at" if run.plan.infers else "after"
    state = "NaN" if value != value else "infinite"
    expected = "".join(number(loss) for loss in in_fp32(experiment, run).losses[step : step + 1])
    reason = (
        f"The loss is {state} at step {step} (FP32 gives {expected})."
        if what == "loss"
        else f"{what} is {state} {moment} step {step}, but finite in FP32."
    )
    with explaining(reason):
        return verdict(experiment, "failed", reason, explain_not_finite(experiment, run))


def broken_in_fp32(experiment: Experiment, reference: Run) -> Verdict:
    """Returns the error for a case that also fails in FP32.

    That is not an AMP fault, and it leaves no reference to compare with.
    """
    crash, not_finite = reference.crash, reference.not_finite
    if crash is None:
        assert not_finite is not None
        what = "the loss" if not_finite.what == "loss" else not_finite.what
        reason = f"In plain FP32 too, {what} is {not_finite.value} at step {not_finite.step}."
        causes = _origins(experiment, reference, not_finite.step)
        return verdict(experiment, "error", f"{reason} That is not an AMP fault.", *causes)
    if crash.is_bad_input:
        return verdict(experiment, "error", crash.message)
    if crash.is_out_of_memory:
        reason = (
            "The FP32 reference ran out of memory. Check the numerics on a small Case of the same "
            "code, and set this one's `checks` to memory, speed and tensor_cores."
        )
        return verdict(experiment, "error", reason)
    place = f" ({crash.site})" if crash.site.file else ""
    op = f", in {usual_name(crash.op)}" if crash.op else ""
    if refusals := reference.coverage.refusals:
        reason = f"The script raises {when(crash)}{op}{place}: {crash.headline}"
        return verdict(experiment, "error", f"{reason}\n{as_possible_causes(refusals)}")
    lead = "The case fails in plain FP32 too"
    if not experiment.mixed.is_broken:
        lead = (
            "ampcheck could not make its FP32 reference. The code runs in this mode, but with "
            "every 16-bit cast replaced by float32 it raises"
        )
    reason = f"{lead}, {when(crash)}{op}{place}: {crash.headline}"
    # The user's own check for NaN may have raised it, so look for where a NaN came from.
    causes = [] if crash.step is None or crash.op else _origins(experiment, reference, crash.step)
    return verdict(experiment, "error", f"{reason}\n{crash.traceback}".rstrip(), *causes)


def _origins(experiment: Experiment, run: Run, step: int) -> list[Finding]:
    """Returns a finding for the first op that produced inf or NaN in that step, if any did."""
    origins = (inspected(experiment, run, Origins, range(step, step + 1)) or [])[:1]
    return [explain_origin(experiment.target.profile, run, origin) for origin in origins]
