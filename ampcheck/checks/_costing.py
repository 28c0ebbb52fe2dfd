"""Code that the `memory`, `speed` and `tensor_cores` checks share.

It handles steps that raise, and hardware on which no speed-up is expected.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from ampcheck.checks._endings import WRITTEN_FOR_BF16, WRITTEN_FOR_CUDA, Blocked
from ampcheck.drivers.base import Executor
from ampcheck.errors import CannotCheck, RunByAnEngine
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import BASELINE, FP32, Mode
from ampcheck.hardware.profile import Profile
from ampcheck.hardware.support import why_no_estimates, why_no_estimates_in
from ampcheck.hardware.target import Target
from ampcheck.hooks.private import cpu_has_bf16
from ampcheck.hooks.sites import site_of_error
from ampcheck.numerics.cost_limits import without_a_figure
from ampcheck.numerics.experiment import Experiment
from ampcheck.performance.cost.shares import Shares
from ampcheck.performance.cost.trace import Role
from ampcheck.performance.cost.units import Obstacle
from ampcheck.performance.estimates import Estimate, NoEstimate
from ampcheck.performance.tracing import StepFailed
from ampcheck.run.precision import written_for_cuda
from ampcheck.verdict import Evidence, Finding, Verdict
from ampcheck.virtual.limits import NotSimulated, unsimulated_feature


def estimate_if_any(experiment: Experiment, mode: Mode) -> Estimate | None:
    """Returns the step's estimate, or None if it cannot be traced but a real GPU can measure it.

    A step that uses a Triton kernel is an example. If the step cannot be measured either,
    `StepFailed` is raised.
    """
    estimator, profile = experiment.estimator, experiment.target.profile
    try:
        return estimator.estimate(profile, mode)
    except StepFailed as failure:
        if isinstance(failure, NoEstimate):
            # Trace on any GPU, to learn the batch size and whether the model has real weights.
            _failure(experiment.executor, find_profile("a100"), mode)
        if profile.is_cpu or not profile.real or experiment.executor.is_meta:
            raise
        return None


def needs_widening(experiment: Experiment) -> bool:
    """Whether the mode is `fp32` or `tf32`, but the code creates 16-bit tensors itself.

    Only a dispatch mode can upcast those tensors, and a measured step never runs under one. So such
    a step has to be estimated.
    """
    baseline = None if experiment.target.mode.is_16_bit else estimate_if_any(experiment, BASELINE)
    calls = baseline.trace.calls if baseline else ()
    made = (operand for call in calls for operand in call.outputs)
    return any("float" in operand.dtype and operand.itemsize < 4 for operand in made)


def without_estimates(profile: Profile) -> str:
    """Returns a sentence to append to a measured verdict if the device has no cost model."""
    reason = why_no_estimates(profile)
    return f" Estimates are skipped: {reason}" if reason else ""


def at_batch(experiment: Experiment) -> str:
    """Returns a phrase such as " at batch 64", or "" if the batch size is unknown."""
    size = experiment.executor.size
    return f" at batch {size:,}" if size else ""


def without_costs(experiment: Experiment) -> str | None:
    """Returns the reason to skip the checks of time and memory."""
    return why_no_estimates_in(experiment.target.mode)


def cost_verdicts(
    judge: Callable[[Experiment], Verdict], experiment: Experiment
) -> Iterator[Verdict]:
    """Runs a cost check and yields its one verdict, which holds all its findings.

    If the step raises, the verdict is about that failure instead.
    """
    try:
        if _stays_on_the_host(experiment):
            reason = "The model never runs on the GPU, so it has no time or memory there."
            raise Blocked(Verdict(outcome="skipped", reason=reason, evidence="estimated"))
        yield _written_for_another_mode(experiment) or judge(experiment)
    except CannotCheck as error:
        raise Blocked(Verdict(outcome="error", reason=str(error))) from None
    except StepFailed as failure:
        evidence: Evidence = "measured" if experiment.target.profile.real else "estimated"
        verdict = _verdict_on(failure, experiment)
        found = replace(verdict or _verdict_on_the_step(failure, experiment), evidence=evidence)
        if not (experiment.target.profile.is_cpu and written_for_cuda(failure.error)):
            found = without_a_figure(judge.__name__, experiment.settings, found)
        if verdict is None:
            raise Blocked(found) from None
        yield found


def _stays_on_the_host(experiment: Experiment) -> bool:
    target = experiment.target
    estimate = None if target.profile.is_cpu else estimate_if_any(experiment, target.mode)
    if estimate is None or estimate.trace.most_bytes(Role.WEIGHTS):
        return False
    results = [operand for call in estimate.trace.calls for operand in call.outputs]
    on_host = sum(operand.elements for operand in results if operand.on_host)
    return on_host > sum(operand.elements for operand in results if not operand.on_host)


def _written_for_another_mode(experiment: Experiment) -> Verdict | None:
    target = experiment.target
    if target.mode.name != "fp16" or target.mode_named:
        return None
    estimate = estimate_if_any(experiment, target.mode)
    if estimate is None or not estimate.traced.written_for_bf16:
        return None
    return Verdict(outcome="skipped", reason=WRITTEN_FOR_BF16, evidence="estimated")


def _verdict_on(failure: StepFailed, experiment: Experiment) -> Verdict | None:
    """Returns the verdict if the failure is a limit of the device or of ampcheck, or else None."""
    profile = experiment.target.profile
    if isinstance(failure, NoEstimate) or isinstance(failure.error, RunByAnEngine):
        return Verdict(outcome="skipped", reason=str(failure.error))
    if profile.real and not profile.is_cpu and isinstance(failure.error, torch.OutOfMemoryError):
        message = f"The GPU ran out of memory{at_batch(experiment)}."
        cause = Finding(code="out-of-memory", message=message, fix="Use a smaller batch.")
        return Verdict(outcome="failed", reason=message, findings=(cause,))
    if profile.is_cpu and isinstance(failure.error, NotSimulated):
        return Verdict(outcome="skipped", reason=f"ampcheck cannot trace {failure.error.feature}.")
    if profile.is_cpu and written_for_cuda(failure.error):
        return Verdict(outcome="skipped", reason=WRITTEN_FOR_CUDA)
    if feature := unsimulated_feature(failure.error):
        return Verdict(outcome="skipped", reason=f"The virtual GPU cannot simulate {feature}.")
    return None


def _verdict_on_the_step(failure: StepFailed, experiment: Experiment) -> Verdict:
    """Returns the verdict for a failure in the user's own step."""
    profile, as_given = experiment.target.profile, experiment.measurements.as_given
    if plain := _failure_in_plain_fp32(as_given):
        return Verdict(
            outcome="error", reason=f"The step fails in plain FP32 too: {_describe(plain)}"
        )
    if experiment.settings.batch_size and not _failure(as_given, profile, experiment.target.mode):
        return Verdict(
            outcome="error",
            reason=f"The step runs on the data as given, but not at batch_size "
            f"{experiment.settings.batch_size}: {_describe(failure)} Put the batch first in "
            "every tensor, or drop batch_size and let make_data() give batches of that size.",
        )
    return Verdict(
        outcome="skipped",
        reason=f"The step raises, so its time and memory are unknown. {_describe(failure)}",
    )


