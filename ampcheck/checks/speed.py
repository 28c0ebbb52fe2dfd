"""The `speed` check: the mode is faster than the baseline, wherever a speed-up is possible."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median

import torch

from ampcheck.checks._costing import (
    at_batch,
    conv3d_xfail_reason,
    estimate_if_any,
    hardware_xfail_reason,
    needs_widening,
    without_estimates,
)
from ampcheck.hardware.modes import BASELINE, FP32
from ampcheck.numerics.experiment import Experiment
from ampcheck.performance import advice, emulation
from ampcheck.performance.cost.units import Obstacle
from ampcheck.performance.estimates import Estimate, as_warning, baseline_name
from ampcheck.performance.timing import FEW_ROUNDS, MOST_ROUNDS, Rounds
from ampcheck.performance.tracing import StepFailed
from ampcheck.verdict import Finding, Verdict

CPU_FLOPS_PER_OP = 5e6
"""About the FLOPs that a CPU core does while PyTorch dispatches one op and its casts."""
NOTICEABLE = 1.1
BUSY_ENOUGH = 0.8
"""The fraction of a step that kernels must fill for the GPU to count as busy.

Gaps between queued kernels take up to a tenth of a step, so a lower fraction means that the GPU
waits for the host.
"""


@dataclass(frozen=True, kw_only=True)
class _Speed:
    """A step's time beside the baseline's, measured or estimated."""

    step_ms: float
    baseline_ms: float
    speedup: float
    highest_plausible: float
    size: int | None
    rounds: tuple[float, ...] = ()
    """The step's time in each measured round. An estimate has none."""
    noise: float | None = None
    error: float | None = None
    time_error: float | None = None
    """The relative errors of an estimate: `error` for the speed-up, and this for the two times."""
    baseline_name: str = "without AMP"

    def __str__(self) -> str:
        if count := len(self.rounds):
            how = f"measured in {count} round{'s' * (count > 1)}"
        else:
            how = f"estimated, ±{self.error:.0%}; times ±{self.time_error:.0%}"
        batch = f" at batch {self.size:,}" if self.size else ""
        return (
            f"Speed-up {self.speedup:.2f}{batch}: {self.step_ms:,.1f} ms against "
            f"{self.baseline_ms:,.1f} ms {self.baseline_name} ({how})."
        )


def speed(experiment: Experiment) -> Verdict:
    """Checks that the speed-up reaches `min_speedup`, allowing for noise or estimate error."""
    target = experiment.target
    estimate, baseline = (
        estimate_if_any(experiment, target.mode),
        estimate_if_any(experiment, BASELINE),
    )
    if estimate is None or baseline is None:
        return _by_measurement_alone(experiment)
    if target.profile.is_cpu and experiment.executor.is_meta:
        reason = "A model on the meta device cannot be timed on the CPU."
        return Verdict(outcome="skipped", reason=reason, evidence="measured")
    if target.profile.is_cpu and needs_widening(experiment):
        reason = "The code casts to 16 bits itself, so there is no FP32 step to time it against."
        return Verdict(outcome="skipped", reason=reason, evidence="measured")
    found, findings = _measured_or_estimated(experiment, estimate, baseline)
    if not found.rounds and not baseline.fits:
        return _without_a_baseline(experiment, found, estimate, findings)
    found = replace(found, baseline_name=baseline_name(baseline))
    findings += _advice(experiment, found, estimate)
    return _judged(
        experiment,
        found,
        findings,
        estimate,
        lambda: _step_xfail_reason(experiment, found, estimate, baseline),
    )


def _without_a_baseline(
    experiment: Experiment, found: _Speed, estimate: Estimate, findings: list[Finding]
) -> Verdict:
    """Nobody can run the baseline on this GPU, so a speed-up over it would mean nothing."""
    unfit = f"does not fit on {experiment.target.profile.name}{at_batch(experiment)}"
    verdict = Verdict(
        outcome="skipped",
        reason=f"The step {unfit}, so it has no speed-up there.",
        evidence="estimated",
        metrics=_metrics(experiment, found) | {"speedup": None, "baseline_step_ms": None},
    )
    if not estimate.fits:
        return verdict
    return replace(
        verdict,
        outcome="passed",
        reason=f"A step takes {found.step_ms:,.1f} ms (estimated, ±{found.time_error:.0%}). "
        f"Without AMP it {unfit}, so there is no speed-up to give.",
        findings=(*findings, *_advice(experiment, found, estimate)),
    )


