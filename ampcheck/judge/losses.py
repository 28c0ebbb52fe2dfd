"""Measures the error of the training loss."""

from collections.abc import Iterator

from ampcheck.judge import floors
from ampcheck.judge.table import Row, Subject
from ampcheck.run.distances import loss_drifts
from ampcheck.run.observations import Kind
from ampcheck.run.record import Run
from ampcheck.text import number, percent

CURVE, FIRST = "the loss", "the first loss"


def loss_rows(run: Run, reference: Run, mixed: Run) -> Iterator[Row]:
    """Yields each rank's largest drift from the reference, and its error in the first step.

    The controls drift further with every step, so the first one has a much tighter limit.
    """
    for rank, (own, expected) in enumerate(zip(run.ranks, reference.ranks, strict=True)):
        drifts = loss_drifts(own, expected)
        for name, steps in (CURVE, len(drifts)), (FIRST, 1):
            if not drifts:
                continue
            step = max(range(steps), key=drifts.__getitem__)
            values = f"{number(own.losses[step])} against FP32's {number(expected.losses[step])}"
            yield Row(
                kind=Kind.LOSS,
                subject=Subject(name, rank=rank),
                error=drifts[step],
                floor=floors.aggregate_rtol(mixed.plan.mode),
                step=step,
                seen=f"At step {step}, the loss is {values}. It is off by {percent(drifts[step])}",
                is_at_equal_weights=name == FIRST,
                is_detail=name == FIRST,
            )
