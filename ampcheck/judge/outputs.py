"""Measures the errors of a model's outputs in inference, example by example."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from math import inf
from statistics import fmean, median
from typing import NamedTuple

from ampcheck.hooks.sketch import norm
from ampcheck.judge import floors
from ampcheck.judge.table import Row, Subject, Test
from ampcheck.run.observations import FEW, Key, Kind, Observation, example_errors
from ampcheck.run.record import Run, SiteKind
from ampcheck.text import percent

Batches = dict[int, tuple[Observation | None, Observation]]
"""For each step, an output and the reference's. The first is None if the run did not return it."""


class BatchError(NamedTuple):
    """The error of one output in one step."""

    error: float
    """The worst example's error. For labels and tokens, it is the fraction that differ."""
    step: int
    example: int


def output_rows(run: Run, reference: Run, mixed: Run) -> Iterator[Row]:
    """Yields each output's error in its worst example, and then its lost variation."""
    steps = steps_with_the_same_tokens(run, reference)
    errors: list[Row] = []
    spreads: list[Row] = []
    for subject in output_subjects(reference):
        if batches := _batches(run, reference, subject, steps):
            errors.append(_worst_example(subject, batches, mixed, reference.title))
            spreads.append(_lost_variation(subject, batches, mixed))
        else:
            why_not = "it has another shape in FP32, or follows from other tokens"
            yield Row(kind=Kind.OUTPUT, subject=subject, why_not=why_not, is_detail=True)
    yield from errors if run is mixed else _over_all_examples(errors, mixed)
    yield from spreads
    if steps < min(run.steps, reference.steps):
        subject = Subject(f"the outputs from call {steps} on")
        why_not = "the script gave its model other tokens than in FP32"
        yield Row(kind=Kind.OUTPUT, subject=subject, why_not=why_not, is_detail=True)


def _over_all_examples(rows: list[Row], mixed: Run) -> Iterator[Row]:
    """Gives outputs that are a list with one entry for each example the worst entry's error.

    A control then sets their limit as it does for the rows of one tensor. Which of a detector's
    images has a box on the edge is chance.
    """
    alike: dict[object, list[Row]] = defaultdict(list)
    for row in rows:
        alike[re.sub(r"\[\d+\]", "", row.subject.name, count=1), row.subject.rank].append(row)
    for entries in alike.values():
        is_by_example = len(entries) >= FEW and (len(entries),) == mixed.batch_shape[:1]
        worst = max(row.error for row in entries)
        yield from (replace(row, error=worst) if is_by_example else row for row in entries)


def steps_with_the_same_tokens(run: Run, reference: Run) -> int:
    """Returns the number of steps before a script generated different tokens than in FP32.

    A near tie can cause that, and later steps then cannot be compared.
    """
    tokens = reference.of_kind(Kind.TOKENS)
    apart = (
        key.step or 0
        for key, expected in tokens.items()
        if key in run.observed and not run.observed[key].values.equal(expected.values)
    )
    return min(apart, default=min(run.steps, reference.steps))


def output_subjects(reference: Run) -> list[Subject]:
    """Returns a subject for each output on each rank."""
    ranks = enumerate(reference.ranks)
    names = (Subject(key.name, rank=n) for n, run in ranks for key in run.of_kind(Kind.OUTPUT))
    return list(dict.fromkeys(names))


def _batches(run: Run, reference: Run, subject: Subject, steps: int) -> Batches:
    run, reference = run.ranks[subject.rank], reference.ranks[subject.rank]
    found: Batches = {}
    for step in range(steps):
        key = Key(Kind.OUTPUT, subject.name, step)
        seen, expected = run.observed.get(key), reference.observed.get(key)
        if expected and (not expected.is_optional or (seen and seen.shape == expected.shape)):
            found[step] = seen, expected
    return found


def _batch_errors(batches: Batches) -> Iterator[BatchError]:
    for step, (seen, expected) in batches.items():
        if seen is None:
            yield BatchError(1.0, step, 0)
        else:
            errors = example_errors(seen, expected)
            error = errors.mean() if expected.is_discrete else errors.max()
            yield BatchError(float(error), step, int(errors.argmax()))


def _worst_example(subject: Subject, batches: Batches, mixed: Run, title: str) -> Row:
    errors = list(_batch_errors(batches))
    worst, mode = max(errors), mixed.plan.mode
    place = f"example {worst.example}" + ("" if mixed.is_call else f" of batch {worst.step}")
    error, floor = worst.error, floors.per_tensor_rtol(mode)
    if is_discrete := any(expected.is_discrete for _, expected in batches.values()):
        error = fmean(batch.error for batch in errors)
        # A run with the same choices can tell whether even one changed label was a near tie. That
        # is not possible for a choice that is made outside torch.
        floor = 0.0 if SiteKind.CHOICE in mixed.sites else floors.aggregate_rtol(mode)
        seen = f"{percent(error)} of {subject} differs from {title}'s, for instance in {place}"
    elif error == inf:
        seen = f"In {place}, {subject} is infinite or NaN, but finite in {title}"
    elif (own := batches[worst.step][0]) is None:
        seen = f"{subject} is missing, although {title} has it"
    elif own.shape != (wanted := batches[worst.step][1].shape):
        seen = f"{subject} has the shape {list(own.shape)}, and {title}'s has {list(wanted)}"
        seen += f". That counts as an error of {percent(error)}"
    else:
        seen = f"In {place}, {subject} differs from {title}'s by {percent(error)}"
    is_infinite = error == inf
    return Row(
        kind=Kind.OUTPUT,
        subject=subject,
        test=Test.NON_FINITE if is_infinite else Test.ERROR,
        error=1.0 if is_infinite else error,
        floor=floor,
        step=worst.step,
        seen=seen,
        is_at_equal_weights=not is_discrete,
    )


def _lost_variation(subject: Subject, batches: Batches, mixed: Run) -> Row:
    """Values with a large offset can be close to FP32's, and still have lost all information."""
    shares = {
        step: norm(seen.values - expected.values) / expected.spread
        for step, (seen, expected) in batches.items()
        if expected.spread and seen and seen.values.shape == expected.values.shape
    }
    shares = shares or {0: 0.0}
    step, error = max(shares, key=shares.__getitem__), median(shares.values())
    opening = "The" if mixed.is_call else f"In batch {step},"
    return Row(
        kind=Kind.OUTPUT,
        subject=subject,
        test=Test.SPREAD,
        error=error,
        floor=floors.HALF_LOST,
        step=step,
        seen=f"{opening} {subject} has lost its variation. Its error is {percent(error)} of how "
        "much the values vary in FP32",
        is_detail=True,
    )
