"""Finds the most specific cause of a difference from FP32 that the runs give evidence for.

No verdict depends on this module. If nothing explains a difference, it is still reported, at the
first place where it appears.
"""

from dataclasses import replace

from ampcheck.diagnosis.crashes import explain_crash
from ampcheck.diagnosis.locate import finding
from ampcheck.diagnosis.lost_updates import (
    explain_accumulation,
    explain_lost_updates,
    stalled_weight,
)
from ampcheck.diagnosis.not_finite import explain_infinity
from ampcheck.diagnosis.overflows import leak
from ampcheck.diagnosis.scale_dependence import explain_scale_dependence
from ampcheck.diagnosis.sharding import explain_sharded
from ampcheck.diagnosis.underflow import explain_underflow, harmed_by_underflow
from ampcheck.diagnosis.wording import attention_mask, explain_blame, explain_offset
from ampcheck.hooks.op_names import usual_name
from ampcheck.hooks.sites import Site
from ampcheck.judge import floors
from ampcheck.judge.table import Subject, Test
from ampcheck.numerics.fp32_search import HALVED, fewest_in_fp32
from ampcheck.numerics.inspecting import (
    analysis_of,
    analysis_with_set_up,
    first_update_step,
    steps_behind,
)
from ampcheck.numerics.invariance import scale_dependence
from ampcheck.numerics.question import Difference
from ampcheck.numerics.shadows.blame import Analysis, Blame
from ampcheck.numerics.trials import likeliest_blame
from ampcheck.run.distances import learning_parameters, loss_drifts, owner
from ampcheck.run.observations import Kind
from ampcheck.run.plan import BEFORE_TRAINING
from ampcheck.run.record import SiteKind
from ampcheck.verdict import Finding

_STATE = (Kind.STATE, Kind.VARIABLE, Kind.DECAY)


def explain(difference: Difference) -> Finding:
    """Returns the finding that best explains the difference, with a line and a fix."""
    row = difference.row
    if row.kind is Kind.READ and row.test is Test.EVENT:
        return _of_an_event(difference)
    if row.cured_by and (cause := _of_cured_lines(difference)):
        return cause
    cause = _of_training(difference) if row.changes_training else _of_a_value(difference)
    return cause or _of_a_clamped_overflow(difference) or _unexplained(difference)


def _of_a_clamped_overflow(difference: Difference) -> Finding | None:
    """The shadows are clamped at the same limit, so only a trial shows that this is the cause."""
    if (trial := difference.question.trials.without_overflows(difference.row)) is None:
        return None
    lines, rank = trial.plan.lines_in_fp32, difference.row.subject.rank
    return explain_infinity(difference.experiment, difference.run, lines, rank)


def _worded(difference: Difference, blame: Blame) -> Finding:
    return explain_blame(difference.experiment.target.profile, difference.run, blame)


def _analysis(difference: Difference, steps: range) -> Analysis:
    """Shadows the steps. A table may have been rounded before them, so its set-up is included."""
    run = difference.run
    # In inference, the shadows follow the building of the model anyway.
    has_set_up = SiteKind.CAST_TO_16_BITS in run.sites and not run.plan.infers
    if has_set_up and difference.row.kind in (Kind.CONSTANT, Kind.SCORES):
        steps = range(BEFORE_TRAINING, steps.stop)
    return analysis_of(difference.experiment, run, steps, difference.row.subject.rank)


def _of_cured_lines(difference: Difference) -> Finding | None:
    """Explains an error that a trial has already removed, by an op on one of its lines."""
    row, run, lines = difference.row, difference.run, difference.row.cured_by
    if any(event.site.plain in lines for rank in run.ranks for event in rank.overflows):
        return explain_infinity(difference.experiment, run, lines, row.subject.rank)
    if cause := explain_sharded(difference):
        return cause
    without_others = difference.question.run_with(row, lines[1:]) if lines[1:] else run
    for each in run, without_others:
        analysis = analysis_of(difference.experiment, each, steps_behind(row), row.subject.rank)
        if (blame := likeliest_blame(analysis, row)) and blame.site.plain in lines:
            return _worded(difference, blame)
    return None


def _of_an_event(difference: Difference) -> Finding:
    """Explains a caught exception, a NumPy warning, an overflow or a skipped batch."""
    experiment, run, subject = difference.experiment, difference.run, difference.row.subject
    events = run.ranks[subject.rank].events
    event = next(each for each in events if (each.what, each.site) == (subject.name, subject.site))
    if event.crash:
        return explain_crash(experiment, run, event.crash)
    blame = _analysis(difference, steps_behind(difference.row)).first_not_finite
    if blame and not blame.in_backward:
        return _worded(difference, blame)
    if event.kind == "overflow":
        return explain_infinity(experiment, run, [event.site.plain], subject.rank)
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


def _of_lost_updates(difference: Difference) -> Finding | None:
    row = difference.row
    if row.kind not in _STATE or row.test is Test.NON_FINITE:
        return None
    is_decay = row.kind is Kind.DECAY or row.test is Test.EVENT
    return explain_lost_updates(difference.run, row.subject, is_decay)


