"""The `runs` check: the step does not raise, stays finite, and uses the mode's precision."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from hypothesis import strategies

from ampcheck.checks._endings import (
    WRITTEN_FOR_BF16,
    WRITTEN_FOR_CUDA,
    after_resuming,
    broken,
    broken_in_fp32,
    event_failures,
    in_fp32,
)
from ampcheck.checks._judging import Judgement, WarningsFailed, failure, verdict
from ampcheck.diagnosis.crashes import explain_crash
from ampcheck.diagnosis.headroom import (
    batch_growth_warnings,
    headroom,
    headroom_warnings,
    range_series,
    running_sum_warnings,
)
from ampcheck.diagnosis.locate import finding
from ampcheck.diagnosis.lost_updates import batch_norm_in_half
from ampcheck.diagnosis.not_finite import harmless_overflows
from ampcheck.diagnosis.resuming import explain_changed_dtypes
from ampcheck.diagnosis.unused_precision import (
    explain_threads,
    explain_unused_float8,
    explain_unused_gpu,
    explain_unused_precision,
)
from ampcheck.judge.failures import unusual_events
from ampcheck.numerics.block_scaling import MatchScales
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.inspecting import inspected
from ampcheck.numerics.resuming import changed_dtypes, resumed
from ampcheck.numerics.search import smallest_failing
from ampcheck.run.distances import joint_norm
from ampcheck.run.plan import Extreme
from ampcheck.run.record import Run, SiteKind
from ampcheck.text import percent
from ampcheck.verdict import Finding, Verdict

NEVER_ON_THE_GPU = "The model never ran on the GPU."


def runs(experiment: Experiment) -> Iterator[Verdict]:
    """Runs the case in the mode, and yields its faults. The other numeric checks need this one."""
    mixed = experiment.mixed
    if reason := written_for_something_else(experiment):
        yield verdict(experiment, "skipped", reason)
    elif mixed.is_broken:
        yield broken(experiment, mixed)
    else:
        judgement = Judgement(experiment)
        yield from event_failures(judgement, experiment.comparison)
        idle = None if mixed.plan.infers else _without_training(experiment, mixed)
        yield from [idle] if idle else _of_a_run_that_worked(judgement, mixed)


def written_for_something_else(experiment: Experiment) -> str | None:
    """Returns the reason to skip if the code is written for another device or dtype."""
    mixed, target = experiment.mixed, experiment.target
    if mixed.crash is not None and mixed.crash.written_for_cuda:
        return WRITTEN_FOR_CUDA
    if target.mode_named:
        return None
    uses_amp = mixed.uses_scaler or mixed.uses_autocast
    # Without a scaler, only the code's own casts can tie it to one dtype.
    if not (experiment.trains and uses_amp):
        is_cast = mixed.dtypes and target.mode.dtype not in mixed.dtypes
        return f"The code casts its model to {min(mixed.dtypes)}." if is_cast else None
    return WRITTEN_FOR_BF16 if target.mode.name == "fp16" and mixed.is_for_bf16 else None


def _of_a_run_that_worked(judgement: Judgement, mixed: Run) -> Iterator[Verdict]:
    experiment = judgement.experiment
    profile, mode = experiment.target.profile, experiment.target.mode
    if SiteKind.ON_THE_DEVICE not in mixed.sites:
        yield failure(experiment, NEVER_ON_THE_GPU, lambda: explain_unused_gpu(mixed))
        return
    # A model with no matmul or convolution rightly stays in FP32 under autocast.
    has_work = SiteKind.WIDE_PRODUCT in mixed.sites or bool(mixed.dtypes)
    is_lost_in_thread = SiteKind.THREAD_IN_ANOTHER_DTYPE in mixed.sites
    if mode.autocast and ((has_work and mode.dtype not in mixed.dtypes) or is_lost_in_thread):
        reason = f"The model did not run in {mode.dtype}."
        yield failure(experiment, reason, lambda: explain_unused_precision(mixed, profile.device))
    if mode.layer_format and SiteKind.CAST_TO_FLOAT8 not in mixed.sites:
        yield failure(
            experiment,
            f"No layer ran in {mode.layer_format.upper()}.",
            lambda: explain_unused_float8(mixed),
        )
    if SiteKind.CAST_TO_FLOAT8 in mixed.sites and not mode.layer_format:
        yield from _wrong_block_scales(experiment, mixed)
    if breaking := _breaking_input(experiment):
        yield breaking
    if again := resumed(experiment):
        yield from after_resuming(resumed_failures(again, mixed))
    try:
        passed = _passed(judgement, mixed)
    except Exception as error:
        raise WarningsFailed(error) from error
    yield passed


def _wrong_block_scales(experiment: Experiment, mixed: Run) -> Iterator[Verdict]:
    if wrong := inspected(experiment, mixed, MatchScales, range(1)):
        reason = (
            f"In {percent(wrong.share)} of the blocks, {wrong.argument} is not the scale that the "
            "block was divided by, so the product is wrong."
        )
        fix = (
            "Pass each factor its own scales, and not their inverses. Swizzle them for cuBLAS, as "
            "torchao's to_blocked does, and round them to their dtype before you divide."
        )
        yield failure(
            experiment, reason, lambda: finding(mixed, "fp8-scale", wrong.site, reason, fix)
        )


def _passed(judgement: Judgement, mixed: Run) -> Verdict:
    experiment = judgement.experiment
    judgement.metrics = {"steps": mixed.steps, "headroom": headroom(mixed)}
    judgement.series = range_series(mixed) if mixed.plan.mode.is_16_bit else {}
    return judgement.passed(
        *filter(None, [explain_threads(mixed, "warning")]),
        *harmless_overflows(experiment, mixed),
        *_recoveries(experiment),
        *_notes(mixed),
        *running_sum_warnings(mixed),
        *([] if experiment.settings.has_production_size else batch_growth_warnings(mixed)),
    )


def resumed_failures(again: Experiment, first: Run) -> Iterator[Verdict]:
    if again.mixed.is_broken:
        yield broken(again, again.mixed)
        return
    if names := changed_dtypes(again.mixed, first):
        reason = f"{names[0]} has another dtype than before."
        yield failure(again, reason, lambda: explain_changed_dtypes(again.mixed, first, names))
    yield from event_failures(Judgement(again), again.comparison)


def _without_training(experiment: Experiment, mixed: Run) -> Verdict | None:
    """Returns a failure or an error if the run did not train anything."""
    if not mixed.updates and (updates := in_fp32(experiment, mixed).updates):
        message = "A condition in the step skips this update, although the step reaches it in FP32."
        fix = "Call scaler.unscale_(optimizer) before any condition that depends on the gradients."
        diagnose = partial(finding, mixed, "scale-dependent", updates[0].site, message, fix)
        return failure(experiment, f"No optimizer stepped in {mixed.steps} steps.", diagnose)
    if not mixed.updates:
        reason = f"No torch.optim optimizer stepped in {mixed.steps} steps, so nothing trained."
        return verdict(
            experiment, "error", f"{reason} If the step accumulates gradients, raise `steps`."
        )
    if not any(update.parameters for update in mixed.updates):
        reason = "None of the optimizers' parameters got a gradient, so nothing trained."
        return verdict(experiment, "error", reason)
    if not any(update.taken for update in mixed.updates) and in_fp32(experiment, mixed).is_broken:
        return broken_in_fp32(experiment, in_fp32(experiment, mixed))
    if _why_idle(mixed) and (why := _why_idle(in_fp32(experiment, mixed))):
        return verdict(experiment, "error", f"{why}, in FP32 too, so nothing trained.")
    return None


def _why_idle(run: Run) -> str | None:
    """Returns why the run changed nothing, if so. Two such runs would agree, but prove nothing."""
    if run.is_broken or not run.peak_gradients:
        return None
    if not any(run.peak_gradients.values()):
        return "Every gradient that reaches the optimizer is zero"
    moved = run.movement
    if (trained := moved.keys() & run.peak_gradients.keys()) and not joint_norm(moved, trained):
        return "No update changes a weight, as when the learning rate is zero"
    return None


def _breaking_input(experiment: Experiment) -> Verdict | None:
    """Searches `input_range` for an input that fails in the mode but works in FP32."""
    if experiment.settings.input_range is None:
        return None
    if not experiment.mixed.floating_inputs:
        reason = (
            "`input_range` is set, but the batches hold no floating-point tensor for ampcheck to "
            "vary."
        )
        return verdict(experiment, "error", reason)
    low, high = experiment.settings.input_range
    plan = replace(experiment.mixed.plan, steps=1, restarts_after_skips=False, watch_ranges=False)

    def tried(extreme: Extreme) -> Run:
        return experiment.run(replace(plan, extreme=extreme), "search of input_range")

    def breaks(extreme: Extreme) -> bool:
        return tried(extreme).is_broken and not in_fp32(experiment, tried(extreme)).is_broken

    inputs = range(experiment.mixed.floating_inputs)
    edges = [value for value in (0.0, high, low) if low <= value <= high]
    extremes = strategies.builds(
        Extreme,
        value=strategies.floats(low, high) | strategies.sampled_from(edges),
        share=strategies.sampled_from([1.0, 0.5, 0.01]),
        input=strategies.sampled_from(inputs),
    )
    corners = (Extreme(value=value, share=1.0, input=n) for n in inputs for value in edges)
    found = smallest_failing(extremes, breaks, examples=6 if experiment.is_large else 30)
    if (found := found or next(filter(breaks, corners), None)) is None:
        return None
    ending = broken(experiment, tried(found))
    change = f"With {percent(found.share)} of floating input {found.input} set to {found.value:g}"
    return replace(ending, reason=f"{change}, inside input_range: {ending.reason}")


def _recoveries(experiment: Experiment) -> list[Finding]:
    """Returns a warning for each exception that the code catches, and that FP32 does not raise."""
    run = experiment.mixed
    if not any(event.crash for event in run.events):
        return []
    events = unusual_events(run, experiment.comparison.reference)
    warnings = []
    for crash in {event.site: event.crash for event in events if event.crash}.values():
        cause = explain_crash(experiment, run, crash)
        message = (
            "Your code catches this exception and continues. It is not raised in FP32. "
            f"{cause.message}"
        )
        warnings.append(replace(cause, severity="warning", message=message))
    return warnings


def _notes(run: Run) -> list[Finding]:
    notes = headroom_warnings(run) if run.plan.mode.dtype == "float16" else []
    if run.half_batch_norms and not run.plan.infers:
        notes.append(batch_norm_in_half(run))
    for engine, where in run.engines.items():
        message = (
            f"{engine} does its own loss scaling and casting, which ampcheck can neither control "
            "nor compare with FP32."
        )
        fix = f"Check the same model without {engine} too."
        notes.append(finding(run, "inconclusive", where, message, fix))
    if site := run.sites.get(SiteKind.COMPILE):
        message = "torch.compile was simulated: fused ops keep their intermediates in FP32."
        fix = (
            "There is nothing to fix. Note that the simulation does not model graph breaks, which "
            "end a fusion."
        )
        notes.append(finding(run, "ran-eagerly", site, message, fix))
    return notes
