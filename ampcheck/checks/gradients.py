"""`gradients`: at equal weights, each gradient is FP32's, within what rounding explains."""

from collections.abc import Iterator
from statistics import median

from ampcheck.checks._shared import broken_in_fp32, verdict
from ampcheck.compare.comparison import Comparison, Deviation, Errors, worst_of
from ampcheck.compare.experiment import Experiment
from ampcheck.diagnosis.causes import explain_collapse, explain_gradient, only_near_ties
from ampcheck.diagnosis.findings import percent
from ampcheck.diagnosis.underflow import explain_underflow, lost_shares, own_error
from ampcheck.instrument.sketch import Sketches, norm
from ampcheck.records.differences import (
    FEW,
    WHOLE,
    differences,
    first_gradients,
    gradients_at_equal_weights,
    joint_error,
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
    first = _judge(experiment, comparison, "At step {}")
    if first.outcome == "failed":
        yield first
    if _can_look_later(experiment):
        moment = f"At FP32's weights of step {comparison.snapshot_after}"
        if (later := _judge(experiment, experiment.later, moment)).outcome == "failed":
            yield later
    if first.outcome != "failed":
        yield first


def _can_look_later(experiment: Experiment) -> bool:
    """`runs` and `scaler` judge what is not finite."""
    if experiment.comparison.reference.snapshot is None:
        return False
    later = experiment.later.mixed
    return not later.is_broken and first_gradients(later) is not None


def _judge(experiment: Experiment, comparison: Comparison, moment: str) -> Verdict:
    update = first_gradients(comparison.mixed)
    assert update is not None
    moment = moment.format(update.step)
    expected = gradients_at_equal_weights(comparison.reference)
    learning = [
        name for name in learning_parameters(experiment.comparison.reference) if name in expected
    ]
    deviation = _deviation(experiment, comparison, learning or list(expected), update.step + 1)
    whole = joint_error(gradients_at_equal_weights(comparison.mixed), expected, learning)
    metrics = {
        "gradient_error": whole,
        "worst_error": deviation.seen,
        "allowed_error": deviation.allowed,
    }
    lost = lost_shares(comparison.mixed, comparison.reference)
    tolerated = PARAMETER_FLOOR * experiment.target.mode.epsilon if deviation.fails else MOSTLY_LOST
    harmful = [
        name
        for name in lost
        if name in learning
        and norm(expected[name]) >= _dormant(experiment, name)
        and own_error(comparison.mixed, comparison.reference, name) > tolerated
    ]
    if harmful and (cause := explain_underflow(experiment, comparison, harmful[0], "error")):
        reason = (
            f"{moment}, {percent(lost[harmful[0]])} of the gradient of {harmful[0]} underflows."
        )
        others = _underflow_warnings(experiment, comparison, [n for n in lost if n != harmful[0]])
        return verdict(experiment, "failed", reason, cause, *others, metrics=metrics)
    if deviation.fails and (ties := only_near_ties(experiment, comparison.mixed, deviation)):
        return verdict(experiment, "passed", "", ties, metrics=metrics)
    if deviation.fails:
        reason = (
            f"{moment}, the gradient of {deviation.name} differs from FP32's by "
            f"{percent(deviation.seen)}, and {percent(deviation.allowed)} is allowed."
        )
        cause = explain_gradient(experiment, comparison, deviation.name)
        return verdict(experiment, "failed", reason, cause, metrics=metrics)
    warnings = (
        _underflow_warnings(experiment, comparison, list(lost))
        if comparison is experiment.comparison
        else []
    )
    return verdict(experiment, "passed", "", *warnings, metrics=metrics)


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


def _deviation(
    experiment: Experiment, comparison: Comparison, names: list[str], steps: int
) -> Deviation:
    reference, epsilon = comparison.reference, experiment.target.mode.epsilon
    expected = gradients_at_equal_weights(reference)
    sizes = _sizes(experiment, expected, names)

    def errors(run: Run) -> Errors:
        seen = gradients_at_equal_weights(run)
        apart = differences(seen, expected, names)
        each = {name: relative(norm(apart[name]), sizes[name]) for name in names if sizes[name]}
        return each | {WHOLE: joint_error(seen, expected, names)}

    if (tolerance := experiment.settings.gradient_tolerance) is not None:
        return worst_of(errors(comparison.mixed), dict.fromkeys([*names, WHOLE], tolerance))
    floors = dict.fromkeys(names, PARAMETER_FLOOR * epsilon) | {WHOLE: WHOLE_FLOOR * epsilon}
    return comparison.deviation(errors, floors, steps)
