"""`parity`: the loss, the weights and the buffers stay as close to FP32 as rounding explains."""

from collections.abc import Iterator

from ampcheck.checks.outcomes import broken_in_fp32, verdict
from ampcheck.compare.experiment import Comparison, Errors, Excess, Runs
from ampcheck.diagnosis.causes import explain_collapse, explain_drift, explain_stall
from ampcheck.diagnosis.findings import number, percent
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
    movement,
    relative,
    true_movement,
    without_true_gradient,
)
from ampcheck.records.run import Run
from ampcheck.verdict import Verdict

LOSS_FLOOR = 8.0
"""In epsilons of the mode."""
BUFFER_FLOOR = 16.0
PATH_FLOOR = 2.0
"""In square roots of epsilon: Adam turns a share of flipped signs into the root of that share."""
DISTANCE_FLOOR = 0.2
PARAMETER_FLOOR = 0.6
STALL_FLOOR = 0.8
NOISY_GRADIENT = 0.3
"""Adam makes a parameter wander whose gradient is noisier than this."""


def parity(runs: Runs) -> Verdict:
    main = runs.main
    if not any(update.taken for update in main.mixed.updates):
        reason = "The scaler skipped every update, so the model did not train."
        return verdict(runs, "failed", reason, explain_collapse(runs))
    if main.reference.is_broken:
        return broken_in_fp32(runs, main.reference)
    drifts = loss_drifts(main.mixed, main.reference)
    loss = _loss_excess(runs, max(drifts))
    data = {
        "metrics": {"loss_drift": loss.seen, "allowed_loss_drift": loss.allowed},
        "series": {
            "loss": main.mixed.losses,
            "reference_loss": main.reference.losses,
            "allowed": [loss.allowed * size for size in loss_sizes(main.reference)],
        },
    }
    if loss.fails:
        step = next(step for step, drift in enumerate(drifts) if drift > loss.allowed)
        reason = (
            f"The loss leaves FP32's curve at step {step}: {number(main.mixed.losses[step])} "
            f"against {number(main.reference.losses[step])}. It drifts by up to "
            f"{percent(loss.seen)}, and {percent(loss.allowed)} is allowed."
        )
        return verdict(runs, "failed", reason, explain_drift(runs, WHOLE, step), **data)
    for excess, seen in _weight_excesses(main):
        if excess.fails:
            reason = (
                f"After step {len(drifts) - 1}, {excess.name} {seen} {percent(excess.seen)}, "
                f"and {percent(excess.allowed)} is allowed."
            )
            return verdict(runs, "failed", reason, explain_drift(runs, excess.name, 0), **data)
    if (stall := _stall_excess(main)).fails and (cause := explain_stall(runs, stall.name)):
        reason = (
            f"After step {len(drifts) - 1}, {stall.name} has moved {percent(stall.seen)} less than "
            f"in FP32, and {percent(stall.allowed)} is allowed."
        )
        return verdict(runs, "failed", reason, cause, **data)
    return verdict(runs, "passed", "", **data)


def _loss_excess(runs: Runs, drift: float) -> Excess:
    if runs.settings.loss_tolerance is not None:
        return Excess(name="loss", seen=drift, allowed=runs.settings.loss_tolerance)
    reference = runs.main.reference
    floor = LOSS_FLOOR * runs.target.mode.epsilon
    return runs.main.excess(lambda run: {"loss": max(loss_drifts(run, reference))}, {"loss": floor})


def _weight_excesses(main: Comparison) -> Iterator[tuple[Excess, str]]:
    reference, epsilon = main.reference, main.runs.target.mode.epsilon
    expected = true_movement(reference, reference)
    learning = [name for name in learning_parameters(reference) if name in main.mixed.sizes]
    groups = {name: [name] for name in _steady(main, learning)}
    # Such as a moving average, which changes with no gradient.
    stored_in_half = (
        main.mixed.half_tensors.keys() & expected.keys() - reference.peak_gradients.keys()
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
        main.excess(distances, floors | {WHOLE: DISTANCE_FLOOR}),
        "has moved a distance that differs from FP32's by",
    )
    yield (
        main.excess(paths, floors | {WHOLE: PATH_FLOOR * epsilon**0.5}),
        "has changed in a way that differs from FP32's change by",
    )
    yield _buffer_excess(main), "differs from FP32's by"


def _steady(main: Comparison, names: list[str]) -> list[str]:
    """The parameters whose own movement can be judged. `gradients` judges the others."""
    seen, expected = (gradients_at_equal_weights(run) for run in (main.mixed, main.reference))
    return [
        name
        for name in names
        if main.reference.sizes[name] >= FEW
        and (name not in expected or joint_error(seen, expected, [name]) < NOISY_GRADIENT)
    ]


def _stall_excess(main: Comparison) -> Excess:
    """A slow average that stands still is close to FP32's for now, and far from it later."""
    expected = movement(main.reference)
    names = _moving_buffers(main)

    def shortfalls(run: Run) -> Errors:
        moved = movement(run)
        lengths = {name: norm(moved[name]) for name in names if name in moved}
        return {name: max(0.0, 1 - lengths[name] / norm(expected[name])) for name in lengths}

    return main.excess(shortfalls, dict.fromkeys(names, STALL_FLOOR))


def _moving_buffers(main: Comparison) -> list[str]:
    expected, seen = movement(main.reference), movement(main.mixed)
    return [
        name
        for name in sorted(main.reference.buffers & expected.keys() & seen.keys())
        if norm(expected[name]) > 0 and seen[name].shape == expected[name].shape
    ]


def _buffer_excess(main: Comparison) -> Excess:
    reference, epsilon = main.reference, main.runs.target.mode.epsilon
    expected, seen = movement(reference), movement(main.mixed)
    names = _moving_buffers(main)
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
        apart = differences(movement(run), expected, names)
        return {name: norm(apart[name]) / sizes[name] for name in names}

    floors = {
        name: BUFFER_FLOOR * epsilon + 2 * wander * reference.sizes[name] ** 0.5 / sizes[name]
        for name in names
    }
    return main.excess(errors, floors)
