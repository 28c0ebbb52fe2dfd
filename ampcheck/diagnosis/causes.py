"""Finds the most specific cause of a difference from FP32 that the runs give evidence for.

No verdict depends on this module. If nothing explains a difference, it is still reported, at the
first place where it appears.
"""

from dataclasses import replace

from ampcheck.diagnosis.crashes import explain_crash
from ampcheck.diagnosis.locate import finding
from ampcheck.diagnosis.lost_updates import explain_lost_updates, stalled_weight
from ampcheck.diagnosis.not_finite import explain_infinity
from ampcheck.diagnosis.overflows import leak
from ampcheck.diagnosis.scale_dependence import explain_scale_dependence
from ampcheck.diagnosis.sharding import explain_sharded
from ampcheck.diagnosis.underflow import explain_underflow, harmed_by_underflow
from ampcheck.diagnosis.wording import attention_mask, explain_blame, explain_offset, near_ties
from ampcheck.hooks.sites import Site
from ampcheck.numerics import floors
from ampcheck.numerics.fp32_search import CURED, fewest_in_fp32
from ampcheck.numerics.inspecting import analysis_of, analysis_with_set_up, first_update_step
from ampcheck.numerics.invariance import scale_dependence
from ampcheck.numerics.measure import Difference
from ampcheck.numerics.shadows.blame import Analysis, Blame
from ampcheck.numerics.shadows.names import usual_name
from ampcheck.run.distances import learning_parameters, owner
from ampcheck.run.observations import Kind
from ampcheck.run.record import Run, SiteKind
from ampcheck.verdict import Finding


def explain(difference: Difference) -> Finding:
    """Returns the finding that best explains the difference, with a line and a fix."""
    measure = difference.measure
    run = measure.comparison.mixed
    if difference.near_tie:
        return replace(near_ties(run, difference.near_tie), severity="warning")
    if measure.aspect == "event":
        return _of_an_event(difference)
    if difference.blame:
        return explain_sharded(measure, difference.subject) or _worded(difference, difference.blame)
    if difference.cured_by:
        return explain_infinity(
            measure.experiment, run, difference.cured_by, difference.subject.rank
        )
    cause = _of_training(difference) if difference.changes_training else _of_a_value(difference)
    return cause or _from_set_up(difference) or _unexplained(difference)


def _worded(difference: Difference, blame: Blame) -> Finding:
    measure = difference.measure
    return explain_blame(measure.experiment.target.profile, measure.comparison.mixed, blame)


def _analysis(difference: Difference, steps: range) -> Analysis:
    measure = difference.measure
    return analysis_of(measure.experiment, measure.comparison.mixed, steps, difference.subject.rank)


def _of_an_event(difference: Difference) -> Finding:
    """Explains a caught exception, a NumPy warning, an overflow or a skipped batch."""
    measure, subject = difference.measure, difference.subject
    run = measure.comparison.mixed
    events = run.ranks[subject.rank].events
    event = next(each for each in events if (each.what, each.site) == (subject.name, subject.site))
    if event.crash:
        return explain_crash(measure.experiment, run, event.crash)
    blame = _analysis(difference, difference.shadowed_steps).first_not_finite
    if blame and not blame.in_backward:
        return _worded(difference, blame)
    if event.kind == "overflow":
        return explain_infinity(measure.experiment, run, [event.site.plain], subject.rank)
    if event.kind == "guard":
        return _unexplained(difference)
    return finding(
        run,
        "forward-overflow" if event.what == "overflow" else "not-finite",
        event.site,
        f"NumPy warns of {event.what!r} here. NumPy computes in the dtype of the tensor that it is "
        "given, and autocast does not apply to it.",
        "Call .float() on the tensor before it goes to NumPy, and before any op that rounds it to "
        "zero or one.",
    )


def _of_a_value(difference: Difference) -> Finding | None:
    """Explains a value that no update depends on: a logged value, an output or a variable."""
    measure, subject = difference.measure, difference.subject
    run = measure.comparison.mixed
    may_have_stalled = measure.kind == Kind.STATE and measure.aspect != "not finite"
    if may_have_stalled and (cause := explain_lost_updates(run, subject, measure.aspect)):
        return cause
    # A variable may have been written in any step.
    steps = range(run.steps) if measure.kind == Kind.STATE else difference.shadowed_steps
    analysis = _analysis(difference, steps)
    blame = analysis.values.get(subject.label)
    if measure.aspect == "spread" and (rounding := analysis.largest_roundings.get(subject.label)):
        return explain_offset(run, rounding)
    if measure.kind == Kind.OUTPUT:
        # An output that passed through NumPy or a Python number has lost its shadow, so use the
        # blame of the value that was read from torch.
        reads = (each for label, each in analysis.values.items() if isinstance(label, Site))
        blame = blame or analysis.decision or analysis.first_not_finite or next(reads, None)
    elif measure.aspect == "not finite":
        blame = blame or analysis.first_not_finite
        if blame and blame.in_backward and run.skipped:
            message = (
                "The scaler skips the update that overflowed, but the inf or NaN stays in "
                f"{subject}."
            )
            return leak(measure.experiment, run, message)
    return _worded(difference, blame) if blame else _by_trial(difference, analysis)


