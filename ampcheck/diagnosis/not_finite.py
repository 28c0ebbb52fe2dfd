"""Explains a loss, a weight or a gradient that is inf or NaN, although it is finite in FP32."""

from collections.abc import Collection
from dataclasses import replace

from ampcheck.diagnosis.locate import finding
from ampcheck.diagnosis.sharding import explain_sharded_not_finite
from ampcheck.diagnosis.wording import attention_mask, direct_step, explain_blame, explain_origin
from ampcheck.hardware.modes import FLOAT16
from ampcheck.hooks.op_names import usual_name
from ampcheck.hooks.sites import Site
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.inspecting import analysis_of_step, analysis_with_set_up, inspected
from ampcheck.numerics.shadows.blame import MASKED, Blame
from ampcheck.numerics.shadows.origins import Origins
from ampcheck.run.record import Run, SiteKind
from ampcheck.text import number
from ampcheck.verdict import Finding


def explain_not_finite(experiment: Experiment, run: Run) -> Finding:
    """Explains the inf or NaN that ended the run."""
    assert run.not_finite is not None
    if cause := explain_sharded_not_finite(experiment, run):
        return cause
    step, what = run.not_finite.step, run.not_finite.what
    if what in run.weights and (update := explain_non_finite_update(run, what)):
        return update
    analysis = analysis_of_step(experiment, run, step)
    blame = analysis.values.get(what) or analysis.gradients.get(what) or analysis.loss
    # A step that checks for a NaN loss never passes it to backward, so the loss has no blame.
    blame = blame or analysis.first_not_finite or next(iter(analysis.overflows), None)
    if blame := blame or analysis_with_set_up(experiment, run, step).loss:
        return explain_blame(experiment.target.profile, run, blame)
    if run.plan.infers:
        message = "No single op in that call disagrees with FP32."
        fix = "Run parts of the model in float32 with ampcheck.keep_fp32 to narrow down the cause."
        return attention_mask(run) or finding(run, "not-finite", None, message, fix)
    return attention_mask(run) or finding(
        run,
        "not-finite",
        run.sites.get(SiteKind.BACKWARD if what == "loss" else SiteKind.OPTIMIZER_MADE),
        "No single op in that step disagrees with FP32, so the cause may be in an earlier update.",
        "Run the `gradients` check with fewer steps, or lower the learning rate.",
    )


def explain_origins(experiment: Experiment, run: Run, step: int) -> list[Finding]:
    """Returns a finding for the first op that produced inf or NaN in that step, if any did."""
    origins = (inspected(experiment, run, Origins, range(step, step + 1)) or [])[:1]
    return [explain_origin(experiment.target.profile, run, origin) for origin in origins]


def explain_non_finite_update(run: Run, name: str) -> Finding | None:
    """Explains a weight that the optimizer's own step made inf or NaN, if that is the cause."""
    update = next((u for u in reversed(run.updates) if name in u.parameters), None)
    if update is None:
        return None
    if update.overflowed and run.uses_scaler and update.scaler is None:
        return direct_step(run, update.site)
    if update.overflowed or run.half_tensors.get(name) != "float16":
        return None
    cause = "small values round to zero in that dtype"
    if update.epsilon is not None and update.epsilon < FLOAT16.smallest / 2:
        cause = f"eps={update.epsilon:g} rounds to zero in that dtype"
    return finding(
        run,
        "epsilon-vanishes",
        run.sites.get(SiteKind.OPTIMIZER_MADE),
        f"The optimizer keeps its moments in float16, like the weights, and {cause}. So its update "
        f"of {name} is inf or NaN, although the gradient is finite.",
        "Keep FP32 weights (mode fp16 or fp16_master), or train in bf16. eps=1e-4 avoids the "
        "division by zero, but changes the optimizer.",
    )


def explain_infinity(
    experiment: Experiment, run: Run, lines: Collection[Site], rank: int = 0
) -> Finding:
    """Explains the largest overflow at these lines, which later code clamps or skips."""
    events = [event for own in (run.ranks[rank], *run.ranks) for event in own.overflows]
    event = next((each for each in events if each.site.plain in lines), events[0])
    op = usual_name(event.what)
    seen = Blame(kind="overflow", op=op, site=event.site, dtype="float16", in_backward=False)
    overflows = analysis_of_step(experiment, run, event.step, rank).overflows
    at_the_lines = (each for each in overflows if each.site.plain in lines)
    blame = max(at_the_lines, key=lambda each: each.value, default=seen)
    return explain_blame(experiment.target.profile, run, blame)


def harmless_overflows(experiment: Experiment, run: Run) -> list[Finding]:
    """Returns a warning for an overflow that does not change any compared value."""
    # The shadows distinguish an overflow from an infinity that FP32 has too, as in a mask.
    for event in run.overflows[:1]:
        for blame in analysis_of_step(experiment, run, event.step).overflows[:1]:
            cause = explain_blame(experiment.target.profile, run, blame)
            message = (
                f"{cause.message} The result is inf, although no compared value has changed so far."
            )
            return [replace(cause, code="low-headroom", severity="warning", message=message)]
    return []


def explain_uncured(experiment: Experiment, lowest: Run, step: int) -> Finding:
    """Explains a gradient that is inf or NaN at any loss scale.

    `lowest` is the run at the lowest loss scale, and `step` is the step in which the gradient is
    not finite.
    """
    run, analysis = experiment.mixed, analysis_of_step(experiment, lowest, step)
    causes = (blame for n, blame in analysis.gradients.items() if analysis.errors[n] >= MASKED)
    if blame := next(causes, analysis.first_not_finite):
        return explain_blame(experiment.target.profile, run, blame)
    message = "This backward pass gives inf or NaN, but no single op disagrees with FP32."
    fix = "Look for a division by, or a root or log of, a value that rounds to zero in 16 bits."
    site = run.sites.get(SiteKind.BACKWARD)
    return attention_mask(run) or finding(run, "not-finite", site, message, fix)


def explain_collapse(experiment: Experiment) -> Finding:
    """Explains a run whose updates were skipped no matter how low the loss scale fell."""
    run = experiment.mixed
    step = run.skipped[0].step if run.began_with_a_skip else run.skipped[-1].step
    blames = analysis_of_step(experiment, run, step).gradients.values()
    if blame := max(blames, key=lambda each: each.error + (each.kind == "overflow"), default=None):
        return explain_blame(experiment.target.profile, run, blame)
    return finding(
        run,
        "scale-collapse",
        run.skipped[0].site,
        f"The loss scale fell to {number(run.final_scale or 1.0)}, and the scaler still skipped "
        "updates.",
        "Clear the gradients after a skipped update too, and look for an op whose backward is not "
        "finite, such as sqrt or a division at zero.",
    )


def explain_low_scale(run: Run, step: int, scale: float, site: Site | None) -> Finding:
    """For a loss scale that is too low to train with, in a run that is not compared with FP32."""
    message = (
        f"At step {step}, the loss scale is {number(scale)}. At such a scale float16 flushes most "
        "gradients to zero, so the model stops learning although nothing is NaN."
    )
    fix = (
        "If the scale came from a checkpoint or from init_scale, start with a new GradScaler(). If "
        "it fell during this run, find what made the scaler skip so many updates in a row, such as "
        "gradients that are not cleared after a skip."
    )
    return finding(run, "scale-collapse", site, message, fix)
