"""What `memory`, `speed` and `tensor_cores` share: the estimator, and the verdict on a crash."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps

import torch

from ampcheck.cases.settings import Settings
from ampcheck.cases.source import ModuleSource
from ampcheck.compare.experiment import Runs
from ampcheck.executors.script.executor import Script
from ampcheck.executors.script.tracing import ScriptTracer
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import FP32, Mode
from ampcheck.hardware.profile import Profile
from ampcheck.instrument.sites import site_of_error
from ampcheck.measure.estimates import Estimate, Estimator
from ampcheck.measure.tracing import StepFailed, Tracer
from ampcheck.measure.workload import Workload
from ampcheck.training.precision import written_for_cuda
from ampcheck.verdict import Evidence, Finding, Verdict
from ampcheck.virtual.limits import NotSimulated, unsimulated_feature

Check = Callable[[Runs], Verdict]


def estimator_of(runs: Runs) -> Estimator:
    def make() -> Estimator:
        return Estimator(_tracer(runs, runs.settings))

    estimator: Estimator = runs.shared("estimator", make)
    return estimator


def estimate_if_any(runs: Runs, mode: Mode) -> Estimate | None:
    """None where a real GPU can still measure a step that has no trace, such as a Triton kernel."""
    estimator, profile = estimator_of(runs), runs.target.profile
    try:
        return estimator.estimate(profile, mode)
    except StepFailed:
        if profile.is_cpu or not profile.real or estimator.tracer.is_meta:
            raise
        return None


def _tracer(runs: Runs, settings: Settings) -> Tracer:
    if isinstance(runs.runner.executor, Script):
        return ScriptTracer(runs.runner.executor, settings, runs.progress)
    assert isinstance(runs.source, ModuleSource)
    return Tracer(Workload(runs.source, settings), runs.progress)


def at_batch(runs: Runs) -> str:
    size = estimator_of(runs).workload.size
    return f" at batch {size:,}" if size else ""


def judging_crashes(check: Check) -> Check:
    """A step that raises is for `runs` to explain, unless AMP has nothing to do with it."""

    @wraps(check)
    def guarded(runs: Runs) -> Verdict:
        try:
            return _written_for_another_mode(runs) or check(runs)
        except StepFailed as failure:
            evidence: Evidence = "measured" if runs.target.profile.real else "estimated"
            return replace(_verdict_on(failure, runs), evidence=evidence)

    return guarded


def _written_for_another_mode(runs: Runs) -> Verdict | None:
    target = runs.target
    if target.mode.name != "fp16" or target.mode_named:
        return None
    estimate = estimate_if_any(runs, target.mode)
    if estimate is None or not estimate.traced.written_for_bf16:
        return None
    reason = "The step asks for bfloat16 and uses no enabled scaler."
    return Verdict(outcome="skipped", reason=reason, evidence="estimated")


def _verdict_on(failure: StepFailed, runs: Runs) -> Verdict:
    profile = runs.target.profile
    if profile.real and not profile.is_cpu and isinstance(failure.error, torch.OutOfMemoryError):
        message = f"The GPU ran out of memory{at_batch(runs)}."
        cause = Finding(code="out-of-memory", message=message, fix="Use a smaller batch.")
        return Verdict(outcome="failed", reason=message, findings=(cause,))
    if profile.is_cpu and isinstance(failure.error, NotSimulated):
        return Verdict(outcome="skipped", reason=f"ampcheck cannot trace {failure.error.feature}.")
    if profile.is_cpu and written_for_cuda(failure.error):
        return Verdict(outcome="skipped", reason="The step is written for CUDA.")
    if feature := unsimulated_feature(failure.error):
        return Verdict(outcome="skipped", reason=f"The virtual GPU cannot simulate {feature}.")
    as_given = runs.shared("tracer as given", lambda: _tracer_as_given(runs))
    if plain := _failure_in_plain_fp32(as_given):
        return Verdict(outcome="error", reason=f"The step fails in plain FP32 too: {_told(plain)}")
    if runs.settings.batch_size and not _failure(as_given, profile, runs.target.mode):
        return Verdict(
            outcome="error",
            reason=f"The step runs on the data as given, but not at batch_size "
            f"{runs.settings.batch_size}: {_told(failure)} Put the batch first in every tensor, "
            "or drop batch_size and let make_data() give batches of the size to estimate.",
        )
    return Verdict(outcome="skipped", reason=f"The step raises; see `runs`. {_told(failure)}")


def _tracer_as_given(runs: Runs) -> Tracer:
    if not runs.settings.batch_size:
        return estimator_of(runs).tracer
    return _tracer(runs, replace(runs.settings, batch_size=None))


def _failure_in_plain_fp32(tracer: Tracer) -> StepFailed | None:
    failure = _failure(tracer, find_profile("cpu"), FP32)
    if failure and written_for_cuda(failure.error):
        failure = _failure(tracer, find_profile("a100"), FP32)
        # A tensor left on the CPU is a fault that only a GPU shows, which `runs` reports.
        return None if failure and written_for_cuda(failure.error) else failure
    return failure


def _failure(tracer: Tracer, profile: Profile, mode: Mode) -> StepFailed | None:
    try:
        tracer.traced(profile, mode)
    except StepFailed as failure:
        return failure
    return None


def _told(failure: StepFailed) -> str:
    site = site_of_error(failure.error)
    return f"{str(failure).rstrip('.')}{f' (at {site})' if site.file else ''}."
