"""The `scaler` check: overflows are skipped, the scale adapts, and no update depends on it.

These runs are in FP32 with the scaler enabled. Scaling by a power of two is exact in FP32, so
correct code gives the same results at any scale. Hypothesis chooses which overflows to inject, and
chooses the same ones every time. Each run starts from step 0, because the user's step may keep
state that a copy of the model and its optimizers would miss.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from math import isclose
from typing import Any, NamedTuple

from ampcheck.checks._endings import broken, uncured_failures, without_training
from ampcheck.checks._judging import failure, verdict
from ampcheck.diagnosis.locate import finding
from ampcheck.diagnosis.not_finite import explain_collapse
from ampcheck.diagnosis.overflows import explain_mishandling, leak, overflow_warnings
from ampcheck.diagnosis.resuming import explain_forgotten_scale
from ampcheck.diagnosis.scale_dependence import explain_scale_dependence, scaled_log
from ampcheck.numerics.comparison import SETTLING_MARGIN
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.invariance import (
    GROWTH_INTERVAL,
    HIGH_SCALE,
    beyond_noise,
    scale_dependence,
    scaled_reads,
    scaled_run,
    update_period,
    weight_errors,
)
from ampcheck.numerics.overflow_handling import Mishandling, mishandlings
from ampcheck.numerics.resuming import forgotten_scale, resumed
from ampcheck.numerics.search import (
    Schedule,
    one_for_each_optimizer,
    plan_for,
    schedules,
    smallest_failing,
    without_skipped_updates,
)
from ampcheck.run.distances import scales_of
from ampcheck.run.record import Run, SiteKind
from ampcheck.text import number, percent
from ampcheck.verdict import Finding, Verdict


class Fault(NamedTuple):
    """An invariant that does not hold."""

    reason: str
    diagnose: Callable[[], Finding]
    is_certain: bool = True


UNSETTLED_SHARE = 1 / 3
UNSETTLED_SKIPS = 4
"""A run must skip at least this share and this number of updates to count as unsettled.

A settled scaler skips once in 2,000 updates, but a short run may have a few skips by chance.
"""
_LEAK = 0.02
"""The allowed difference in the weights between a run with an overflow and one without.

It is above zero because a correct step may treat a real overflow slightly differently from a
simulated skip.
"""


def without_scaler(experiment: Experiment) -> str | None:
    """Returns the reason to skip this check if the mode has no loss scaling or nothing trains."""
    mode = experiment.target.mode
    if not mode.scales_loss:
        return f"{mode.name} uses no loss scaling."
    if SiteKind.GRADIENTS_BY_HAND in experiment.mixed.sites and not experiment.mixed.uses_scaler:
        return "The script handles its gradients itself, so no overflow can be injected in them."
    return without_training(experiment)


def scaler(experiment: Experiment) -> Iterator[Verdict]:
    """Checks scale invariance, overflow handling, the scale's growth and settling, and resuming."""
    clean = scaled_run(experiment, HIGH_SCALE)
    if clean.crash is not None:
        yield broken(experiment, clean)
        return
    mixed = experiment.mixed
    data: dict[str, Any] = {
        "metrics": {
            "skipped_steps": len({update.step for update in mixed.skipped}),
            "warm_up_skips": sum(len(run.skipped) for run in experiment.comparison.attempts[:-1]),
            "final_scale": mixed.final_scale,
        },
        "series": {"scale": scales_of(mixed), "skipped": sorted({u.step for u in mixed.skipped})},
    }
    if clean.uses_scaler and not (unscaled := scaled_run(experiment, 1.0)).is_broken:
        data["metrics"]["scale_error"] = max(weight_errors(clean, unscaled).values())
    doubts: list[Finding] = []
    for fault in _faults(experiment, clean):
        if fault.is_certain:
            yield failure(experiment, fault.reason, fault.diagnose, **data)
        else:
            doubts.append(replace(fault.diagnose(), severity="warning"))
    yield from uncured_failures(experiment, **data)
    injected = [
        _injected(experiment, schedule, clean) for schedule in one_for_each_optimizer(clean)
    ]
    warnings = {found.code: found for run in injected for found in overflow_warnings(run)}
    logs = (
        [scaled_log(clean, site) for site in scaled_reads(experiment)] if clean.uses_scaler else []
    )
    yield verdict(experiment, "passed", "", *warnings.values(), *doubts, *logs, **data)


