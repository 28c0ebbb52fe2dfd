"""Enough of the matmul and convolution work can use the Tensor Cores."""

from collections import Counter
from dataclasses import replace
from functools import partial

from ampcheck.checks._costing import (
    conv3d_xfail_reason,
    hardware_xfail_reason,
)
from ampcheck.compare.experiment import Experiment
from ampcheck.cost.changes import with_products_in
from ampcheck.cost.shares import Part, Shares
from ampcheck.cost.units import Obstacle
from ampcheck.diagnosis.advice import for_fused_attention, gain_text, layer_name, unaligned_sizes
from ampcheck.hardware.modes import FP32
from ampcheck.measure.estimates import Estimate, as_warning
from ampcheck.verdict import Finding, Verdict

_FIXABLE = (Obstacle.FULL_PRECISION, Obstacle.UNALIGNED)


def tensor_cores(experiment: Experiment) -> Verdict:
    """The share is at least `min_tensor_core_share`, or nothing that the user can do raises it."""
    target, wanted = experiment.target, experiment.settings.min_tensor_core_share
    if target.profile.is_cpu:
        return _skipped("A CPU has no Tensor Cores.")
    if target.mode == FP32:
        return _skipped("fp32 keeps off the Tensor Cores by design.")
    estimate = experiment.estimator.estimate(target.profile, target.mode)
    work = estimate.work
    if not work.parts:
        return _skipped("The step has no matmul or convolution.")
    share, findings = work.of(None), _findings(estimate, work)
    seen = f"{share:.0%} of the matmul and convolution work can use Tensor Cores (estimated)."
    verdict = Verdict(
        outcome="passed",
        reason=seen,
        evidence="estimated",
        metrics={"tensor_core_share": share, "gflop": work.flops / estimate.trace.steps / 1e9},
        findings=(*findings, *estimate.caveats()),
    )
    if why := hardware_xfail_reason(target):
        return replace(verdict, outcome="xfailed", reason=why)
    if share >= wanted:
        return verdict
    if work.of(None, *_FIXABLE) < wanted:
        why = (
            conv3d_xfail_reason(target, work)
            or "Depthwise convolutions cannot, whatever their sizes."
        )
        return replace(verdict, outcome="xfailed", reason=f"{seen} {why}")
    failed = replace(
        verdict,
        outcome="failed",
        reason=f"{seen} min_tensor_core_share is {wanted:.0%}.",
        findings=(replace(findings[0], severity="error"), *verdict.findings[1:]),
    )
    binding = target.profile_named or experiment.settings.is_set("min_tensor_core_share")
    return failed if binding else as_warning(failed)


def _skipped(reason: str) -> Verdict:
    return Verdict(outcome="skipped", reason=reason, evidence="estimated")


def _findings(estimate: Estimate, work: Shares) -> list[Finding]:
    """The largest cause that the user can remove comes first."""
    fixable = [_full_precision(estimate, work), unaligned_sizes(estimate, work)]
    if work.of(Obstacle.UNALIGNED) > work.of(Obstacle.FULL_PRECISION):
        fixable.reverse()
    return [
        *fixable[0],
        *fixable[1],
        *_no_kernel(work, Obstacle.CONV3D, "Use cuDNN 8.0.3 or later."),
        *_no_kernel(work, Obstacle.DEPTHWISE, "Nothing is needed: no layout changes that."),
    ]


def _full_precision(estimate: Estimate, work: Shares) -> list[Finding]:
    if not (share := work.of(Obstacle.FULL_PRECISION)):
        return []
    part, layers = _largest(work, Obstacle.FULL_PRECISION)
    gain = estimate.gain_from(partial(with_products_in, estimate.mode.dtype))
    fix = f"Run it inside autocast, unless it needs the precision ({gain_text(gain)})."
    if part.product.dtype != "float32":
        fix = f"Autocast leaves {part.product.dtype} alone. Use float32 tensors there."
    elif part.op == "_grouped_mm":
        fix = f"Autocast has no rule for this op. Cast both its operands ({gain_text(gain)})."
    elif part.fallback:
        cause, remedy = for_fused_attention(part.fallback, estimate.profile)
        fix = f"Attention falls back to plain ops in FP32, because {cause}. {remedy}"
    finding = Finding(
        code="full-precision-matmul",
        severity="warning" if share >= 0.05 else "info",
        message=f"{layers} in {part.product.dtype}: {share:.1%} of the work.",
        fix=fix,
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
        message=f"{layers} off the Tensor Cores, since {obstacle.value}: {share:.1%} of the work.",
        fix=fix,
        op=part.op,
        **part.place.as_fields(),
    )
    return [finding]


def _largest(work: Shares, obstacle: Obstacle) -> tuple[Part, str]:
    """The forward op of the layer that has most such work, and the start of a sentence on it."""
    parts = [part for part in work.parts if part.obstacle is obstacle]
    flops: Counter[object] = Counter()
    for part in parts:
        flops[part.place] += round(part.flops)
    first = next(part for part in parts if part.place == flops.most_common(1)[0][0])
    others = f" and {len(flops) - 1} more run" if len(flops) > 1 else " runs"
    return first, layer_name(first) + others
