"""`parity`: the loss, the weights and the buffers stay as close to FP32 as rounding explains."""

from collections.abc import Iterator

from ampcheck.checks._shared import broken_in_fp32, failures, verdict
from ampcheck.compare.comparison import Comparison, Deviation, Errors
from ampcheck.compare.experiment import Experiment
from ampcheck.diagnosis.causes import explain_collapse, explain_drift, explain_stall
from ampcheck.diagnosis.findings import number, percent
from ampcheck.diagnosis.hidden import Fault, collapsed_side_values
from ampcheck.diagnosis.optimizers import slow_biases
from ampcheck.diagnosis.sharding import explain_sharded_drift
from ampcheck.diagnosis.sources import inconclusive, single_source
from ampcheck.instrument.sketch import norm
from ampcheck.records.differences import (
    FEW,
    WHOLE,
    differences,
    gradients_at_equal_weights,
    joint_error,
    joint_norm,
    learning_parameters,
    loss_drifts,
    loss_sizes,
    relative,
    true_movement,
    without_true_gradient,
)
from ampcheck.records.run import Run
from ampcheck.verdict import Verdict

# An error below its floor passes without a control. A floor too low costs only controls.
LOSS_FLOOR = 8.0
"""In epsilons of the mode, as is the next: what a few layers' roundings add up to."""
BUFFER_FLOOR = 16.0
PATH_FLOOR = 2.0
"""In square roots of epsilon: Adam turns a share of flipped signs into the root of that share."""
DISTANCE_FLOOR = 0.2
"""Rounding turns the weights' path but hardly shortens it. A wrong step size does."""
PARAMETER_FLOOR = 0.6
"""One parameter is noisier than all. One that stands still is off by 1, and must fail."""
STALL_FLOOR = 0.8
"""Only a buffer that has nearly stopped counts, since statistics may rightly settle sooner."""
POWERLESS = 0.5
"""With this limit on the loss, a model that learns half as much would pass."""
NOISY_GRADIENT = 0.3
"""Adam makes a parameter wander whose gradient is noisier than this."""


def parity(experiment: Experiment) -> Iterator[Verdict]:
    comparison = experiment.comparison
    if not any(update.taken for update in comparison.mixed.updates):
        reason = "The scaler skipped every update, so the model did not train."
        yield verdict(experiment, "failed", reason, explain_collapse(experiment))
        return
    if comparison.reference.is_broken:
        yield broken_in_fp32(experiment, comparison.reference)
        return
    drifts = loss_drifts(comparison.mixed, comparison.reference)
    loss = _loss_deviation(experiment, max(drifts))
    data = {
        "metrics": {"loss_drift": loss.seen, "allowed_loss_drift": loss.allowed},
        "series": {
            "loss": comparison.mixed.losses,
            "reference_loss": comparison.reference.losses,
            "allowed": [loss.allowed * size for size in loss_sizes(comparison.reference)],
        },
    }
    yield from failures(experiment, _loss_faults(experiment, drifts, loss), **data)
    yield from failures(experiment, _weight_faults(experiment), **data)
    yield from failures(experiment, slow_biases(experiment), **data)
    yield from failures(experiment, collapsed_side_values(experiment), **data)
    calibrated = [loss] if experiment.settings.loss_tolerance is None else []
    warnings = inconclusive(comparison.mixed, "the loss", calibrated, POWERLESS)
    yield verdict(experiment, "passed", "", *warnings, **data)


def _loss_faults(experiment: Experiment, drifts: list[float], loss: Deviation) -> Iterator[Fault]:
    comparison = experiment.comparison
    mixed, reference = comparison.mixed, comparison.reference
    if loss.fails:
        step = next(step for step, drift in enumerate(drifts) if drift > loss.allowed)
        reason = (
            f"The loss leaves FP32's curve at step {step}: {number(mixed.losses[step])} "
            f"against {number(reference.losses[step])}. It drifts by up to "
            f"{percent(loss.seen)}, and {percent(loss.allowed)} is allowed."
        )
        yield reason, explain_drift(experiment, WHOLE, step)
    elif experiment.settings.loss_tolerance is None:
        # Only the first loss is computed at equal weights.
        def errors(run: Run) -> Errors:
            return {"the loss": loss_drifts(run, reference)[0]}

        floors = {"the loss": LOSS_FLOOR * experiment.target.mode.epsilon}
        if fault := single_source(experiment, comparison, errors, floors, range(1)):
            yield f"At step 0, {fault[0]}", explain_sharded_drift(experiment, WHOLE) or fault[1]


