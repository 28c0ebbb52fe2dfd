"""Measures the gradient errors of one update, which starts from the same weights as FP32."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import median

from ampcheck.hardware.modes import MODES, SCALED_FP32
from ampcheck.hooks.sketch import Sketches, norm
from ampcheck.numerics import floors
from ampcheck.numerics.comparison import LOWEST_SCALE, Comparison, Deviation, Errors, Subject
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.inspecting import first_update_step
from ampcheck.numerics.measure import Measure
from ampcheck.run.distances import (
    IDLE_SHARE,
    WHOLE,
    differences,
    joint_error,
    joint_norm,
    learning_parameters,
    owner,
    relative,
    scales_of,
    without_true_gradient,
)
from ampcheck.run.observations import FEW, SMALL_SHARE, Kind
from ampcheck.run.plan import Plan
from ampcheck.run.record import Run
from ampcheck.text import percent

_NOTABLE = 0.1
"""The fraction of a gradient's non-zero elements that must become zero to count as underflow."""


def gradient_error(experiment: Experiment, comparison: Comparison) -> Measure:
    """Measures the error of each parameter's gradient, and of all the gradients together."""
    expected, mode = comparison.reference.first_gradients, experiment.target.mode
    names = compared_parameters(experiment, comparison) or list(expected)
    sizes = _sizes(experiment, expected, names)

    def errors(run: Run) -> Errors:
        apart = differences(run.first_gradients, expected, names)
        each = {Subject(n): relative(norm(apart[n]), sizes[n]) for n in names if sizes[n]}
        return each | {Subject(WHOLE): joint_error(run.first_gradients, expected, names)}

    def describe(part: Deviation) -> tuple[int, str]:
        return first_update_step(comparison.mixed), (
            f"{_when(experiment, comparison)}, the gradient of {part.subject} differs from FP32's "
            f"by {percent(part.seen)}, and {percent(part.allowed)} is allowed."
        )

    each_floor = dict.fromkeys(map(Subject, names), floors.of_the_worst(mode))
    return Measure(
        experiment=experiment,
        comparison=comparison,
        kind=Kind.GRADIENT,
        errors=errors,
        floors=each_floor | {Subject(WHOLE): floors.of_a_whole(mode)},
        describe=describe,
        steps=first_update_step(comparison.mixed) + 1,
        tolerance=experiment.settings.gradient_tolerance,
        is_at_equal_weights=is_still_learning(experiment, comparison),
    )


def gradient_underflow(experiment: Experiment, comparison: Comparison) -> Measure:
    """Measures the error of each gradient that has underflowed. Controls never underflow."""
    reference = comparison.reference
    names = [
        name
        for name in compared_parameters(experiment, comparison)
        if norm(reference.first_gradients[name]) >= _dormant(experiment, name)
    ]

    def errors(run: Run) -> Errors:
        lost = lost_shares(run, reference)
        return {Subject(n): own_error(run, reference, n) if n in lost else 0.0 for n in names}

    def describe(part: Deviation) -> tuple[int, str]:
        share = percent(lost_shares(comparison.mixed, reference)[part.subject.name])
        return first_update_step(comparison.mixed), (
            f"{_when(experiment, comparison)}, {share} of the gradient of {part.subject} is zero, "
            "but non-zero in FP32."
        )

    return Measure(
        experiment=experiment,
        comparison=comparison,
        kind=Kind.GRADIENT,
        aspect="underflow",
        errors=errors,
        floors=dict.fromkeys(map(Subject, names), floors.MOST),
        describe=describe,
        steps=first_update_step(comparison.mixed) + 1,
    )


def _when(experiment: Experiment, comparison: Comparison) -> str:
    if comparison is experiment.comparison:
        return f"At step {first_update_step(comparison.mixed)}"
    return f"With the weights that FP32 had at step {experiment.comparison.snapshot_after}"


def compared_parameters(experiment: Experiment, comparison: Comparison) -> list[str]:
    """Returns the parameters that learn in FP32, and that have a gradient in this comparison."""
    learning = learning_parameters(experiment.comparison.reference)
    return [name for name in learning if name in comparison.reference.first_gradients]


def is_still_learning(experiment: Experiment, comparison: Comparison) -> bool:
    """Whether the gradient is still large enough to compare.

    A model that has converged has little gradient left, and most of that is rounding error.
    """
    now, first = (each.reference.first_gradients for each in (comparison, experiment.comparison))
    return joint_norm(now, now) >= SMALL_SHARE * joint_norm(first, first)


