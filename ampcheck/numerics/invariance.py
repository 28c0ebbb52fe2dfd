"""Checks that the updates do not depend on the loss scale.

Scaling by a power of two is exact in FP32, so a correct step gives the same updates at any such
scale.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import inf, isclose
from typing import NamedTuple

from ampcheck.hardware.modes import SCALED_FP32
from ampcheck.hooks.sites import Site
from ampcheck.hooks.sketch import Sketches, norm
from ampcheck.judge.compare import CONTROL_MULTIPLE, REPEATABLE
from ampcheck.numerics.experiment import Experiment
from ampcheck.run.distances import NOISE_SHARE, differences, joint_norm, relative
from ampcheck.run.observations import Kind
from ampcheck.run.plan import Plan
from ampcheck.run.record import Run, ScaleChange

HIGH_SCALE = 2.0**14
"""The loss scale that is compared with 1. It is large enough to reveal clipping while scaled."""
GROWTH_INTERVAL = 2
_WEIGHTS = 1e-2
"""How far the change in the weights may differ between two loss scales.

Correct code may add a tiny epsilon to a scaled norm. That keeps the gradients within `REPEATABLE`,
but Adam magnifies it.
"""


Errors = dict[str, float]
"""The relative error of each value, by the words for it in a message."""


class Deviation(NamedTuple):
    """The largest error between two runs that should be equal, beside its limit."""

    subject: str
    seen: float
    allowed: float

    @property
    def fails(self) -> bool:
        """Whether the error is above its limit, or is NaN."""
        return not self.seen <= self.allowed


@dataclass(frozen=True, kw_only=True)
class Dependence:
    """Two runs that differ only in their loss scale, but whose updates differ."""

    low: Run
    high: Run
    deviation: Deviation
    update: int
    """The index of the first update that differs."""
    change: ScaleChange | None = None
    """The call of `scaler.update` that came between a backward pass and that update, if any did."""


def update_period(run: Run) -> int:
    """Returns the number of steps that it takes for every optimizer to update once."""
    steps = sorted({update.step for update in run.updates if update.optimizer == 0})
    first_round = max(update.step for update in run.first_updates) + 1
    return max(first_round, steps[1] - steps[0] if len(steps) > 1 else 1)


def scaled_run(experiment: Experiment, scale: float | None) -> Run:
    """Returns an FP32 run at this loss scale, just long enough for the scale to grow once."""
    plan = Plan(
        mode=SCALED_FP32,
        steps=GROWTH_INTERVAL * update_period(experiment.mixed),
        initial_scale=scale,
        growth_interval=GROWTH_INTERVAL,
    )
    return experiment.run(plan, "scale invariance")


def scale_dependence(experiment: Experiment) -> Dependence | None:
    """Returns how the updates depend on the loss scale, or None if they do not."""
    low, high = scaled_run(experiment, 1.0), scaled_run(experiment, HIGH_SCALE)
    found = _dependence(experiment, low, high)
    # Several scalers that all have the same scale act like one, so also try their own scales.
    if found is None and len(high.scalers) > 1:
        found = _dependence(experiment, low, scaled_run(experiment, None))
    return found or _dependence_on_a_change(experiment, high)


def _dependence_on_a_change(experiment: Experiment, high: Run) -> Dependence | None:
    """Tests a `scaler.update()` that comes between two optimizers' updates in one step.

    It is wrong if the second optimizer's gradients already exist, since they are then unscaled by
    another scale than they were scaled by. That shows in a run whose scale grows at every call.
    """
    for change in high.scale_changes:
        number = change.after_updates
        if [update.step for update in high.updates[number - 1 : number + 1]] == [change.step] * 2:
            plan = replace(high.plan, steps=change.step + 1, growth_interval=1)
            growing = experiment.run(plan, "scale invariance")
            if growing.is_broken:
                return None
            errors = partial(_gradient_errors, number)
            deviation = beyond_noise(experiment, growing, high, errors, REPEATABLE)
            if not deviation.fails:
                return None
            return Dependence(
                low=high, high=growing, deviation=deviation, update=number, change=change
            )
    return None


def scaled_reads(experiment: Experiment) -> list[Site]:
    """Returns the lines at which the code reads a value that is proportional to the loss scale."""
    low, high = (scaled_run(experiment, s).of_kind(Kind.READ) for s in (1.0, HIGH_SCALE))
    sites = []
    for key in low.keys() & high.keys():
        if key.site and not low[key].is_discrete and (size := norm(low[key].values)):
            is_scaled = isclose(norm(high[key].values), HIGH_SCALE * size, rel_tol=REPEATABLE)
            sites += [key.site] if is_scaled else []
    return sorted(set(sites), key=str)


def _dependence(experiment: Experiment, low: Run, high: Run) -> Dependence | None:
    if low.crash is not None or high.crash is not None:
        return None
    count = min(len(low.updates), len(high.updates))
    measures = [(number, partial(_update_errors, number), REPEATABLE) for number in range(count)]
    for number, errors, floor in [*measures, (count - 1, partial(weight_errors), _WEIGHTS)]:
        if (deviation := beyond_noise(experiment, high, low, errors, floor)).fails:
            return Dependence(low=low, high=high, deviation=deviation, update=number)
    return None


def _gradient_errors(number: int, run: Run, expected: Run) -> Errors:
    update, seen = expected.updates[number], run.updates[min(number, len(run.updates) - 1)]
    errors = _errors(run.gradients(seen), expected.gradients(update))
    return {f"the gradient of {name} at step {update.step}": errors[name] for name in errors}


def _update_errors(number: int, run: Run, expected: Run) -> Errors:
    """Returns the errors of one update's gradients and learning rates."""
    update, seen = expected.updates[number], run.updates[min(number, len(run.updates) - 1)]
    errors = _gradient_errors(number, run, expected)
    rates = zip(seen.learning_rates, update.learning_rates, strict=False)
    for group, (rate, wanted) in enumerate(rates):
        errors[f"learning rate {group} at step {update.step}"] = relative(
            abs(rate - wanted), wanted
        )
    return errors


def weight_errors(run: Run, expected: Run) -> Errors:
    """Returns the error of the weights' total change, relative to the change in `expected`."""
    moved, wanted = run.movement, expected.movement
    names = [name for name in expected.weights if name in wanted]
    apart = joint_norm(differences(moved, wanted, names), names)
    return {"the change in the weights": relative(apart, joint_norm(wanted, names))}


def _errors(sketches: Sketches, expected: Sketches) -> dict[str, float]:
    least = NOISE_SHARE * joint_norm(expected, expected)
    apart = differences(sketches, expected, expected)
    return {name: relative(norm(apart[name]), max(norm(expected[name]), least)) for name in apart}


def beyond_noise(
    experiment: Experiment,
    run: Run,
    expected: Run,
    errors: Callable[[Run, Run], Errors],
    floor: float,
) -> Deviation:
    """Compares two runs that should be equal, allowing for run-to-run noise.

    Real GPUs are not deterministic. So if the error is above `floor`, `expected` is repeated to
    measure the noise.
    """
    seen = errors(run, expected) or {"nothing": 0.0}
    worst = max(seen, key=lambda name: seen[name] if seen[name] == seen[name] else inf)
    deviation = Deviation(worst, seen[worst], floor)
    for repeat in (1, 2):
        if deviation.fails:
            plan = replace(expected.plan, repeat=repeat)
            noise = errors(experiment.run(plan, "repeat, to measure noise"), expected).values()
            allowed = max([deviation.allowed, *(CONTROL_MULTIPLE * error for error in noise)])
            deviation = deviation._replace(allowed=allowed)
    return deviation
