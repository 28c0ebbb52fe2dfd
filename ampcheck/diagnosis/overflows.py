"""Explains what a step did wrong when a gradient overflowed."""

from collections.abc import Iterator
from math import isfinite

from ampcheck.diagnosis.crashes import missing_update
from ampcheck.diagnosis.gradient_events import events_of
from ampcheck.diagnosis.locate import finding
from ampcheck.diagnosis.sharding import local_scaler
from ampcheck.diagnosis.wording import direct_step
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.overflow_handling import Breach, Mishandling, weights_apart
from ampcheck.run.record import Run, SiteKind, Update
from ampcheck.text import listed, number
from ampcheck.verdict import Finding

_UPDATE_EVERY_TIME = (
    "Call scaler.update() with no argument after every scaler.step(), skipped or not."
)


def explain_mishandling(
    experiment: Experiment, run: Run, clean: Run, found: Mishandling
) -> Finding:
    """Explains one way in which the run mishandled an overflow. `clean` is a run without it."""
    return local_scaler(clean) or _explained(experiment, run, clean, found)


def _explained(experiment: Experiment, run: Run, clean: Run, found: Mishandling) -> Finding:
    match found:
        case Mishandling(Breach.NOT_SKIPPED, Update() as update):
            return _not_skipped(experiment, run, update)
        case Mishandling(Breach.WRONG_SCALE_AFTER, Update() as update, Update() as following):
            return _wrong_scale_after(run, update, following)
        case Mishandling(Breach.SCALER_BYPASSED, Update() as update):
            message = (
                f"After the overflow at step {update.step}, your code does not make this call. The "
                "scaler never sees the overflow, so it does not lower the loss scale."
            )
            fix = f"Let scaler.step() skip the update. {_UPDATE_EVERY_TIME}"
            return finding(run, "no-backoff", update.site, message, fix)
        case Mishandling(Breach.SKIPPED_AGAIN, Update() as update):
            return _skipped_again(experiment, run, clean, update)
        case Mishandling(Breach.RANKS_DISAGREE):
            return _ranks_diverge(run, found.rank)
        case Mishandling(Breach.RAISED) if (crash := run.crash) is not None:
            code, fix = (
                "raises-on-overflow",
                "Let the scaler skip the update instead of raising. Overflows are normal in "
                "float16.",
            )
            if advice := missing_update(run, crash):
                fix = advice
            if crash.is_hang:
                code, fix = (
                    "rank-failed",
                    "Make sure that every rank calls the same collectives after an overflow.",
                )
            return finding(run, code, crash.site, crash.headline, fix, crash.op)
    assert run.not_finite is not None
    message = f"The overflow reached {run.not_finite.what} although the update was skipped."
    return leak(experiment, run, message)


def leak(experiment: Experiment, run: Run, message: str) -> Finding:
    """Returns the finding for an overflow that still has an effect after its update was skipped.

    The finding points at the first line that computes something from the overflowed gradients.
    """
    fix = (
        "Update whatever you compute from the gradients, such as a momentum or a running norm, "
        "only in steps whose gradients are all finite."
    )
    events = events_of(experiment, run, min(run.steps + 1, run.plan.steps))
    uses = (e for e in events if e.kind in ("read", "write") and not isfinite(e.size))
    site = next((each.site for each in uses), None) or next((u.site for u in run.skipped), None)
    return finding(run, "overflow-leaks", site, message, fix)


def _not_skipped(experiment: Experiment, run: Run, update: Update) -> Finding:
    if not run.uses_scaler:
        return finding(
            run,
            "no-scaler",
            run.sites.get(SiteKind.DISABLED_SCALER_MADE) or run.sites.get(SiteKind.BACKWARD),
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
            "The optimizer stepped with inf or NaN gradients, and changed "
            f"{listed(list(update.changed))}. The scaler checks for overflow only once, when it "
            "unscales.",
            "Unscale after the last backward pass, and clip each optimizer's parameters "
            "separately.",
            op,
        )
    return finding(
        run,
        "overflow-hidden",
        site,
        "This line makes an overflowed gradient finite before the scaler sees it, so the update "
        "is not skipped and the loss scale is never lowered.",
        "Call scaler.unscale_(optimizer) first, or remove this line and let the scaler skip the "
        "update.",
        op,
    )


