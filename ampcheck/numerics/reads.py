"""Measures the errors of the values that leave torch, such as validation losses and metrics.

What one line reads in each step is a series. A single step of it says little, since a near tie can
move an accuracy a long way. So a series is judged by its typical error, and by its bias.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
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
    """A thread's read belongs to no step, but most threads read once for each."""
    return min(key.occurrence, max(run.steps - 1, 0)) if key.step is None else key.step


def is_rounding_error(size: float, size_in_fp32: float) -> bool:
    """Whether a value is itself a rounding error, and so rightly far larger than FP32's."""
    return size_in_fp32 < FP32_NOISE and size > FEW * size_in_fp32


def read_measures(experiment: Experiment, comparison: Comparison) -> Iterator[Measure]:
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
            first = next((pair for pair in each if error_of([pair]) > part.allowed), each[0])
            error = seen.format(percent(part.seen))
            told = f"{part.subject} {error}"
            if first.seen.is_number:
                values = [number(float(each.values)) for each in (first.seen, first.expected)]
                told = f"{part.subject} is {' against '.join(values)}. It {error}"
            reason = f"{when(first.key.step)}, {told}, and {percent(part.allowed)} is allowed."
            return step_to_inspect(first.key, comparison.mixed), reason

        return Measure(
            experiment=experiment,
            comparison=comparison,
            kind=Kind.READ,
            aspect=aspect,
            errors=partial(errors, error_of),
            # A user who allows the loss some drift allows it to the logged loss too.
            floors=dict.fromkeys(series, max(floor, experiment.settings.loss_tolerance or 0.0)),
            describe=describe,
            noise=partial(errors, _largest_error),
        )

    yield measure(_typical_error, floors.NOISE, "is off by {}")
    yield measure(_bias, floors.BIAS, "is biased by {}")
    yield measure(_lost_variation, floors.MOST, "is off by {} of its variation", "spread")
    # No single step fails by itself, but the rule looks whether an overflow caused its error.
    yield measure(_largest_error, inf, "is off by {}")


def _series(comparison: Comparison) -> dict[Subject, list[Key]]:
    """The reads that can be judged, by what they are taken to be the same quantity of."""
    lines: dict[Subject, list[Key]] = defaultdict(list)
    steps = steps_with_the_same_tokens(comparison.mixed, comparison.reference)
    for rank, run in enumerate(comparison.mixed.ranks):
        for key in run.of_kind(Kind.READ):
            if (key.step or 0) <= steps:
                lines[Subject(key.name, key.site, rank)].append(key)
    found: dict[Subject, list[Key]] = defaultdict(list)
    for subject, keys in lines.items():
        # A line that reads a few values in each step logs several things. One that reads many, or
        # reads in one step only, is in a loop over batches.
        is_split = len({key.step for key in keys}) > 1 and all(k.occurrence < FEW for k in keys)
        for key in keys:
            found[subject._replace(part=key.occurrence if is_split else 0)].append(key)
    return {
        subject: keys
        for subject, keys in found.items()
        if _has_a_size(_pairs(comparison.mixed, comparison.reference, subject.rank, keys))
    }


def _pairs(run: Run, reference: Run, rank: int, keys: list[Key]) -> list[Pair]:
    """A threshold may rightly change what is read. `runs` judges what is not finite."""
    seen, expected = run.ranks[rank].observed, reference.ranks[rank].observed
    pairs = (Pair(key, seen[key], expected[key]) for key in keys if key in seen and key in expected)
    return [pair for pair in pairs if _can_be_compared(pair.seen, pair.expected)]


def _can_be_compared(seen: Observation, expected: Observation) -> bool:
    is_alike = seen.shape == expected.shape and seen.is_discrete == expected.is_discrete
    return is_alike and not (seen.is_number and not (seen.is_finite and expected.is_finite))


def _has_a_size(pairs: list[Pair]) -> bool:
    """False for a number that is noise around zero, of which no share means anything."""
    if not pairs:
        return False
    numbers = [float(pair.expected.values) for pair in pairs if pair.expected.is_number]
    if numbers and min(numbers) <= 0 <= max(numbers):
        return False
    size = median(norm(pair.seen.values.double()) for pair in pairs)
    return not is_rounding_error(size, median(norm(p.expected.values.double()) for p in pairs))


def _error(pair: Pair) -> float:
    _, seen, expected = pair
    if expected.is_discrete:
        return float(example_errors(seen, expected).mean())
    return relative(
        norm(seen.values - expected.values), max(map(norm, (seen.values, expected.values)))
    )


def _largest_error(pairs: list[Pair]) -> float:
    return max(map(_error, pairs))


def _typical_error(pairs: list[Pair]) -> float:
    return median(map(_error, pairs))


def _bias(pairs: list[Pair]) -> float:
    """How much too large or too small the values typically are, beyond what chance explains."""
    shares = [
        float((seen.values.double() * expected.values).sum()) / norm(expected.values) ** 2 - 1
        for _, seen, expected in pairs
        # A smaller value may be FP32's own rounding, which has no direction.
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