def _faults(experiment: Experiment, clean: Run) -> Iterator[Fault]:
    if clean.uses_scaler and (dependence := scale_dependence(experiment)):
        deviation = dependence.deviation
        yield Fault(
            f"The update depends on the loss scale, which it should not: {deviation.subject} "
            f"differs by {percent(deviation.seen)} between two scales. The limit is "
            f"{percent(deviation.allowed)}.",
            partial(explain_scale_dependence, experiment, dependence),
        )
    yield from _overflow_fault(experiment, clean)
    yield from _growth_fault(clean)
    yield from _settling_fault(experiment)
    if SiteKind.SAVE_STATE in clean.sites:
        yield from _resume_fault(experiment, clean)
    if (again := resumed(experiment)) and (scale := forgotten_scale(experiment)):
        reason = "When the script resumes from its checkpoint, the loss scale is lost."
        yield Fault(reason, partial(explain_forgotten_scale, again.mixed, scale))


def _injected(experiment: Experiment, schedule: Schedule, clean: Run) -> Run:
    """Returns an FP32 run with the schedule's overflows injected into its gradients."""
    return experiment.run(plan_for(schedule, clean), "injected overflow")


def _overflow_fault(experiment: Experiment, clean: Run) -> Iterator[Fault]:
    def reason(schedule: Schedule) -> str:
        injected = "; ".join(map(str, schedule))
        return f"The step mishandles an overflow that ampcheck injected: {injected}."

    @cache
    def violations(schedule: Schedule) -> list[Mishandling]:
        return list(mishandlings(_injected(experiment, schedule, clean), clean))

    if schedule := _searched(experiment, clean, violations):
        # There is no need to look for a leak, since any of these faults would cause one.
        run = _injected(experiment, schedule, clean)
        for found in violations(schedule):
            yield Fault(
                reason(schedule), partial(explain_mishandling, experiment, run, clean, found)
            )
        return
    leaked = cache(partial(_leaked_share, experiment, clean))
    if schedule := _searched(experiment, clean, leaked):
        message = (
            f"The final weights differ by {percent(leaked(schedule) or 0.0)} from those of a run "
            "without the skipped updates."
        )
        diagnose = partial(leak, experiment, _injected(experiment, schedule, clean), message)
        # A step that keeps its own history only matches a run that omits those steps entirely, and
        # a script's steps cannot be omitted.
        yield Fault(reason(schedule), diagnose, is_certain=experiment.executor.can_omit_steps)


def _searched(
    experiment: Experiment, clean: Run, fails: Callable[[Schedule], object]
) -> Schedule | None:
    """Searches for the simplest schedule of overflows that the step mishandles."""
    found = None
    # ampcheck's own step with torch's scaler handles all overflows the same way.
    if clean.has_own_step or "make_scaler" in experiment.runner.functions:
        rounds, examples = 3, 3 if experiment.executor.is_slow_to_start else 6
        if experiment.is_large:
            rounds, examples = 2, 1
        found = smallest_failing(schedules(clean, rounds), fails, examples)
    return found or next(filter(fails, one_for_each_optimizer(clean)), None)


def _leaked_share(experiment: Experiment, clean: Run, schedule: Schedule) -> float | None:
    """Returns how far the weights are from a run without the skipped updates, if too far."""
    run = _injected(experiment, schedule, clean)
    attempted = {update.step for update in run.updates}
    has_own_guard = any(u.step not in attempted for u in clean.updates if u.step < run.steps)
    if has_own_guard or not run.skipped or any(update.scaler is None for update in run.skipped):
        return None
    for plan in without_skipped_updates(run, clean, experiment.executor.can_omit_steps):
        deviation = beyond_noise(
            experiment,
            run,
            experiment.run(plan, "run without the skipped updates"),
            weight_errors,
            _LEAK,
        )
        if not deviation.fails:
            return None
    return deviation.seen