def _of_training(difference: Difference) -> Finding | None:
    """Explains a difference in the loss, a gradient, a weight, a buffer or an optimizer moment."""
    measure, subject = difference.measure, difference.subject
    experiment, run = measure.experiment, measure.comparison.mixed
    if run.uses_scaler and measure.aspect != "decay" and (found := scale_dependence(experiment)):
        return explain_scale_dependence(experiment, found)
    if cause := explain_sharded(measure, subject):
        return cause
    if measure.kind == Kind.STATE and (cause := explain_lost_updates(run, subject, measure.aspect)):
        return cause
    first = measure.comparison if measure.kind == Kind.GRADIENT else experiment.comparison
    for name in harmed_by_underflow(experiment, first, subject.name)[:1]:
        if cause := explain_underflow(experiment, first, name, "error"):
            return cause
    for steps in _telling_steps(difference):
        if cause := _from_shadows(difference, _analysis(difference, steps)):
            return cause
    if measure.kind != Kind.GRADIENT and (stalled := stalled_weight(experiment)):
        return explain_lost_updates(run, stalled, "stall")
    return _by_trial(difference, _analysis(difference, _telling_steps(difference)[0]))


def _telling_steps(difference: Difference) -> list[range]:
    """Returns the ranges of steps in which to look for the cause, most promising first.

    A stale weight cache shows only across an update, so a range includes the step before.
    """
    measure = difference.measure
    if measure.kind == Kind.GRADIENT:
        return [difference.shadowed_steps]
    shown_at = difference.step if measure.kind == Kind.LOSS else 0
    last_steps = dict.fromkeys([shown_at, first_update_step(measure.comparison.mixed) + 1])
    return [range(max(step - 1, 0), step + 1) for step in last_steps]


def _from_shadows(difference: Difference, analysis: Analysis) -> Finding | None:
    experiment, name = difference.measure.experiment, difference.subject.name
    run = difference.measure.comparison.mixed
    if analysis.stale:
        weight, site = analysis.stale
        return finding(
            run,
            "stale-weight-cache",
            site,
            f"This forward pass uses a 16-bit copy of {weight} that autocast cached before the "
            "weight changed. The cache lasts until the outermost autocast region ends.",
            "Close the autocast region before backward and the optimizer's step, or pass "
            "cache_enabled=False.",
        )
    blame = analysis.values.get(name) or analysis.gradients.get(name)
    blame = blame or analysis.loss or analysis.decision
    # The shadows make the same discrete choices and use the same attention mask as the run. So if
    # their error is small, the cause is more likely one of those two.
    if not blame or (blame.kind == "rounding" and blame.error < floors.NOISE):
        if cause := attention_mask(run):
            return cause
        blame = analysis.decision or blame
    learning = analysis.gradients.keys() & learning_parameters(experiment.comparison.reference)
    others = [analysis.gradients[each] for each in sorted(learning)]
    if blame := blame or max(others, key=others.count, default=None):
        return _worded(difference, blame)
    return near_ties(run, analysis.ranking) if analysis.ranking else None


def _by_trial(difference: Difference, analysis: Analysis) -> Finding | None:
    """Looks for a custom op at fault by rerunning it on FP32 inputs.

    Shadows cannot follow custom ops. If no custom op is at fault, the attention mask is the last
    suspect.
    """
    measure, subject = difference.measure, difference.subject
    run, blames = measure.comparison.mixed, {each.site.plain: each for each in analysis.opaque}

    def cures(lines: tuple[Site, ...]) -> bool:
        left = measure.error_in(measure.run_with(lines), subject)
        return left <= CURED * measure.errors(run)[subject]

    for line in fewest_in_fp32(lambda kept: blames, cures)[:1]:
        op = usual_name(blames[line].op)
        message = (
            f"The custom op {op} gives a wrong result on {blames[line].dtype} inputs, and the "
            "right one on float32 inputs."
        )
        fix = "Call .float() on its inputs, or compute in float32 inside it."
        return finding(run, "precision-loss", line, message, fix, op)
    return attention_mask(run)


def _from_set_up(difference: Difference) -> Finding | None:
    """Looks for the cause among the ops that ran before training, while the model was built."""
    measure = difference.measure
    run = measure.comparison.mixed
    if run.plan.infers:
        return None  # In inference, the shadows have already followed the building of the model.
    step = first_update_step(run) if difference.changes_training else difference.step
    analysis = analysis_with_set_up(measure.experiment, run, step)
    if difference.changes_training:
        return _from_shadows(difference, analysis)
    blame = analysis.values.get(difference.subject.label)
    return _worded(difference, blame) if blame else None


def _unexplained(difference: Difference) -> Finding:
    """Returns the finding for a difference whose cause was not found."""
    run = difference.measure.comparison.mixed
    if difference.measure.aspect == "not finite":
        code = "not-finite"
        message = "The inf or NaN first appears here, but ampcheck found no op that caused it."
    else:
        code = "differs-from-fp32"
        message = (
            "The difference first appears here, but no single op disagrees with FP32. The cause "
            "may be code that depends on the dtype, or arithmetic outside torch."
        )
    fix = (
        "Run parts of the model in float32 with ampcheck.keep_fp32 to narrow down the cause. If "
        "the difference is harmless, accept it with the `ignore` setting, or set loss_tolerance "
        "or gradient_tolerance."
    )
    return finding(run, code, _first_place(run, difference), message, fix)


def _first_place(run: Run, difference: Difference) -> Site:
    subject = difference.subject
    module = owner(subject.name) if subject.name in run.sizes else None
    return subject.site or replace(run.sites.get(SiteKind.FORWARD, Site()), module=module)
