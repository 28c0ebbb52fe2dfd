"""The `memory` check: the step fits on the GPU, and stays within the user's limits."""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from ampcheck.checks._costing import at_batch, estimate_if_any, needs_widening, without_estimates
from ampcheck.hardware.modes import BASELINE, Mode
from ampcheck.numerics.experiment import Experiment
from ampcheck.performance.cost.allocator import MIB
from ampcheck.performance.cost.memory import context_bytes
from ampcheck.performance.estimates import Estimate, as_warning, baseline_name
from ampcheck.performance.savings import at_its_peak, mib_text, more_memory, to_fit, to_save_memory
from ampcheck.performance.tracing import StepFailed
from ampcheck.verdict import Finding, Verdict

_CLEARLY_MORE = 0.1
_LEAST_MIB = 1.0
"""A peak counts as above the baseline's if it exceeds it by both this fraction and this size."""


@dataclass(frozen=True, kw_only=True)
class _Usage:
    """A step's peak memory in one mode, measured or estimated."""

    peak_mib: float
    device_mib: float
    max_batch: int | None
    measured: bool
    error: float = 0.0
    ran_out: bool = False
    """Whether the real GPU ran out of memory, in which case the figures are estimates."""


def memory(experiment: Experiment) -> Verdict:
    """Checks the peak memory against the limits and the GPU's size, allowing for estimate error."""
    estimate = estimate_if_any(experiment, experiment.target.mode)
    usage, baseline = _usage(experiment, experiment.target.mode), None
    against = "without AMP"
    # A step that raises in FP32 has no baseline, but its own peak is still checked.
    with suppress(StepFailed):
        baseline = _usage(experiment, BASELINE)
        against = baseline_name(estimate_if_any(experiment, BASELINE))
    limits = [*_over_limit(experiment, usage, estimate), *_over_ratio(experiment, usage, baseline)]
    findings = [*limits, *(_too_large(experiment, usage, estimate) if estimate else ())]
    findings += _above_baseline(experiment, usage, baseline, against)
    findings.sort(key=lambda finding: finding.severity != "error")
    failed = bool(findings) and findings[0].severity == "error"
    summary = _summary(experiment, usage, baseline, against)
    verdict = Verdict(
        outcome="failed" if failed else "passed",
        reason=f"{findings[0].message} {summary}" if failed else summary,
        evidence="measured" if usage.measured else "estimated",
        metrics={
            "peak_mib": usage.peak_mib,
            "baseline_peak_mib": baseline.peak_mib if baseline else None,
            "device_mib": usage.device_mib,
            "max_batch": usage.max_batch,
            "baseline_max_batch": baseline.max_batch if baseline else None,
            "batch_size": experiment.executor.size,
            "estimate_error": usage.error or None,
        },
        findings=(*findings, *(estimate.caveats() if estimate and not usage.measured else ())),
    )
    broke_a_limit = any(finding.severity == "error" for finding in limits)
    # The CPU is a default profile, but nobody chooses `batch_size` to fit it.
    unasked = not experiment.target.profile_named or experiment.target.profile.is_cpu
    return as_warning(verdict) if failed and unasked and not broke_a_limit else verdict


def _usage(experiment: Experiment, mode: Mode) -> _Usage:
    """Measures the peak if the real device can run the step at full size, or else estimates it."""
    executor, profile = experiment.executor, experiment.target.profile
    estimate = estimate_if_any(experiment, mode)
    is_resized_on_cpu = profile.is_cpu and executor.is_resized
    ranks = executor.ranks_beside_trace
    # One process cannot reproduce a single rank's shard.
    is_sharded = ranks.sharded and ranks.count > 1
    is_widened_on_gpu = mode != BASELINE and not profile.is_cpu and needs_widening(experiment)
    cannot_run = executor.is_meta or is_resized_on_cpu or is_sharded or is_widened_on_gpu
    if estimate and (not profile.real or cannot_run):
        return _estimated(estimate)
    executor.progress(f"measuring memory in {mode.name}")
    if footprint := experiment.measurements.footprint(profile, mode):
        buckets = 0
        if estimate and not executor.measures_on_real_ranks:
            buckets = estimate.ranks.buffer_bytes(estimate.trace, mode)
        device = footprint.reserved + buckets + (0 if profile.is_cpu else context_bytes(profile))
        return _measured((footprint.allocated + buckets) / MIB, device / MIB, estimate)
    if estimate is None:
        raise StepFailed(torch.OutOfMemoryError("The GPU ran out of memory."))
    return replace(_estimated(estimate), ran_out=True)


def _measured(peak_mib: float, device_mib: float, estimate: Estimate | None) -> _Usage:
    largest = estimate.max_batch if estimate else None
    if estimate and largest:
        # If the step took more memory than estimated, shrink the largest batch in proportion.
        largest = max(1, int(largest * min(1.0, estimate.memory.peak_mib / peak_mib)))
    return _Usage(peak_mib=peak_mib, device_mib=device_mib, max_batch=largest, measured=True)