def _of_a_value(difference: Difference) -> Finding | None:
    """Explains a value by itself: a logged value, an output, a variable or a constant."""
    row, run, label = difference.row, difference.run, difference.row.subject.label
    if cause := _of_lost_updates(difference):
        return cause
    # A variable may have been written in any step.
    analysis = _analysis(difference, range(run.steps) if row.kind in _STATE else steps_behind(row))
    blame = analysis.values.get(label)
    if row.test is Test.SPREAD and (rounding := analysis.largest_roundings.get(label)):
        return explain_offset(run, rounding)
    if row.kind is Kind.OUTPUT:
        # An output that passed through NumPy or a Python number has lost its shadow, so use the
        # blame of the value that was read from torch.
        reads = (each for key, each in analysis.values.items() if isinstance(key, Site))
        blame = blame or analysis.decision or analysis.first_not_finite or next(reads, None)
    elif row.test is Test.NON_FINITE:
        blame = blame or analysis.first_not_finite
        if blame and blame.in_backward and run.skipped:
            message = (
                "The scaler skips the update that overflowed, but the inf or NaN stays in "
                f"{row.subject}."
            )
            return leak(difference.experiment, run, message)
    if blame is None and (cause := _by_trial(difference, analysis)):
        return cause
    if blame is None and not run.plan.infers:
        blame = analysis_with_set_up(difference.experiment, run, row.step).values.get(label)
    read_state = run.ranks[row.subject.rank].read_state
    if blame is None and row.subject.site and (name := read_state.get(row.subject.site)):
        return explain_lost_updates(run, Subject(name, rank=row.subject.rank))
    return _worded(difference, blame) if blame else None


def _of_training(difference: Difference) -> Finding | None:
    """Explains a difference in the loss, a gradient, a weight, a buffer or an optimizer moment."""
    experiment, run, row = difference.experiment, difference.run, difference.row
    is_decay = row.kind is Kind.DECAY or row.test is Test.EVENT
    # No gradient and no update can have changed the first loss.
    is_first_loss = row.kind is Kind.LOSS and row.step == 0
    if is_first_loss and (blame := _analysis(difference, range(1)).loss):
        return _worded(difference, blame)
    if run.uses_scaler and not is_decay and (found := scale_dependence(experiment)):
        return explain_scale_dependence(experiment, found)
    if cause := explain_sharded(difference) or _of_lost_updates(difference):
        return cause
    is_gradient = row.kind is Kind.GRADIENT
    first = difference.question.comparison if is_gradient else experiment.comparison
    for name in harmed_by_underflow(experiment, first, row.subject.name)[:1]:
        if cause := explain_underflow(experiment, first, name, "error"):
            return cause
    for steps in _telling_steps(difference):
        if cause := _from_shadows(difference, _analysis(difference, steps)):
            return cause
    if not is_gradient and (stalled := stalled_weight(experiment)):
        return explain_lost_updates(run, stalled)
    if cause := _by_trial(difference, _analysis(difference, _telling_steps(difference)[0])):
        return cause
    if run.plan.infers:
        return None
    return _from_shadows(difference, analysis_with_set_up(experiment, run, first_update_step(run)))


def _telling_steps(difference: Difference) -> list[range]:
    """Returns the ranges of steps in which to look for the cause, most promising first.

    A stale weight cache shows only across an update, so a range includes the step before.
    """
    row, comparison = difference.row, difference.question.comparison
    if row.kind is Kind.GRADIENT:
        return [steps_behind(row)]
    shown_at = 0
    if row.kind is Kind.LOSS:
        rank = row.subject.rank
        drifts = loss_drifts(comparison.mixed.ranks[rank], comparison.reference.ranks[rank])
        past = (step for step, drift in enumerate(drifts) if drift > row.limit)
        shown_at = next(past, row.step)
    last_steps = dict.fromkeys([shown_at, first_update_step(difference.run) + 1])
    return [range(max(step - 1, 0), step + 1) for step in last_steps]


def _from_shadows(difference: Difference, analysis: Analysis) -> Finding | None:
    experiment, run, name = difference.experiment, difference.run, difference.row.subject.name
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
    # With master weights, the tensors that learn are not those that backward reaches.
    others = [analysis.gradients[each] for each in sorted(learning or analysis.gradients)]
    blame = blame or max(others, key=others.count, default=None)
    if blame and (cause := explain_accumulation(run, blame)):
        return cause
    return _worded(difference, blame) if blame else None


def _by_trial(difference: Difference, analysis: Analysis) -> Finding | None:
    """Looks for a custom op at fault by rerunning it on FP32 inputs.

    Shadows cannot follow custom ops. If no custom op is at fault, the attention mask is the last
    suspect.
    """
    run, blames = difference.run, {each.site.plain: each for each in analysis.opaque}

    def cures(lines: tuple[Site, ...]) -> bool:
        return difference.error_with(lines) <= HALVED * difference.row.error

    for line in fewest_in_fp32(lambda kept: blames, cures)[:1]:
        op = usual_name(blames[line].op)
        message = (
            f"The custom op {op} gives a wrong result on {blames[line].dtype} inputs, and the "
            "right one on float32 inputs."
        )
        fix = "Call .float() on its inputs, or compute in float32 inside it."
        return finding(run, "precision-loss", line, message, fix, op)
    return attention_mask(run)


def _unexplained(difference: Difference) -> Finding:
    """Returns the finding for a difference whose cause was not found."""
    run, subject = difference.run, difference.row.subject
    if difference.row.test is Test.NON_FINITE:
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
    module = owner(subject.name) if subject.name in run.sizes else None
    site = subject.site or replace(run.sites.get(SiteKind.FORWARD, Site()), module=module)
    return finding(run, code, site, message, fix)
