"""`gradients`: at equal weights, each gradient is FP32's, within what rounding explains."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import median

from ampcheck.checks._shared import broken_in_fp32, failures, verdict
from ampcheck.compare.comparison import Comparison, Deviation, Errors, worst_of
from ampcheck.compare.experiment import Experiment
from ampcheck.diagnosis.causes import explain_collapse, explain_gradient, only_near_ties
from ampcheck.diagnosis.findings import percent
from ampcheck.diagnosis.hidden import uncured_overflows
from ampcheck.diagnosis.sharding import explain_sharded_gradient, long_sum_warnings
from ampcheck.diagnosis.sources import inconclusive, single_source
from ampcheck.diagnosis.underflow import explain_underflow, lost_shares, own_error
from ampcheck.instrument.sketch import Sketches, norm
from ampcheck.records.differences import (
    FEW,
    WHOLE,
    differences,
    first_gradients,
    gradients_at_equal_weights,
    joint_error,
    joint_norm,
    learning_parameters,
    owner,
    relative,
)
from ampcheck.records.run import Run
from ampcheck.verdict import Finding, Verdict

WHOLE_FLOOR = 8.0
"""In epsilons of the mode: what a few layers' roundings add up to. Less needs no control."""
PARAMETER_FLOOR = 16.0
"""The worst of many parameters is further off than the whole."""
SMALL_GRADIENT = 0.25
"""A gradient below this share of the model's median is judged as if it were that large, because
it is mostly what is left of larger terms that cancel."""
DORMANT = 0.05
"""Likewise below this share of its own peak, as behind a layer scale that starts near zero."""
MOSTLY_LOST = 0.5
"""Underflow that takes half of a gradient is a fault even where the controls would allow it."""
POWERLESS = 1.0
"""With this limit on the whole gradient, a gradient of zero would pass."""
MOST_WARNINGS = 20


def gradients(experiment: Experiment) -> Iterator[Verdict]:
    mixed, comparison = experiment.mixed, experiment.comparison
    if (mixed.began_with_a_skip and mixed.scale_fell) or not first_gradients(mixed):
        reason = "A gradient is not finite at step 0, whatever the loss scale."
        yield verdict(experiment, "failed", reason, explain_collapse(experiment))
        return
    if comparison.reference.is_broken:
        yield broken_in_fp32(experiment, comparison.reference)
        return
    yield from failures(experiment, uncured_overflows(experiment))
    passes = []
    for verdicts in _moments(experiment):
        for each in verdicts:
            if each.outcome == "failed":
                yield each
            else:
                passes.append(each)
    warnings = dict.fromkeys(warning for each in passes for warning in each.findings)
    yield replace(passes[0], findings=tuple(warnings))


def _moments(experiment: Experiment) -> Iterator[Iterator[Verdict]]:
    yield _judge(experiment, experiment.comparison, "At step {}")
    if _can_look_later(experiment):
        step = experiment.comparison.snapshot_after
        yield _judge(experiment, experiment.later, f"At FP32's weights of step {step}")


def _can_look_later(experiment: Experiment) -> bool:
    """`runs` and `scaler` judge what is not finite."""
    if experiment.comparison.reference.snapshot is None:
        return False
    later = experiment.later.mixed
    return not later.is_broken and first_gradients(later) is not None


