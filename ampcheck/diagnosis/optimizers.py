"""Bias inside an optimizer or an average, which takes thousands of steps to show in a loss."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ampcheck.compare.comparison import Comparison, Errors
from ampcheck.compare.experiment import Experiment
from ampcheck.diagnosis.findings import finding, number, percent
from ampcheck.diagnosis.hidden import Fault
from ampcheck.diagnosis.inspectors.names import usual_name
from ampcheck.records.differences import FEW, learning_parameters, owner, relative
from ampcheck.records.run import Moment, Run
from ampcheck.verdict import Finding

MOMENT_FLOOR = 0.6
"""As for one parameter's movement: a moment that is twice too large or too small is off by 0.5."""
_KEEP_IN_FP32 = (
    "Store it in float32, or use an optimizer with Kahan summation or stochastic rounding."
)


def slow_biases(experiment: Experiment) -> Iterator[Fault]:
    yield from _lost_changes(experiment.mixed)
    if moments := _moments_that_matter(experiment):
        yield from _moments_that_differ(experiment, moments)
        yield from _moments_that_cannot_shrink(experiment, moments)


def _lost_changes(run: Run) -> Iterator[Fault]:
    """In two steps at least, since one change may be small by chance."""
    steps = Counter(site for site, _ in {(lost.site, lost.step) for lost in run.lost_changes})
    for lost in {(each.site, each.tensor): each for each in run.lost_changes}.values():
        if steps[lost.site] > 1:
            op, what = usual_name(lost.op), lost.tensor or "a lasting tensor"
            site = replace(lost.site, module=lost.tensor and owner(lost.tensor))
            message = (
                f"{op} changes {what} by {percent(lost.change)} in FP32, and not at all in "
                f"{lost.dtype}. So a decay or an average never takes effect."
            )
            cause = finding(run, "lost-updates", site, message, _KEEP_IN_FP32, op)
            yield f"At step {lost.step}, a 16-bit update changes nothing where FP32's does.", cause


def _moments_that_matter(experiment: Experiment) -> list[str]:
    """Those stored in 16 bits. The others only follow the gradients, which are compared."""
    reference = experiment.comparison.reference
    learning = {name for name in learning_parameters(reference) if reference.sizes[name] >= FEW}
    names = (name for name in experiment.mixed.half_moments if reference.moments.get(name))
    return [name for name in names if name.partition(" of ")[2] in learning]


def _moments_that_differ(experiment: Experiment, names: list[str]) -> Iterator[Fault]:
    comparison = experiment.comparison
    run, expected = comparison.mixed, comparison.reference.moments
    # A remainder that holds rounding errors is rightly far larger than FP32's. It is not judged.
    names = [name for name in names if run.moments[name] < expected[name] / run.plan.mode.epsilon]

    def errors(other: Run) -> Errors:
        sizes = {name: (other.moments.get(name, 0.0), expected[name]) for name in names}
        return {name: relative(abs(a - b), max(a, b)) for name, (a, b) in sizes.items()}

    for each in comparison.deviation(errors, dict.fromkeys(names, MOMENT_FLOOR)).failing:
        seen = (
            f"After step {run.steps - 1}, the optimizer's {each.name} has a norm of "
            f"{number(run.moments[each.name])} against FP32's {number(expected[each.name])}."
        )
        yield seen, _stored_in_half(run, each.name, "cannot hold its values")


def _moments_that_cannot_shrink(experiment: Experiment, names: list[str]) -> Iterator[Fault]:
    """With no gradient a moment only decays. That shows a decay that storing rounds away."""
    run = experiment.mixed
    steps = sorted({update.step for update in run.updates if update.taken})
    if len(steps) < 2 or Moment.RANDOM_IN_UPDATE in run.sites:
        return  # Stochastic rounding leaves most values as they are, and is right on average.
    plan = replace(run.plan, steps=steps[1] + 1, zero_gradients_at=steps[1], watch_ranges=False)
    probe = Comparison(experiment.runner, experiment.target.profile, plan)
    if probe.mixed.is_broken or probe.reference.is_broken:
        return
    stuck, rightly = (
        {name for update in each.updates if update.taken for name in update.unchanged}
        for each in (probe.mixed, probe.reference)
    )
    for name in names:
        if name in stuck - rightly and probe.mixed.moments.get(name):
            seen = f"Given no gradient, the optimizer's {name} stays as it is, and FP32's shrinks."
            yield seen, _stored_in_half(run, name, "rounds its decay away, so it can only grow")


def _stored_in_half(run: Run, name: str, effect: str) -> Finding:
    dtype, site = run.half_moments[name]
    site = replace(site, module=owner(name.partition(" of ")[2]))
    message = f"The optimizer stores {name} in {dtype}, which {effect}."
    return finding(run, "lost-updates", site, message, _KEEP_IN_FP32)
