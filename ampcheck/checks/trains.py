"""`runs`: the step works, stays finite, and really uses the mode's precision."""

from collections.abc import Iterator
from dataclasses import replace

from hypothesis import strategies

from ampcheck.checks._shared import (
    WRITTEN_FOR_BF16,
    WRITTEN_FOR_CUDA,
    broken_in_fp32,
    verdict,
    when,
)
from ampcheck.compare.experiment import Experiment
from ampcheck.compare.search import smallest_failing
from ampcheck.diagnosis.crashes import explain_crash, is_device_mismatch
from ampcheck.diagnosis.findings import finding, number, percent
from ampcheck.diagnosis.headroom import headroom, headroom_warnings, range_series
from ampcheck.diagnosis.numerics import batch_norm_in_half, explain_not_finite
from ampcheck.diagnosis.unused_precision import explain_threads, explain_unused_precision
from ampcheck.hardware.modes import FP32
from ampcheck.records.plan import Extreme, Plan
from ampcheck.records.run import Moment, Run
from ampcheck.verdict import Finding, Verdict


def trains(experiment: Experiment) -> Iterator[Verdict]:
    mixed, target = experiment.mixed, experiment.target
    mode = target.mode
    if mixed.crash is not None and mixed.crash.written_for_cuda:
        yield verdict(experiment, "skipped", WRITTEN_FOR_CUDA)
    elif mode.name == "fp16" and mixed.is_for_bf16 and not target.mode_named:
        yield verdict(experiment, "skipped", WRITTEN_FOR_BF16)
    elif mixed.is_broken:
        yield _broken(experiment, mixed)
    elif idle := _without_training(experiment, mixed):
        yield idle
    else:
        yield from _of_a_run_that_trained(experiment, mixed)


def _of_a_run_that_trained(experiment: Experiment, mixed: Run) -> Iterator[Verdict]:
    mode, threads = experiment.target.mode, explain_threads(mixed, "warning")
    is_lost_in_thread = threads is not None and threads.severity == "error"
    if mode.is_16_bit and (mode.dtype not in mixed.dtypes or is_lost_in_thread):
        cause = explain_unused_precision(mixed, experiment.target.profile.device)
        yield verdict(experiment, "failed", f"The model did not run in {mode.dtype}.", cause)
    if breaking := _breaking_input(experiment):
        yield breaking
    yield verdict(
        experiment,
        "passed",
        "",
        *filter(None, [threads]),
        *_notes(mixed),
        metrics={"steps": len(mixed.losses), "headroom": headroom(mixed)},
        series=range_series(mixed) if mode.is_16_bit else {},
    )


def _without_training(experiment: Experiment, mixed: Run) -> Verdict | None:
    if not mixed.updates and (updates := _in_fp32(experiment, mixed).updates):
        message = "A condition keeps the step from this update, which it reaches in FP32."
        fix = "Call scaler.unscale_(optimizer) before a condition looks at the gradients."
        cause = finding(mixed, "scale-dependent", updates[0].site, message, fix)
        return verdict(
            experiment, "failed", f"No optimizer stepped in {len(mixed.losses)} steps.", cause
        )
    if not mixed.updates:
        reason = (
            f"No torch.optim optimizer stepped in {len(mixed.losses)} steps, so nothing trained."
        )
        return verdict(experiment, "error", f"{reason} If the step accumulates, raise `steps`.")
    if not any(update.parameters for update in mixed.updates):
        reason = "No parameter that an optimizer holds got a gradient, so nothing trained."
        return verdict(experiment, "error", reason)
    if not any(update.taken for update in mixed.updates) and _in_fp32(experiment, mixed).is_broken:
        return broken_in_fp32(experiment, _in_fp32(experiment, mixed))
    return None


def _in_fp32(experiment: Experiment, run: Run) -> Run:
    """As far as the run came."""
    steps = len(run.losses) + (run.crash is not None)
    return experiment.run(
        Plan(mode=FP32, steps=steps, extreme=run.plan.extreme), "FP32 reference", run
    )


def _broken(experiment: Experiment, run: Run) -> Verdict:
    crash = run.crash
    if crash and crash.unsimulated:
        reason = (
            f"The virtual GPU cannot simulate {crash.unsimulated} ({crash.site}). Check this case "
            "on a real GPU, or switch that feature off."
        )
        return verdict(experiment, "error", reason)
    if crash and crash.is_bad_input:
        return verdict(experiment, "error", crash.message)
    # Tensors on the wrong device are no fault on a CPU, so FP32 cannot excuse them.
    if not (crash and (is_device_mismatch(crash) or crash.is_hang)):
        reference = _in_fp32(experiment, run)
        if reference.is_broken and not (reference.crash and is_device_mismatch(reference.crash)):
            return broken_in_fp32(experiment, reference)
    if crash:
        reason = f"The step raises {when(crash)}: {crash.headline}"
        return verdict(experiment, "failed", reason, explain_crash(experiment, run))
    assert run.not_finite is not None
    step, what, value = run.not_finite.step, run.not_finite.what, run.not_finite.value
    state = "NaN" if value != value else "infinite"
    expected = "".join(number(loss) for loss in _in_fp32(experiment, run).losses[step : step + 1])
    reason = (
        f"The loss is {state} at step {step} (FP32 gives {expected})."
        if what == "loss"
        else f"{what} is {state} after step {step}, and finite in FP32."
    )
    return verdict(experiment, "failed", reason, explain_not_finite(experiment, run))


def _breaking_input(experiment: Experiment) -> Verdict | None:
    """Searches `input_range` for an input that breaks the mode and not FP32."""
    if experiment.settings.input_range is None:
        return None
    if not experiment.mixed.floating_inputs:
        reason = "`input_range` is set, but ampcheck sees no floating tensor in a batch to vary."
        return verdict(experiment, "error", reason)
    low, high = experiment.settings.input_range
    plan = replace(experiment.mixed.plan, steps=1, restarts_after_skips=False, watch_ranges=False)

    def tried(extreme: Extreme) -> Run:
        return experiment.run(replace(plan, extreme=extreme), "search of input_range")

    def breaks(extreme: Extreme) -> bool:
        return tried(extreme).is_broken and not _in_fp32(experiment, tried(extreme)).is_broken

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
    failure = _broken(experiment, tried(found))
    change = f"With {percent(found.share)} of floating input {found.input} set to {found.value:g}"
    return replace(failure, reason=f"{change}, inside input_range: {failure.reason}")


def _notes(run: Run) -> list[Finding]:
    notes = headroom_warnings(run) if run.plan.mode.dtype == "float16" else []
    if run.half_batch_norms:
        notes.append(batch_norm_in_half(run))
    if site := run.sites.get(Moment.COMPILE):
        message = "torch.compile ran eagerly. Compiled kernels may round differently."
        fix = "Nothing: the verdicts are those of the eager step."
        notes.append(finding(run, "ran-eagerly", site, message, fix, severity="info"))
    return notes
