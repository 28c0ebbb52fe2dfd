"""The `tensor_cores` check: enough of the matmul and convolution work can use Tensor Cores."""

from collections import Counter
from dataclasses import replace
from functools import partial

from ampcheck.checks._costing import (
    conv3d_xfail_reason,
    estimate_if_any,
    hardware_xfail_reason,
    needs_widening,
)
from ampcheck.hardware.modes import FP32
from ampcheck.hardware.profile import Profile
from ampcheck.numerics.cost_limits import without_a_figure
from ampcheck.numerics.experiment import Experiment
from ampcheck.performance.advice import for_fused_attention, gain_text, layer_name, unaligned_sizes
from ampcheck.performance.cost.changes import with_products_in
from ampcheck.performance.cost.shares import Part, Shares
from ampcheck.performance.cost.units import Obstacle
from ampcheck.performance.estimates import Estimate, as_warning
from ampcheck.performance.kernels import MOST_UNRECOGNISED, Kernels, Unit
from ampcheck.verdict import Evidence, Finding, Verdict

_FIXABLE = (Obstacle.FULL_PRECISION, Obstacle.UNALIGNED)
_ADVICE = ("full-precision-matmul", "unaligned-dimension")
_NOTABLE = 0.05
"""Full-precision work below this share, such as a classifier head, is a note and not a warning."""


def tensor_cores(experiment: Experiment) -> Verdict:
    """Checks that the share reaches `min_tensor_core_share`, if the user can influence it."""
    target, wanted = experiment.target, experiment.settings.min_tensor_core_share
    profile, mode = target.profile, target.mode
    if profile.is_cpu:
        return _skipped("A CPU has no Tensor Cores.")
    if mode == FP32:
        return _skipped("The mode fp32 does not use Tensor Cores, by design.")
    estimate = estimate_if_any(experiment, mode)
    # ampcheck does not know the names of AMD's kernels.
    can_measure = not profile.is_rocm and not needs_widening(experiment)
    kernels = experiment.measurements.kernels(profile, mode) if can_measure else None
    measured = kernels.tensor_core_share(profile) if kernels else None
    unknown = _why_unknown(kernels) if kernels else None
    if kernels and measured is not None:
        verdict = _measured(kernels, measured, estimate, profile)
    elif unknown and not (estimate and estimate.work.parts and not estimate.unpriced_ops()):
        # The trace cannot see inside those kernels either.
        return without_a_figure("tensor_cores", experiment.settings, _skipped(unknown, "measured"))
    elif kernels and estimate is None:
        return _skipped(
            "The profiler saw no kernel whose name marks it as a matmul or a convolution.",
            "measured",
        )
    else:
        # If there is no estimate, this call raises the reason.
        estimate = estimate or experiment.estimator.estimate(profile, mode)
        if not estimate.work.parts:
            return _skipped("The step has no matmul or convolution.")
        verdict = _estimated(estimate)
        if unknown:
            verdict = replace(verdict, reason=f"{verdict.reason} {unknown}")
    if why := hardware_xfail_reason(target):
        return replace(verdict, outcome="xfailed", reason=why)
    if (verdict.metrics["tensor_core_share"] or 0) >= wanted:
        return verdict
    if estimate and (why := _beyond_the_user(experiment, estimate.work)):
        return replace(verdict, outcome="xfailed", reason=f"{verdict.reason} {why}")
    is_users_limit = experiment.settings.is_set("min_tensor_core_share")
    advice = [each for each in verdict.findings if each.code in _ADVICE]
    worthwhile = [each for each in advice if not each.gains_little]
    if advice and not worthwhile and not is_users_limit:
        why = "No change that would raise this share makes the step 2% faster at this batch size."
        return replace(verdict, reason=f"{verdict.reason} {why}")
    cause = (worthwhile or verdict.findings)[0]
    others = (each for each in verdict.findings if each is not cause)
    failed = replace(
        verdict,
        outcome="failed",
        reason=f"{verdict.reason} min_tensor_core_share is {wanted:.0%}.",
        findings=(replace(cause, severity="error"), *others),
    )
    return failed if target.profile_named or is_users_limit else as_warning(failed)


def _why_unknown(kernels: Kernels) -> str | None:
    if kernels.unrecognised_share <= MOST_UNRECOGNISED:
        return None
    longest = max(kernels.unrecognised, key=kernels.ms.__getitem__)
    return (
        f"The measured Tensor Core share is unknown: {kernels.unrecognised_share:.0%} of the GPU's "
        f"time was in kernels that ampcheck does not recognise, most in {longest:.80}."
    )


def _estimated(estimate: Estimate) -> Verdict:
    work = estimate.work
    share = work.of(None)
    return Verdict(
        outcome="passed",
        reason=f"{share:.0%} of the matmul and convolution work can use Tensor Cores (estimated).",
        evidence="estimated",
        metrics={"tensor_core_share": share, "gflop": work.flops / estimate.trace.steps / 1e9},
        findings=(*_findings(estimate, work), *estimate.caveats()),
    )


