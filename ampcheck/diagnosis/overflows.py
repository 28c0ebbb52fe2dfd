"""What a step did wrong when a gradient overflowed."""

from collections.abc import Iterator
from dataclasses import replace
from math import isclose, isfinite

from ampcheck.compare.experiment import Experiment
from ampcheck.diagnosis.findings import finding, listed, number
from ampcheck.diagnosis.gradient_events import events_of
from ampcheck.diagnosis.sharding import local_scaler
from ampcheck.diagnosis.wording import direct_step
from ampcheck.records.run import Moment, Run, Update
from ampcheck.verdict import Finding

_UPDATE_EVERY_TIME = (
    "Call scaler.update() with no argument after every scaler.step(), skipped or not."
)


def overflow_faults(experiment: Experiment, run: Run, clean: Run) -> Iterator[Finding]:
    """In the order in which they happened. `clean` is the same step with no overflow."""
    for fault in _faults(experiment, run, clean):
        yield local_scaler(clean) or fault


def _faults(experiment: Experiment, run: Run, clean: Run) -> Iterator[Finding]:
    for index, update in enumerate(run.updates):
        if update.taken and (update.planted or update.overflowed):
            yield _not_skipped(experiment, run, update)
        elif not update.taken:
            yield from _scale_faults(run, index)
            if not update.planted and not _was_planted_near(run, update):
                yield _skipped_again(experiment, run, clean, update)
    yield from _unasked_skip_faults(experiment, run, clean)
    yield from _rank_faults(run)
    if run.crash is not None:
        if run.crash.is_hang:
            code, fix = (
                "rank-failed",
                "Let every rank reach the same collectives after an overflow.",
            )
        else:
            code, fix = (
                "raises-on-overflow",
                "Overflows are routine: let the scaler skip the update.",
            )
        yield finding(run, code, run.crash.site, run.crash.headline, fix, run.crash.op)
    elif run.not_finite is not None:
        message = f"The overflow reached {run.not_finite.what} although the update was skipped."
        yield leak(experiment, run, message)


def leak(experiment: Experiment, run: Run, message: str) -> Finding:
    """It points at the first line that computes something from the overflowed gradients."""
    fix = (
        "Use nothing that was computed from the gradients of a skipped update, such as their norm "
        "or a running average of them."
    )
    events = events_of(experiment, run, min(run.steps + 1, run.plan.steps))
    uses = (e for e in events if e.kind in ("read", "write") and not isfinite(e.size))
    site = next((each.site for each in uses), None) or next((u.site for u in run.skipped), None)
    return finding(run, "overflow-leaks", site, message, fix)


def _was_planted_near(run: Run, update: Update) -> bool:
    """On any rank, since this optimizer's last attempt. Clipping spreads it between optimizers."""
    earlier = [
        u.step for u in run.updates if u.optimizer == update.optimizer and u.step < update.step
    ]
    return any(max(earlier, default=-1) < o.step <= update.step for o in run.plan.overflows)


def _not_skipped(experiment: Experiment, run: Run, update: Update) -> Finding:
    if not run.uses_scaler:
        return finding(
            run,
            "no-scaler",
            run.sites.get(Moment.DISABLED_SCALER_MADE) or run.sites.get(Moment.BACKWARD),
            "The step trains in float16 with no enabled GradScaler. Small gradients flush to zero, "
            "and one overflow ruins the weights.",
            "Call scaler.scale(loss).backward(), scaler.step(optimizer) and scaler.update().",
        )
    if update.scaler is None:
        return direct_step(run, update.site)
    events = events_of(experiment, run, update.step + 1)
    site, op = next(((e.site, e.op) for e in events if e.kind == "write"), (update.site, None))
    if update.overflowed:
        return finding(
            run,
            "overflow-not-skipped",
            site,
            f"The update went ahead with gradients that were not finite, and changed "
            f"{listed(list(update.changed))}. The scaler looks only once, when it unscales.",
            "Unscale after the last backward, and clip each optimizer's parameters by themselves.",
            op,
        )
    return finding(
        run,
        "overflow-hidden",
        site,
        "This makes an overflowed gradient finite before the scaler sees it, so the update is "
        "taken and the scale never backs off.",
        "Call scaler.unscale_(optimizer) first, or remove this and let the scaler skip the update.",
        op,
    )


