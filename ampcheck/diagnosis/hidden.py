"""Faults that never show in the training loss: behind a guard, in a metric, or in a skip."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

from ampcheck.compare.comparison import LOWEST_SCALE, Errors
from ampcheck.compare.experiment import Experiment
from ampcheck.diagnosis.crashes import explain_crash
from ampcheck.diagnosis.findings import finding, listed, number, percent
from ampcheck.diagnosis.inspectors.blame import MASKED
from ampcheck.diagnosis.inspectors.exceptions import Exceptions
from ampcheck.diagnosis.numerics import analysis_of, analysis_of_step, attention_mask
from ampcheck.diagnosis.wording import explain_blame
from ampcheck.hardware.modes import SCALED_FP32
from ampcheck.instrument.sites import Site
from ampcheck.records.differences import relative, scales_of
from ampcheck.records.plan import Plan
from ampcheck.records.run import Crash, Moment, Run, SideValue
from ampcheck.verdict import Finding

Fault = tuple[str, Finding]
"""What was seen, and its cause."""

COLLAPSED = 0.2
"""The error from which a side value is a fault. It trains nothing, so mere noise is harmless."""


def guarded_faults(experiment: Experiment) -> Iterator[Fault]:
    """What went wrong in the mode and not in FP32, although the step's own code went on."""
    run = experiment.mixed
    spoilt = [key for key, value in run.side_values.items() if not math.isfinite(value)]
    is_regular = run.forward_passes == run.backward_passes and run.steps == run.plan.steps
    # A served model's steps are calls, and may rightly be fewer or more.
    is_suspect = spoilt or not (is_regular or run.plan.infers)
    # The reference is asked for only if the run gives a reason to.
    if not is_suspect or experiment.comparison.reference.is_broken:
        return
    yield from _spoilt_side_values(experiment, spoilt)
    if not run.plan.infers:
        yield from _other_path(experiment, experiment.comparison.reference)


def _spoilt_side_values(experiment: Experiment, spoilt: list[SideValue]) -> Iterator[Fault]:
    run, reference = experiment.mixed, experiment.comparison.reference
    excused = {key[:2] for key, value in reference.side_values.items() if not math.isfinite(value)}
    spoilt = [key for key in spoilt if key[:2] not in excused and key.step <= reference.steps]
    firsts = {key.site: key for key in reversed(spoilt)}
    for key in reversed(firsts.values()):
        analysis = analysis_of_step(experiment, run, key.step)
        if blame := analysis.side_values.get(key.site) or analysis.first_not_finite:
            seen = f"{key.when}, a number computed at {key.site} is {run.side_values[key]}"
            cause = explain_blame(experiment.target.profile, run, blame)
            yield f"{seen}, and it is finite in FP32.", cause


def _other_path(experiment: Experiment, reference: Run) -> Iterator[Fault]:
    """A guard shows as a step that makes other passes than in FP32. So may a harmless condition."""
    run = experiment.mixed
    steps = range(min(run.steps + 1, run.plan.steps))
    step = next((n for n in steps if _passes(run, n) != _passes(reference, n)), None)
    if step is None:
        return
    usual = {(crash.kind, crash.site) for crash in _caught(experiment, reference, step)}
    for crash in _caught(experiment, run, step):
        if (crash.kind, crash.site) not in usual:
            seen = f"At step {step}, the code catches an error that FP32 lacks: {crash.headline}"
            yield seen, explain_crash(experiment, replace(run, crash=crash))
            return
    blame = analysis_of_step(experiment, run, step).first_not_finite
    if blame and not blame.in_backward:
        seen = f"At step {step}, the code passes over a value that is finite in FP32 and not here."
        yield seen, explain_blame(experiment.target.profile, run, blame)


def _passes(run: Run, step: int) -> tuple[int, int]:
    return run.forward_passes[step], run.backward_passes[step]


def _caught(experiment: Experiment, run: Run, step: int) -> list[Crash]:
    inspection = Exceptions.from_step(step)
    plan = replace(run.plan, steps=step + 1, inspection=inspection, snapshot_after=None)
    return experiment.run(plan, "diagnosis").inspection or []