def _estimated(estimate: Estimate) -> _Usage:
    return _Usage(
        peak_mib=estimate.memory.peak_mib,
        device_mib=estimate.memory.device_mib,
        max_batch=estimate.max_batch,
        measured=False,
        error=estimate.memory.error,
    )


def _on_ranks(experiment: Experiment) -> str:
    executor, count = experiment.executor, experiment.settings.world_size
    if count == 1:
        return ""
    if executor.measures_on_real_ranks:
        return f" on each of {experiment.settings.ranks} ranks"
    how = "under FSDP" if executor.ranks_beside_trace.sharded else "with DDP's buckets"
    return f" on each of {count} ranks {how}"


def _summary(experiment: Experiment, usage: _Usage, baseline: _Usage | None, name: str) -> str:
    how = "measured" if usage.measured else f"estimated, ±{usage.error:.0%}"
    against = f", against {mib_text(baseline.peak_mib)} {name}" if baseline else ""
    where = at_batch(experiment) + _on_ranks(experiment)
    text = f"Peak {mib_text(usage.peak_mib)}{where}{against} ({how})."
    text += without_estimates(experiment.target.profile)
    if usage.max_batch and baseline and baseline.max_batch is not None:
        text += f" Largest batch, estimated: {usage.max_batch:,}, against {baseline.max_batch:,}."
    return text


def _over_limit(experiment: Experiment, usage: _Usage, estimate: Estimate | None) -> list[Finding]:
    limit = experiment.settings.max_memory_mib
    if limit is None or usage.peak_mib <= limit:
        return []
    message = (
        f"The peak memory of {mib_text(usage.peak_mib)} is above max_memory_mib, which is "
        f"{limit:,g}."
    )
    fix = to_save_memory(estimate, experiment.executor.size)
    return [_finding("memory-limit", message, fix, usage.peak_mib / limit, usage.error)]


def _over_ratio(experiment: Experiment, usage: _Usage, baseline: _Usage | None) -> list[Finding]:
    limit = experiment.settings.max_memory_ratio
    if limit is None:
        return []
    if baseline is None:
        message = "max_memory_ratio cannot be checked, because the step raises without AMP."
        return [Finding(code="memory-ratio", message=message, fix="Set max_memory_mib instead.")]
    ratio = usage.peak_mib / baseline.peak_mib
    if ratio <= limit:
        return []
    message = (
        f"The peak memory is {ratio:.2f} times the baseline's, and max_memory_ratio is {limit:g}."
    )
    fix = (
        "AMP halves only the activations, and adds a 16-bit copy of the weights. If the weights "
        "and optimizer state take most of the memory, expect a saving only at a larger "
        "batch_size."
    )
    return [_finding("memory-ratio", message, fix, ratio / limit, max(usage.error, baseline.error))]


def _above_baseline(
    experiment: Experiment, usage: _Usage, baseline: _Usage | None, name: str
) -> list[Finding]:
    mode = experiment.target.mode
    if baseline is None or not mode.is_16_bit:
        return []
    allowed = max(_CLEARLY_MORE + usage.error + baseline.error, _LEAST_MIB / baseline.peak_mib)
    if usage.peak_mib <= baseline.peak_mib * (1 + allowed):
        return []
    how = "measured" if usage.measured and baseline.measured else "estimated"
    message = (
        f"The step needs more memory in {mode.name} than {name}: {mib_text(usage.peak_mib)} "
        f"against {mib_text(baseline.peak_mib)} ({how})."
    )
    estimates = estimate_if_any(experiment, mode), estimate_if_any(experiment, BASELINE)
    return [more_memory(message, *estimates)]


def _too_large(experiment: Experiment, usage: _Usage, estimate: Estimate) -> list[Finding]:
    profile, needed = experiment.target.profile, estimate.memory.needed_mib
    capacity = estimate.capacity_mib
    if not usage.ran_out and (usage.measured or estimate.fits):
        return []
    fix = to_fit(estimate, usage.max_batch, experiment.settings.world_size)
    sizes = f"it needs about {mib_text(needed)}, and {profile.name} has {mib_text(capacity)}"
    if usage.ran_out:
        message = (
            f"The GPU ran out of memory{at_batch(experiment)}: {sizes}, some of which other "
            "processes may be using."
        )
        return [at_its_peak(Finding(code="out-of-memory", message=message, fix=fix), estimate)]
    message = f"The step does not fit{at_batch(experiment)}{_on_ranks(experiment)}: {sizes}."
    finding = _finding("out-of-memory", message, fix, needed / capacity, usage.error)
    return [at_its_peak(finding, estimate)]


def _finding(code: str, message: str, fix: str, excess: float, error: float) -> Finding:
    """Returns an error, or only a warning if the excess is within the estimate's error."""
    if excess > 1 + error:
        return Finding(code=code, message=message, fix=fix)
    message += " That is within the estimate's error."
    return Finding(code=code, message=message, fix=fix, severity="warning")