def _failure_in_plain_fp32(executor: Executor) -> StepFailed | None:
    failure = _failure(executor, find_profile("cpu"), FP32)
    if failure and written_for_cuda(failure.error):
        failure = _failure(executor, find_profile("a100"), FP32)
        # A tensor left on the CPU fails only on a GPU. The `runs` check reports that.
        return None if failure and written_for_cuda(failure.error) else failure
    return failure


def _failure(executor: Executor, profile: Profile, mode: Mode) -> StepFailed | None:
    """Traces the step, and returns the failure if it raises."""
    try:
        executor.trace(profile, mode)
    except StepFailed as failure:
        return failure
    return None


def _describe(failure: StepFailed) -> str:
    site = site_of_error(failure.error)
    return f"{str(failure).rstrip('.')}{f' (at {site})' if site.file else ''}."


_GENERATIONS = {3: "Kepler", 5: "Maxwell", 6: "Pascal"}


def hardware_xfail_reason(target: Target) -> str | None:
    """Returns why this hardware is not expected to be faster in this mode, or None if it is."""
    profile = target.profile
    if not target.mode.is_16_bit:
        return None
    if profile.is_cpu:
        emulated = "This CPU has no bf16 instructions, so bf16 is emulated and cannot be faster."
        return None if cpu_has_bf16() else emulated
    if profile.has_tensor_cores or profile.is_rocm:
        return None
    generation = _GENERATIONS.get(profile.capability[0])
    card = f"{profile.name} ({generation})" if generation else profile.name
    return (
        f"{card} has no Tensor Cores: PyTorch computes FP16 in FP32 there, so it saves memory "
        "but little time."
    )


def conv3d_xfail_reason(target: Target, work: Shares) -> str | None:
    """Returns the reason to expect no speed-up if cuDNN runs Conv3d without Tensor Cores."""
    share = work.of(Obstacle.CONV3D)
    if not share:
        return None
    return (
        f"Conv3d is {share:.0%} of the work, and cuDNN {target.profile.cudnn_text} has no Tensor "
        "Core kernel for it. Such kernels were added in 7.6.3 for Volta, and in 8.0.3 for later "
        "GPUs."
    )
