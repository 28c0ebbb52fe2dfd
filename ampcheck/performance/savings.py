"""Explains a step's memory use, and suggests savings that the step does not already make."""

from dataclasses import replace

from ampcheck.cases.settings import MAX_WORLD_SIZE
from ampcheck.hooks.sites import Site
from ampcheck.performance.advice import one_of
from ampcheck.performance.cost.allocator import MIB
from ampcheck.performance.cost.growth import Growth, largest_activations, largest_growth
from ampcheck.performance.cost.memory import memory_split
from ampcheck.performance.cost.trace import Role
from ampcheck.performance.estimates import Estimate
from ampcheck.verdict import Finding

_MOST_RANKS = 64
_WORTH_NAMING = 0.1
"""A change is suggested only if what it shrinks is at least this fraction of the step's memory."""


def to_save_memory(estimate: Estimate | None, batch: int | None) -> str:
    """Returns advice for a step that exceeds a memory limit."""
    changes = _changes(estimate) if estimate else []
    if batch != 1:
        changes.insert(0, _smaller_batch("a smaller batch", estimate))
    return f"Use {one_of(changes or ['a smaller model'])}."


def to_fit(estimate: Estimate, largest_batch: int | None, world_size: int) -> str:
    """Returns advice for a step that does not fit on its GPU."""
    if largest_batch:
        fix = f"Use {_smaller_batch(f'a batch of at most {largest_batch:,}', estimate)}."
    else:
        fix = f"Use {one_of(['a larger GPU', *_changes(estimate)])}."
    # Do not suggest several GPUs to someone who has one and can just use a smaller batch.
    if (largest_batch and world_size == 1) or not estimate.trace.trains:
        return fix
    return f"{fix}{_sharding(estimate, world_size)}"


def at_its_peak(finding: Finding, estimate: Estimate) -> Finding:
    """Points the finding at the line whose tensors are a notable part of the peak, if one is."""
    site, size = largest_activations(estimate.trace) or (Site(), 0)
    if size < _WORTH_NAMING * estimate.memory.peak_mib * MIB:
        return finding
    message = f"{finding.message} At the peak, the tensors of {site.in_full} take "
    message += f"{mib_text(size / MIB)}."
    fix = (
        f"Shrink the tensors of {site.in_full} first: compute a loss over logits in chunks, or "
        f"checkpoint a layer. Otherwise {finding.fix[:1].lower()}{finding.fix[1:]}"
    )
    return replace(finding, message=message, fix=fix, **site.as_fields())


def more_memory(message: str, estimate: Estimate | None, baseline: Estimate | None) -> Finding:
    """Returns the warning for a peak above the baseline's, with the largest cause in the traces."""
    finding = Finding(
        code="more-memory",
        severity="warning",
        message=f"{message} ampcheck could not find the cause by tracing the step.",
        fix="Record the step with and without AMP using "
        "torch.cuda.memory._record_memory_history(), and compare the snapshots.",
    )
    growth = largest_growth(estimate.trace, baseline.trace) if estimate and baseline else None
    if estimate is None or growth is None:
        return finding
    what, fix = _described(growth, estimate.trace.trains)
    before = f", against {mib_text(growth.baseline_bytes / MIB)}" if growth.baseline_bytes else ""
    size = f"{mib_text(growth.bytes / MIB)}{before}"
    message = f"{message} The largest cause is {what}: {size} (estimated)."
    return replace(finding, message=message, fix=fix, op=growth.op, **growth.site.as_fields())


def _described(growth: Growth, trains: bool) -> tuple[str, str]:
    """Returns a description of the tensors that grew, and advice on how to avoid them."""
    if growth.repeats_casts:
        return (
            f"that weights are cast again at each use, and {growth.tensors:,} copies are kept",
            "Autocast reuses a cast only with cache_enabled=True, within one region, and for a "
            "leaf that requires a gradient. Enable the cache, open one region around the loop, or "
            "cast the weight once before it.",
        )
    if growth.role is Role.WEIGHT_COPIES:
        return "the 16-bit copies of the weights", (
            "Store frozen weights in 16 bits. Otherwise expect a saving only at a larger batch."
            if trains
            else "Store the weights in 16 bits, or pass cache_enabled=False to autocast."
        )
    if growth.role is Role.ACTIVATIONS:
        what = "casts of activations" if growth.op == "_to_copy" else f"the results of {growth.op}"
        return what, (
            "Autocast casts an activation again for each op that reads it, and runs some ops in "
            "FP32. Cast a shared input once with .to(dtype), or checkpoint this part."
        )
    return f"the {growth.role.value}", "Expect a saving only at a batch where activations dominate."


def mib_text(value: float) -> str:
    return f"{value:,.0f} MiB" if value >= 100 else f"{value:.3g} MiB"


def _smaller_batch(which: str, estimate: Estimate | None) -> str:
    if estimate and not estimate.trace.trains:
        return which
    if estimate and estimate.trace.steps > 1:
        return f"{which} and more accumulation steps"
    return f"{which} and accumulate gradients"


def _changes(estimate: Estimate) -> list[str]:
    trace = estimate.trace
    split = memory_split(trace, estimate.mode, estimate.ranks)
    notable = _WORTH_NAMING * sum(split)
    changes = []
    if split.activations >= notable and trace.trains and not trace.recomputes:
        changes.append("activation checkpointing")
    if split.activations >= notable and not all(estimate.traced.attention.values()):
        changes.append("fused attention (see `speed`)")
    if split.weights >= notable and not trace.trains and estimate.mode.autocast:
        changes.append("16-bit weights in place of autocast")
    if split.optimizer >= notable and not trace.runs("8bit"):
        changes.append("an optimizer with less state")
    return changes


def fewest_ranks(estimate: Estimate, world_size: int) -> int | None:
    """Returns the fewest GPUs on which the step would fit under FSDP, or None if none would do.

    The count starts at `world_size`, or at 2, and is doubled up to a plausible number.
    """
    if estimate.profile.is_cpu or estimate.trace.is_sharded:
        return None  # A sharded script's trace already holds shards, which cannot be resharded.
    count = max(world_size, 2)
    most = max(_MOST_RANKS, min(4 * world_size, MAX_WORLD_SIZE))
    while count <= most and not estimate.sharded_over(count).fits:
        count *= 2
    return count if count <= most else None


def _sharding(estimate: Estimate, world_size: int) -> str:
    """Returns a sentence on how many GPUs the step would fit on, or "" if no number would do."""
    if (count := fewest_ranks(estimate, world_size)) is None:
        return ""
    needed = estimate.sharded_over(count).memory.needed_mib * MIB / 2**30
    how = 'with sharding (FSDP; for a module, sharding = "fsdp") over'
    if estimate.ranks.sharded and world_size > 1:
        how = "on"
    return f" At this batch size, it would fit {how} {count} GPUs, at about {needed:,.0f} GiB each."
