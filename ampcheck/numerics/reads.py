"""Measures the errors of reads: values that leave torch, such as validation losses and metrics.

The values that one line reads over the steps form a series. A single step says little, because a
near tie can change an accuracy a lot. So a series is judged by its median error and its bias.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import inf, sqrt
from statistics import median
from typing import NamedTuple

from ampcheck.hooks.sketch import norm
from ampcheck.numerics import floors
from ampcheck.numerics.comparison import Comparison, Deviation, Errors, Subject
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.measure import Aspect, Measure
from ampcheck.numerics.outputs import steps_with_the_same_tokens
from ampcheck.run.distances import relative
from ampcheck.run.observations import FEW, FP32_NOISE, Key, Kind, Observation, example_errors
from ampcheck.run.plan import BEFORE_TRAINING
from ampcheck.run.record import Run
from ampcheck.text import number, percent


class Pair(NamedTuple):
    """One read in a run, and the same read in the reference."""

    key: Key
    seen: Observation
    expected: Observation


def when(step: int | None) -> str:
    if step is None:
        return "In a thread"
    return "Before training" if step == BEFORE_TRAINING else f"At step {step}"


def step_to_inspect(key: Key, run: Run) -> int:
    """Returns the step in which to look for the cause of a read's error.

    A read in another thread belongs to no step, but most such threads read once per step.
    """
    return min(key.occurrence, max(run.steps - 1, 0)) if key.step is None else key.step


def is_rounding_error(size: float, size_in_fp32: float) -> bool:
    """Whether a value is itself a rounding error, and so is expected to be far above FP32's."""
    return size_in_fp32 < FP32_NOISE and size > FEW * size_in_fp32


def read_measures(experiment: Experiment, comparison: Comparison) -> Iterator[Measure]:
    """Yields the measures of every series: median error, bias, lost variation and largest error."""
    series = _series(comparison)

    def pairs(run: Run, subject: Subject) -> list[Pair]:
        return _pairs(run, comparison.reference, subject.rank, series[subject])

    def errors(error_of: Callable[[list[Pair]], float], run: Run) -> Errors:
        return {subject: error_of(each) for subject in series if (each := pairs(run, subject))}

    def measure(
        error_of: Callable[[list[Pair]], float], floor: float, seen: str, aspect: Aspect = "error"
    ) -> Measure:
        def describe(part: Deviation) -> tuple[int, str]:
            each = pairs(comparison.mixed, part.subject)
            # A small value can be far off by chance, so the largest difference is inspected.
            worst = max(each, key=lambda pair: (error_of([pair]) > part.allowed, _distance(pair)))
            error = seen.format(percent(part.seen))
            sentence = f"{part.subject} {error}"
            if worst.seen.is_number:
                values = [number(float(each.values)) for each in (worst.seen, worst.expected)]
                sentence = f"{part.subject} is {' against '.join(values)}. It {error}"
            reason = f"{when(worst.key.step)}, {sentence}, and {percent(part.allowed)} is allowed."
            return step_to_inspect(worst.key, comparison.mixed), reason

        return Measure(
            experiment=experiment,
            comparison=comparison,
            kind=Kind.READ,
            aspect=aspect,
            errors=partial(errors, error_of),
            # If the user allows the loss to drift, the logged loss may drift as much.
            floors=dict.fromkeys(series, max(floor, experiment.settings.loss_tolerance or 0.0)),
            describe=describe,
            noise=partial(errors, _largest_error),
        )

    long_series = {each for each, keys in series.items() if len({k.step for k in keys}) >= FEW / 4}
    yield replace(measure(_typical_error, floors.NOISE, "is off by {}"), persistent=long_series)
    yield measure(_bias, floors.BIAS, "is off in one direction over all steps, typically by {}")
    yield measure(_lost_variation, floors.MOST, "is off by {} of its variation", "spread")
    # One step's error never fails by itself, but the rule checks whether an overflow caused it.
    yield measure(_largest_error, inf, "is off by {}")


