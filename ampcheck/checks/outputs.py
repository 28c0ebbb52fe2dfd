"""The `outputs` check: each example's outputs match FP32's up to rounding."""

from collections.abc import Iterator
from dataclasses import replace

from ampcheck.checks._endings import broken, broken_in_fp32, event_failures
from ampcheck.checks._judging import Judgement
from ampcheck.diagnosis.not_finite import harmless_overflows
from ampcheck.errors import InputError
from ampcheck.judge.compare import REPEATABLE
from ampcheck.judge.constants import constant_rows
from ampcheck.judge.outputs import output_rows
from ampcheck.judge.reads import read_rows
from ampcheck.judge.table import Test
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.question import Question
from ampcheck.run.observations import Kind
from ampcheck.text import percent
from ampcheck.verdict import Verdict


def without_outputs(experiment: Experiment) -> str | None:
    """Returns the reason to skip this check if the case trains and has no `compute_outputs`."""
    if "compute_outputs" in experiment.runner.functions or not experiment.trains:
        return None
    return "The case defines no compute_outputs, so only its training is checked."


def outputs(experiment: Experiment) -> Iterator[Verdict]:
    """Runs inference in the mode and in FP32, and compares each output, example by example."""
    comparison = experiment.inference
    if comparison.mixed.is_broken:
        yield broken(experiment, comparison.mixed)
        return
    if comparison.reference.is_broken:
        yield broken_in_fp32(experiment, comparison.reference)
        return
    judgement = Judgement(experiment)
    yield from output_failures(judgement)
    if experiment.trains:  # For an inference-only case, `runs` has already checked these events.
        yield from event_failures(judgement, comparison)
    yield from judgement.failures(Question(experiment, comparison, read_rows, is_arbitrary=True))
    yield from judgement.failures(Question(experiment, comparison, constant_rows, steps=1))
    overflows = harmless_overflows(experiment, comparison.mixed) if experiment.trains else []
    yield judgement.passed(*overflows)


def output_failures(judgement: Judgement) -> Iterator[Verdict]:
    """Yields the faults in what a served model, or one call of a function, returns."""
    experiment, comparison = judgement.experiment, judgement.experiment.inference
    require_comparable(experiment)
    question = Question(experiment, comparison, output_rows)
    errors = [row.error for row in question.table if row.test is Test.ERROR]
    judgement.metrics |= {
        "output_error": max(errors, default=None),
        "batches": comparison.mixed.steps,
    }
    yield from judgement.failures(question)


def require_comparable(experiment: Experiment) -> None:
    """Raises `InputError` if the outputs hold no numbers, or differ between two FP32 runs."""
    mixed, reference = experiment.inference.mixed, experiment.inference.reference
    if len({key.step for key in reference.of_kind(Kind.OUTPUT)}) < max(reference.steps, 1):
        raise InputError(
            "The code returned no numbers, so there is nothing to compare. Return tensors, arrays "
            "or numbers, which may be nested in tuples, lists or dicts. For example, return token "
            "ids rather than text."
        )
    # Noise in the outputs would widen the limits, but a run that is within the floors needs none.
    if all(row.error <= row.floor for row in output_rows(mixed, reference, mixed)):
        return
    plan = replace(reference.plan, steps=min(2, reference.steps), repeat=1)
    again = experiment.run(plan, "repeat, to measure noise", mixed)
    for row in output_rows(again, reference, mixed):
        if row.test is Test.ERROR and row.error > REPEATABLE:
            raise InputError(
                f"The code is random: {row.subject} differs by {percent(row.error)} between two "
                "FP32 runs with the same seeds. Draw random numbers from the generators of torch, "
                "NumPy or random, and keep times and counters out of the outputs."
            )
