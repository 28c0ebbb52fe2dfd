"""Verdicts that several checks give alike."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from ampcheck.compare.experiment import Experiment
from ampcheck.diagnosis.crashes import explain_crash, is_device_mismatch
from ampcheck.diagnosis.findings import number
from ampcheck.diagnosis.hidden import Fault
from ampcheck.diagnosis.inspectors.names import usual_name
from ampcheck.diagnosis.inspectors.origins import Origins
from ampcheck.diagnosis.numerics import explain_not_finite
from ampcheck.diagnosis.wording import explain_origin
from ampcheck.errors import full_temporary_folder
from ampcheck.hardware.modes import FP32
from ampcheck.records.plan import Plan
from ampcheck.records.run import Crash, Run
from ampcheck.verdict import Finding, Outcome, Verdict

WRITTEN_FOR_CUDA = "The step is written for CUDA."
WRITTEN_FOR_BF16 = "The step asks for bfloat16 and uses no enabled scaler."


class Blocked(Exception):
    """The step raises, so a check cannot look. `verdict` stands where `runs` cannot say why."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


def verdict(
    experiment: Experiment, outcome: Outcome, reason: str, *findings: Finding, **data: Any
) -> Verdict:
    return Verdict(
        outcome=outcome, reason=reason, evidence=experiment.evidence, findings=findings, **data
    )


def failures(experiment: Experiment, faults: Iterable[Fault], **data: Any) -> Iterator[Verdict]:
    for reason, cause in faults:
        yield verdict(experiment, "failed", reason, cause, **data)


def without_training(experiment: Experiment) -> str | None:
    return None if experiment.trains else "The case only computes outputs: nothing trains."


def when(crash: Crash) -> str:
    return "before the first step" if crash.step is None else f"at step {crash.step}"


def in_fp32(experiment: Experiment, run: Run) -> Run:
    """As far as the run came."""
    steps = run.steps + (run.crash is not None)
    return experiment.run(
        Plan(mode=FP32, steps=steps, infers=run.plan.infers, extreme=run.plan.extreme),
        "FP32 reference",
        run,
    )


def broken(experiment: Experiment, run: Run) -> Verdict:
    """The verdict on a run that raised, or whose loss, weights or outputs are not finite."""
    crash = run.crash
    if crash and crash.unsimulated:
        reason = (
            f"The virtual GPU cannot simulate {crash.unsimulated} ({crash.site}). Check this case "
            "on a real GPU, or switch that feature off."
        )
        return verdict(experiment, "error", reason)
    if crash and (excuse := _not_the_models_fault(crash)):
        return verdict(experiment, "error", excuse)
    # Tensors on the wrong device are no fault on a CPU, so FP32 cannot excuse them.
    if not (crash and (is_device_mismatch(crash) or crash.is_hang)):
        reference = in_fp32(experiment, run)
        if reference.is_broken and not (reference.crash and is_device_mismatch(reference.crash)):
            return broken_in_fp32(experiment, reference)
    if crash:
        reason = f"The step raises {when(crash)}: {crash.headline}"
        return verdict(experiment, "failed", reason, explain_crash(experiment, run))
    assert run.not_finite is not None
    step, what, value = run.not_finite.step, run.not_finite.what, run.not_finite.value
    moment = "at" if run.plan.infers else "after"
    state = "NaN" if value != value else "infinite"
    expected = "".join(number(loss) for loss in in_fp32(experiment, run).losses[step : step + 1])
    reason = (
        f"The loss is {state} at step {step} (FP32 gives {expected})."
        if what == "loss"
        else f"{what} is {state} {moment} step {step}, and finite in FP32."
    )
    return verdict(experiment, "failed", reason, explain_not_finite(experiment, run))


def _not_the_models_fault(crash: Crash) -> str | None:
    if crash.is_bad_input:
        return crash.message
    if crash.is_ours:
        return (
            "ampcheck itself raised while it watched this case. That is its own fault, and not "
            f"yours: {crash.headline}\n{crash.traceback}"
        )
    return full_temporary_folder(crash.headline)


def broken_in_fp32(experiment: Experiment, reference: Run) -> Verdict:
    """What goes wrong without AMP is no AMP fault, and leaves nothing to compare with."""
    crash, spoilt = reference.crash, reference.not_finite
    if crash is None:
        assert spoilt is not None
        what = "the loss" if spoilt.what == "loss" else spoilt.what
        reason = f"In plain FP32 too, {what} is {spoilt.value} at step {spoilt.step}."
        causes = _origins(experiment, reference, spoilt.step)
        return verdict(experiment, "error", f"{reason} That is not an AMP fault.", *causes)
    if excuse := _not_the_models_fault(crash):
        return verdict(experiment, "error", excuse)
    if crash.is_out_of_memory:
        reason = (
            "The FP32 reference ran out of memory. Check the numerics on a small Case of the same "
            "code, and set this one's `checks` to memory, speed and tensor_cores."
        )
        return verdict(experiment, "error", reason)
    place = f" ({crash.site})" if crash.site.file else ""
    op = f", in {usual_name(crash.op)}" if crash.op else ""
    reason = f"The case fails in plain FP32 too, {when(crash)}{op}{place}: {crash.headline}"
    # A guard may have raised it on seeing a NaN.
    causes = [] if crash.step is None or crash.op else _origins(experiment, reference, crash.step)
    return verdict(experiment, "error", f"{reason}\n{crash.traceback}".rstrip(), *causes)


def _origins(experiment: Experiment, run: Run, step: int) -> list[Finding]:
    """The op that first made a value of that step not finite, if one did."""
    plan = replace(run.plan, steps=step + 1, snapshot_after=None)
    looked = experiment.run(replace(plan, inspection=Origins.from_step(step)), "diagnosis")
    origins = (looked.inspection or [])[:1]
    return [explain_origin(experiment.target.profile, run, origin) for origin in origins]
