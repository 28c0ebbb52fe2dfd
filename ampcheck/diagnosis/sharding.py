"""Explains faults that are specific to FSDP.

A mixed precision policy rounds more than the weights: inputs, buffers and gradient sums too. FSDP
does that itself, partly inside collectives, where shadows cannot follow. So each rounding is tested
by rerunning with just that one left in FP32.

The other fault here is a scaler that checks only its own rank's shard of the gradients.
"""

from collections.abc import Iterable
from dataclasses import replace

from ampcheck.diagnosis.locate import finding
from ampcheck.integrations.fsdp import ACCUMULATION, BUFFERS, INPUTS, REDUCTION
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.fp32_search import HALVED, fewest_in_fp32
from ampcheck.numerics.question import Difference
from ampcheck.run.plan import PolicyCast
from ampcheck.run.record import Run
from ampcheck.text import listed, percent
from ampcheck.verdict import Finding

_MANY_TERMS = 16
"""The fewest terms in a 16-bit gradient sum that are worth a warning.

A sum's rounding error grows with the square root of its length, so a shorter sum adds no more than
a few layers do.
"""
Casts = tuple[PolicyCast, ...]


def explain_sharded(difference: Difference) -> Finding | None:
    """Returns the finding if FSDP's scaler or one of its casts explains the difference."""
    return _diverged(difference.run) or _tried(difference, difference.run.sharding.casts)


def long_sum_warnings(gradients: Difference) -> list[Finding]:
    """Warns if the gradients pass, but most of their error comes from summing them in 16 bits.

    That error grows with the number of ranks and of accumulated backward passes.
    """
    run = gradients.run
    if _passes(run) * len(run.ranks) < _MANY_TERMS:
        return []
    sums = [cast for cast in run.sharding.casts if cast in (REDUCTION, ACCUMULATION)]
    cause = _tried(gradients, sums)
    return [replace(cause, severity="warning")] if cause else []


def _passes(run: Run) -> int:
    """Returns the number of backward passes that were accumulated into the first update."""
    steps = run.first_update.step + 1 if run.first_update else 0
    return sum(run.passes["backward", step] for step in range(steps))


def _tried(difference: Difference, casts: Iterable[str]) -> Finding | None:
    """Reruns with FSDP's casts in FP32, and returns a finding for those that cause the error."""
    error = difference.row.error

    def cures(kept: Casts) -> bool:
        return difference.error_with(kept) < HALVED * error

    if not (kept := fewest_in_fp32(lambda kept: map(PolicyCast, casts), cures)):
        return None
    outcome = f"the error falls from {percent(error)} to {percent(difference.error_with(kept))}"
    return _finding(difference.run, kept, outcome)


def explain_sharded_not_finite(experiment: Experiment, run: Run) -> Finding | None:
    """Explains an inf or NaN that comes from FSDP's casts or from ranks that skip differently.

    The casts in question are those of inputs or buffers outside float16's range.
    """
    suspects = [PolicyCast(cast) for cast in (INPUTS, BUFFERS) if cast in run.sharding.casts]
    plan = replace(run.plan, steps=run.steps, watch_ranges=False, restarts_after_skips=False)

    def cures(kept: Casts) -> bool:
        trial = replace(plan, in_fp32=(*plan.in_fp32, *kept))
        return not experiment.run(trial, "run with a part in FP32").is_broken

    if kept := fewest_in_fp32(lambda kept: suspects, cures):
        return replace(_finding(run, kept, "the step stays finite"), code="forward-overflow")
    return _diverged(run) if run.skipped else None


def _finding(run: Run, casts: Casts, outcome: str) -> Finding:
    cast = casts[-1].name
    dtype, is_fsdp1 = run.plan.mode.dtype, run.sharding.is_fsdp1
    passes, ranks = _passes(run), len(run.ranks)
    if cast == INPUTS:
        message = f"FSDP's policy rounds the floating inputs of what it wraps to {dtype}."
        switch = "cast_forward_inputs=False"
        if is_fsdp1:
            switch = "cast_root_forward_inputs=False and leave cast_forward_inputs off"
        fix = f"In the policy, set {switch}. Then cast each input only where it meets a weight."
    elif cast == BUFFERS:
        names = listed(sorted(run.buffers & run.half_tensors.keys()))
        message = f"FSDP's buffer_dtype permanently rounds the buffers to {dtype} ({names})."
        fix = (
            "Remove buffer_dtype, and cast the values that are computed from the buffers only "
            "where they meet a weight."
        )
    elif cast == ACCUMULATION:
        message = (
            f"Inside no_sync(), FSDP1 accumulates gradients in {dtype} regardless of reduce_dtype, "
            f"here over {passes} backward passes. Small terms are lost in a large sum."
        )
        fix = "Accumulate without no_sync(): each pass is then reduced and added in float32."
    else:
        terms = f"{ranks} rank{'s' * (ranks > 1)}" + f" and {passes} backward passes" * (passes > 1)
        message = f"FSDP sums the gradients in {dtype}, here over {terms}."
        fix = "In the policy, set reduce_dtype=torch.float32."
    message += f" With the {' and the '.join(each.name for each in casts)} in float32, {outcome}."
    cause = finding(run, "precision-loss", run.sharding.casts[cast], message, fix)
    return replace(cause, tried=True)


def _diverged(run: Run) -> Finding | None:
    """Blames the scaler if ranks skipped different updates, which invalidates later comparisons."""
    skips = {tuple(update.step for update in each.skipped) for each in run.ranks}
    return local_scaler(run) if len(skips) > 1 else None


def local_scaler(run: Run) -> Finding | None:
    """Returns the finding for a scaler that checks only its own shards, if the run has one.

    Such a scaler explains anything that goes wrong after an overflow.
    """
    if not run.sharding.has_local_scaler:
        return None
    return finding(
        run,
        "ranks-diverge",
        run.scalers[0].site,
        "This scaler checks only its own rank's shard of the gradients. So the rank that has an "
        "overflow skips the update and lowers its scale, while the other ranks do not.",
        "Use ShardedGradScaler from torch.distributed.fsdp.sharded_grad_scaler, which checks the "
        "gradients of all ranks.",
    )
