"""Measures the gradient errors of one update, which starts from the same weights as FP32."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median

from ampcheck.hardware.modes import MODES
from ampcheck.hooks.sketch import Sketches, norm
from ampcheck.judge import floors
from ampcheck.judge.table import Row, Subject, Test
from ampcheck.run.distances import (
    IDLE_SHARE,
    WHOLE,
    differences,
    joint_error,
    joint_norm,
    learning_parameters,
    owner,
    relative,
    without_true_gradient,
)
from ampcheck.run.observations import FEW, SMALL_SHARE, Kind
from ampcheck.run.record import Run
from ampcheck.text import percent

_NOTABLE = 0.1
"""The fraction of a gradient's non-zero elements that must become zero to count as underflow."""


@dataclass(frozen=True)
class GradientRows:
    """The measure of each parameter's gradient, and of all the gradients together."""

    training: Run
    """The reference for all the steps, which shows what each parameter's gradient is worth."""
    earlier: Run | None = None
    """For late steps, the reference of the first ones, in which the model still learnt."""
    small: Run | None = None
    """For one step at the production size, the reference of the several steps at the small one."""

    def __call__(self, run: Run, reference: Run, mixed: Run) -> Iterator[Row]:
        expected, mode = reference.first_gradients, mixed.plan.mode
        names = compared_parameters(self.training, reference) or list(expected)
        blank = Row(
            kind=Kind.GRADIENT,
            subject=Subject(WHOLE),
            step=mixed.first_update.step if mixed.first_update else 0,
            is_detail=True,
        )
        lead, lost = _opening(mixed, blank.step), lost_shares(run, reference)
        for name in names:
            if norm(expected[name]) >= self._dormant(name):
                share = percent(lost.get(name, 0.0))
                yield replace(
                    blank,
                    subject=Subject(name),
                    test=Test.UNDERFLOW,
                    error=(error := own_error(run, reference, name) if name in lost else 0.0),
                    floor=floors.HALF_LOST,
                    seen=f"{lead}gradient of {name} is zero in {share} of the elements that are "
                    f"non-zero in FP32. It is off by {percent(error)}",
                )
        # A model that has converged has little gradient left, and most of that is rounding error.
        first = (self.earlier or self.training).first_gradients
        is_learning = joint_norm(expected, expected) >= SMALL_SHARE * joint_norm(first, first)
        blank = replace(blank, is_at_equal_weights=is_learning)

        def error_row(name: str, error: float, floor: float) -> Row:
            whose = "" if name == WHOLE and mixed.is_call else f" of {name}"
            seen = f"{lead}gradient{whose} differs from {reference.title}'s by {percent(error)}"
            return replace(blank, subject=Subject(name), error=error, floor=floor, seen=seen)

        apart = differences(run.first_gradients, expected, names)
        for name, size in self._sizes(expected, names).items():
            if size:
                error = relative(norm(apart[name]), size)
                yield error_row(name, error, floors.per_tensor_rtol(mode))
        error = joint_error(run.first_gradients, expected, names)
        whole = error_row(WHOLE, error, floors.aggregate_rtol(mode))
        why_not = "it is zero in FP32" if error and not joint_norm(expected, names) else ""
        yield replace(whole, is_detail=not is_learning, why_not=why_not)
        for name in expected.keys() - set(names):
            why_not = "it is only rounding noise in FP32, or too small to move the weight"
            yield replace(blank, subject=Subject(name), why_not=why_not)

    def _dormant(self, name: str) -> float:
        """Returns the norm below which a gradient is negligible, as behind a tiny layer scale."""
        longer = self.earlier or self.small or self.training
        weight = longer.state.get(name) or self.training.state[name]
        peak = (weight.peak_gradient or 0.0) * self._shrinking
        return float(IDLE_SHARE * peak * weight.size**0.5)

    @cached_property
    def _shrinking(self) -> float:
        """How much smaller all gradients are than at the small size, as a mean of more terms is."""
        if self.small is None:
            return 1.0
        full, small = self.training.first_gradients, self.small.first_gradients
        return min(relative(joint_norm(full, full), joint_norm(small, small)), 1.0)

    def _sizes(self, expected: Sketches, names: list[str]) -> dict[str, float]:
        """Returns the norm by which each parameter's error is divided to make it relative."""
        elements = self.training.sizes
        rms = {name: norm(expected[name]) / max(elements[name], 1) ** 0.5 for name in names}
        typical = median(rms.values() or [0.0])
        sizes = {}
        for name in names:
            least = SMALL_SHARE * typical
            if elements[name] < FEW:
                # A sum of a few terms can cancel by chance, as a classifier's bias does on balanced
                # labels. Its layer's other gradients show how large the terms are.
                least = max([least, *(rms[n] for n in names if owner(n) == owner(name))])
            least_norm = least * elements[name] ** 0.5
            sizes[name] = max(norm(expected[name]), least_norm, self._dormant(name))
        return sizes


def _opening(mixed: Run, step: int) -> str:
    if mixed.is_call:
        return "The "
    if mixed.plan.weights is None:
        return f"At step {step}, the "
    return f"With the weights that FP32 had at step {mixed.plan.weights.snapshot_after}, the "


def compared_parameters(training: Run, reference: Run) -> list[str]:
    """Returns the parameters that learn in `training`, and that have a gradient in `reference`."""
    return [name for name in learning_parameters(training) if name in reference.first_gradients]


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
    felt = floors.HALF_LOST * floors.aggregate_rtol(MODES["fp16"])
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