def _wrong_scale_after(run: Run, update: Update, following: Update) -> Finding:
    assert update.scaler is not None and following.scaler is not None
    wanted = update.scale * run.scalers[update.scaler].backoff_factor
    scales = f"{number(following.scale)}, not {number(wanted)}"
    seen = f"After the overflow at step {update.step}, the loss scale is {scales}"
    if following.scaler != update.scaler:
        return finding(
            run,
            "scaler-rebuilt",
            run.scalers[following.scaler].site,
            f"{seen}, because this line creates a new scaler, which starts at its initial scale.",
            "Create one scaler before the training loop, and use it in every step.",
        )
    first, last = (n for n, each in enumerate(run.updates) if each is update or each is following)
    changes = [change for change in run.scale_changes if first < change.after_updates <= last]
    site = changes[-1].site if changes else update.site
    return finding(run, "no-backoff", site, f"{seen}.", _UPDATE_EVERY_TIME)


def _skipped_again(experiment: Experiment, run: Run, clean: Run, update: Update) -> Finding:
    seen = f"The update at step {update.step} is skipped too, although nothing overflowed in it."
    if SiteKind.BACKWARD_ONTO_OVERFLOW not in run.sites:
        message = (
            f"{seen} The gradients were cleared, so some other tensor must still hold the earlier "
            "overflow."
        )
        return leak(experiment, run, message)
    return finding(
        run,
        "gradients-not-cleared",
        clean.sites.get(SiteKind.ZERO_GRAD) or run.sites.get(SiteKind.ZERO_GRAD) or update.site,
        f"{seen} The earlier overflow is still in the gradients, so training never resumes.",
        "Make sure that optimizer.zero_grad() also runs after a skipped update. Move it out of any "
        "condition, and before any `continue` or `return`.",
    )


def _ranks_diverge(run: Run, rank: int) -> Finding:
    other = run.other_ranks[rank - 1]
    skips = [[update.step for update in each.skipped] for each in (run, other)]
    scales = [number(each.final_scale or 1) for each in (run, other)]
    return finding(
        run,
        "ranks-diverge",
        run.sites.get(SiteKind.BACKWARD),
        f"Rank 0 skipped steps {skips[0]} and ends at loss scale {scales[0]}. Rank {rank} skipped "
        f"{skips[1]} and ends at {scales[1]}. Weights that differ: "
        f"{listed(weights_apart(run, other)) or 'none'}.",
        "Let DistributedDataParallel average the gradients before the scaler checks them: call "
        "the DDP wrapper rather than the model inside it, and keep the last backward pass of an "
        "update outside no_sync().",
    )


def overflow_warnings(run: Run) -> Iterator[Finding]:
    """Yields warnings for a scheduler or a moving average that advances on a skipped update."""
    only_after = (
        "Advance it only if the optimizer stepped. You can detect a skipped update by "
        "scaler.get_scale(), which falls after one."
    )
    for skipped in run.skipped[:1]:
        following = (
            u for u in run.updates if u.optimizer == skipped.optimizer and u.step > skipped.step
        )
        after = next(following, skipped)
        if after.learning_rates != skipped.learning_rates:
            site = run.sites.get(SiteKind.SCHEDULER_AFTER_SKIP) or skipped.site
            message = (
                "The learning rate scheduler advances in a step whose update the scaler skipped."
            )
            yield finding(run, "scheduler-on-skip", site, message, only_after)
    if SiteKind.AVERAGE_AFTER_SKIP in run.sites:
        site = run.sites[SiteKind.AVERAGE_AFTER_SKIP]
        message = (
            "A moving average of the weights advances in a step whose update the scaler skipped."
        )
        yield finding(run, "ema-on-skip", site, message, only_after)
