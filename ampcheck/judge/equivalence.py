"""The measures that compare two versions of the same code: two revisions, or two functions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ampcheck.hooks.sketch import norm
from ampcheck.judge import floors
from ampcheck.judge.gradients import GradientRows
from ampcheck.judge.table import Measure, Row, RowKey, Subject, Test
from ampcheck.run.distances import WHOLE, relative, true_movement, without_true_gradient
from ampcheck.run.observations import Kind, Observation
from ampcheck.run.record import Run
from ampcheck.text import percent

LESS_ACCURATE = 3.0
"""How many times the old code's error against FP32 the new code may have."""


@dataclass(frozen=True)
class SameGradients:
    """The measure of the first gradients, of which either version may lack some."""

    old: Run

    def __call__(self, run: Run, reference: Run, mixed: Run) -> Iterator[Row]:
        if reference.first_gradients:
            rows = GradientRows(self.old)(run, reference, mixed)
            # What is left out is rounding noise in both versions, and would be listed every time.
            yield from (row for row in rows if row.test is Test.ERROR and not row.why_not)
        own, expected = (_with_gradients(each) for each in (run, reference))
        for name in sorted((own ^ expected) & run.sizes.keys() & reference.sizes.keys()):
            here, there = ("a", "none") if name in own else ("no", "one")
            yield Row(
                kind=Kind.GRADIENT,
                subject=Subject(name),
                test=Test.EVENT,
                error=1.0,
                floor=floors.HALF_LOST,
                seen=f"{name} gets {here} gradient, and {reference.title} gives it {there}",
            )


def _with_gradients(run: Run) -> set[str]:
    """A gradient of zeros counts as none, and so does one that is only rounding noise."""
    names = {name for name, peak in run.peak_gradients.items() if peak > 0}
    return names - without_true_gradient(run)


def mask_rows(run: Run, reference: Run, mixed: Run) -> Iterator[Row]:
    """Compares how many of each output's values are infinite or masked, which count as zeros."""
    for key, expected in reference.of_kind(Kind.OUTPUT).items():
        seen = run.observed.get(key)
        if seen and seen.shape == expected.shape and _masked(seen) != _masked(expected):
            yield Row(
                kind=Kind.OUTPUT,
                subject=Subject(key.name),
                test=Test.EVENT,
                error=1.0,
                floor=floors.HALF_LOST,
                step=key.step or 0,
                seen=f"{key.name} has {sum(_masked(seen)):,} infinite or masked values, and "
                f"{reference.title}'s has {sum(_masked(expected)):,}",
            )


def _masked(seen: Observation) -> list[int]:
    return list(map(max, seen.not_finite, seen.masked))


def update_rows(run: Run, reference: Run, mixed: Run) -> Iterator[Row]:
    """Measures each weight's and each buffer's change over all the steps."""
    moved, wanted = true_movement(run, reference), true_movement(reference, reference)
    noise = without_true_gradient(reference)
    for name in reference.sizes:
        if name in noise or name not in moved or name not in wanted:
            continue
        if moved[name].shape == wanted[name].shape:
            size = max(norm(moved[name]), norm(wanted[name]))
            # Each update is rounded to the weight's own precision, however small that update is.
            stored = mixed.plan.mode.epsilon * norm(reference.end[name]) * run.steps**0.5
            error = relative(max(norm(moved[name] - wanted[name]) - stored, 0.0), size)
            yield Row(
                kind=Kind.STATE,
                subject=Subject(name),
                error=error,
                floor=floors.per_tensor_rtol(mixed.plan.mode),
                step=mixed.steps - 1,
                seen=f"After step {mixed.steps - 1}, the change in {name} differs from "
                f"{reference.title}'s by {percent(error)}",
                is_detail=True,
            )


def buffer_rows(run: Run, reference: Run, mixed: Run) -> Iterator[Row]:
    """Measures the change in each buffer that both of two functions write to.

    A buffer that only one writes to may be a cache, which the other has no need of.
    """
    for row in update_rows(run, reference, mixed):
        name = row.subject.name
        if all(name in each.buffers and norm(each.movement[name]) > 0 for each in (run, reference)):
            seen = f"The change in {name} differs from {reference.title}'s by {percent(row.error)}"
            yield replace(row, seen=seen)


@dataclass(frozen=True, eq=False)
class NoLessAccurate:
    """A measure against FP32 whose floors are raised to a multiple of the old code's errors.

    It leaves out what depends on the path that training takes, where such a ratio is chance.
    """

    measure: Measure
    old_errors: Mapping[RowKey, float]
    title: str
    """What a message calls the old code."""

    def __call__(self, run: Run, reference: Run, mixed: Run) -> Iterator[Row]:
        for row in filter(_is_of_one_pass, self.measure(run, reference, mixed)):
            if row.key in self.old_errors or row.test.is_yes_or_no:
                old = self.old_errors.get(row.key, 0.0)
                aside = "" if row.test.is_yes_or_no else f" ({self.title}: {percent(old)})"
                floor = max(row.floor, LESS_ACCURATE * old)
                yield replace(row, floor=floor, seen=row.seen + aside)


def _is_of_one_pass(row: Row) -> bool:
    if row.kind in (Kind.GRADIENT, Kind.OUTPUT):
        return not row.why_not
    is_a_weights_stall = row.test is Test.STALL and row.subject.name != WHOLE
    return row.is_at_equal_weights or is_a_weights_stall
