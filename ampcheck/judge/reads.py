"""Measures the errors of reads: values that leave torch, such as validation losses and metrics.

The values that one line reads over the steps form a series, whose absolute errors are compared with
its own size and its own spread. So it does not matter if single values are zero or near it.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from math import hypot, sqrt
from statistics import fmean, median
from typing import NamedTuple

import torch

from ampcheck.hooks.sketch import norm
from ampcheck.judge import floors
from ampcheck.judge.outputs import steps_with_the_same_tokens
from ampcheck.judge.table import Row, Subject, Test, when
from ampcheck.run.distances import relative
from ampcheck.run.observations import FEW, Key, Kind, Observation, example_errors, spread_of
from ampcheck.run.record import Run
from ampcheck.text import number, percent


class Pair(NamedTuple):
    """One read in a run, and the same read in the reference."""

    key: Key
    seen: Observation
    expected: Observation
    distance: float


def read_rows(run: Run, reference: Run, mixed: Run) -> Iterator[Row]:
    """Yields the error, the bias and the lost variation of every series."""
    steps = steps_with_the_same_tokens(run, reference)
    for subject, keys in _series(mixed).items():
        seen, expected = run.ranks[subject.rank].observed, reference.ranks[subject.rank].observed
        shared = [key for key in keys if key in seen and key in expected]
        pairs = [
            Pair(key, seen[key], expected[key], _distance(seen[key], expected[key]))
            for key in shared
            if (key.step or 0) <= steps and _can_be_compared(seen[key], expected[key])
        ]
        if pairs:
            yield from _rows_of_a_series(subject, pairs, mixed)
        elif any(key in seen and seen[key].is_finite for key in keys):
            why_not = "it has another shape in FP32" if shared else "the FP32 run does not read it"
            yield Row(kind=Kind.READ, subject=subject, why_not=why_not)
    for site in mixed.unkept_reads:
        subject = Subject("the later values", site)
        yield Row(kind=Kind.READ, subject=subject, why_not="one step reads too many of them")


def _rows_of_a_series(subject: Subject, pairs: list[Pair], mixed: Run) -> Iterator[Row]:
    worst = max(pairs, key=lambda pair: pair.distance)
    opening = f"{when(worst.key.step)}, {subject}"
    if worst.seen.is_number:
        values = [number(float(side.values)) for side in (worst.seen, worst.expected)]
        opening = f"{opening} is {' against '.join(values)}. It"

    def row(test: Test, error: float, floor: float, seen: str) -> Row:
        return Row(
            kind=Kind.READ,
            subject=subject,
            test=test,
            error=error,
            floor=floor,
            step=step_to_inspect(worst.key, mixed),
            seen=f"{opening} {seen.format(percent(error))}",
        )

    yield row(Test.ERROR, _error(pairs), floors.NOISE, "is off by {}")
    if worst.expected.is_discrete:
        return
    one_way = "is off in one direction over all steps, typically by {}"
    yield replace(row(Test.BIAS, _bias(pairs), floors.BIAS, one_way), is_detail=True)
    yield row(Test.SPREAD, _lost_variation(pairs), floors.SPREAD, "is off by {} of its variation")


def step_to_inspect(key: Key, run: Run) -> int:
    """Returns the step in which to look for the cause of a read's error.

    A read in another thread belongs to no step, but most such threads read once per step.
    """
    return min(key.occurrence, max(run.steps - 1, 0)) if key.step is None else key.step


def _series(mixed: Run) -> dict[Subject, list[Key]]:
    """Groups the reads into series, one for each logged quantity."""
    lines: dict[Subject, list[Key]] = defaultdict(list)
    for rank, run in enumerate(mixed.ranks):
        for key in run.reads:
            lines[Subject(key.name, key.site, rank)].append(key)
    found: dict[Subject, list[Key]] = defaultdict(list)
    for subject, keys in lines.items():
        # A line that reads a few values in each step logs several quantities. A line that reads
        # many values, or reads in only one step, is looping over batches of one quantity.
        is_split = len({key.step for key in keys}) > 1 and all(k.occurrence < FEW for k in keys)
        for key in keys:
            found[subject._replace(part=key.occurrence if is_split else 0)].append(key)
    return found


def _can_be_compared(seen: Observation, expected: Observation) -> bool:
    """A threshold may change what is read, and failures.py judges numbers that are not finite."""
    is_alike = seen.shape == expected.shape and seen.is_discrete == expected.is_discrete
    return is_alike and not (seen.is_number and not (seen.is_finite and expected.is_finite))


def _distance(seen: Observation, expected: Observation) -> float:
    return norm(seen.values.double() - expected.values.double())


def _error(pairs: list[Pair]) -> float:
    """Returns the series' relative error. For labels, it is the fraction that differ."""
    if all(pair.expected.is_discrete for pair in pairs):
        return fmean(float(example_errors(pair.seen, pair.expected).mean()) for pair in pairs)
    size = hypot(*(norm(pair.expected.values.double()) for pair in pairs))
    own_size = hypot(*(norm(pair.seen.values.double()) for pair in pairs))
    # A series of zeros has no size. It is a count or a share, so its error is taken as it is.
    return hypot(*(pair.distance for pair in pairs)) / max(size or sqrt(len(pairs)), own_size)


def _lost_variation(pairs: list[Pair]) -> float:
    """Returns the error as a share of the spread within each array that was read."""
    varying = [pair for pair in pairs if pair.expected.spread]
    distances, spreads = [p.distance for p in varying], [p.expected.spread for p in varying]
    by_step: dict[int | None, list[Pair]] = defaultdict(list)
    for pair in pairs:
        if pair.expected.is_element:
            by_step[pair.key.step].append(pair)
    for elements in by_step.values():
        if spread := spread_of(torch.cat([pair.expected.values for pair in elements])):
            distances += [pair.distance for pair in elements]
            spreads.append(spread)
    return relative(hypot(*distances), hypot(*spreads))


def _bias(pairs: list[Pair]) -> float:
    """Returns how much too large or too small the values typically are, beyond chance."""
    shares = [
        float((pair.seen.values.double() * pair.expected.values).sum()) / size**2 - 1
        for pair in pairs
        if (size := norm(pair.expected.values.double())) > 0
    ]
    if not shares:
        return 0.0
    typical = median(shares)
    # Three standard errors of a median, from the median absolute deviation of normal noise.
    chance = 3 * 1.86 * median(abs(share - typical) for share in shares) / sqrt(len(shares))
    return max(abs(typical) - chance, 0.0)
