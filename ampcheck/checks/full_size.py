"""The `full_size` check: one step at the production size matches FP32's up to rounding."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from ampcheck.checks._endings import broken, without_values
from ampcheck.checks._excerpts import (
    excerpt_failures,
    failure_in_fp32,
    how_it_ended,
    led_by,
    warnings_of,
)
from ampcheck.checks._judging import Judgement, verdict
from ampcheck.checks.outputs import output_failures
from ampcheck.errors import InputError
from ampcheck.numerics.excerpt import Excerpt
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.full_size import at_full_size, is_too_large
from ampcheck.numerics.late_steps import at_the_largest_input
from ampcheck.text import shape_text
from ampcheck.verdict import Finding, Verdict


def without_full_size(experiment: Experiment) -> str | None:
    """Returns the reason to skip this check."""
    if not experiment.settings.has_production_size:
        return "No production size is given. Set batch_shape, batch_size or full_size_args."
    return without_values(experiment)


def full_size(experiment: Experiment) -> Iterator[Verdict]:
    """Compares one update, or one served batch, at the production size."""
    excerpt = at_full_size(experiment)
    is_served_script = experiment.settings.full_size_args and not experiment.trains
    if is_served_script and not (excerpt.mixed.is_broken or excerpt.mixed.is_resized):
        excerpt = _with_its_largest_input(excerpt)
    mixed = excerpt.mixed
    if mixed.crash and mixed.crash.is_bad_input:
        raise InputError(mixed.crash.message)
    size = _size_of(excerpt)
    if reason := _why_not_compared(experiment, excerpt):
        message = f"The production size was not compared. At {size}, {reason}."
        fix = "Raise `budget`, or give a size that the code and this machine can run."
        note = Finding(code="not-checked", severity="warning", message=message, fix=fix)
        yield verdict(experiment, "skipped", message, note)
        return
    judgement, lead = Judgement(excerpt), f"At {size}"
    yield from led_by(lead, excerpt_failures(judgement, small=experiment.comparison.reference))
    if mixed.is_broken:
        return
    if excerpt.trains and "compute_outputs" in excerpt.runner.functions:
        yield from led_by(lead, _served(judgement, excerpt))
    warnings = [replace(each, message=f"{lead}: {each.message}") for each in warnings_of(judgement)]
    covered = f"one {'update' if excerpt.trains else 'call'} at {size}"
    findings = *warnings, *_if_cut(experiment, excerpt)
    series = {"covered": {"full_size": covered}}
    yield verdict(experiment, "passed", "", *findings, metrics=judgement.metrics, series=series)


def _with_its_largest_input(first: Excerpt) -> Excerpt:
    """Inputs that are sorted by length begin with the shortest."""
    largest = None if first.comparison.reference.is_broken else at_the_largest_input(first)
    if largest is None or is_too_large(largest.mixed) or failure_in_fp32(largest):
        return first
    is_larger = prod(largest.mixed.batch_shape) > prod(first.mixed.batch_shape)
    return largest if is_larger else first


def _size_of(excerpt: Excerpt) -> str:
    shape = excerpt.mixed.batch_shape or excerpt.settings.production_shape
    size = f"a batch of {shape_text(shape)}" if shape else "the production size"
    passes = sum(n for (kind, _), n in excerpt.mixed.passes.items() if kind == "backward")
    micro_batches = passes // max(len(excerpt.mixed.updates), 1)
    return f"{size}, with {micro_batches:,} micro-batches" if micro_batches > 1 else size


def _why_not_compared(experiment: Experiment, excerpt: Excerpt) -> str | None:
    failed = excerpt.mixed if is_too_large(excerpt.mixed) else failure_in_fp32(excerpt)
    if failed and failed.crash and failed.crash.is_cut_off:
        return f"a step takes longer than the `budget` of {excerpt.settings.budget:g} s"
    if failed and is_too_large(failed):
        return "a step needs more memory than there is"
    if failed:
        return f"FP32 fails too: {how_it_ended(failed)}"
    wanted, settings = experiment.settings.production_shape, experiment.settings
    is_unchanged = excerpt.mixed.batch_shape == experiment.mixed.batch_shape
    if wanted and is_unchanged and not (settings.full_size_args or excerpt.mixed.is_resized):
        return "the script's batches come from no DataLoader, so it needs `full_size_args`"
    return None


def _served(judgement: Judgement, excerpt: Excerpt) -> Iterator[Verdict]:
    comparison = excerpt.inference
    if comparison.reference.is_broken:
        judgement.leave_out("the outputs", "FP32 fails to compute them")
    elif comparison.mixed.is_broken:
        yield broken(excerpt, comparison.mixed)
    else:
        yield from output_failures(judgement)


def _if_cut(experiment: Experiment, excerpt: Excerpt) -> list[Finding]:
    wanted = experiment.settings.production_shape
    if excerpt.settings.production_shape == wanted:
        return []
    size = f"A batch of {shape_text(wanted)}" if wanted else "The production size"
    message = (
        f"{size} is beyond this machine's memory or the `budget`, so `full_size` reached only "
        f"{_size_of(excerpt)}."
    )
    fix = "Raise `budget`, or check on a machine with more memory."
    return [Finding(code="not-checked", severity="info", message=message, fix=fix)]
