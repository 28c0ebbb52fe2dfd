"""The `outputs` check: each example's outputs match FP32's up to rounding."""

from collections.abc import Iterator
from dataclasses import replace

from ampcheck.checks._shared import Judgement, broken, broken_in_fp32, inconclusive
from ampcheck.diagnosis.not_finite import harmless_overflows
from ampcheck.diagnosis.wording import near_ties
from ampcheck.errors import InputError
from ampcheck.numerics import floors
from ampcheck.numerics.comparison import REPEATABLE, Subject
from ampcheck.numerics.events import event_measures
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.inspecting import analysis_of
from ampcheck.numerics.outputs import (
    batch_errors,
    is_discrete,
    lost_variation,
    output_error,
    output_subjects,
    worst_example,
)
from ampcheck.numerics.reads import read_measures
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
    _require_comparable(experiment)
    run, reference = comparison.mixed, comparison.reference
    errors = {each: output_error(run, reference, each) for each in output_subjects(reference)}
    metrics: dict[str, float | None] = {"output_error": max(errors.values()), "batches": run.steps}
    judgement = Judgement(experiment, metrics=metrics)
    for subject in sorted(errors, key=lambda subject: -errors[subject]):
        yield from failures_of_output(judgement, subject)
    yield from judgement.failures([lost_variation(experiment)])
    if experiment.trains:  # For an inference-only case, `runs` has already checked these events.
        yield from judgement.failures(event_measures(experiment, comparison))
        judgement.warnings += harmless_overflows(experiment, run)
    yield from judgement.failures(read_measures(experiment, comparison))
    yield judgement.passed()


def failures_of_output(judgement: Judgement, subject: Subject) -> Iterator[Verdict]:
    experiment, mode = judgement.experiment, judgement.experiment.target.mode
    run, reference = experiment.inference.mixed, experiment.inference.reference
    floor = floors.of_the_worst(mode)
    if is_discrete(reference, subject):
        if not (
            steps := [each.step for each in batch_errors(run, reference, subject) if each.error]
        ):
            return
        # Even if only a few labels differ, use the shadows to see whether they were near ties.
        analysis = analysis_of(experiment, run, range(steps[0], steps[-1] + 1), subject.rank)
        if analysis.ranking and not analysis.decision:
            judgement.warnings.append(replace(near_ties(run, analysis.ranking), severity="warning"))
            return
        floor = 0.0 if analysis.decision else floors.of_a_whole(mode)
    measure = worst_example(experiment, subject, floor)
    yield from judgement.failures([measure])
    # With a limit of 1, even an all-zero output would pass.
    judgement.warnings += inconclusive(measure, measure.deviation, subject.name, widest=1.0)


def _require_comparable(experiment: Experiment) -> None:
    """Raises `InputError` if the outputs hold no numbers, or differ between two FP32 runs."""
    comparison = experiment.inference
    reference = comparison.reference
    if len({key.step for key in reference.of_kind(Kind.OUTPUT)}) < max(reference.steps, 1):
        raise InputError(
            "The outputs hold no numbers, so there is nothing to compare. Return tensors or "
            "numbers, which may be nested in tuples, lists or dicts. For example, return token "
            "ids rather than text."
        )
    plan = replace(reference.plan, steps=min(2, reference.steps), repeat=1)
    again = experiment.run(plan, "repeat, to measure noise", comparison.mixed)
    for subject in output_subjects(reference):
        if (error := output_error(again, reference, subject)) > REPEATABLE:
            raise InputError(
                f"{subject} differs by {percent(error)} between two FP32 runs, so runs cannot be "
                "compared. Draw random numbers from the generators of torch, NumPy or random, and "
                "keep times and counters out of the outputs."
            )
