"""The mode is faster than the baseline, where it can be."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median

import torch

from ampcheck.checks.costing import estimate_if_any, estimator_of, judging_crashes
from ampcheck.checks.marks import conv3d_mark, hardware_mark
from ampcheck.compare.experiment import Runs
from ampcheck.cost.shares import Shares, shares
from ampcheck.cost.units import Obstacle
from ampcheck.diagnosis import advice
from ampcheck.hardware.modes import BASELINE, FP32
from ampcheck.measure.estimates import SPEEDUP_ERROR, TIME_ERROR, Estimate, as_warning
from ampcheck.measure.timing import FEWEST_ROUNDS, time_steps
from ampcheck.measure.tracing import StepFailed
from ampcheck.verdict import Finding, Verdict

CPU_FLOPS_PER_OP = 5e6
"""A core does about this much in the time that PyTorch takes to dispatch an op and its casts."""
NOTICEABLE = 1.1


@dataclass(frozen=True, kw_only=True)
class _Speed:
    step_ms: float
    baseline_ms: float
    speedup: float
    highest_plausible: float
    size: int | None
    rounds: int = 0
    """Zero for an estimate."""

    def __str__(self) -> str:
        how = f"estimated, ±{SPEEDUP_ERROR:.0%}; times ±{TIME_ERROR:.0%}"
        how = f"measured in {self.rounds} round{'s' * (self.rounds > 1)}" if self.rounds else how
        batch = f" at batch {self.size:,}" if self.size else ""
        return (
            f"Speed-up {self.speedup:.2f}{batch}: {self.step_ms:,.1f} ms against "
            f"{self.baseline_ms:,.1f} ms without AMP ({how})."
        )


@judging_crashes
def speed(runs: Runs) -> Verdict:
    """The speed-up reaches `min_speedup`, give or take the noise or the estimate's error."""
    estimator, target = estimator_of(runs), runs.target
    estimate, baseline = estimate_if_any(runs, target.mode), estimate_if_any(runs, BASELINE)
    if estimate is None or baseline is None:
        return _by_measurement_alone(runs)
    if target.profile.is_cpu and estimator.tracer.is_meta:
        reason = "A model on the meta device cannot be timed on the CPU."
        return Verdict(outcome="skipped", reason=reason, evidence="measured")
    work = shares(estimate.trace, target.profile, estimate.mode)
    found, findings = _measured_or_estimated(runs, estimate, baseline)
    findings += _advice(runs, found, estimate, work)
    return _judged(
        runs, found, findings, work, lambda: _mark_of_step(runs, found, estimate, baseline, work)
    )


def _by_measurement_alone(runs: Runs) -> Verdict:
    try:
        found = _measured(runs)
    except Exception as error:
        raise StepFailed(error) from error
    loader = advice.slow_loader(_loader_ms(runs), found.step_ms, found.baseline_ms)
    return _judged(runs, found, loader)


def _judged(
    runs: Runs,
    found: _Speed,
    findings: list[Finding],
    work: Shares | None = None,
    mark_of_step: Callable[[], str | None] = lambda: None,
) -> Verdict:
    """`mark_of_step` is called only when needed, since it may search for a batch that pays."""
    verdict = Verdict(
        outcome="passed",
        reason=str(found),
        evidence="measured" if found.rounds else "estimated",
        metrics={
            "speedup": found.speedup,
            "step_ms": found.step_ms,
            "baseline_step_ms": found.baseline_ms,
            "batch_size": found.size,
            "loader_ms": _loader_ms(runs),
            "estimate_error": None if found.rounds else SPEEDUP_ERROR,
        },
        findings=tuple(findings),
    )
    if runs.target.mode == FP32:
        return verdict
    if mark := hardware_mark(runs.target) or mark_of_step():
        return replace(verdict, outcome="xfailed", reason=f"{mark} {found}")
    return _against_limit(runs, found, verdict, work)


def _measured_or_estimated(
    runs: Runs, estimate: Estimate, baseline: Estimate
) -> tuple[_Speed, list[Finding]]:
    findings = []
    if runs.target.profile.real and not estimator_of(runs).tracer.is_meta:
        try:
            return _measured(runs), []
        except torch.OutOfMemoryError:
            message = "The GPU ran out of memory while the step was timed beside its baseline."
            fix = "These times are estimates. Lower batch_size to have them measured."
            findings = [Finding(code="out-of-memory", severity="warning", message=message, fix=fix)]
        except Exception as error:
            raise StepFailed(error) from error
    speedup = baseline.time.step_ms / estimate.time.step_ms
    found = _Speed(
        step_ms=estimate.time.step_ms,
        baseline_ms=baseline.time.step_ms,
        speedup=speedup,
        highest_plausible=speedup * (1 + SPEEDUP_ERROR),
        size=estimator_of(runs).workload.size,
    )
    return found, findings + estimate.caveats()