def _metrics(experiment: Experiment, found: _Speed) -> dict[str, float | None]:
    return {
        "speedup": found.speedup,
        "step_ms": found.step_ms,
        "baseline_step_ms": found.baseline_ms,
        "batch_size": found.size,
        "loader_ms": experiment.measurements.loader_ms(experiment.target.profile),
        "estimate_error": found.error,
        "noise": found.noise,
    }


def _by_measurement_alone(experiment: Experiment) -> Verdict:
    found = _measured(experiment)
    loader = advice.slow_loader(
        experiment.measurements.loader_ms(experiment.target.profile),
        found.step_ms,
        found.baseline_ms,
    )
    return _judged(experiment, found, loader, None, lambda: _idle_reason(experiment, found))


def _worthwhile(experiment: Experiment) -> float:
    """Returns the speed-up above which the result needs no explanation."""
    return max(experiment.settings.min_speedup, NOTICEABLE)


def _idle_reason(experiment: Experiment, found: _Speed) -> str | None:
    """Explains a missing speed-up if the profiler saw the GPU waiting for the host."""
    target = experiment.target
    if found.speedup >= _worthwhile(experiment) or not found.rounds:
        return None
    kernels = experiment.measurements.kernels(target.profile, target.mode)
    if kernels is None or kernels.busy_ms >= BUSY_ENOUGH * found.step_ms:
        return None
    return (
        f"The step is too small to keep {target.profile.name} busy: its kernels ran for "
        f"{kernels.busy_ms / found.step_ms:.0%} of it (measured)."
    )


def _judged(
    experiment: Experiment,
    found: _Speed,
    findings: list[Finding],
    estimate: Estimate | None,
    step_xfail_reason: Callable[[], str | None],
) -> Verdict:
    """Turns a speed-up into a verdict.

    `step_xfail_reason` is called only when needed, because it may search for the batch size from
    which AMP is faster.
    """
    verdict = Verdict(
        outcome="passed",
        reason=f"{found}{without_estimates(experiment.target.profile)}",
        evidence="measured" if found.rounds else "estimated",
        metrics=_metrics(experiment, found),
        findings=tuple(findings),
        series={"rounds_ms": found.rounds} if found.rounds else {},
    )
    if experiment.target.mode == FP32:
        return verdict
    if why := hardware_xfail_reason(experiment.target) or step_xfail_reason():
        return replace(verdict, outcome="xfailed", reason=f"{why} {found}")
    return _against_limit(experiment, found, verdict, estimate)


def _measured_or_estimated(
    experiment: Experiment, estimate: Estimate, baseline: Estimate
) -> tuple[_Speed, list[Finding]]:
    findings = []
    if found := _estimated_emulation(experiment, estimate):
        return found, []
    profile, executor = experiment.target.profile, experiment.executor
    if profile.real and not executor.is_meta and not needs_widening(experiment):
        try:
            is_small = _is_too_small_for_the_cpu(experiment, estimate)
            return _measured(experiment, FEW_ROUNDS if is_small else MOST_ROUNDS), []
        except StepFailed as failure:
            if not isinstance(failure.error, torch.OutOfMemoryError):
                raise
            message = "The GPU ran out of memory while the step was timed beside its baseline."
            fix = "Lower batch_size to have the times measured. The times shown here are estimates."
            findings = [Finding(code="out-of-memory", severity="warning", message=message, fix=fix)]
    speedup = baseline.time.step_ms / estimate.time.step_ms
    error = estimate.speedup_error(baseline)
    found = _Speed(
        step_ms=estimate.time.step_ms,
        baseline_ms=baseline.time.step_ms,
        speedup=speedup,
        highest_plausible=speedup * (1 + error),
        error=error,
        time_error=max(estimate.time_error, baseline.time_error),
        size=experiment.executor.size,
    )
    return found, findings + estimate.caveats()


def _estimated_emulation(experiment: Experiment, estimate: Estimate) -> _Speed | None:
    """Estimates the time on a CPU that emulates bf16, if measuring it would take too long."""
    target, executor = experiment.target, experiment.executor
    if not (target.profile.is_cpu and hardware_xfail_reason(target)):
        return None
    extra_ms = emulation.emulation_ms(estimate) * (executor.data_size or 1) / (executor.size or 1)
    if extra_ms <= emulation.LONGEST_TIMED_MS:
        return None
    baseline_ms = experiment.measurements.baseline_ms(target.profile, executor.data_size)
    speedup = baseline_ms / (baseline_ms + extra_ms)
    return _Speed(
        step_ms=baseline_ms + extra_ms,
        baseline_ms=baseline_ms,
        speedup=speedup,
        highest_plausible=speedup * (1 + emulation.ERROR),
        error=emulation.ERROR,
        time_error=emulation.ERROR,
        size=executor.data_size,
    )