def _judge(experiment: Experiment, comparison: Comparison, moment: str) -> Iterator[Verdict]:
    """The faults of the comparison's first update, and last the verdict for when there are none."""
    mixed, update = comparison.mixed, first_gradients(comparison.mixed)
    assert update is not None
    moment, steps = moment.format(update.step), update.step + 1
    expected = gradients_at_equal_weights(comparison.reference)
    learning = [n for n in learning_parameters(experiment.comparison.reference) if n in expected]
    errors, floors = _errors_and_floors(experiment, expected, learning or list(expected))
    if (tolerance := experiment.settings.gradient_tolerance) is None:
        deviation = comparison.deviation(errors, floors, steps)
    else:
        deviation = worst_of(errors(mixed), dict.fromkeys(floors, tolerance))
    metrics = {
        "gradient_error": joint_error(gradients_at_equal_weights(mixed), expected, learning),
        "worst_error": deviation.seen,
        "allowed_error": deviation.allowed,
    }
    lost = list(lost_shares(mixed, comparison.reference))
    for name in _harmed_by_underflow(experiment, comparison, learning, deviation)[:1]:
        if cause := explain_underflow(experiment, comparison, name, "error"):
            share = percent(lost_shares(mixed, comparison.reference)[name])
            reason = f"{moment}, {share} of the gradient of {name} underflows."
            others = _underflow_warnings(experiment, comparison, [n for n in lost if n != name])
            yield verdict(experiment, "failed", reason, cause, *others, metrics=metrics)
            # The error that was accepted is in those gradients, and so in the whole.
            rest = {n: e for n, e in deviation.errors.items() if n not in (*lost, WHOLE)}
            deviation = worst_of(rest, deviation.limits)
    warnings = []
    if deviation.fails and (ties := only_near_ties(experiment, mixed, deviation)):
        warnings.append(ties)
    elif deviation.fails:
        for part in deviation.failing:
            reason = (
                f"{moment}, the gradient of {part.name} differs from FP32's by "
                f"{percent(part.seen)}, and {percent(part.allowed)} is allowed."
            )
            cause = explain_gradient(experiment, comparison, part.name)
            yield verdict(experiment, "failed", reason, cause, metrics=metrics)
    elif tolerance is None and WHOLE in deviation.errors and _is_training(experiment, expected):
        if fault := single_source(experiment, comparison, errors, floors, range(steps)):
            reason = f"{moment}, the gradient of {fault[0]}"
            cause = explain_sharded_gradient(experiment, comparison, WHOLE) or fault[1]
            yield verdict(experiment, "failed", reason, cause, metrics=metrics)
        warnings += inconclusive(mixed, "the gradient", [deviation.of(WHOLE)], POWERLESS)
    if comparison is experiment.comparison:
        warnings += _underflow_warnings(experiment, comparison, lost)
        warnings += long_sum_warnings(experiment, comparison)
    yield verdict(experiment, "passed", "", *warnings, metrics=metrics)


def _harmed_by_underflow(
    experiment: Experiment, comparison: Comparison, learning: list[str], deviation: Deviation
) -> list[str]:
    mixed, reference = comparison.mixed, comparison.reference
    expected = gradients_at_equal_weights(reference)
    tolerated = PARAMETER_FLOOR * comparison.plan.mode.epsilon if deviation.fails else MOSTLY_LOST
    return [
        name
        for name in lost_shares(mixed, reference)
        if name in learning
        and norm(expected[name]) >= _dormant(experiment, name)
        and own_error(mixed, reference, name) > tolerated
    ]


def _is_training(experiment: Experiment, expected: Sketches) -> bool:
    """A model that has converged has little gradient left, and rounding is most of that."""
    first = gradients_at_equal_weights(experiment.comparison.reference)
    return joint_norm(expected, expected) >= SMALL_GRADIENT * joint_norm(first, first)


def _dormant(experiment: Experiment, name: str) -> float:
    """The norm below which this parameter's gradient plays no part in its training."""
    reference = experiment.comparison.reference
    return float(DORMANT * reference.peak_gradients.get(name, 0.0) * reference.sizes[name] ** 0.5)


def _underflow_warnings(
    experiment: Experiment, comparison: Comparison, names: list[str]
) -> list[Finding]:
    found = (
        explain_underflow(experiment, comparison, name, "warning") for name in names[:MOST_WARNINGS]
    )
    return [finding for finding in found if finding is not None]


def _sizes(experiment: Experiment, expected: Sketches, names: list[str]) -> dict[str, float]:
    """What each parameter's error is a share of."""
    elements = experiment.comparison.reference.sizes
    sizes = {name: norm(expected[name]) / max(elements[name], 1) ** 0.5 for name in names}
    typical = median(sizes.values() or [0.0])

    def least(name: str) -> float:
        # A sum of a few terms can cancel by chance, as a classifier's bias does on balanced labels.
        beside = [n for n in sizes if owner(n) == owner(name)] if elements[name] < FEW else []
        return float(max([SMALL_GRADIENT * typical, *map(sizes.__getitem__, beside)]))

    return {
        name: max(
            norm(expected[name]), least(name) * elements[name] ** 0.5, _dormant(experiment, name)
        )
        for name in names
    }


def _errors_and_floors(
    experiment: Experiment, expected: Sketches, names: list[str]
) -> tuple[Callable[[Run], Errors], Errors]:
    sizes, epsilon = _sizes(experiment, expected, names), experiment.target.mode.epsilon

    def errors(run: Run) -> Errors:
        seen = gradients_at_equal_weights(run)
        apart = differences(seen, expected, names)
        each = {name: relative(norm(apart[name]), sizes[name]) for name in names if sizes[name]}
        return each | {WHOLE: joint_error(seen, expected, names)}

    return errors, dict.fromkeys(names, PARAMETER_FLOOR * epsilon) | {WHOLE: WHOLE_FLOOR * epsilon}