def collapsed_side_values(experiment: Experiment) -> Iterator[Fault]:
    """Validation losses and metrics that are finite, but far from FP32's.

    Many differ for good reasons, as an accuracy or a scaled norm does. So an op must be to blame.
    """
    comparison = experiment.comparison
    run, expected = comparison.mixed, comparison.reference.side_values

    def errors_by_site(other: Run) -> dict[Site, dict[SideValue, float]]:
        found: dict[Site, dict[SideValue, float]] = defaultdict(dict)
        for key, value in other.side_values.items():
            if key in expected and math.isfinite(value + expected[key]):
                size = max(abs(value), abs(expected[key]))
                found[key.site][key] = relative(abs(value - expected[key]), size)
        return found

    for site, errors in errors_by_site(run).items():
        if median(errors.values()) <= COLLAPSED:
            continue
        key = next(key for key, error in errors.items() if error > COLLAPSED)
        if (blame := analysis_of_step(experiment, run, key.step).side_values.get(site)) is None:
            continue

        def typical(other: Run, site: Site = site) -> Errors:
            return {"": median(errors_by_site(other)[site].values() or [0.0])}

        if (deviation := comparison.deviation(typical, {"": COLLAPSED})).fails:
            seen = (
                f"{key.when}, a number computed at {site} is "
                f"{number(run.side_values[key])} against {number(expected[key])}. It is off by "
                f"{percent(deviation.seen)}, and {percent(deviation.allowed)} is allowed."
            )
            yield seen, explain_blame(experiment.target.profile, run, blame)


def unfelt_overflows(experiment: Experiment) -> list[Finding]:
    """A warning of an overflow in a run that passes: a statistic may be kept for later use."""
    run = experiment.mixed
    steps = [step for seen in run.ranges for step, peak in seen.largest.items() if peak == math.inf]
    # The analysis tells an overflow from an infinity that FP32 has too, as in a mask.
    overflows = analysis_of_step(experiment, run, min(steps)).overflows if steps else []
    warnings = []
    for blame in overflows[:1]:
        cause = explain_blame(experiment.target.profile, run, blame)
        message = f"{cause.message} The compared steps do not show it, but later code may."
        warnings.append(replace(cause, code="low-headroom", severity="warning", message=message))
    return warnings


def uncured_overflows(experiment: Experiment) -> Iterator[Fault]:
    """Gradients that are not finite at any loss scale, and are in FP32. However rare, a fault."""
    run = experiment.mixed
    if not run.overflowed_steps:
        return
    plan = _at_the_lowest_scale(run)
    uncured = experiment.run(plan, "run at the lowest scale").overflowed_steps
    if not (uncured := [step for step in uncured if step in run.overflowed_steps]):
        return
    plain = Plan(
        mode=SCALED_FP32, steps=plan.steps, initial_scale=1.0, feigned_skips=plan.feigned_skips
    )
    in_fp32 = experiment.run(plain, "FP32 reference")
    steps = [n for n in uncured if n not in in_fp32.overflowed_steps and n < in_fp32.steps]
    if not steps:
        return
    analysis = analysis_of(experiment, replace(plan, steps=steps[0] + 1), steps[0])
    spoilt = (blame for n, blame in analysis.gradients.items() if analysis.errors[n] >= MASKED)
    if blame := next(spoilt, analysis.first_not_finite):
        cause = explain_blame(experiment.target.profile, run, blame)
    else:
        message = "Backward gives inf or NaN here, from values that FP32 has other than this mode."
        fix = "Look for a division, a root or a log of a value that 16 bits round to zero."
        site = run.sites.get(Moment.BACKWARD)
        cause = attention_mask(run) or finding(run, "not-finite", site, message, fix)
    which = f"step{'s' * (len(steps) > 1)} {listed(list(map(str, steps)), 8)}"
    yield f"In {which}, a gradient is not finite at any loss scale. FP32's is finite.", cause


def _at_the_lowest_scale(run: Run) -> Plan:
    """The same steps and skips, with the lowest scale in just those steps that overflowed."""
    steps = run.overflowed_steps[-1] + 1
    plan = replace(run.plan, steps=steps, restarts_after_skips=False, watch_ranges=False)
    if not run.uses_scaler:  # In float16 the step may scale its loss by hand, to 2**16 or so.
        return replace(plan, extra_loss_scale=2.0**-16 if plan.mode.scales_loss else 1.0)
    scales = dict(enumerate(scales_of(run))) | dict.fromkeys(run.overflowed_steps, LOWEST_SCALE)
    return replace(plan, scales=tuple(scales.items()), feigned_skips=run.skips_to_feign)
