"""Looks twice at a large error that the controls allow.

A control perturbs the weights, so whatever magnifies rounding magnifies its error too: an
ill-conditioned op raises its own limit. Rounding that adds up over a whole network cannot be
removed in one place, and such an op's can.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from ampcheck.compare.comparison import Comparison, Deviation, Errors, worst_of
from ampcheck.compare.experiment import Experiment
from ampcheck.diagnosis.findings import finding, percent
from ampcheck.diagnosis.hidden import Fault
from ampcheck.diagnosis.inspectors.blame import Analysis, Blame
from ampcheck.diagnosis.inspectors.shadow import Shadows
from ampcheck.diagnosis.wording import explain_blame
from ampcheck.instrument.sites import Site
from ampcheck.records.plan import Inspection
from ampcheck.records.run import Moment, Run
from ampcheck.verdict import Finding

LARGE = 2.0
"""In square roots of epsilon, for an error whose floor is 8 epsilons; more for a higher floor.

Rounding flips a share of about epsilon of all ReLUs, which moves a gradient by the root of that.
One layer can account for such an error, and it is no fault.
"""
_MOST_LINES = 3
_LEFT_OVER = 0.25
"""The share of the error that may remain, beside being below its floor."""


def single_source(
    experiment: Experiment,
    comparison: Comparison,
    errors: Callable[[Run], Errors],
    floors: Errors,
    steps: range,
) -> Fault | None:
    """The fault, if a few lines of one module account for an error. `errors` needs `steps`."""
    run, epsilon = comparison.mixed, comparison.plan.mode.epsilon
    large = {name: LARGE * floor / (8 * epsilon**0.5) for name, floor in floors.items()}
    if not (worst := worst_of(errors(run), large)).fails:
        return None
    plan = replace(run.plan, steps=steps.stop, watch_ranges=False, restarts_after_skips=False)

    def tried(sites: list[Site], inspection: Inspection | None = None) -> Run | None:
        kept = replace(plan, keep_sites=(*plan.keep_sites, *sites), inspection=inspection)
        trial = experiment.run(kept, "diagnosis")
        return None if trial.is_broken or trial.steps < steps.stop or trial.skipped else trial

    def may_account_for_it(module: str | None) -> bool:
        """Most suspects are only where rounding has added up, and this run needs no shadows."""
        trial = tried([Site(module=module)]) if module else None
        return trial is None or errors(trial).get(worst.name, worst.seen) <= worst.seen / 2

    blames: list[Blame] = []
    while True:
        sites = [Site(**blame.site.as_fields()) for blame in blames]
        if (trial := tried(sites, Shadows.from_step(steps.start))) is None:
            return None
        left = errors(trial).get(worst.name, worst.seen)
        if blames and left <= min(floors[worst.name], _LEFT_OVER * worst.seen):
            break
        blame = _suspect(trial.inspection, worst.name)
        if not (blame and _may_join(blame, blames) and may_account_for_it(blame.site.module)):
            return None
        blames.append(blame)
    seen = (
        f"differs from FP32's by {percent(worst.seen)}, and by {percent(left)} with "
        f"{' and '.join(dict.fromkeys(map(str, sites)))} in float32."
    )
    return f"{worst.name} {seen}", explain_blame(experiment.target.profile, run, blames[0])


def _suspect(analysis: Analysis, name: str) -> Blame | None:
    others = list(analysis.gradients.values())
    commonest = max(others, key=others.count, default=None)
    own = analysis.tensors.get(name) or analysis.gradients.get(name)
    return analysis.decision or own or analysis.loss or commonest


def _may_join(blame: Blame, others: list[Blame]) -> bool:
    is_new = all(blame.site != other.site for other in others)
    in_same_module = all(blame.site.module == other.site.module for other in others)
    return is_new and in_same_module and len(others) < _MOST_LINES


def inconclusive(
    run: Run, what: str, deviations: Iterable[Deviation], widest: float
) -> list[Finding]:
    """A warning, where the limit has grown so wide that a fault would have passed too."""
    worst = max(deviations, key=lambda deviation: deviation.allowed, default=None)
    if worst is None or worst.allowed < widest:
        return []
    message = (
        f"This model magnifies any rounding: {what} differs from FP32's by {percent(worst.seen)}, "
        f"and the controls allow {percent(worst.allowed)}. A fault could pass unseen."
    )
    fix = (
        "Check trained weights, a larger batch or a lower learning rate, which magnify less. Or "
        "set loss_tolerance or gradient_tolerance to a limit that you trust."
    )
    site = run.sites.get(Moment.MODEL_MADE)
    return [finding(run, "inconclusive", site, message, fix, severity="warning")]