def _dormant(experiment: Experiment, name: str) -> float:
    """Returns the norm below which a gradient is negligible, as behind a layer scale near zero."""
    weight = experiment.comparison.reference.state[name]
    return float(IDLE_SHARE * (weight.peak_gradient or 0.0) * weight.size**0.5)


def _sizes(experiment: Experiment, expected: Sketches, names: list[str]) -> dict[str, float]:
    """Returns the norm by which each parameter's error is divided to make it relative."""
    elements = experiment.comparison.reference.sizes
    sizes = {name: norm(expected[name]) / max(elements[name], 1) ** 0.5 for name in names}
    typical = median(sizes.values() or [0.0])

    def least(name: str) -> float:
        # A sum of a few terms can cancel by chance, as a classifier's bias does on balanced labels.
        beside = [n for n in sizes if owner(n) == owner(name)] if elements[name] < FEW else []
        return float(max([SMALL_SHARE * typical, *map(sizes.__getitem__, beside)]))

    return {
        name: max(
            norm(expected[name]), least(name) * elements[name] ** 0.5, _dormant(experiment, name)
        )
        for name in names
    }


def lost_shares(run: Run, reference: Run) -> dict[str, float]:
    """Returns the fraction of each gradient that is zero but non-zero in FP32, worst first.

    Most elements of a softmax's gradient are far too small to matter. So a gradient is listed only
    if its error is also larger than rounding alone would cause.
    """
    if "float16" not in run.dtypes:
        return {}
    zeros, expected = dict(_zero_shares(run)), dict(_zero_shares(reference))
    names = expected.keys() & zeros.keys() - without_true_gradient(reference)
    lost = {n: (zeros[n] - expected[n]) / (1 - expected[n]) for n in names if expected[n] < 1}
    felt = floors.MOST * floors.of_a_whole(MODES["fp16"])
    return {
        name: lost[name]
        for name in sorted(lost, key=lambda name: (-lost[name], name))
        if lost[name] > _NOTABLE and own_error(run, reference, name) > felt
    }


def own_error(run: Run, reference: Run, name: str) -> float:
    """Returns the relative error of one parameter's first gradient."""
    expected = reference.first_gradients
    return joint_error(run.first_gradients, expected, [name]) if name in expected else 0.0


def _zero_shares(run: Run) -> Iterator[tuple[str, float]]:
    """Yields each gradient's fraction of zeros, latest first, so that a dict keeps the earliest."""
    for key, seen in reversed(run.of_kind(Kind.GRADIENT).items()):
        yield key.name, seen.zero_share


def uncured_overflows(experiment: Experiment) -> tuple[Run, list[int]]:
    """Finds the steps whose gradients are inf or NaN at any loss scale, but finite in FP32.

    The scaler skips these steps like any other overflow, so nothing else would reveal them. Returns
    the run at the lowest scale, and the steps.
    """
    run = experiment.mixed
    if not run.overflowed_steps:
        return run, []
    lowest = experiment.run(_at_the_lowest_scale(run), "run at the lowest scale")
    if not (uncured := [step for step in lowest.overflowed_steps if step in run.overflowed_steps]):
        return lowest, []
    plan = lowest.plan
    plain = Plan(
        mode=SCALED_FP32, steps=plan.steps, initial_scale=1.0, forced_skips=plan.forced_skips
    )
    in_fp32 = experiment.run(plain, "FP32 reference")
    return lowest, [n for n in uncured if n not in in_fp32.overflowed_steps and n < in_fp32.steps]


def _at_the_lowest_scale(run: Run) -> Plan:
    """Returns a plan with the same steps and skips, and the lowest scale where they overflowed."""
    steps = run.overflowed_steps[-1] + 1
    plan = replace(run.plan, steps=steps, restarts_after_skips=False, watch_ranges=False)
    if not run.uses_scaler:  # In float16, the step may scale its loss by hand, by about 2**16.
        return replace(plan, extra_loss_scale=2.0**-16 if plan.mode.scales_loss else 1.0)
    scales = dict(enumerate(scales_of(run))) | dict.fromkeys(run.overflowed_steps, LOWEST_SCALE)
    return replace(plan, scales=tuple(scales.items()), forced_skips=run.skips_to_force)
