"""Judges a few steps of the production run, by the questions that the first steps are asked."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ampcheck.checks._endings import broken, event_failures, in_fp32, uncured_failures
from ampcheck.checks._judging import Judgement, failure
from ampcheck.checks.outputs import output_failures
from ampcheck.diagnosis.headroom import headroom_warnings
from ampcheck.diagnosis.not_finite import explain_collapse
from ampcheck.judge.constants import constant_rows
from ampcheck.judge.gradients import GradientRows
from ampcheck.judge.losses import LossRows
from ampcheck.judge.reads import read_rows
from ampcheck.judge.state import variable_rows
from ampcheck.judge.table import Measure
from ampcheck.numerics.excerpt import Excerpt
from ampcheck.numerics.inspecting import first_update_step
from ampcheck.numerics.question import Question
from ampcheck.run.record import Run
from ampcheck.verdict import Finding, Verdict


def failure_in_fp32(excerpt: Excerpt) -> Run | None:
    """Returns the FP32 run of these steps if it breaks. They then cannot be compared."""
    mixed = excerpt.mixed
    run = in_fp32(excerpt, mixed) if mixed.is_broken else excerpt.comparison.reference
    return run if run.is_broken else None


def how_it_ended(run: Run) -> str:
    """Describes the end of a broken run, in words that can follow a colon."""
    if run.crash is not None:
        return f"{run.crash.headline.rstrip('.: ')} ({run.crash.site})"
    assert run.not_finite is not None
    what = "the loss" if run.not_finite.what == "loss" else run.not_finite.what
    return f"{what} is {run.not_finite.value}"


def excerpt_failures(
    judgement: Judgement,
    training: Run | None = None,
    state: Measure | None = None,
    small: Run | None = None,
) -> Iterator[Verdict]:
    """Yields the faults of the passes in an excerpt, of which FP32 has made all.

    `training` is the reference of the first steps, if the excerpt comes after them. It shows how
    large the loss and the gradients are while the model still learns. `state` measures the state
    after the steps, if that is to be compared. `small` is that reference at another size.
    """
    excerpt = judgement.experiment
    comparison, mixed = excerpt.comparison, excerpt.mixed
    if mixed.is_broken:
        yield broken(excerpt, mixed)
        return
    yield from event_failures(judgement, comparison)
    if not excerpt.trains:
        yield from output_failures(judgement)
    elif mixed.updates and not any(update.taken for update in mixed.updates):
        reason = "The scaler skipped every update."
        yield failure(excerpt, reason, lambda: explain_collapse(excerpt))
        return
    elif mixed.steps:
        yield from uncured_failures(excerpt)
        may_cancel = any(loss <= 0 for loss in comparison.reference.losses)
        losses = Question(excerpt, comparison, LossRows(training), is_arbitrary=may_cancel)
        yield from judgement.failures(losses)
        if mixed.first_update and comparison.reference.first_update:
            measure = GradientRows(comparison.reference, earlier=training, small=small)
            steps = first_update_step(mixed) + 1
            yield from judgement.failures(Question(excerpt, comparison, measure, steps))
    if state is not None and mixed.steps == comparison.reference.steps:
        yield from judgement.failures(Question(excerpt, comparison, state))
        variables = Question(excerpt, comparison, variable_rows, is_arbitrary=True)
        yield from judgement.failures(variables)
    yield from judgement.failures(Question(excerpt, comparison, constant_rows, steps=1))
    yield from judgement.failures(Question(excerpt, comparison, read_rows, is_arbitrary=True))


def warnings_of(judgement: Judgement) -> list[Finding]:
    """Returns the warnings and notes of an excerpt that has no fault."""
    mixed = judgement.experiment.mixed
    close = headroom_warnings(mixed) if mixed.plan.mode.dtype == "float16" else []
    return list(judgement.passed(*close).findings)


def led_by(lead: str, verdicts: Iterable[Verdict]) -> Iterator[Verdict]:
    """Yields the verdicts, each with words that say which part of the run it is about."""
    for each in verdicts:
        yield replace(each, reason=f"{lead}: {each.reason}")
