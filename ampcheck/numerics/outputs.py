"""Measures the errors of a model's outputs in inference, example by example."""

from collections.abc import Iterator
from math import inf
from statistics import fmean, median
from typing import NamedTuple

from ampcheck.hooks.sketch import norm
from ampcheck.numerics import floors
from ampcheck.numerics.comparison import Deviation, Errors, Subject
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.measure import Measure
from ampcheck.run.observations import Key, Kind, Observation, example_errors
from ampcheck.run.record import Run
from ampcheck.text import percent


class BatchError(NamedTuple):
    """The error of one output in one step."""

    error: float
    """The worst example's error. For labels and tokens, it is the fraction that differ."""
    step: int
    example: int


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


def is_discrete(reference: Run, subject: Subject) -> bool:
    """Whether the output is made of discrete values, such as labels or tokens."""
    return any(expected.is_discrete for _, _, expected in _pairs(reference, reference, subject))


def _pairs(
    run: Run, reference: Run, subject: Subject
) -> Iterator[tuple[int, Observation | None, Observation]]:
    run, reference = run.ranks[subject.rank], reference.ranks[subject.rank]
    for step in range(steps_with_the_same_tokens(run, reference)):
        key = Key(Kind.OUTPUT, subject.name, step)
        seen, expected = run.observed.get(key), reference.observed.get(key)
        if expected and (not expected.is_optional or (seen and seen.shape == expected.shape)):
            yield step, seen, expected


def batch_errors(run: Run, reference: Run, subject: Subject) -> list[BatchError]:
    """Returns the output's error in each step. An output that is missing has an error of 1."""
    found = []
    for step, seen, expected in _pairs(run, reference, subject):
        if seen is None:
            found.append(BatchError(1.0, step, 0))
        else:
            errors = example_errors(seen, expected)
            error = errors.mean() if expected.is_discrete else errors.max()
            found.append(BatchError(float(error), step, int(errors.argmax())))
    return found


def output_error(run: Run, reference: Run, subject: Subject) -> float:
    """Returns the output's worst error in any step or, for a discrete output, its mean error."""
    errors = [each.error for each in batch_errors(run, reference, subject)] or [0.0]
    return fmean(errors) if is_discrete(reference, subject) else max(errors)


def worst_example(experiment: Experiment, subject: Subject, floor: float) -> Measure:
    """Measures one output's error, and names the example in which it is largest."""
    comparison = experiment.inference

    def describe(part: Deviation) -> tuple[int, str]:
        worst = max(batch_errors(comparison.mixed, comparison.reference, subject))
        place = f"example {worst.example} of batch {worst.step}"
        share, limit = percent(part.seen), f"{percent(part.allowed)} is allowed"
        if is_discrete(comparison.reference, subject):
            reason = (
                f"{share} of {subject} differs from FP32's, for instance in {place}, and {limit}."
            )
        elif worst.error == inf:
            reason = f"In {place}, {subject} is infinite or NaN, but finite in FP32."
        else:
            reason = f"In {place}, {subject} differs from FP32's by {share}, and {limit}."
        return worst.step, reason

    return Measure(
        experiment=experiment,
        comparison=comparison,
        kind=Kind.OUTPUT,
        errors=lambda run: {subject: output_error(run, comparison.reference, subject)},
        floors={subject: floor},
        describe=describe,
        is_at_equal_weights=floor > 0,
    )


def lost_variation(experiment: Experiment) -> Measure:
    """Measures each output's error relative to its spread, instead of its size.

    Values with a large offset can be close to FP32's, and still have lost all their information.
    """
    comparison = experiment.inference
    subjects = output_subjects(comparison.reference)

    def shares(run: Run, subject: Subject) -> dict[int, float]:
        return {
            step: norm(seen.values - expected.values) / expected.spread
            for step, seen, expected in _pairs(run, comparison.reference, subject)
            if expected.spread and seen and seen.values.shape == expected.values.shape
        }

    def errors(run: Run) -> Errors:
        return {subject: median(shares(run, subject).values() or [0.0]) for subject in subjects}

    def describe(part: Deviation) -> tuple[int, str]:
        each = shares(comparison.mixed, part.subject)
        step = max(each, key=each.__getitem__)
        return step, (
            f"In batch {step}, {part.subject} has lost its variation. Its error is "
            f"{percent(part.seen)} of how much the values vary in FP32, and "
            f"{percent(part.allowed)} is allowed."
        )

    return Measure(
        experiment=experiment,
        comparison=comparison,
        kind=Kind.OUTPUT,
        aspect="spread",
        errors=errors,
        floors=dict.fromkeys(subjects, floors.MOST),
        describe=describe,
    )
