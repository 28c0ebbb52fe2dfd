"""The `gradients` check: from the same weights, each gradient matches FP32's up to rounding."""

from collections.abc import Iterator
from dataclasses import replace

from ampcheck.checks._endings import broken, broken_in_fp32, uncured_failures
from ampcheck.checks._judging import Judgement, failure
from ampcheck.diagnosis.not_finite import explain_collapse
from ampcheck.diagnosis.sharding import long_sum_warnings
from ampcheck.diagnosis.underflow import underflow_warnings
from ampcheck.judge.gradients import GradientRows
from ampcheck.judge.table import Test
from ampcheck.numerics.comparison import Comparison
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.inspecting import first_update_step
from ampcheck.numerics.question import Difference, Question
from ampcheck.run.distances import WHOLE
from ampcheck.verdict import Verdict


def gradients(experiment: Experiment) -> Iterator[Verdict]:
    """Compares the gradients of the first update with FP32's, and then those of a later one."""
    mixed, comparison = experiment.mixed, experiment.comparison
    if (mixed.began_with_a_skip and mixed.scale_fell) or not mixed.first_update:
        reason = "A gradient is not finite at step 0, whatever the loss scale."
        yield failure(experiment, reason, lambda: explain_collapse(experiment))
        return
    if comparison.reference.is_broken:
        yield broken_in_fp32(experiment, comparison.reference)
        return
    yield from uncured_failures(experiment)
    first = gradient_question(experiment, comparison)
    errors = [row for row in first.table if row.test is Test.ERROR]
    whole = next(row for row in errors if row.subject.name == WHOLE)
    worst = max((row for row in errors if not row.why_not), key=lambda r: r.ratio, default=whole)
    judgement = Judgement(
        experiment,
        {"gradient_error": whole.error, "worst_error": worst.error, "allowed_error": worst.limit},
    )
    yield from judgement.failures(first)
    if comparison.reference.snapshot is not None:
        yield from _later_failures(judgement, experiment.later)
    long_sums = long_sum_warnings(Difference(first, whole))
    yield judgement.passed(*underflow_warnings(experiment), *long_sums)


def gradient_question(experiment: Experiment, comparison: Comparison) -> Question:
    """Returns the question about the gradients of this comparison's first update."""
    measure = GradientRows(training=experiment.comparison.reference)
    return Question(experiment, comparison, measure, first_update_step(comparison.mixed) + 1)


def _later_failures(judgement: Judgement, later: Comparison) -> Iterator[Verdict]:
    """Compares one update from partly trained weights."""
    experiment = judgement.experiment
    lead = f"With the weights that FP32 had at step {experiment.comparison.snapshot_after}"
    if later.mixed.is_broken:
        ending = broken(experiment, later.mixed)
        if ending.outcome == "failed":
            yield replace(ending, reason=f"{lead}: {ending.reason}")
        else:
            judgement.leave_out("the gradients at later weights", "FP32 fails from those weights")
    elif not later.mixed.first_update or later.reference.is_broken:
        judgement.leave_out("the gradients at later weights", "no update is made from them")
    else:
        yield from judgement.failures(gradient_question(experiment, later))
