"""Measures the error of the training loss."""

from ampcheck.numerics import floors
from ampcheck.numerics.comparison import Deviation, Errors, Subject
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.measure import Measure
from ampcheck.run.distances import loss_drifts
from ampcheck.run.observations import Kind
from ampcheck.run.record import Run
from ampcheck.text import number, percent


def loss_curve(experiment: Experiment, steps: int | None = None) -> Measure:
    """Measures each rank's largest loss drift from FP32, in all steps or in the first ones."""
    comparison = experiment.comparison
    references = comparison.reference.ranks

    def drifts(run: Run, rank: int) -> list[float]:
        return loss_drifts(run.ranks[rank], references[rank])[:steps]

    def errors(run: Run) -> Errors:
        return {subject: max(drifts(run, subject.rank), default=0.0) for subject in subjects}

    def describe(part: Deviation) -> tuple[int, str]:
        rank = part.subject.rank
        each_step = enumerate(drifts(comparison.mixed, rank))
        step = next(step for step, drift in each_step if drift > part.allowed)
        seen, expected = comparison.mixed.ranks[rank].losses[step], references[rank].losses[step]
        return step, (
            f"The loss departs from FP32's at step {step}: {number(seen)} against "
            f"{number(expected)}. It drifts by up to {percent(part.seen)}, and "
            f"{percent(part.allowed)} is allowed."
        )

    subjects = [Subject("the loss", rank=rank) for rank in range(len(references))]
    return Measure(
        experiment=experiment,
        comparison=comparison,
        kind=Kind.LOSS,
        errors=errors,
        floors=dict.fromkeys(subjects, floors.of_a_whole(experiment.target.mode)),
        describe=describe,
        steps=steps,
        tolerance=experiment.settings.loss_tolerance,
        is_at_equal_weights=steps == 1,
    )
