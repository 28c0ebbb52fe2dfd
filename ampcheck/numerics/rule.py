"""The one rule that decides whether an error is a fault, for every kind of value.

1. An error passes if it is below its floor, or if the controls show that this model magnifies any
   rounding as much. A control is an FP32 run whose initial weights are perturbed by up to the
   mode's epsilon. See `Comparison.deviation`.

2. An error above its limit is a fault, whether or not an op can be blamed. The one exception is a
   near tie: the shadows show that the values are correct, given the choices that the mode made
   between nearly equal values.

3. An error that the controls allow is still a fault if it vanishes when a few lines run in FP32. An
   ill-conditioned op magnifies a control's error too, and so raises its own limit. Ordinary
   rounding adds up over the whole network, and cannot be removed in one place.
"""

from collections.abc import Iterator
from dataclasses import replace

from ampcheck.hooks.sites import Site
from ampcheck.numerics import floors
from ampcheck.numerics.comparison import Deviation, Errors, worst_of
from ampcheck.numerics.fp32_search import CURED, ROUNDS, fewest_in_fp32
from ampcheck.numerics.inspecting import analysis_of
from ampcheck.numerics.invariance import scale_dependence
from ampcheck.numerics.measure import Difference, Measure
from ampcheck.numerics.shadows.blame import Analysis, Blame
from ampcheck.run.observations import Kind
from ampcheck.run.record import Run
from ampcheck.text import listed, percent

Lines = tuple[Site, ...]


def differences(measure: Measure) -> Iterator[Difference]:
    """Applies the rule to a measure, and yields the differences, worst first.

    The runs that this needs are made lazily, as the caller iterates.
    """
    has_failed = False
    for part in measure.deviation.failing:
        difference = Difference.of(measure, part)
        near_tie = _near_tie(difference)
        has_failed |= near_tie is None
        yield replace(difference, near_tie=near_tie)
    if has_failed or measure.tolerance is not None or measure.aspect != "error":
        return
    if from_an_overflow := _from_an_overflow(measure):
        yield from_an_overflow
    elif not measure.deviation.fails and (magnified := _from_an_ill_conditioned_op(measure)):
        yield magnified


def _near_tie(difference: Difference) -> Blame | None:
    """Returns the choice between nearly equal values that explains the difference, if any does."""
    measure, subject = difference.measure, difference.subject
    run, limits = measure.comparison.mixed, measure.deviation.limits
    if measure.aspect == "spread":
        # The shadows do not measure spread, so they can only excuse a value with no error at all.
        limits = dict.fromkeys(limits, 0.0)
    elif measure.kind in (Kind.LOSS, Kind.STATE) or measure.aspect not in ("error", "underflow"):
        return None
    analysis = analysis_of(measure.experiment, run, difference.shadowed_steps, subject.rank)
    if measure.kind == Kind.READ:
        choice = analysis.choices.get(subject.site or Site())
        # Any choice may have flipped by chance as the weights drifted, but not at most steps.
        if choice and not choice.error and subject in measure.persistent:
            return None
    else:
        choice = None if analysis.decision else analysis.ranking
    # A choice in the forward pass changes every gradient, so all of them must be correct for it.
    subjects = limits if measure.kind == Kind.GRADIENT else [subject]
    left = {each: analysis.errors[each.label] for each in subjects if each.label in analysis.errors}
    if choice is None or not left or worst_of(left, limits).fails:
        return None
    is_scaled = measure.kind == Kind.GRADIENT and run.uses_scaler
    return None if is_scaled and scale_dependence(measure.experiment) else choice


def _from_an_overflow(measure: Measure) -> Difference | None:
    """Detects an overflow that the code clamps, but that still changes a compared value."""
    run = measure.comparison.mixed

    def overflowing(trial: Run) -> list[Site]:
        events = (event for rank in trial.ranks for event in rank.overflows)
        return [each.site.plain for each in events if each.step < (measure.steps or run.steps)]

    def suspects(kept: Lines) -> list[Site]:
        return overflowing(measure.run_with(kept, watch_ranges=True) if kept else run)

    def left(kept: Lines) -> float:
        return measure.error_in(measure.run_with(kept, watch_ranges=True), worst.subject)

    if not overflowing(run) or measure.kind == Kind.STATE:
        return None
    least = floors.of_the_worst(run.plan.mode)
    limits = {subject: min(floor, least) for subject, floor in measure.floors.items()}
    if not (worst := worst_of(measure.deviation.errors, limits)).fails:
        return None
    lines = fewest_in_fp32(suspects, lambda kept: left(kept) <= CURED**2 * worst.seen)
    return _cured(measure, worst, lines, left(lines)) if lines else None


def _from_an_ill_conditioned_op(measure: Measure) -> Difference | None:
    """Detects an ill-conditioned op, whose large error is within the limit.

    The error vanishes when a few lines of one module run in FP32.
    """
    run, mode = measure.comparison.mixed, measure.comparison.plan.mode
    if not measure.is_at_equal_weights:
        return None
    # A smaller error may come from one layer's flipped ReLUs, which is not a fault.
    stretch = floors.of_flipped_signs(mode) / floors.of_a_whole(mode)
    large: Errors = {subject: stretch * floor for subject, floor in measure.floors.items()}
    if not (worst := worst_of(measure.errors(run), large)).fails:
        return None
    subject, steps = worst.subject, Difference.of(measure, worst).shadowed_steps
    blames: dict[Site, Blame] = {}

    def left(kept: Lines) -> float:
        return measure.error_in(measure.run_with(kept), subject)

    def suspects(kept: Lines) -> list[Site]:
        trial = measure.run_with(kept) if kept else run
        if trial.is_broken:
            return []
        blame = _suspect(analysis_of(measure.experiment, trial, steps, subject.rank), subject.label)
        if blame is None or any(line.module != blame.site.plain.module for line in kept):
            return []
        # Most suspects are just where rounding has added up. One run with the whole module in FP32
        # rules those out, without the cost of shadows.
        if blame.site.module and left((Site(module=blame.site.module),)) > CURED * worst.seen:
            return []
        blames.setdefault(blame.site.plain, blame)
        return [blame.site.plain]

    enough = min(measure.floors[subject], CURED**2 * worst.seen)
    if not (lines := fewest_in_fp32(suspects, lambda kept: left(kept) <= enough)):
        return None
    return replace(_cured(measure, worst, lines, left(lines)), blame=blames[lines[0]])


def _suspect(analysis: Analysis, label: str | Site) -> Blame | None:
    others = list(analysis.gradients.values())
    commonest = max(others, key=others.count, default=None)
    own = analysis.values.get(label) or analysis.gradients.get(str(label))
    return analysis.decision or own or analysis.loss or commonest


def _cured(measure: Measure, worst: Deviation, lines: Lines, left: float) -> Difference:
    difference = Difference.of(measure, worst)
    places = listed(list(dict.fromkeys(line.in_full for line in lines)), ROUNDS)
    reason = f"{difference.reason} With {places} in float32, the error falls to {percent(left)}."
    return replace(difference, reason=reason, cured_by=lines)
