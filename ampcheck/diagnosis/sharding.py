"""FSDP's own faults: what its policies round beside the weights, and a scaler that sees one shard.

FSDP does those roundings itself, partly inside collectives, where no shadow follows. So each is
tried instead: the run is made again with that one thing left in FP32.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from ampcheck.compare.comparison import Comparison
from ampcheck.compare.experiment import Experiment
from ampcheck.diagnosis.findings import finding, listed, percent
from ampcheck.records.differences import (
    WHOLE,
    first_gradients,
    gradients_at_equal_weights,
    joint_error,
    learning_parameters,
    loss_drifts,
    true_movement,
)
from ampcheck.records.run import Run
from ampcheck.records.sharding import ACCUMULATION, BUFFERS, INPUTS, REDUCTION
from ampcheck.verdict import Finding

_EXPLAINS = 0.5
"""A rounding is the cause if at most this share of the error is left without it.

Independent errors add as squares, so it then makes three quarters of the whole.
"""
_MANY_TERMS = 16
"""A sum's rounding grows as the root of its terms. With fewer, it is like a few layers' own."""


def explain_sharded_gradient(
    experiment: Experiment, comparison: Comparison, name: str
) -> Finding | None:
    """`name` is the weight whose gradient differs most."""
    run = comparison.mixed
    return _diverged(run) or _tried_on_gradients(experiment, comparison, name, run.sharding.casts)


def long_sum_warnings(experiment: Experiment, comparison: Comparison) -> list[Finding]:
    """For gradients within their limit, most of whose error comes from summing them in 16 bits.

    It is worth knowing because that error grows with the ranks and the accumulated passes.
    """
    run = comparison.mixed
    if _passes(run) * (len(run.other_ranks) + 1) < _MANY_TERMS:
        return []
    sums = [cast for cast in run.sharding.casts if cast in (REDUCTION, ACCUMULATION)]
    cause = _tried_on_gradients(experiment, comparison, WHOLE, sums)
    return [replace(cause, severity="warning")] if cause else []


def _passes(run: Run) -> int:
    """The backward passes that went into the first update."""
    update = first_gradients(run)
    return sum(n for step, n in run.backward_passes.items() if update and step <= update.step)


def _tried_on_gradients(
    experiment: Experiment, comparison: Comparison, name: str, casts: Iterable[str]
) -> Finding | None:
    run, expected = comparison.mixed, gradients_at_equal_weights(comparison.reference)
    names = list(expected) if name == WHOLE else [name]

    def error(run: Run) -> float:
        return joint_error(gradients_at_equal_weights(run), expected, names)

    update = first_gradients(run)
    return _tried(experiment, run, (update.step if update else 0) + 1, error, casts)


def explain_sharded_drift(experiment: Experiment, name: str) -> Finding | None:
    """`name` is the weight or buffer that differs. For the whole model, the loss counts too."""
    run, reference = experiment.mixed, experiment.comparison.reference
    names = learning_parameters(reference) if name == WHOLE else [name]

    def path_error(run: Run) -> float:
        return joint_error(
            true_movement(run, reference), true_movement(reference, reference), names
        )

    def loss_error(run: Run) -> float:
        return max(loss_drifts(run, reference))

    cause = _diverged(run) or _tried(
        experiment, run, run.plan.steps, path_error, run.sharding.casts
    )
    if cause is None and name == WHOLE:
        return _tried(experiment, run, run.plan.steps, loss_error, run.sharding.casts)
    return cause


def explain_sharded_not_finite(experiment: Experiment, run: Run) -> Finding | None:
    """For inputs or buffers that lie outside float16's range."""
    for cast in [cast for cast in (INPUTS, BUFFERS) if cast in run.sharding.casts]:
        if not _without(experiment, run, cast, len(run.losses)).is_broken:
            cause = _finding(run, cast, "the step stays finite")
            return replace(cause, code="forward-overflow")
    return _diverged(run) if run.skipped else None


def _without(experiment: Experiment, run: Run, cast: str, steps: int) -> Run:
    plan = replace(
        run.plan, steps=steps, without_casts=(cast,), watch_ranges=False, restarts_after_skips=False
    )
    return experiment.run(plan, f"run with FP32 {cast}")


def _tried(
    experiment: Experiment,
    run: Run,
    steps: int,
    error: Callable[[Run], float],
    casts: Iterable[str],
) -> Finding | None:
    for cast in casts:
        trial = _without(experiment, run, cast, steps)
        if not trial.is_broken and error(trial) < _EXPLAINS * error(run):
            outcome = f"the error falls from {percent(error(run))} to {percent(error(trial))}"
            return _finding(run, cast, outcome)
    return None


def _finding(run: Run, cast: str, outcome: str) -> Finding:
    dtype, is_fsdp1 = run.plan.mode.dtype, run.sharding.is_fsdp1
    passes, ranks = _passes(run), len(run.other_ranks) + 1
    if cast == INPUTS:
        message = f"FSDP's policy rounds the floating inputs of what it wraps to {dtype}."
        switch = "cast_forward_inputs=False"
        if is_fsdp1:
            switch = "cast_root_forward_inputs=False and leave cast_forward_inputs off"
        fix = f"In the policy, set {switch}. Then cast each input only where it meets a weight."
    elif cast == BUFFERS:
        names = listed(sorted(run.buffers & run.half_tensors.keys()))
        message = f"FSDP's buffer_dtype rounds the buffers to {dtype} for good ({names})."
        fix = "Leave buffer_dtype out, and cast what is computed from them where it meets a weight."
    elif cast == ACCUMULATION:
        message = (
            f"Inside no_sync(), FSDP1 adds up gradients in {dtype} whatever reduce_dtype is, here "
            f"over {passes} backward passes. Small terms are lost in a large sum."
        )
        fix = "Accumulate without no_sync(): each pass is then reduced and added in float32."
    else:
        terms = f"{ranks} rank{'s' * (ranks > 1)}" + f" and {passes} backward passes" * (passes > 1)
        message = f"FSDP sums the gradients in {dtype}, here over {terms}."
        fix = "In the policy, set reduce_dtype=torch.float32."
    message += f" With the {cast} in float32, {outcome}."
    cause = finding(run, "precision-loss", run.sharding.casts[cast], message, fix)
    return replace(cause, tried=True)


def _diverged(run: Run) -> Finding | None:
    """Ranks that skipped different updates spoil every comparison after that."""
    skips = {tuple(update.step for update in each.skipped) for each in (run, *run.other_ranks)}
    return local_scaler(run) if len(skips) > 1 else None


def local_scaler(run: Run) -> Finding | None:
    """The cause of whatever an overflow did to a run whose scaler sees only its own shards."""
    if not run.sharding.has_local_scaler:
        return None
    return finding(
        run,
        "ranks-diverge",
        run.scalers[0].site,
        "This scaler looks only at its own rank's shard of the gradients. So the rank that holds "
        "an overflow skips the update and lowers its scale, while the others go on.",
        "Use ShardedGradScaler from torch.distributed.fsdp.sharded_grad_scaler, which asks all "
        "ranks.",
    )