def _measured(
    kernels: Kernels, share: float, estimate: Estimate | None, profile: Profile
) -> Verdict:
    """Returns the verdict for a measured share.

    With a trace, the findings name the layers. Without one, they can only name the kernel.
    """
    findings = _findings(estimate, estimate.work) if estimate else []
    if estimate is None and (kernel := kernels.longest_on(Unit.PLAIN, profile)):
        finding = Finding(
            code="full-precision-matmul",
            severity="warning" if 1 - share >= _NOTABLE else "info",
            message=f"{1 - share:.1%} of the work did not use Tensor Cores, most of it in "
            f"{kernel:.80}.",
            fix="Run that matmul or convolution inside autocast, unless it needs full precision.",
        )
        findings = [finding]
    gflop = estimate.work.flops / estimate.trace.steps / 1e9 if estimate else None
    return Verdict(
        outcome="passed",
        reason=f"{share:.0%} of the matmul and convolution work used Tensor Cores (measured).",
        evidence="measured",
        metrics={"tensor_core_share": share, "gflop": gflop},
        findings=tuple(findings),
    )


def _beyond_the_user(experiment: Experiment, work: Shares) -> str | None:
    """Returns why no change to the model can reach the required share, or None if one can."""
    wanted = experiment.settings.min_tensor_core_share
    if work.of(None) >= wanted or not work.parts:
        return (
            "The ops could use Tensor Cores, but at these sizes the libraries chose other kernels."
        )
    if work.of(None, *_FIXABLE) >= wanted:
        return None
    depthwise = "Depthwise convolutions cannot use Tensor Cores, whatever their sizes."
    return conv3d_xfail_reason(experiment.target, work) or depthwise


def _skipped(reason: str, evidence: Evidence = "estimated") -> Verdict:
    return Verdict(outcome="skipped", reason=reason, evidence=evidence)


def _findings(estimate: Estimate, work: Shares) -> list[Finding]:
    """Returns the reasons why work misses the Tensor Cores, with the largest fixable one first."""
    fixable = [_full_precision(estimate, work), unaligned_sizes(estimate, work)]
    if work.of(Obstacle.UNALIGNED) > work.of(Obstacle.FULL_PRECISION):
        fixable.reverse()
    advice = [*fixable[0], *fixable[1]]
    return [
        *(replace(each, severity="info") if each.gains_little else each for each in advice),
        *_no_kernel(work, Obstacle.CONV3D, "Use cuDNN 8.0.3 or later."),
        *_no_kernel(
            work, Obstacle.DEPTHWISE, "There is nothing to do: no memory layout changes that."
        ),
    ]


def _full_precision(estimate: Estimate, work: Shares) -> list[Finding]:
    if not (share := work.of(Obstacle.FULL_PRECISION)):
        return []
    part, layers = _largest(work, Obstacle.FULL_PRECISION)
    gain = estimate.gain_from(partial(with_products_in, estimate.mode.dtype))
    fix = (
        "If that is on purpose, as after `ampcheck fix`, leave it and lower min_tensor_core_share. "
        f"Otherwise run it inside autocast ({gain_text(gain)})."
    )
    if part.product.dtype != "float32":
        fix = f"Autocast does not cast {part.product.dtype}. Use float32 tensors there."
    elif part.op == "_grouped_mm":
        fix = f"Autocast has no rule for this op. Cast both its operands ({gain_text(gain)})."
    elif part.fallback:
        cause, remedy = for_fused_attention(part.fallback, estimate.profile)
        fix = f"Attention falls back to unfused ops in FP32, because {cause}. {remedy}"
    finding = Finding(
        code="full-precision-matmul",
        severity="warning" if share >= _NOTABLE else "info",
        message=f"{layers} in {part.product.dtype}, which is {share:.1%} of the work.",
        fix=fix,
        gain=gain if part.product.dtype == "float32" and not part.fallback else None,
        op=part.op,
        **part.place.as_fields(),
    )
    return [finding]


def _no_kernel(work: Shares, obstacle: Obstacle, fix: str) -> list[Finding]:
    if not (share := work.of(obstacle)):
        return []
    part, layers = _largest(work, obstacle)
    finding = Finding(
        code="no-tensor-core-kernel",
        severity="info",
        message=f"{layers} without Tensor Cores, because {obstacle.value}. That is {share:.1%} of "
        "the work.",
        fix=fix,
        op=part.op,
        **part.place.as_fields(),
    )
    return [finding]


def _largest(work: Shares, obstacle: Obstacle) -> tuple[Part, str]:
    """Returns the forward op of the layer with the most work behind this obstacle.

    Also returns the start of a sentence about it, which ends in "runs" or "and 2 more run".
    """
    parts = [part for part in work.parts if part.obstacle is obstacle]
    flops: Counter[object] = Counter()
    for part in parts:
        flops[part.place] += round(part.flops)
    first = next(part for part in parts if part.place == flops.most_common(1)[0][0])
    others = f" and {len(flops) - 1} more run" if len(flops) > 1 else " runs"
    return first, layer_name(first) + others
