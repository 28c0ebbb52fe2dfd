"""`gradients`: at equal weights, each gradient is FP32's, within what rounding explains."""

from statistics import median

from ampcheck.checks.outcomes import broken_in_fp32, verdict
from ampcheck.compare.experiment import Comparison, Errors, Excess, Runs, worst_of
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
"""In epsilons of the mode."""
PARAMETER_FLOOR = 16.0
SMALL_GRADIENT = 0.25
"""A gradient below this share of the model's median is judged as if it were that large, because
it is mostly what is left of larger terms that cancel."""
DORMANT = 0.05
"""Likewise below this share of its own peak, as behind a layer scale that starts near zero."""
MOSTLY_LOST = 0.5
MOST_WARNINGS = 20


def gradients(runs: Runs) -> Verdict:
    if (runs.mixed.began_with_a_skip and runs.mixed.scale_fell) or not first_gradients(runs.mixed):
        reason = "A gradient is not finite at step 0, whatever the loss scale."
        return verdict(runs, "failed", reason, explain_collapse(runs))
    if runs.main.reference.is_broken:
        return broken_in_fp32(runs, runs.main.reference)
    first = _judge(runs, runs.main, "At step {}")
    snapshot_after = runs.main.reference.plan.snapshot_after
    if first.outcome != "passed" or runs.main.reference.snapshot is None:
        return first
    if runs.later.mixed.is_broken or not first_gradients(runs.later.mixed):
        return first  # `runs` and `scaler` judge what is not finite.
    later = _judge(runs, runs.later, f"At FP32's weights of step {snapshot_after}")
    return first if later.outcome == "passed" else later


def _judge(runs: Runs, comparison: Comparison, moment: str) -> Verdict:
    update = first_gradients(comparison.mixed)
    assert update is not None
    moment = moment.format(update.step)
    expected = gradients_at_equal_weights(comparison.reference)
    learning = [name for name in learning_parameters(runs.main.reference) if name in expected]
    excess = _excess(runs, comparison, learning or list(expected), update.step + 1)
    whole = joint_error(gradients_at_equal_weights(comparison.mixed), expected, learning)
    metrics = {"gradient_error": whole, "worst_error": excess.seen, "allowed_error": excess.allowed}
    lost = lost_shares(comparison.mixed, comparison.reference)
    tolerated = PARAMETER_FLOOR * runs.target.mode.epsilon if excess.fails else MOSTLY_LOST
    harmful = [
        name
        for name in lost
        if name in learning
        and norm(expected[name]) >= _dormant(runs, name)
        and own_error(comparison.mixed, comparison.reference, name) > tolerated
    ]
    if harmful and (cause := explain_underflow(runs, comparison, harmful[0], "error")):
        reason = (
            f"{moment}, {percent(lost[harmful[0]])} of the gradient of {harmful[0]} underflows."
        )
        others = _underflow_warnings(runs, comparison, [n for n in lost if n != harmful[0]])
        return verdict(runs, "failed", reason, cause, *others, metrics=metrics)
    if excess.fails and (ties := only_near_ties(runs, comparison.mixed, excess)):
        return verdict(runs, "passed", "", ties, metrics=metrics)
    if excess.fails:
        reason = (
            f"{moment}, the gradient of {excess.name} differs from FP32's by "
            f"{percent(excess.seen)}, and {percent(excess.allowed)} is allowed."
        )
        cause = explain_gradient(runs, comparison, excess.name)
        return verdict(runs, "failed", reason, cause, metrics=metrics)
    warnings = _underflow_warnings(runs, comparison, list(lost)) if comparison is runs.main else []
    return verdict(runs, "passed", "", *warnings, metrics=metrics)


def _dormant(runs: Runs, name: str) -> float:
    """The norm below which this parameter's gradient plays no part in its training."""
    reference = runs.main.reference
    return float(DORMANT * reference.peak_gradients.get(name, 0.0) * reference.sizes[name] ** 0.5)


def _underflow_warnings(runs: Runs, comparison: Comparison, names: list[str]) -> list[Finding]:
    found = (explain_underflow(runs, comparison, name, "warning") for name in names[:MOST_WARNINGS])
    return [finding for finding in found if finding is not None]


def _sizes(runs: Runs, expected: Sketches, names: list[str]) -> dict[str, float]:
    """What each parameter's error is a share of."""
    elements = runs.main.reference.sizes
    sizes = {name: norm(expected[name]) / max(elements[name], 1) ** 0.5 for name in names}
    typical = median(sizes.values() or [0.0])

    def least(name: str) -> float:
        # A sum of a few terms can cancel by chance, as a classifier's bias does on balanced labels.
        beside = [n for n in sizes if owner(n) == owner(name)] if elements[name] < FEW else []
        return float(max([SMALL_GRADIENT * typical, *map(sizes.__getitem__, beside)]))

    return {
        name: max(norm(expected[name]), least(name) * elements[name] ** 0.5, _dormant(runs, name))
        for name in names
    }


def _excess(runs: Runs, comparison: Comparison, names: list[str], steps: int) -> Excess:
    reference, epsilon = comparison.reference, runs.target.mode.epsilon
    expected = gradients_at_equal_weights(reference)
    sizes = _sizes(runs, expected, names)

    def errors(run: Run) -> Errors:
        seen = gradients_at_equal_weights(run)
        apart = differences(seen, expected, names)
        each = {name: relative(norm(apart[name]), sizes[name]) for name in names if sizes[name]}
        return each | {WHOLE: joint_error(seen, expected, names)}

    if (tolerance := runs.settings.gradient_tolerance) is not None:
        return worst_of(errors(comparison.mixed), dict.fromkeys([*names, WHOLE], tolerance))
    floors = dict.fromkeys(names, PARAMETER_FLOOR * epsilon) | {WHOLE: WHOLE_FLOOR * epsilon}
    return comparison.excess(errors, floors, steps)
