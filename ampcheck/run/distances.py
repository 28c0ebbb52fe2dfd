"""Measures how far a run's losses, gradients and weights are from the reference's."""

from collections.abc import Iterable, Sequence
from math import hypot, inf
from statistics import fmean

from ampcheck.hooks.sketch import Sketches, norm
from ampcheck.run.observations import Kind
from ampcheck.run.record import Run, SiteKind

WHOLE = "the whole model"
NOISE_SHARE = 1e-3
"""A gradient below this fraction of its layer's largest is treated as FP32 rounding noise, which is
really closer to 1e-6.
"""
_NOISE_SHARE_OF_ELEMENTS = 0.03
"""An element below this fraction of its gradient's typical size is lost in rounding noise.

The value is about four bfloat16 epsilons.
"""
_SAME_FINGERPRINT = 0.02
IDLE_SHARE = 0.05
"""A weight change or gradient below this fraction of the typical one does not affect training."""


def relative(error: float, size: float) -> float:
    """Returns `error / size`. If the size is zero, it returns 0 for no error and otherwise inf."""
    if size > 0:
        return error / size
    return 0.0 if error == 0 else inf


def loss_sizes(reference: Run) -> list[float]:
    """Returns the denominator for each step's relative loss error.

    It is at least the mean loss, so that a loss near zero does not inflate the error.
    """
    mean = fmean(map(abs, reference.losses or [0.0]))
    return [max(abs(loss), mean) for loss in reference.losses]


def loss_drifts(run: Run, reference: Run, least_size: float = 0.0) -> list[float]:
    """Returns the relative difference between the two runs' losses at each step."""
    rows = zip(run.losses, reference.losses, loss_sizes(reference), strict=False)
    return [relative(abs(loss - expected), max(size, least_size)) for loss, expected, size in rows]


def joint_norm(sketches: Sketches, names: Iterable[str]) -> float:
    """Returns the norm of the named sketches, taken together as one vector."""
    return hypot(*(norm(sketches[name]) for name in names))


def differences(sketches: Sketches, expected: Sketches, names: Iterable[str]) -> Sketches:
    """Subtracts the expected sketches by name. A sketch missing from `sketches` counts as zero."""
    return {name: sketches.get(name, 0) - expected[name] for name in names}


def joint_error(sketches: Sketches, expected: Sketches, names: list[str]) -> float:
    """Returns the relative error of the named sketches, taken together as one vector."""
    error = joint_norm(differences(sketches, expected, names), names)
    return relative(error, joint_norm(expected, names))


def starts_alike(run: Run, reference: Run) -> bool:
    """Whether both runs start from the same weights, allowing for rounding to 16 bits."""
    names = [name for name in reference.weights if name in reference.start]
    if any(run.sizes.get(name) != reference.sizes[name] for name in names):
        return False
    start, expected = (
        {n: each.start[n].nan_to_num(0, 0, 0) for n in names} for each in (run, reference)
    )
    is_rounded = run.half_tensors or SiteKind.ENGINE_MADE in run.sites
    return joint_error(start, expected, names) < (0.01 if is_rounded else 1e-4)


def is_same_fingerprint(one: Sequence[float], other: Sequence[float]) -> bool:
    """Whether two fingerprints are of the same tensors, allowing for rounding to 16 bits."""
    pairs = zip(one, other, strict=False)
    return len(one) == len(other) and all(abs(a - b) <= _SAME_FINGERPRINT for a, b in pairs)


def first_other_batch(run: Run, reference: Run) -> int | None:
    """Returns the first step in which a script gave its model other inputs than in `reference`."""
    steps = [
        key.step or 0
        for own, expected in zip(run.ranks, reference.ranks, strict=False)
        for key, inputs in expected.of_kind(Kind.INPUTS).items()
        if key in own.observed
        and not is_same_fingerprint(own.observed[key].values.tolist(), inputs.values.tolist())
    ]
    return min(steps, default=None)


def owner(name: str) -> str:
    """Returns the name of the module that holds this parameter."""
    return name.rpartition(".")[0]


def without_true_gradient(reference: Run) -> set[str]:
    """Returns parameters whose gradient is only rounding noise, like a bias before BatchNorm."""
    largest: dict[str, float] = {}
    for name, size in reference.peak_gradients.items():
        largest[owner(name)] = max(size, largest.get(owner(name), 0.0))
    return {
        name
        for name, size in reference.peak_gradients.items()
        if size <= NOISE_SHARE * largest[owner(name)]
    }


def true_movement(run: Run, reference: Run) -> Sketches:
    """Returns each tensor's change over the run, zeroing elements that have no real gradient.

    An example is the key part of a fused attention bias. Adam moves such elements at full speed on
    rounding noise alone.
    """
    moved = dict(run.movement)
    for name in moved.keys() & reference.peak_gradients.keys():
        if (peaks := reference.state[name].peak_elements) is not None:
            noise = _NOISE_SHARE_OF_ELEMENTS * reference.peak_gradients[name]
            moved[name] = moved[name] * (peaks > noise)
    return moved


def learning_parameters(reference: Run) -> list[str]:
    """Returns the parameters that really train: they have a real gradient, and it moves them."""
    moved = reference.movement
    names = [
        name for name in reference.weights if name in moved and name in reference.peak_gradients
    ]
    elements = sum(reference.sizes[name] for name in names)
    typical = joint_norm(moved, names) / max(elements, 1) ** 0.5
    noise = without_true_gradient(reference)
    return [
        name
        for name in names
        if name not in noise
        and norm(moved[name]) >= IDLE_SHARE * typical * reference.sizes[name] ** 0.5
    ]


def scales_of(run: Run) -> list[float]:
    """Returns the loss scale at each step."""
    by_step = {change.step: change.before for change in reversed(run.scale_changes)}
    scales, scale = [], by_step[min(by_step)] if by_step else run.final_scale or 1.0
    for step in range(run.steps):
        scales.append(scale := by_step.get(step, scale))
    return scales