def _series(comparison: Comparison) -> dict[Subject, list[Key]]:
    """Groups the reads that can be compared into series, one for each logged quantity."""
    lines: dict[Subject, list[Key]] = defaultdict(list)
    steps = steps_with_the_same_tokens(comparison.mixed, comparison.reference)
    for rank, run in enumerate(comparison.mixed.ranks):
        for key in run.of_kind(Kind.READ):
            if (key.step or 0) <= steps:
                lines[Subject(key.name, key.site, rank)].append(key)
    found: dict[Subject, list[Key]] = defaultdict(list)
    for subject, keys in lines.items():
        # A line that reads a few values in each step logs several quantities. A line that reads
        # many values, or reads in only one step, is looping over batches of one quantity.
        is_split = len({key.step for key in keys}) > 1 and all(k.occurrence < FEW for k in keys)
        for key in keys:
            found[subject._replace(part=key.occurrence if is_split else 0)].append(key)
    return {
        subject: keys
        for subject, keys in found.items()
        if _has_a_size(_pairs(comparison.mixed, comparison.reference, subject.rank, keys))
    }


def _pairs(run: Run, reference: Run, rank: int, keys: list[Key]) -> list[Pair]:
    """Pairs each read with the reference's, leaving out those that cannot be compared.

    A threshold may legitimately change what is read, and the `runs` check handles non-finite
    values.
    """
    seen, expected = run.ranks[rank].observed, reference.ranks[rank].observed
    pairs = (Pair(key, seen[key], expected[key]) for key in keys if key in seen and key in expected)
    return [pair for pair in pairs if _can_be_compared(pair.seen, pair.expected)]


def _can_be_compared(seen: Observation, expected: Observation) -> bool:
    is_alike = seen.shape == expected.shape and seen.is_discrete == expected.is_discrete
    return is_alike and not (seen.is_number and not (seen.is_finite and expected.is_finite))


def _has_a_size(pairs: list[Pair]) -> bool:
    """Whether a relative error is meaningful for the series. It is not for noise around zero."""
    if not pairs:
        return False
    numbers = [float(pair.expected.values) for pair in pairs if pair.expected.is_number]
    if numbers and min(numbers) <= 0 <= max(numbers):
        return False
    # A 16-bit rounding error is exactly zero in most steps, so only its largest shows its size.
    size = max(norm(pair.seen.values.double()) for pair in pairs)
    return not is_rounding_error(size, median(norm(p.expected.values.double()) for p in pairs))


def _error(pair: Pair) -> float:
    _, seen, expected = pair
    if expected.is_discrete:
        return float(example_errors(seen, expected).mean())
    return relative(
        norm(seen.values - expected.values), max(map(norm, (seen.values, expected.values)))
    )


def _distance(pair: Pair) -> float:
    return norm(pair.seen.values.double() - pair.expected.values.double())


def _largest_error(pairs: list[Pair]) -> float:
    return max(map(_error, pairs))


def _typical_error(pairs: list[Pair]) -> float:
    return median(map(_error, pairs))


def _bias(pairs: list[Pair]) -> float:
    """Returns how much too large or too small the values typically are, beyond chance."""
    shares = [
        float((seen.values.double() * expected.values).sum()) / norm(expected.values) ** 2 - 1
        for _, seen, expected in pairs
        # A smaller value may be FP32's own rounding error, which has no consistent sign.
        if not expected.is_discrete and norm(expected.values) > FP32_NOISE
    ]
    if not shares:
        return 0.0
    typical = median(shares)
    # Three standard errors of a median, from the median absolute deviation of normal noise.
    chance = 3 * 1.86 * median(abs(share - typical) for share in shares) / sqrt(len(shares))
    return max(abs(typical) - chance, 0.0)


def _lost_variation(pairs: list[Pair]) -> float:
    shares = [norm(a.values - b.values) / b.spread for _, a, b in pairs if b.spread]
    return median(shares or [0.0])
