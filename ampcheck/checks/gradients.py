"""The `gradients` check: from the same weights, each gradient matches FP32's up to rounding."""

from collections.abc import Iterator

from ampcheck.checks._shared import (
    Judgement,
    broken_in_fp32,
    inconclusive,
    uncured_failures,
    verdict,
)
from ampcheck.diagnosis.not_finite import explain_collapse
from ampcheck.diagnosis.sharding import long_sum_warnings
from ampcheck.diagnosis.underflow import underflow_warnings
from ampcheck.numerics.comparison import Comparison, Subject
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.gradients import gradient_error, gradient_underflow
from ampcheck.run.distances import WHOLE
from ampcheck.verdict import Verdict


def gradients(experiment: Experiment) -> Iterator[Verdict]:
    """Compares the gradients of the first update with FP32's, and then those of a later one."""
    mixed, comparison = experiment.mixed, experiment.comparison
    if (mixed.began_with_a_skip and mixed.scale_fell) or not mixed.first_update:
        reason = "A gradient is not finite at step 0, whatever the loss scale."
        yield verdict(experiment, "failed", reason, explain_collapse(experiment))
        return
    if comparison.reference.is_broken:
        yield broken_in_fp32(experiment, comparison.reference)
        return
    yield from uncured_failures(experiment)
    judgement = Judgement(experiment)
    for each in _comparisons(experiment):
        measure = gradient_error(experiment, each)
        worst, whole = measure.deviation, measure.deviation.of(Subject(WHOLE))
        judgement.metrics = {
            "gradient_error": whole.seen,
            "worst_error": worst.seen,
            "allowed_error": worst.allowed,
        }
        yield from judgement.failures([gradient_underflow(experiment, each), measure])
        if measure.is_at_equal_weights:  # With a limit of 1, even an all-zero gradient would pass.
            judgement.warnings += inconclusive(measure, whole, "the gradient", widest=1.0)
        if each is comparison:
            first_metrics = judgement.metrics
            judgement.warnings += underflow_warnings(experiment) + long_sum_warnings(measure)
    judgement.metrics = first_metrics
    yield judgement.passed()


def _comparisons(experiment: Experiment) -> Iterator[Comparison]:
    """Yields the comparison at the initial weights, and one at later weights if it is finite."""
    yield experiment.comparison
    if experiment.comparison.reference.snapshot is not None:
        later = experiment.later
        if not later.mixed.is_broken and later.mixed.first_update:
            yield later