def _growth_fault(clean: Run) -> Iterator[Fault]:
    if not clean.uses_scaler or clean.scalers[0].is_static or clean.steps < clean.plan.steps:
        return
    changes = clean.scale_changes
    if not any(isclose(c.after, c.before * clean.scalers[c.scaler].growth_factor) for c in changes):
        diagnose = partial(
            finding,
            clean,
            "no-growth",
            changes[-1].site if changes else clean.updates[0].site,
            "The loss scale never grows back, so each overflow lowers it permanently.",
            "Keep one scaler, and call scaler.update() with no argument once for each update.",
        )
        yield Fault(
            f"With a growth interval of {GROWTH_INTERVAL}, the scale did not grow.", diagnose
        )


def _skips_too_often(run: Run) -> bool:
    skipped, steps = {u.step for u in run.skipped}, {u.step for u in run.updates}
    is_often = len(skipped) >= UNSETTLED_SKIPS and len(skipped) > UNSETTLED_SHARE * len(steps)
    return is_often or skipped == steps


def _holds_at_a_lower_scale(experiment: Experiment, run: Run) -> bool:
    """Whether the skips stop when the run starts at a lower loss scale.

    Growing gradients, as when a new loss term starts, cause one burst of skips that is harmless.
    """
    scale = (run.final_scale or 0.0) / SETTLING_MARGIN
    if not run.scale_fell or scale < 1:
        return False
    plan = replace(run.plan, initial_scale=scale, restarts_after_skips=False, watch_ranges=False)
    again = experiment.run(plan, "run at a lower scale")
    return not again.is_broken and not _skips_too_often(again)


def _settling_fault(experiment: Experiment) -> Iterator[Fault]:
    run = experiment.mixed
    if not _skips_too_often(run):
        return
    skipped, steps = {u.step for u in run.skipped}, {u.step for u in run.updates}
    reason = (
        f"The scaler skipped {len(skipped)} of {len(steps)} updates, starting at step "
        f"{min(skipped)}, and {percent(UNSETTLED_SHARE)} are allowed."
    )
    grew = any(change.after > change.before for change in run.scale_changes)
    if run.uses_scaler and (grew or run.scalers[0].is_static):
        yield Fault(
            reason,
            partial(
                finding,
                run,
                "scale-never-settles",
                run.scalers[0].site,
                "The loss scale keeps returning to a value at which the gradients overflow.",
                "Use a longer growth_interval (the default is 2000), or a lower static loss_scale.",
            ),
        )
    elif not _holds_at_a_lower_scale(experiment, run):
        yield Fault(f"The scale collapses. {reason}", partial(explain_collapse, experiment))


def _resume_fault(experiment: Experiment, clean: Run) -> Iterator[Fault]:
    """Yields a fault if a run that is saved and resumed differs from an uninterrupted one."""
    schedule, period = next(one_for_each_optimizer(clean)), update_period(clean)
    plan = plan_for(schedule, clean)
    plan = replace(plan, steps=plan.steps + period)
    unbroken = experiment.run(plan, "uninterrupted run")
    resumed = experiment.run(replace(plan, resume_after=2 * period), "resumed run")
    reason = (
        f"A run that is saved after the overflow at step {schedule[0].step} and then resumed "
        "differs from an uninterrupted run."
    )
    site = resumed.sites[SiteKind.SAVE_STATE]
    if resumed.crash is not None:
        message, fix = f"Resuming raises {resumed.crash.kind}: {resumed.crash.message}", _SAVE_ALL
        yield Fault(
            reason, partial(finding, resumed, "resume-differs", resumed.crash.site, message, fix)
        )
    elif resumed.final_scale != unbroken.final_scale:
        seen, wanted = (number(run.final_scale or 1) for run in (resumed, unbroken))
        message = (
            f"The scaler's state is not restored: the resumed run ends at loss scale {seen}, not "
            f"{wanted}."
        )
        fix = "Save scaler.state_dict(), and restore it with scaler.load_state_dict()."
        yield Fault(reason, partial(finding, resumed, "scaler-not-saved", site, message, fix))
    elif (deviation := beyond_noise(experiment, resumed, unbroken, weight_errors, 0.0)).fails:
        message = (
            f"The weights differ by {percent(deviation.seen)} of how far they moved in training, "
            f"and the device's run-to-run noise allows {percent(deviation.allowed)}."
        )
        yield Fault(reason, partial(finding, resumed, "resume-differs", site, message, _SAVE_ALL))


_SAVE_ALL = "Save and restore the state_dict() of the model, every optimizer and every scheduler."
