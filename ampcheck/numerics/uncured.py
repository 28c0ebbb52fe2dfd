"""Finds gradients that are inf or NaN at any loss scale, which the scaler's skips would hide."""

from dataclasses import replace

from ampcheck.hardware.modes import SCALED_FP32
from ampcheck.numerics.comparison import LOWEST_SCALE
from ampcheck.numerics.experiment import Experiment
from ampcheck.run.distances import scales_of
from ampcheck.run.plan import Plan
from ampcheck.run.record import Run


def uncured_overflows(experiment: Experiment) -> tuple[Run, list[int]]:
    """Finds the steps whose gradients are inf or NaN at any loss scale, but finite in FP32.

    The scaler skips these steps like any other overflow, so nothing else would reveal them. Returns
    the run at the lowest scale, and the steps.
    """
    run = experiment.mixed
    if not run.overflowed_steps:
        return run, []
    lowest = experiment.run(_at_the_lowest_scale(run), "run at the lowest scale")
    if not (uncured := [step for step in lowest.overflowed_steps if step in run.overflowed_steps]):
        return lowest, []
    plan = lowest.plan
    plain = Plan(
        mode=SCALED_FP32, steps=plan.steps, initial_scale=1.0, forced_skips=plan.forced_skips
    )
    in_fp32 = experiment.run(plain, "FP32 reference")
    return lowest, [n for n in uncured if n not in in_fp32.overflowed_steps and n < in_fp32.steps]


def _at_the_lowest_scale(run: Run) -> Plan:
    """Returns a plan with the same steps and skips, and the lowest scale where they overflowed."""
    steps = run.overflowed_steps[-1] + 1
    plan = replace(run.plan, steps=steps, restarts_after_skips=False, watch_ranges=False)
    if not run.uses_scaler:  # In float16, the step may scale its loss by hand, by about 2**16.
        return replace(plan, extra_loss_scale=2.0**-16 if plan.mode.scales_loss else 1.0)
    scales = dict(enumerate(scales_of(run))) | dict.fromkeys(run.overflowed_steps, LOWEST_SCALE)
    return replace(plan, scales=tuple(scales.items()), forced_skips=run.skips_to_force)
