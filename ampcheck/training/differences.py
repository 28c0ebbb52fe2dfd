"""How far a run is from its reference."""

from collections.abc import Iterable
from math import hypot, inf
from statistics import fmean

from ampcheck.training.run import Run, Update
from ampcheck.training.sketch import Sketches, norm

WHOLE = "the whole model"
_NOISE_SHARE = 1e-3
_IDLE_SHARE = 0.05


def relative(error: float, size: float) -> float:
    return error / size if size > 0 else (0.0 if error == 0 else inf)


def loss_sizes(reference: Run) -> list[float]:
    """What each step's difference is a share of. The mean keeps a loss near zero in proportion."""
    mean = fmean(map(abs, reference.losses))
    return [max(abs(loss), mean) for loss in reference.losses]


def loss_drifts(run: Run, reference: Run) -> list[float]:
    rows = zip(run.losses, reference.losses, loss_sizes(reference), strict=False)
    return [relative(abs(loss - expected), size) for loss, expected, size in rows]


def movement(run: Run) -> Sketches:
    """Buffers that hold infinities or changed their size have none."""
    return {
        name: run.end[name] - start
        for name, start in run.start.items()
        if name in run.end and run.end[name].shape == start.shape and norm(start) < inf
    }


def joint_norm(sketches: Sketches, names: Iterable[str]) -> float:
    return hypot(*(norm(sketches[name]) for name in names))


def differences(sketches: Sketches, expected: Sketches, names: Iterable[str]) -> Sketches:
    """What is missing from `sketches` counts as zero."""
    return {name: sketches.get(name, 0) - expected[name] for name in names}


def joint_error(sketches: Sketches, expected: Sketches, names: list[str]) -> float:
    error = joint_norm(differences(sketches, expected, names), names)
    return relative(error, joint_norm(expected, names))


def owner(name: str) -> str:
    """The module that holds a parameter."""
    return name.rpartition(".")[0]


def without_true_gradient(reference: Run) -> set[str]:
    """Parameters whose gradient is only rounding noise, such as a bias before BatchNorm."""
    largest: dict[str, float] = {}
    for name, size in reference.peak_gradients.items():
        largest[owner(name)] = max(size, largest.get(owner(name), 0.0))
    return {
        name
        for name, size in reference.peak_gradients.items()
        if size <= _NOISE_SHARE * largest[owner(name)]
    }


def learning_parameters(reference: Run) -> list[str]:
    """Those whose training matters: they have a true gradient, and it moves them."""
    moved = movement(reference)
    names = [name for name in moved if name in reference.peak_gradients]
    elements = sum(reference.sizes[name] for name in names)
    typical = joint_norm(moved, names) / max(elements, 1) ** 0.5
    noise = without_true_gradient(reference)
    return [
        name
        for name in names
        if name not in noise
        and norm(moved[name]) >= _IDLE_SHARE * typical * reference.sizes[name] ** 0.5
    ]


def first_gradients(run: Run) -> Update | None:
    """The first update alone is made at equal weights: it changes them for all later ones."""
    return next((update for update in run.updates if update.taken and update.gradients), None)


def gradients_at_equal_weights(run: Run) -> Sketches:
    """Each optimizer's gradients in the first step that updated."""
    first = first_gradients(run)
    same_step = [update for update in run.updates if first and update.step == first.step]
    return {
        name: values
        for update in reversed(same_step)
        for name, values in (update.gradients or {}).items()
    }