def _is_too_small_for_the_cpu(experiment: Experiment, estimate: Estimate) -> bool:
    executor = experiment.executor
    flops = estimate.work.flops * (executor.data_size or 1) / (executor.size or 1)
    is_small = flops < CPU_FLOPS_PER_OP * len(estimate.trace.steady_ops)
    return is_small and experiment.target.profile.is_cpu


def _measured(experiment: Experiment, most_rounds: int = MOST_ROUNDS) -> _Speed:
    target, executor = experiment.target, experiment.executor
    size = executor.data_size if target.profile.is_cpu else executor.size
    # One round is enough if the hardware alone decides the verdict.
    most = 1 if hardware_xfail_reason(target) else most_rounds
    rounds = Rounds(most=most, decisive=_worthwhile(experiment))
    experiment.executor.progress("timing")
    timing = experiment.measurements.time(target.profile, target.mode, size, rounds)
    return _Speed(
        step_ms=median(timing.step_ms),
        baseline_ms=median(timing.baseline_ms),
        speedup=timing.speedup,
        highest_plausible=timing.highest_plausible,
        size=size,
        rounds=tuple(timing.step_ms),
        noise=timing.noise,
    )


def _advice(experiment: Experiment, found: _Speed, estimate: Estimate) -> list[Finding]:
    if experiment.target.profile.is_cpu or experiment.target.mode == FP32:
        return []
    return [
        *advice.slow_loader(
            experiment.measurements.loader_ms(experiment.target.profile),
            found.step_ms,
            found.baseline_ms,
        ),
        *advice.attention_fallback(estimate),
        *advice.channels_last(estimate),
        *advice.fp16_instead(estimate, experiment.estimator),
        *([] if estimate.time.too_small else advice.larger_batch(estimate, found.size)),
    ]


def _step_xfail_reason(
    experiment: Experiment, found: _Speed, estimate: Estimate, baseline: Estimate
) -> str | None:
    """Returns why this particular step cannot be expected to speed up, or None if it can."""
    target, wanted = experiment.target, _worthwhile(experiment)
    work = estimate.work
    if baseline.half_dtype and estimate.half_dtype and found.speedup < wanted:
        return (
            f"The model's own weights make the baseline compute in {baseline.half_dtype} already, "
            f"so {target.mode.name} cannot speed it up further. These figures are not a comparison "
            "with FP32."
        )
    if target.profile.is_cpu:
        is_small = _is_too_small_for_the_cpu(experiment, estimate)
        return (
            ("The step is too small for bf16 to save more time than its casts cost.")
            if is_small
            else None
        )
    if work.of(Obstacle.CONV3D) > 0.5:
        return conv3d_xfail_reason(target, work)
    if found.rounds and experiment.measurements.kernels(target.profile, target.mode):
        why = _idle_reason(experiment, found)
    elif estimate.time.too_small and baseline.time.step_ms < NOTICEABLE * estimate.time.step_ms:
        why = (
            f"The step is too small to keep {target.profile.name} busy: it is bound by "
            "kernel-launch overhead."
        )
    else:
        why = None
    if why is None:
        return None
    if paying := advice.smallest_batch_with_speedup(estimate, baseline, found.size, wanted):
        return f"{why} AMP is faster from batch {paying[0]:,} (estimated speed-up {paying[1]:.2f})."
    if estimate.traced.scalable is None:
        return (
            f"{why} The batch cannot be resized, so the size from which AMP is faster is unknown."
        )
    return f"{why} No batch that fits in memory reaches a speed-up of {wanted:g} (estimated)."


def _against_limit(
    experiment: Experiment, found: _Speed, verdict: Verdict, estimate: Estimate | None
) -> Verdict:
    wanted = experiment.settings.min_speedup
    if found.speedup >= wanted:
        return verdict
    certain = found.highest_plausible < wanted
    doubt = "the noise" if found.rounds else "the estimate's error"
    message = f"The speed-up of {found.speedup:.2f} is below min_speedup, {wanted:g}"
    finding = Finding(
        code="no-speedup",
        severity="error" if certain else "warning",
        message=f"{message}." if certain else f"{message}, but within {doubt}.",
        fix=advice.for_more_speedup(estimate),
    )
    verdict = replace(verdict, findings=(finding, *verdict.findings))
    if not certain:
        return verdict
    failed = replace(verdict, outcome="failed", reason=f"{found} min_speedup is {wanted:g}.")
    binding = experiment.target.profile_named or experiment.settings.is_set("min_speedup")
    return failed if binding else as_warning(failed)