def _measured(runs: Runs) -> _Speed:
    target, workload = runs.target, estimator_of(runs).workload
    size = workload.data_size if target.profile.is_cpu else workload.size
    # Emulated bf16 can take twenty times as long, and no figure would change that verdict.
    fewest = 1 if hardware_mark(target) else FEWEST_ROUNDS
    runs.progress("timing")
    timing = time_steps(workload, target.profile, target.mode, size, runs.benchmark, fewest)
    return _Speed(
        step_ms=median(timing.step_ms),
        baseline_ms=median(timing.baseline_ms),
        speedup=timing.speedup,
        highest_plausible=timing.highest_plausible,
        size=size,
        rounds=len(timing.step_ms),
    )


def _loader_ms(runs: Runs) -> float | None:
    """For one batch of the size that is estimated."""
    workload, profile = estimator_of(runs).workload, runs.target.profile

    def measure() -> float | None:
        with workload.on(profile):
            found = workload.loader_ms()
        return found and found * (workload.size or 1) / (workload.data_size or 1)

    found: float | None = runs.shared("loader", measure)
    return found


def _advice(runs: Runs, found: _Speed, estimate: Estimate, work: Shares) -> list[Finding]:
    if runs.target.profile.is_cpu or runs.target.mode == FP32:
        return []
    return [
        *advice.slow_loader(_loader_ms(runs), found.step_ms, found.baseline_ms),
        *advice.channels_last(estimate, work),
        *([] if estimate.time.too_small else advice.larger_batch(estimate, found.size)),
    ]


def _mark_of_step(
    runs: Runs, found: _Speed, estimate: Estimate, baseline: Estimate, work: Shares
) -> str | None:
    target, wanted = runs.target, max(runs.settings.min_speedup, NOTICEABLE)
    if target.profile.is_cpu:
        size = estimator_of(runs).workload.size
        flops = work.flops * (found.size or 1) / (size or 1)
        is_small = flops < CPU_FLOPS_PER_OP * len(estimate.trace.steady_ops)
        return "The step is too small for bf16 to pay for its casts." if is_small else None
    if work.of(Obstacle.CONV3D) > 0.5:
        return conv3d_mark(target, work)
    # Decided by the estimate even on a real GPU, so that noise cannot turn the mark on and off.
    if not estimate.time.too_small or baseline.time.step_ms >= NOTICEABLE * estimate.time.step_ms:
        return None
    mark = f"The step is too small to keep {target.profile.name} busy: launching sets the pace."
    if paying := advice.paying_batch(estimate, baseline, found.size, wanted):
        return f"{mark} AMP pays from batch {paying[0]:,} (estimated speed-up {paying[1]:.2f})."
    if estimate.traced.scalable is None:
        return f"{mark} The batch cannot be resized, so the size from which AMP pays is unknown."
    return f"{mark} No batch that fits reaches a speed-up of {wanted:g} (estimated)."


def _against_limit(runs: Runs, found: _Speed, verdict: Verdict, work: Shares | None) -> Verdict:
    wanted = runs.settings.min_speedup
    if found.speedup >= wanted:
        return verdict
    certain = found.highest_plausible < wanted
    doubt = "the noise" if found.rounds else "the estimate's error"
    message = f"The speed-up of {found.speedup:.2f} is below min_speedup, {wanted:g}"
    finding = Finding(
        code="no-speedup",
        severity="error" if certain else "warning",
        message=f"{message}." if certain else f"{message}, but within {doubt}.",
        fix=_likely_cause(runs, work),
    )
    verdict = replace(verdict, findings=(finding, *verdict.findings))
    if not certain:
        return verdict
    failed = replace(verdict, outcome="failed", reason=f"{found} min_speedup is {wanted:g}.")
    binding = runs.target.profile_named or runs.settings.is_set("min_speedup")
    return failed if binding else as_warning(failed)


def _likely_cause(runs: Runs, work: Shares | None) -> str:
    if not runs.target.profile.is_cpu and work and work.parts and work.of(None) < 0.9:
        return f"Only {work.of(None):.0%} of the work can use Tensor Cores; see `tensor_cores`."
    return (
        "Matmul and convolution are too small a part of the step to pay for the casts. Try a "
        "larger batch, wider layers or a fused optimizer, or lower min_speedup."
    )
