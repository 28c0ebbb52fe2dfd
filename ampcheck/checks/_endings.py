"""The verdicts on a run that raises or is not finite, which any check can meet."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from ampcheck.checks._judging import Judgement, failure, verdict
from ampcheck.diagnosis.crashes import explain_crash
from ampcheck.diagnosis.not_finite import explain_not_finite, explain_origins, explain_uncured
from ampcheck.errors import NotTheCasesFault
from ampcheck.hardware.modes import FP32
from ampcheck.hooks.op_names import usual_name
from ampcheck.judge.compare import compare, judge
from ampcheck.judge.failures import (
    ending_rows,
    event_rows,
    may_have_events,
    moment_of,
    unusual_events,
)
from ampcheck.judge.table import Runs
from ampcheck.numerics.comparison import Comparison
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.question import Question
from ampcheck.numerics.uncured import uncured_overflows
from ampcheck.run.plan import Plan
from ampcheck.run.record import Run
from ampcheck.run.refusals import as_possible_causes
from ampcheck.text import listed
from ampcheck.verdict import Verdict

WRITTEN_FOR_CUDA = "The step is written for CUDA."
WRITTEN_FOR_BF16 = "The step asks for bfloat16 and uses no enabled scaler."
_ASKS_FOR_GPUS = re.compile("You requested gpu|invalid device ordinal").search


class Blocked(Exception):
    """Raised when a check cannot proceed because the step raises.

    `verdict` is reported if the `runs` check does not explain the failure.
    """

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


def uncured_failures(experiment: Experiment, **data: Any) -> Iterator[Verdict]:
    """Yields a failure if a gradient is inf or NaN at every loss scale, even in just one step."""
    lowest, steps = uncured_overflows(experiment)
    if steps:
        which = f"step{'s' * (len(steps) > 1)} {listed(list(map(str, steps)), 8)}"
        reason = (
            f"In {which}, a gradient is not finite at any loss scale, although it is finite in "
            "FP32."
        )
        yield failure(
            experiment, reason, lambda: explain_uncured(experiment, lowest, steps[0]), **data
        )


def event_failures(judgement: Judgement, comparison: Comparison) -> Iterator[Verdict]:
    """Yields what goes wrong without ending the run. The reference runs only if there is any."""
    experiment, mixed = judgement.experiment, comparison.mixed
    if not may_have_events(mixed):
        return
    if comparison.reference.is_broken:
        judgement.leave_out("caught errors and logged values that are not finite", "FP32 fails")
        return
    for own, expected in zip(mixed.ranks, comparison.reference.ranks, strict=True):
        for event in unusual_events(own, expected):
            if event.crash and event.crash.excuse:
                raise NotTheCasesFault(event.crash.excuse)
    yield from judgement.failures(Question(experiment, comparison, event_rows))


def without_training(experiment: Experiment) -> str | None:
    """Returns the reason to skip a training check if the case only runs inference."""
    return (
        None
        if experiment.trains
        else ("The case only computes outputs, so there is no training to check.")
    )


def without_values(experiment: Experiment) -> str | None:
    """Returns the reason to skip a check that compares values, if the model has none."""
    if experiment.executor.is_on_meta():
        return "The model is built on the meta device, so it has no values to compare."
    return None


def in_fp32(experiment: Experiment, run: Run) -> Run:
    """Returns an FP32 run of the same steps, up to the one at which `run` ended."""
    steps = run.steps + (run.crash is not None)
    plan = Plan(mode=FP32, steps=steps, infers=run.plan.infers, extreme=run.plan.extreme)
    plan = replace(plan, goes_on_after=run.plan.goes_on_after, resumes=run.plan.resumes)
    plan = replace(plan, weights=run.plan.weights)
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
    # No FP32 run could excuse these, and one that hangs would take as long again.
    is_certain = crash and (crash.is_device_mismatch or crash.is_hang)
    reference = Run(plan=run.plan) if is_certain else in_fp32(experiment, run)
    ruling = judge(compare(Runs(mixed=run, reference=reference), ending_rows))
    if not ruling.faults:
        return broken_in_fp32(experiment, reference)
    reason = ruling.faults[0].reason
    if crash:
        return failure(experiment, reason, lambda: explain_crash(experiment, run, crash))
    return failure(experiment, reason, lambda: explain_not_finite(experiment, run))


def broken_in_fp32(experiment: Experiment, reference: Run) -> Verdict:
    """Returns the error for a case that also fails in FP32.

    That is not an AMP fault, and it leaves no reference to compare with.
    """
    crash, not_finite = reference.crash, reference.not_finite
    if crash is None:
        assert not_finite is not None
        what = "the loss" if not_finite.what == "loss" else not_finite.what
        step = "" if reference.is_call else f" at step {not_finite.step}"
        reason = f"In plain FP32 too, {what} is {not_finite.value}{step}."
        causes = explain_origins(experiment, reference, not_finite.step)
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
        reason = f"The script raises {moment_of(crash)}{op}{place}: {crash.headline}"
        return verdict(experiment, "error", f"{reason}\n{as_possible_causes(refusals)}")
    _require_own_crash(experiment, reference)
    lead = f"{'It' if reference.is_call else 'The case'} fails in plain FP32 too"
    if not experiment.mixed.is_broken:
        lead = (
            "ampcheck could not make its FP32 reference. The code runs in this mode, but with "
            "every 16-bit cast replaced by float32 it raises"
        )
    moment = "" if reference.is_call else f", {moment_of(crash)}"
    reason = f"{lead}{moment}{op}{place}: {crash.headline}"
    if not (reference.is_call or experiment.target.profile.real) and _ASKS_FOR_GPUS(crash.message):
        reason += (
            f"\nThe setting `gpus` is {experiment.settings.gpus}. Raise it for more virtual GPUs."
        )
    # The user's own check for NaN may have raised it, so look for where a NaN came from.
    causes = (
        [] if crash.step is None or crash.op else explain_origins(experiment, reference, crash.step)
    )
    return verdict(experiment, "error", f"{reason}\n{crash.traceback}".rstrip(), *causes)


def _require_own_crash(experiment: Experiment, reference: Run) -> None:
    """Raises `NotTheCasesFault` if the code gets past its exception when nothing watches it."""
    crash = reference.crash
    assert crash is not None
    plan = replace(reference.plan, is_watched=False, snapshot_after=None)
    # These plans need the watcher to carry them out.
    if plan.overflows or plan.weights or plan.resumes or plan.draws or crash.is_hang:
        return
    plan = replace(plan, steps=max(plan.steps, (crash.step or 0) + 1))
    if experiment.run(plan, "FP32 with nothing watched").crash is None:
        raise NotTheCasesFault(
            "The code runs in plain FP32, but not while ampcheck watches it. This is a limit of "
            f"ampcheck, and no fault in your code: {crash.headline}\n{crash.traceback}".rstrip()
        )
