"""The `parity` check: the loss, the state and logged values match FP32's up to rounding."""

from collections.abc import Iterator
from dataclasses import replace

from ampcheck.checks._endings import after_resuming, broken_in_fp32
from ampcheck.checks._judging import Judgement, failure
from ampcheck.diagnosis.not_finite import explain_collapse
from ampcheck.diagnosis.resuming import explain_lost_moments
from ampcheck.judge.constants import constant_rows
from ampcheck.judge.losses import loss_rows
from ampcheck.judge.reads import read_rows
from ampcheck.judge.state import decay_rows, state_rows, variable_rows
from ampcheck.numerics.comparison import Comparison
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.question import Question
from ampcheck.numerics.resuming import has_lost_its_moments, resumed
from ampcheck.run.distances import loss_sizes
from ampcheck.run.record import Run
from ampcheck.verdict import Verdict


def parity(experiment: Experiment) -> Iterator[Verdict]:
    """Compares the whole training run with FP32: first the loss, then state, then logged values."""
    comparison = experiment.comparison
    if not any(update.taken for update in comparison.mixed.updates):
        reason = "The scaler skipped every update, so the model did not train."
        yield failure(experiment, reason, lambda: explain_collapse(experiment))
        return
    if comparison.reference.is_broken:
        yield broken_in_fp32(experiment, comparison.reference)
        return
    # A loss that can be negative, as PPO's, is a small difference of larger terms.
    may_cancel = any(loss <= 0 for loss in comparison.reference.losses)
    losses = Question(experiment, comparison, loss_rows, is_arbitrary=may_cancel)
    judgement = _with_figures(losses)
    yield from judgement.failures(losses)
    final = comparison.over_the_same_steps
    yield from judgement.failures(Question(experiment, final, state_rows))
    if probe := _with_zero_gradients(final):
        yield from judgement.failures(Question(experiment, probe, decay_rows))
    yield from judgement.failures(Question(experiment, final, variable_rows, is_arbitrary=True))
    yield from judgement.failures(Question(experiment, comparison, read_rows, is_arbitrary=True))
    yield from judgement.failures(Question(experiment, comparison, constant_rows, steps=1))
    if again := resumed(experiment):
        yield from resumed_parity(again, comparison.mixed)
    yield judgement.passed()


def resumed_parity(again: Experiment, first: Run) -> Iterator[Verdict]:
    """Yields the faults of a script that goes on from the checkpoint of the run `first`."""
    if has_lost_its_moments(again.mixed, first):
        reason = "When the script resumes from its checkpoint, the optimizer's state is lost."
        yield failure(again, reason, lambda: explain_lost_moments(again.mixed))
    # Its first updates are rightly skipped if the loss scale starts afresh.
    if any(update.taken for update in again.mixed.updates):
        yield from after_resuming(parity(again))


def _with_figures(losses: Question) -> Judgement:
    """Returns a judgement that holds the metrics and the chart of the loss."""
    mixed, reference = losses.comparison.mixed, losses.comparison.reference
    curve = max((row for row in losses.table if not row.is_detail), key=lambda row: row.ratio)
    return Judgement(
        losses.experiment,
        metrics={
            "loss_drift": None if curve.why_not else curve.error,
            "allowed_loss_drift": curve.limit,
        },
        series={
            "loss": mixed.losses,
            "reference_loss": reference.losses,
            "allowed": [curve.limit * size for size in loss_sizes(reference)],
        },
    )


def _with_zero_gradients(comparison: Comparison) -> Comparison | None:
    """Returns a comparison whose second update has no gradient, if any moment is in 16 bits."""
    run = comparison.mixed
    steps = sorted({update.step for update in run.updates if update.taken})
    if len(steps) < 2 or not any(s.weight and s.is_16_bit for s in run.state.values()):
        return None
    plan = replace(run.plan, steps=steps[1] + 1, zero_gradients_at=steps[1], watch_ranges=False)
    return Comparison(comparison.runner, comparison.profile, plan)
