"""The `parity` check: the loss, the state and logged values match FP32's up to rounding."""

from collections.abc import Iterator

from ampcheck.checks._shared import Judgement, after_resuming, broken_in_fp32, inconclusive, verdict
from ampcheck.diagnosis.not_finite import explain_collapse
from ampcheck.diagnosis.resuming import explain_lost_moments
from ampcheck.numerics import floors
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.losses import loss_curve
from ampcheck.numerics.reads import read_measures
from ampcheck.numerics.resuming import has_lost_its_moments, resumed
from ampcheck.numerics.state import state_measures
from ampcheck.run.distances import loss_sizes
from ampcheck.verdict import Verdict


def parity(experiment: Experiment) -> Iterator[Verdict]:
    """Compares the whole training run with FP32: first the loss, then state, then logged values."""
    comparison = experiment.comparison
    if not any(update.taken for update in comparison.mixed.updates):
        reason = "The scaler skipped every update, so the model did not train."
        yield verdict(experiment, "failed", reason, explain_collapse(experiment))
        return
    if comparison.reference.is_broken:
        yield broken_in_fp32(experiment, comparison.reference)
        return
    curve = loss_curve(experiment)
    loss = curve.deviation
    judgement = Judgement(
        experiment,
        metrics={"loss_drift": loss.seen, "allowed_loss_drift": loss.allowed},
        series={
            "loss": comparison.mixed.losses,
            "reference_loss": comparison.reference.losses,
            "allowed": [loss.allowed * size for size in loss_sizes(comparison.reference)],
        },
    )
    yield from judgement.failures([curve, loss_curve(experiment, steps=1)])
    yield from judgement.failures(state_measures(experiment))
    yield from judgement.failures(read_measures(experiment, comparison))
    if again := resumed(experiment):
        if has_lost_its_moments(again.mixed, comparison.mixed):
            reason = "When the script resumes from its checkpoint, the optimizer's state is lost."
            yield verdict(experiment, "failed", reason, explain_lost_moments(again.mixed))
        # Its first updates are rightly skipped if the loss scale starts afresh.
        if any(update.taken for update in again.mixed.updates):
            yield from after_resuming(parity(again))
    # With a limit this wide, a model that learns half as much would pass.
    yield judgement.passed(*inconclusive(curve, loss, "the loss", widest=floors.MOST))
