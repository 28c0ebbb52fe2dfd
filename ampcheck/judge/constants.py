"""Measures the tensors inside the first step whose errors the loss can hide.

Small random weights make a model nearly blind to its positions, its masks and its choice of
experts. A trained model is not, so these are compared directly.
"""

from collections.abc import Iterator

from ampcheck.hardware.modes import FLOAT16
from ampcheck.hooks.sketch import norm
from ampcheck.judge import floors
from ampcheck.judge.table import Row, Subject, Test
from ampcheck.run.observations import Key, Kind, Observation
from ampcheck.run.record import Run
from ampcheck.text import percent


def constant_rows(run: Run, reference: Run, mixed: Run) -> Iterator[Row]:
    """Yields a row for each tensor that depends on no weight, and for the scores of each ranking.

    A key includes the op and the shape. A tensor that only one of the runs has belongs to a kernel
    or a branch that the dtype selects, whose result is compared in its place.
    """
    for rank, (own, expected) in enumerate(zip(run.ranks, reference.ranks, strict=True)):
        observed = expected.of_kind(Kind.CONSTANT) | expected.of_kind(Kind.SCORES)
        for key, wanted in observed.items():
            if key in own.observed:
                subject = Subject(key.name, key.site, rank, key.occurrence)
                measure = _constant if key.kind is Kind.CONSTANT else _scores
                yield measure(key, subject, own.observed[key], wanted, mixed)


def _constant(
    key: Key, subject: Subject, seen: Observation, expected: Observation, mixed: Run
) -> Row:
    """A wrong position matters however many others are right, so the worst element counts."""
    opening = f"At {key.site}, {key.name} depends on no weight, and"
    if seen.masked != expected.masked:
        (count,), (wanted_count,) = seen.masked, expected.masked
        error, floor = abs(count - wanted_count) / max(count, wanted_count), 0.0
        told = f"{opening} masks {count:,} positions against FP32's {wanted_count:,}"
        told += f". That is off by {percent(error)}"
    elif expected.is_discrete:
        error, floor = float((seen.values != expected.values).float().mean()), 0.0
        told = f"{opening} {percent(error)} of it differs from FP32's"
    else:
        # The value that marks a masked position depends on the dtype, and an epsilon may too.
        is_ordinary = expected.values.abs() < FLOAT16.largest / 2
        wanted = expected.values[is_ordinary]
        error, floor = 0.0, floors.NOISE
        if len(wanted) and wanted.min() < wanted.max():
            error = float((seen.values[is_ordinary] - wanted).abs().max() / wanted.abs().max())
        told = f"{opening} differs from FP32's by up to {percent(error)} of its largest value"
    return Row(kind=key.kind, subject=subject, error=error, floor=floor, seen=told)


def _scores(
    key: Key, subject: Subject, seen: Observation, expected: Observation, mixed: Run
) -> Row:
    """An error that is large beside the gaps between the scores reorders more than near ties."""
    size = norm(expected.values)
    error = norm(seen.values - expected.values) / size if expected.spread else 0.0
    return Row(
        kind=key.kind,
        subject=subject,
        test=Test.SPREAD,
        error=error,
        floor=floors.sign_flip_rtol(mixed.plan.mode),
        seen=f"At {key.site}, {key.name} differ from FP32's by {percent(error)} of their variation",
        is_detail=True,
    )
