"""Explains gradients that underflow in float16, and finds the loss scale that would keep them."""

from dataclasses import replace

from ampcheck.diagnosis.locate import finding
from ampcheck.hooks.sites import Site
from ampcheck.judge import floors
from ampcheck.judge.gradients import compared_parameters, lost_shares, own_error
from ampcheck.numerics.comparison import Comparison
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.inspecting import analysis_of_first_update
from ampcheck.run.distances import WHOLE, owner
from ampcheck.run.record import Run, SiteKind
from ampcheck.text import number, percent
from ampcheck.verdict import Finding, Severity

_LARGEST_BOOST = 40
_MOST_WARNINGS = 20


def harmed_by_underflow(experiment: Experiment, comparison: Comparison, name: str) -> list[str]:
    """Returns the parameters whose gradient underflow may explain a difference in `name`.

    The worst comes first.
    """
    run, reference = comparison.mixed, comparison.reference
    compared = compared_parameters(experiment.comparison.reference, reference)
    is_one_weights = name != WHOLE and name in run.weights
    return [
        each
        for each in lost_shares(run, reference)
        if each in compared
        and (each == name or not is_one_weights)
        and own_error(run, reference, each) > floors.per_tensor_rtol(run.plan.mode)
    ]


def underflow_warnings(experiment: Experiment) -> list[Finding]:
    """Returns a warning for each gradient that partly underflows, when the check passes anyway."""
    comparison = experiment.comparison
    names = list(lost_shares(comparison.mixed, comparison.reference))[:_MOST_WARNINGS]
    found = (explain_underflow(experiment, comparison, name, "warning") for name in names)
    return [finding for finding in found if finding is not None]


def explain_underflow(
    experiment: Experiment, comparison: Comparison, name: str, severity: Severity
) -> Finding | None:
    """Explains the zeros in a parameter's gradient, and names the loss scale that avoids them.

    Returns None if no scale brings the gradient back, because the zeros then have another cause.
    """
    run = comparison.mixed
    update = run.first_update
    assert update is not None
    boost, overflows = _smallest_boost(experiment, comparison, name)
    if boost is None or (overflows and _is_caused_in_forward(experiment, run, name)):
        return None
    needed = number(update.scale * boost)
    if overflows:
        fix = (
            "No single loss scale keeps these gradients without overflowing the largest ones. "
            f"Keep {owner(name) or 'this part'} in float32, or train in bf16."
        )
    elif SiteKind.ENGINE_MADE in run.sites:
        fix = f"In DeepSpeed's fp16 section, set loss_scale to 0 (dynamic), or to {needed}."
    elif run.uses_scaler:
        fix = f"Start at that scale: GradScaler(init_scale={update.scale * boost:g})."
    else:
        fix = "Use a GradScaler: scale(loss).backward(), then step(optimizer), then update()."
    if overflows:
        smallest = f"It needs a scale of {needed} or more"
    else:
        smallest = f"The smallest scale that avoids this is {needed}"
    message = (
        f"{percent(lost_shares(run, comparison.reference)[name])} of the gradient of {name} "
        f"underflows to zero at a loss scale of {number(update.scale)}. {smallest}."
    )
    site = replace(run.sites.get(SiteKind.BACKWARD, Site()), module=owner(name))
    return finding(run, "gradient-underflow", site, message, fix, severity=severity)


def _is_caused_in_forward(experiment: Experiment, run: Run, name: str) -> bool:
    """Whether the gradient's error comes from the forward pass.

    For example, a square overflows, and dividing by that infinity makes everything zero.
    """
    blame = analysis_of_first_update(experiment, run).gradients.get(name)
    return blame is not None and not blame.in_backward


def _smallest_boost(
    experiment: Experiment, comparison: Comparison, name: str
) -> tuple[float | None, bool]:
    """Bisects for the smallest power of two that, as an extra loss scale, stops the underflow.

    Also returns whether other gradients overflow before that factor is reached.
    """
    update = comparison.mixed.first_update
    assert update is not None
    plan = replace(
        comparison.mixed.plan,
        steps=update.step + 1,
        until_first_update=False,
        restarts_after_skips=False,
        watch_ranges=False,
    )

    def boosted(exponent: int) -> Run:
        return experiment.run(replace(plan, extra_loss_scale=2.0**exponent), "search for a scale")

    def overflows(run: Run) -> bool:
        return run.is_broken or bool(run.overflowed_steps) or any(u.overflowed for u in run.updates)

    low, high = 0, _LARGEST_BOOST
    while high - low > 1:
        middle = (low + high) // 2
        run = boosted(middle)
        is_enough = overflows(run) or name not in lost_shares(run, comparison.reference)
        low, high = (low, middle) if is_enough else (middle, high)
    if not overflows(boosted(high)):
        return (2.0**high if high < _LARGEST_BOOST else None), False
    return 2.0**high, True
