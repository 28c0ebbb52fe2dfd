"""Suggests changes that would make the step faster, each with its estimated gain."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from itertools import combinations
from typing import Any

from ampcheck.hardware.attention import ATTENTION_BACKENDS, Attention
from ampcheck.hardware.modes import MODES
from ampcheck.hardware.profile import Profile
from ampcheck.performance.cost.changes import (
    padded,
    with_channels_last,
    with_fp16,
    with_size_padded,
)
from ampcheck.performance.cost.pricing.convolution import IMAGE_CHANNELS
from ampcheck.performance.cost.rules import work_of
from ampcheck.performance.cost.shares import Part, Shares
from ampcheck.performance.cost.trace import Call
from ampcheck.performance.cost.units import Obstacle, required_multiples
from ampcheck.performance.cost.work import Work
from ampcheck.performance.estimates import Estimate, Estimator
from ampcheck.performance.tracing import StepFailed
from ampcheck.verdict import Finding

WORTHWHILE = 1.05
LARGEST_BATCH_TRIED = 2**20
_SIZES_NAMED = 3
_NOTABLE_SHARE = 0.02
_CLEARLY_SLOWER = 1.2
"""How much slower than the step a loader must be before it is reported.

The margin is needed because the loader is timed on a machine under load, while the step time is
only estimated.
"""


def gain_text(gain: float) -> str:
    """Formats a speed-up factor for a message. For example, 1.25 gives "estimated gain: 25%"."""
    if gain < 1.005:
        return "estimated gain: under 1% at this batch size"
    return f"estimated gain: {gain - 1:.0%}" if gain < 2 else f"estimated gain: {gain:.1f} times"


def unaligned_sizes(estimate: Estimate, work: Shares) -> list[Finding]:
    """Reports layer sizes that are not multiples of 8, and so slow down matmuls or convolutions.

    Sizes that rule out Tensor Cores entirely come first, then those that affect the most work.
    """
    by_size: dict[int, list[Part]] = defaultdict(list)
    for part in work.parts:
        for size in _awkward_sizes(part, estimate):
            by_size[size].append(part)
    weights = {size: sum(part.flops for part in parts) for size, parts in by_size.items()}
    refused = {s for s, parts in by_size.items() if any(part.obstacle for part in parts)}
    sizes = [s for s in by_size if s in refused or weights[s] >= _NOTABLE_SHARE * work.flops]
    sizes.sort(key=lambda size: (size not in refused, -weights[size]))
    return [
        _unaligned(estimate, size, by_size[size], weights[size] / work.flops)
        for size in sizes[:_SIZES_NAMED]
    ]


def _awkward_sizes(part: Part, estimate: Estimate) -> set[int]:
    if part.obstacle is Obstacle.UNALIGNED:
        return set(required_multiples(part.product, estimate.profile))
    if part.obstacle:
        return set()
    # Users cannot widen an image's channels or a single output, and the libraries expect such
    # sizes.
    return {size for size in part.product.unaligned_sizes if size > IMAGE_CHANNELS}


def _unaligned(estimate: Estimate, size: int, parts: list[Part], share: float) -> Finding:
    part = max(parts, key=lambda part: ("backward" not in part.op, part.flops))
    convolution, layer = part.product.convolution, layer_name(part)
    what = (
        f"{size:,} channels"
        if convolution and size in part.product.sizes
        else f"a size of {size:,}"
    )
    effect = (
        "cannot use the Tensor Cores" if part.obstacle else "is padded or takes a slower kernel"
    )
    gain = estimate.gain_from(partial(with_size_padded, size))
    return Finding(
        code="unaligned-dimension",
        severity="warning",
        message=f"{layer} has {what}, which is not a multiple of 8, so {share:.0%} of the matmul "
        f"and convolution work {effect}.",
        fix=f"Raise {size} to {padded(size)} ({gain_text(gain)}).",
        gain=gain,
        op=part.op,
        **part.place.as_fields(),
    )


def layer_name(part: Part) -> str:
    """Returns the subject for a message about this work: its module if known, or else its op."""
    return f"The module `{part.place.module}`" if part.place.module else f"One {part.op}"


def channels_last(estimate: Estimate) -> list[Finding]:
    """Suggests the channels-last memory format if it would speed up the convolutions."""
    transposing = [
        (part, convolution)
        for part in estimate.work.parts
        if (convolution := part.product.convolution)
        if part.obstacle in (None, Obstacle.DEPTHWISE) and estimate.profile.has_tensor_cores
        if len(convolution.filter) > 1 and not convolution.channels_last
    ]
    if not transposing or (gain := estimate.gain_from(with_channels_last)) < WORTHWHILE:
        return []
    part, convolution = transposing[0]
    layout = "channels_last_3d" if len(convolution.filter) == 3 else "channels_last"
    finding = Finding(
        code="channels-first",
        severity="info",
        message="The images are in channels-first format, so cuDNN transposes them before and "
        "after each Tensor Core convolution, and BatchNorm and depthwise convolutions use slower "
        "kernels.",
        fix=f"Call .to(memory_format=torch.{layout}) on the model and the images "
        f"({gain_text(gain)}).",
        gain=gain,
        op=part.op,
        **part.place.as_fields(),
    )
    return [finding]


def fp16_instead(estimate: Estimate, estimator: Estimator) -> list[Finding]:
    """Suggests fp16 in place of bf16 where cuDNN has faster kernels for it.

    Tracing is costly, so the step is traced in fp16, with its scaler, only if changing the dtype of
    its kernels already shows a gain.
    """
    if estimate.mode.name != "bf16" or not estimate.trace.runs("batch_norm", "convolution"):
        return []
    if estimate.gain_from(with_fp16) < WORTHWHILE:
        return []
    try:
        in_fp16 = estimator.estimate(estimate.profile, MODES["fp16"])
    except StepFailed:
        return []
    if (gain := estimate.time.step_ms / in_fp16.time.step_ms) < WORTHWHILE:
        return []
    finding = Finding(
        code="fp16-is-faster",
        severity="info",
        message="fp16 is faster than bf16 here: PyTorch uses cuDNN's kernels for BatchNorm, "
        "InstanceNorm and channels-first depthwise convolution only in fp16.",
        fix=f"If the numeric checks pass in fp16, use it ({gain_text(gain)}).",
        gain=gain,
    )
    return [finding]


def attention_fallback(estimate: Estimate) -> list[Finding]:
    """Reports attention that falls back to the math backend, if that noticeably slows the step."""
    parts = [part for part in estimate.work.parts if part.fallback]
    if not parts:
        return []
    part = max(parts, key=lambda part: part.flops)
    assert part.fallback is not None

    def without_fallback(call: Call) -> Work:
        return Work() if call.option("fallback") else work_of(call)

    gain = estimate.gain_from(without_fallback)
    cause, remedy = for_fused_attention(part.fallback, estimate.profile)
    finding = Finding(
        code="attention-fallback",
        severity="info",
        message=f"{estimate.profile.name} has no fused attention for this call, because {cause}. "
        "The fallback computes in FP32, holds every score in memory, and takes an "
        f"estimated {1 - 1 / gain:.0%} of the step.",
        fix=remedy,
        gain=gain,
        op="scaled_dot_product_attention",
        **part.place.as_fields(),
    )
    return [finding] if gain >= WORTHWHILE else []


def for_fused_attention(call: Attention, profile: Profile) -> tuple[str, str]:
    """Returns why attention is not fused on this GPU, and the fewest changes that fix it."""
    size, value_size = call.head_size, call.value_size or call.head_size
    causes: list[tuple[dict[str, Any], str, str]] = [
        (
            {"dimensions": 4},
            "its inputs are not 4-D",
            "Reshape the inputs to (batch, heads, sequence length, head size).",
        ),
        (
            {"strided_mask": False},
            "its mask or bias is not contiguous in its last dimension",
            "Call .contiguous() on attn_mask.",
        ),
        (
            {"strided_inputs": False},
            "an input is not contiguous in its last dimension",
            "Call .contiguous() on the query, the key and the value.",
        ),
        (
            {"grouped": False},
            "it has grouped queries, which the memory-efficient kernel does not support",
            "Repeat the keys and values for each query head, and leave enable_gqa off.",
        ),
        (
            {"head_size": padded(size), "value_size": padded(value_size)},
            "its head size is not a multiple of 8",
            f"Use a head size of {padded(size)}.",
        ),
        (
            {"enabled": frozenset(ATTENTION_BACKENDS)},
            "the code has switched the fused backends off",
            "Leave the choice of the backend to PyTorch.",
        ),
    ]
    for count in range(1, len(causes) + 1):
        for chosen in combinations(causes, count):
            changes = {k: v for change, _, _ in chosen for k, v in change.items()}
            if call._replace(**changes).is_fused(profile):
                return " and ".join(c[1] for c in chosen), " ".join(c[2] for c in chosen)
    return (
        f"none of its fused kernels supports this call in {call.dtype}",
        "Use another dtype, or a newer GPU.",
    )


def for_more_speedup(estimate: Estimate | None) -> str:
    """Suggests what to try when the speed-up is too low, omitting what the step already does."""
    changes = ["a larger batch", "wider layers"]
    if estimate and not estimate.profile.is_cpu:
        work = estimate.work
        if work.parts and work.of(None) < 0.9:
            return f"Only {work.of(None):.0%} of the work can use Tensor Cores; see `tensor_cores`."
        is_fused = estimate.trace.runs("_fused_adam", "_fused_sgd", "optimizer_update")
        if estimate.trace.trains and not is_fused:
            changes.append("a fused optimizer")
        if not estimate.trace.runs("compiled"):
            changes.append("torch.compile")
    return (
        "Matmuls and convolutions take too little of the step for their speed-up to outweigh the "
        f"cost of the casts. Try {one_of(changes)}, or lower min_speedup."
    )


def one_of(choices: list[str]) -> str:
    """Joins choices for a message, as in "a, b or c"."""
    return " or ".join(filter(None, [", ".join(choices[:-1]), choices[-1]]))


def larger_batch(estimate: Estimate, size: int | None) -> list[Finding]:
    """Suggests a larger batch if one fits and would train more examples per second.

    It tries up to three doublings, and picks the first that gives nearly all of the gain.
    """
    gains = {
        batch: estimate.time.step_ms / estimate.time_at(batch).step_ms * batch / (size or 1)
        for batch, _ in zip(_doublings(estimate, size), range(3), strict=False)
    }
    if not gains or max(gains.values()) < 1.15:
        return []
    batch = next(b for b, gain in gains.items() if gain * WORTHWHILE >= max(gains.values()))
    finding = Finding(
        code="small-batch",
        severity="info",
        message=f"At batch size {size:,}, the GPU spends part of each step idle or on overhead "
        "that does not grow with the batch.",
        fix=f"Use batch {batch:,}, which fits ({gain_text(gains[batch])} in examples per second).",
        gain=gains[batch],
    )
    return [finding]


def smallest_batch_with_speedup(
    estimate: Estimate, baseline: Estimate, size: int | None, wanted: float
) -> tuple[int, float] | None:
    """Returns roughly the smallest batch that fits and reaches the `wanted` speed-up.

    The result is (batch size, its speed-up), or None if there is no such batch.
    """

    @cache
    def speedup(batch: int) -> float:
        return baseline.time_at(batch).step_ms / estimate.time_at(batch).step_ms

    doublings = _doublings(estimate, size) if baseline.traced.scalable else ()
    enough = next((batch for batch in doublings if speedup(batch) >= wanted), None)
    if enough is None:
        return None
    between = (enough * eighths // 8 for eighths in (5, 6, 7, 8))
    return next((b, speedup(b)) for b in between if b and speedup(b) >= wanted)


def _doublings(estimate: Estimate, size: int | None) -> Iterator[int]:
    while size and (size := 2 * size) <= min(estimate.max_batch or 0, LARGEST_BATCH_TRIED):
        yield size


def slow_loader(loader_ms: float | None, step_ms: float, baseline_ms: float) -> list[Finding]:
    """Warns if loading a batch takes clearly longer than the step, so that the GPU would idle."""
    if loader_ms is None or loader_ms <= _CLEARLY_SLOWER * step_ms:
        return []
    speedup = max(baseline_ms, loader_ms) / loader_ms
    result = "AMP cannot help" if speedup < WORTHWHILE else f"AMP gains only {speedup:.2f} times"
    finding = Finding(
        code="slow-data-loader",
        severity="warning",
        message=f"Loading a batch takes {loader_ms:,.1f} ms (measured on this machine) and a step "
        f"takes {step_ms:,.1f} ms, so the GPU would idle {1 - step_ms / loader_ms:.0%} of the "
        f"time and {result}.",
        fix="Give the DataLoader more workers, or decode and augment ahead of time "
        f"({gain_text(loader_ms / step_ms)}).",
    )
    return [finding]
