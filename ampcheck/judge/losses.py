"""Measures the error of the training loss."""

from collections.abc import Iterator
from dataclasses import dataclass

from ampcheck.judge import floors
from ampcheck.judge.table import Row, Subject
from ampcheck.run.distances import loss_drifts, loss_sizes
from ampcheck.run.observations import SMALL_SHARE, Kind
from ampcheck.run.record import Run
from ampcheck.text import number, percent

CURVE, FIRST = "the loss", "the first loss"


@dataclass(frozen=True)
class LossRows:
    """The measure of each rank's largest drift from the reference, and of its first loss's error.

    The controls drift further with every step, so the first one has a much tighter limit.
    """

    training: Run | None = None
    """For late steps, the reference of the first ones.

    A loss that has fallen far below theirs is mostly rounding error, in any precision.
    """

    def __call__(self, run: Run, reference: Run, mixed: Run) -> Iterator[Row]:
        least = SMALL_SHARE * min(loss_sizes(self.training)) if self.training else 0.0
        for rank, (own, expected) in enumerate(zip(run.ranks, reference.ranks, strict=True)):
            drifts = loss_drifts(own, expected, least)
            for name, steps in ((CURVE, len(drifts)), (FIRST, 1)) if drifts else ():
                step = max(range(steps), key=drifts.__getitem__)
                loss, wanted = number(own.losses[step]), number(expected.losses[step])
                if loss == wanted:
                    loss, wanted = f"{own.losses[step]:.7g}", f"{expected.losses[step]:.7g}"
                is_of_itself = loss_sizes(expected)[step] < 2 * abs(expected.losses[step])
                off = percent(drifts[step]) + ("" if is_of_itself else " of the mean loss")
                yield Row(
                    kind=Kind.LOSS,
                    subject=Subject(name, rank=rank),
                    error=drifts[step],
                    floor=floors.aggregate_rtol(mixed.plan.mode),
                    step=step,
                    seen=f"At step {step}, the loss is {loss} against {reference.title}'s "
                    f"{wanted}. It is off by {off}",
                    is_at_equal_weights=name == FIRST,
                    is_detail=name == FIRST,
                )


loss_rows = LossRows()
