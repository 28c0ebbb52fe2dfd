"""Gradients that float16 flushes to zero, and the scale that would keep them."""

from dataclasses import replace

from ampcheck.compare.comparison import Comparison
from ampcheck.compare.experiment import Experiment
from ampcheck.diagnosis.findings import finding, number, percent
from ampcheck.diagnosis.numerics import analysis_of_first_update
from ampcheck.instrument.sites import Site
from ampcheck.records.differences import (
    first_gradients,
    gradients_at_equal_weights,
    joint_error,
    owner,
    without_true_gradient,
)
from ampcheck.records.run import Moment, Run
from ampcheck.verdict import Finding, Severity

NOTABLE = 0.1
"""The share of a gradient's non-zero elements that must be lost before it is reported."""
_FELT = 0.004
"""The error that the lost elements must cause: four of float16's epsilons, as rounding alone may.

Most of a softmax's gradient is far too small to be missed.
"""
_LARGEST_BOOST = 40


def lost_shares(run: Run, reference: Run) -> dict[str, float]:
    """The share of FP32's non-zero gradient elements that are zero, worst parameter first."""
    zeros, expected = (_zero_shares(each) for each in (run, reference))
    names = expected.keys() & zeros.keys() - without_true_gradient(reference)
    lost = {n: (zeros[n] - expected[n]) / (1 - expected[n]) for n in names if expected[n] < 1}
    ranked = sorted(lost, key=lambda name: (-lost[name], name)) if "float16" in run.dtypes else []
    return {
        name: lost[name]
        for name in ranked
        if lost[name] > NOTABLE and own_error(run, reference, name) > _FELT
    }


def own_error(run: Run, reference: Run, name: str) -> float:
    seen, expected = (gradients_at_equal_weights(each) for each in (run, reference))
    return joint_error(seen, expected, [name]) if name in expected else 0.0


def _zero_shares(run: Run) -> dict[str, float]:
    return {name: share for update in run.updates for name, share in update.zero_shares.items()}


def explain_underflow(
    experiment: Experiment, comparison: Comparison, name: str, severity: Severity
) -> Finding | None:
    """None where no scale brings the gradient back, so that its zeros have another cause."""
    run = comparison.mixed
    update = first_gradients(run)
    assert update is not None
    boost, overflows = _smallest_boost(experiment, comparison, name)
    if boost is None or (overflows and _spoilt_in_forward(experiment, run, name)):
        return None
    needed = number(update.scale * boost)
    if overflows:
        fix = (
            "No single scale holds both these and the largest gradients. Keep "
            f"{owner(name) or 'this part'} in float32, or train in bf16."
        )
    elif run.uses_scaler:
        fix = f"Start at that scale: GradScaler(init_scale={update.scale * boost:g})."
    else:
        fix = "Use a GradScaler: scale(loss).backward(), then step(optimizer), then update()."
    smallest = (
        f"It needs {needed} or more" if overflows else f"The smallest that avoids it is {needed}"
    )
    message = (
        f"{percent(lost_shares(run, comparison.reference)[name])} of the gradient of {name} "
        f"underflows to zero at a loss scale of {number(update.scale)}. {smallest}."
    )
    site = replace(run.sites.get(Moment.BACKWARD, Site()), module=owner(name))
    return finding(run, "gradient-underflow", site, message, fix, severity=severity)


def _spoilt_in_forward(experiment: Experiment, run: Run, name: str) -> bool:
    """As when a square overflows, and the division by that infinity makes everything zero."""
    blame = analysis_of_first_update(experiment, run).gradients.get(name)
    return blame is not None and not blame.in_backward


def _smallest_boost(
    experiment: Experiment, comparison: Comparison, name: str
) -> tuple[float | None, bool]:
    """Bisects on the exponent. Also says whether other gradients overflow first."""
    update = first_gradients(comparison.mixed)
    assert update is not None
    plan = replace(
        comparison.mixed.plan,
        steps=update.step + 1,
        until_first_update=False,
        restarts_after_skips=False,
        watch_ranges=False,
    )

    def boosted(exponent: int) -> Run:
        return experiment.run(replace(plan, extra_loss_scale=2.0**exponent), "search for a scale")

    def overflows(run: Run) -> bool:
        return run.is_broken or any(each.overflowed for each in run.updates)

    low, high = 0, _LARGEST_BOOST
    while high - low > 1:
        middle = (low + high) // 2
        run = boosted(middle)
        is_enough = overflows(run) or name not in lost_shares(run, comparison.reference)
        low, high = (low, middle) if is_enough else (middle, high)
    if not overflows(boosted(high)):
        return (2.0**high if high < _LARGEST_BOOST else None), False
    return 2.0**high, True
