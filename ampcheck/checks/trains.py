"""`runs`: the step works, stays finite, and really uses the mode's precision."""

from dataclasses import replace

from hypothesis import strategies

from ampcheck.checks.outcomes import broken_in_fp32, verdict, when
from ampcheck.compare.experiment import Runs
from ampcheck.compare.search import smallest_failing
from ampcheck.diagnosis.crashes import explain_crash, is_device_mismatch
from ampcheck.diagnosis.findings import finding, number, percent
from ampcheck.diagnosis.headroom import headroom, headroom_warnings, range_series
from ampcheck.diagnosis.numerics import batch_norm_in_half, explain_not_finite
from ampcheck.diagnosis.unused_precision import explain_threads, explain_unused_precision
from ampcheck.hardware.modes import FP32
from ampcheck.records.plan import Extreme, Plan
from ampcheck.records.run import Run
from ampcheck.verdict import Finding, Verdict


def runs(runs: Runs) -> Verdict:
    mixed, mode = runs.mixed, runs.target.mode
    if mixed.is_broken:
        return _broken(runs, mixed)
    if idle := _without_training(runs, mixed):
        return idle
    threads = explain_threads(mixed, "warning")
    if mode.is_16_bit and (
        mode.dtype not in mixed.dtypes or (threads and threads.severity == "error")
    ):
        cause = explain_unused_precision(mixed, runs.target.profile.device)
        return verdict(runs, "failed", f"The model did not run in {mode.dtype}.", cause)
    if breaking := _breaking_input(runs):
        return breaking
    return verdict(
        runs,
        "passed",
        "",
        *filter(None, [threads]),
        *_notes(mixed),
        metrics={"steps": len(mixed.losses), "headroom": headroom(mixed)},
        series=range_series(mixed) if mode.is_16_bit else {},
    )


def _without_training(runs: Runs, mixed: Run) -> Verdict | None:
    if not mixed.updates and (updates := _in_fp32(runs, mixed).updates):
        message = "A condition keeps the step from this update, which it reaches in FP32."
        fix = "Call scaler.unscale_(optimizer) before a condition looks at the gradients."
        cause = finding(mixed, "scale-dependent", updates[0].site, message, fix)
        return verdict(runs, "failed", f"No optimizer stepped in {len(mixed.losses)} steps.", cause)
    if not mixed.updates:
        reason = (
            f"No torch.optim optimizer stepped in {len(mixed.losses)} steps, so nothing trained."
        )
        return verdict(runs, "error", f"{reason} If the step accumulates, raise `steps`.")
    if not any(update.parameters for update in mixed.updates):
        reason = "No parameter that an optimizer holds got a gradient, so nothing trained."
        return verdict(runs, "error", reason)
    if not any(update.taken for update in mixed.updates) and _in_fp32(runs, mixed).is_broken:
        return broken_in_fp32(runs, _in_fp32(runs, mixed))
    return None


def _in_fp32(runs: Runs, run: Run) -> Run:
    """As far as the run came."""
    steps = len(run.losses) + (run.crash is not None)
    return runs.run(Plan(mode=FP32, steps=steps, extreme=run.plan.extreme), "FP32 reference", run)


def _broken(runs: Runs, run: Run) -> Verdict:
    crash = run.crash
    if crash and crash.unsimulated:
        reason = (
            f"The virtual GPU cannot simulate {crash.unsimulated} ({crash.site}). Check this case "
            "on a real GPU, or switch that feature off."
        )
        return verdict(runs, "error", reason)
    if crash and crash.is_bad_input:
        return verdict(runs, "error", crash.message)
    # Tensors on the wrong device are no fault on a CPU, so FP32 cannot excuse them.
    if not (crash and (is_device_mismatch(crash) or crash.is_hang)):
        reference = _in_fp32(runs, run)
        if reference.is_broken and not (reference.crash and is_device_mismatch(reference.crash)):
            return broken_in_fp32(runs, reference)
    if crash:
        reason = f"The step raises {when(crash)}: {crash.headline}"
        return verdict(runs, "failed", reason, explain_crash(runs, run))
    assert run.not_finite is not None
    step, what, value = run.not_finite.step, run.not_finite.what, run.not_finite.value
    state = "NaN" if value != value else "infinite"
    expected = "".join(number(loss) for loss in _in_fp32(runs, run).losses[step : step + 1])
    reason = (
        f"The loss is {state} at step {step} (FP32 gives {expected})."
        if what == "loss"
        else f"{what} is {state} after step {step}, and finite in FP32."
    )
    return verdict(runs, "failed", reason, explain_not_finite(runs, run))


def _breaking_input(runs: Runs) -> Verdict | None:
    """Searches `input_range` for an input that breaks the mode and not FP32."""
    if runs.settings.input_range is None:
        return None
    if not runs.mixed.floating_inputs:
        reason = "`input_range` is set, but ampcheck sees no floating tensor in a batch to vary."
        return verdict(runs, "error", reason)
    low, high = runs.settings.input_range
    plan = replace(runs.mixed.plan, steps=1, is_subject=False, watch_ranges=False)

    def tried(extreme: Extreme) -> Run:
        return runs.run(replace(plan, extreme=extreme), "search of input_range")

    def breaks(extreme: Extreme) -> bool:
        return tried(extreme).is_broken and not _in_fp32(runs, tried(extreme)).is_broken

    inputs = range(runs.mixed.floating_inputs)
    edges = [value for value in (0.0, high, low) if low <= value <= high]
    extremes = strategies.builds(
        Extreme,
        value=strategies.floats(low, high) | strategies.sampled_from(edges),
        share=strategies.sampled_from([1.0, 0.5, 0.01]),
        input=strategies.sampled_from(inputs),
    )
    corners = (Extreme(value=value, share=1.0, input=n) for n in inputs for value in edges)
    found = smallest_failing(extremes, breaks, examples=6 if runs.is_large else 30)
    if (found := found or next(filter(breaks, corners), None)) is None:
        return None
    failure = _broken(runs, tried(found))
    change = f"With {percent(found.share)} of floating input {found.input} set to {found.value:g}"
    return replace(failure, reason=f"{change}, inside input_range: {failure.reason}")


def _notes(run: Run) -> list[Finding]:
    notes = headroom_warnings(run) if run.plan.mode.dtype == "float16" else []
    if run.half_batch_norms:
        notes.append(batch_norm_in_half(run))
    if site := run.sites.get("compile"):
        message = "torch.compile ran eagerly. Compiled kernels may round differently."
        fix = "Nothing: the verdicts are those of the eager step."
        notes.append(finding(run, "ran-eagerly", site, message, fix, severity="info"))
    return notes