def _weight_faults(experiment: Experiment) -> Iterator[Fault]:
    comparison = experiment.comparison
    after = f"After step {comparison.mixed.steps - 1}"
    for deviation, seen in _weight_deviations(comparison):
        for part in deviation.failing:
            limit = f"{percent(part.allowed)} is allowed"
            reason = f"{after}, {part.name} {seen} {percent(part.seen)}, and {limit}."
            yield reason, explain_drift(experiment, part.name, 0)
    for stall in _stall_deviation(comparison).failing:
        if cause := explain_stall(experiment, stall.name):
            reason = (
                f"{after}, {stall.name} has moved {percent(stall.seen)} less than in FP32, and "
                f"{percent(stall.allowed)} is allowed."
            )
            yield reason, cause


def _loss_deviation(experiment: Experiment, drift: float) -> Deviation:
    if experiment.settings.loss_tolerance is not None:
        return Deviation(name="loss", seen=drift, allowed=experiment.settings.loss_tolerance)
    reference = experiment.comparison.reference
    floor = LOSS_FLOOR * experiment.target.mode.epsilon
    return experiment.comparison.deviation(
        lambda run: {"loss": max(loss_drifts(run, reference))}, {"loss": floor}
    )


def _weight_deviations(comparison: Comparison) -> Iterator[tuple[Deviation, str]]:
    reference, epsilon = comparison.reference, comparison.plan.mode.epsilon
    expected = true_movement(reference, reference)
    learning = [name for name in learning_parameters(reference) if name in comparison.mixed.sizes]
    groups = {name: [name] for name in _steady(comparison, learning)}
    # Such as a moving average, which changes with no gradient.
    stored_in_half = (
        comparison.mixed.half_tensors.keys() & expected.keys() - reference.peak_gradients.keys()
    )
    groups |= {name: [name] for name in sorted(stored_in_half) if norm(expected[name]) > 0}
    floors = dict.fromkeys(groups, PARAMETER_FLOOR)
    groups[WHOLE] = learning

    def distances(run: Run) -> Errors:
        moved = true_movement(run, reference)
        lengths = {n: (joint_norm(moved, g), joint_norm(expected, g)) for n, g in groups.items()}
        return {name: relative(abs(a - b), max(a, b)) for name, (a, b) in lengths.items()}

    def paths(run: Run) -> Errors:
        moved = true_movement(run, reference)
        return {name: joint_error(moved, expected, group) for name, group in groups.items()}

    yield (
        comparison.deviation(distances, floors | {WHOLE: DISTANCE_FLOOR}),
        "has moved a distance that differs from FP32's by",
    )
    yield (
        comparison.deviation(paths, floors | {WHOLE: PATH_FLOOR * epsilon**0.5}),
        "has changed in a way that differs from FP32's change by",
    )
    yield _buffer_deviation(comparison), "differs from FP32's by"


def _steady(comparison: Comparison, names: list[str]) -> list[str]:
    """The parameters whose own movement can be judged. `gradients` judges the others."""
    seen, expected = (
        gradients_at_equal_weights(run) for run in (comparison.mixed, comparison.reference)
    )
    return [
        name
        for name in names
        if comparison.reference.sizes[name] >= FEW
        and (name not in expected or joint_error(seen, expected, [name]) < NOISY_GRADIENT)
    ]


def _stall_deviation(comparison: Comparison) -> Deviation:
    """A slow average that stands still is close to FP32's for now, and far from it later."""
    expected = comparison.reference.movement
    names = _moving_buffers(comparison)

    def shortfalls(run: Run) -> Errors:
        moved = run.movement
        lengths = {name: norm(moved[name]) for name in names if name in moved}
        return {name: max(0.0, 1 - lengths[name] / norm(expected[name])) for name in lengths}

    return comparison.deviation(shortfalls, dict.fromkeys(names, STALL_FLOOR))


def _moving_buffers(comparison: Comparison) -> list[str]:
    expected, seen = comparison.reference.movement, comparison.mixed.movement
    return [
        name
        for name in sorted(comparison.reference.buffers & expected.keys() & seen.keys())
        if norm(expected[name]) > 0 and seen[name].shape == expected[name].shape
    ]


def _buffer_deviation(comparison: Comparison) -> Deviation:
    reference, epsilon = comparison.reference, comparison.plan.mode.epsilon
    expected, seen = reference.movement, comparison.mixed.movement
    names = _moving_buffers(comparison)
    sizes = {name: max(norm(expected[name]), norm(reference.end[name])) for name in names}
    # A bias with no true gradient wanders under Adam, and the running mean behind it follows.
    wander = max(
        (
            norm(seen[name] - expected[name]) / reference.sizes[name] ** 0.5
            for name in without_true_gradient(reference) & seen.keys()
        ),
        default=0.0,
    )

    def errors(run: Run) -> Errors:
        apart = differences(run.movement, expected, names)
        return {name: norm(apart[name]) / sizes[name] for name in names}

    floors = {
        name: BUFFER_FLOOR * epsilon + 2 * wander * reference.sizes[name] ** 0.5 / sizes[name]
        for name in names
    }
    return comparison.deviation(errors, floors)