def _scale_faults(run: Run, index: int) -> Iterator[Finding]:
    update = run.updates[index]
    later = (n for n, u in enumerate(run.updates) if n > index and u.optimizer == update.optimizer)
    if update.scaler is None or (following := next(later, None)) is None:
        return
    scaler, after = run.scalers[update.scaler], run.updates[following]
    changes = [c for c in run.scale_changes if index < c.after_updates <= following]
    wanted = update.scale * scaler.backoff_factor
    if scaler.is_static or after.scaler is None or isclose(after.scale, wanted, rel_tol=1e-5):
        return
    scales = f"{number(after.scale)}, not {number(wanted)}"
    seen = f"After the overflow at step {update.step} the scale is {scales}"
    if after.scaler != update.scaler:
        yield finding(
            run,
            "scaler-rebuilt",
            run.scalers[after.scaler].site,
            f"{seen}: a new scaler is made here, and starts afresh.",
            "Make one scaler before the training loop, and use it in every step.",
        )
    elif not (after.scale < wanted and _may_fall_further(run, index, following)):
        site = changes[-1].site if changes else update.site
        yield finding(run, "no-backoff", site, f"{seen}.", _UPDATE_EVERY_TIME)


def _may_fall_further(run: Run, first: int, last: int) -> bool:
    """Whether the scale may rightly fall by more than its factor between these two updates.

    Another optimizer's overflow may lower a shared scale again. And a step that caps the scale
    brings the initial one down to its cap, with or without an overflow.
    """
    is_initial = any(update is run.updates[first] for update in run.first_updates)
    return is_initial or any(not update.taken for update in run.updates[first + 1 : last])


def _skipped_again(experiment: Experiment, run: Run, clean: Run, update: Update) -> Finding:
    seen = f"The update at step {update.step} is skipped too, although nothing overflowed in it."
    if Moment.BACKWARD_ONTO_OVERFLOW not in run.sites:
        message = f"{seen} The gradients were cleared, so the old overflow has been kept elsewhere."
        return leak(experiment, run, message)
    return finding(
        run,
        "gradients-not-cleared",
        clean.sites.get(Moment.ZERO_GRAD) or run.sites.get(Moment.ZERO_GRAD) or update.site,
        f"{seen} The old overflow is still in the gradients, so training never resumes.",
        "Call optimizer.zero_grad() after every scaler.step(), whether or not it was skipped.",
    )


def _unasked_skip_faults(experiment: Experiment, run: Run, clean: Run) -> Iterator[Finding]:
    """A step with a guard of its own may never show the overflow to the scaler."""
    attempted = {update.step for update in run.updates}
    expected = {update.step for update in clean.updates}
    missing = [step for step in sorted(expected - attempted) if step < run.steps]
    if not missing or not run.uses_scaler or run.is_broken or run.scalers[0].is_static:
        return
    if not any(change.after < change.before for change in run.scale_changes):
        yield finding(
            run,
            "no-backoff",
            clean.updates[0].site,
            f"The step avoids this call after the overflow at step {missing[0]}, so the scale "
            "stays where it overflowed.",
            f"Let scaler.step() do the skipping. {_UPDATE_EVERY_TIME}",
        )
    elif len(missing) > len(run.plan.overflows):
        yield _skipped_again(experiment, run, clean, replace(clean.updates[0], step=missing[-1]))


def _rank_faults(run: Run) -> Iterator[Finding]:
    for rank, other in enumerate(run.other_ranks, 1):
        if run.is_broken or other.is_broken:
            continue
        shared = [n for n in run.weights if n in run.end and n not in run.sharding.shards]
        apart = [name for name in shared if not run.end[name].equal(other.end[name])]
        skips = [[update.step for update in each.skipped] for each in (run, other)]
        if apart or skips[0] != skips[1] or run.final_scale != other.final_scale:
            scales = [number(each.final_scale or 1) for each in (run, other)]
            yield finding(
                run,
                "ranks-diverge",
                run.sites.get(Moment.BACKWARD),
                f"Rank 0 skipped steps {skips[0]} and ends at scale {scales[0]}. "
                f"Rank {rank} skipped {skips[1]} and ends at {scales[1]}. "
                f"Weights that differ: {listed(apart) or 'none'}.",
                "Let DistributedDataParallel average the gradients before the scaler looks: "
                "call the wrapper, and keep the last backward of an update outside no_sync().",
            )


def overflow_warnings(run: Run) -> Iterator[Finding]:
    only_after = "Do it only when the update was taken: scaler.get_scale() falls after a skip."
    for skipped in run.skipped[:1]:
        following = (
            u for u in run.updates if u.optimizer == skipped.optimizer and u.step > skipped.step
        )
        after = next(following, skipped)
        if after.learning_rates != skipped.learning_rates:
            site = run.sites.get(Moment.SCHEDULER_AFTER_SKIP) or skipped.site
            message = "The learning rate's schedule advances on a step whose update was skipped."
            yield finding(run, "scheduler-on-skip", site, message, only_after, severity="warning")
    if Moment.AVERAGE_AFTER_SKIP in run.sites:
        site = run.sites[Moment.AVERAGE_AFTER_SKIP]
        message = "A moving average of the weights advances on a step whose update was skipped."
        yield finding(run, "ema-on-skip", site, message, only_after, severity="warning")
