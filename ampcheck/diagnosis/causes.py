"""Picks the explanation for a failed comparison, most specific first."""

from dataclasses import replace

from ampcheck.compare.comparison import Comparison, Deviation, worst_of
from ampcheck.compare.experiment import Experiment
from ampcheck.compare.invariance import scale_dependence
from ampcheck.diagnosis.findings import finding, number
from ampcheck.diagnosis.numerics import (
    analysis_of,
    analysis_of_first_update,
    analysis_of_step,
    analysis_with_set_up,
    explain_difference,
    first_update_step,
    lost_updates,
    near_ties,
)
from ampcheck.diagnosis.scale_dependence import explain_scale_dependence
from ampcheck.diagnosis.sharding import explain_sharded_drift, explain_sharded_gradient
from ampcheck.diagnosis.underflow import explain_underflow, lost_shares
from ampcheck.diagnosis.wording import explain_blame
from ampcheck.instrument.sites import Site
from ampcheck.records.differences import WHOLE, learning_parameters, owner
from ampcheck.records.run import Moment, Run
from ampcheck.verdict import Finding


def explain_drift(experiment: Experiment, name: str, step: int) -> Finding:
    """`name` is the weight or buffer that differs, and `step` is where the loss does."""
    run = experiment.mixed
    if cause := _scale_dependence(experiment):
        return cause
    if cause := explain_sharded_drift(experiment, name):
        return cause
    if name in run.half_tensors:
        return lost_updates(run, name)
    learning = learning_parameters(experiment.comparison.reference)
    lost = lost_shares(run, experiment.comparison.reference)
    for each in [each for each in lost if each in learning and name in (each, WHOLE)][:1]:
        if cause := explain_underflow(experiment, experiment.comparison, each, "error"):
            return cause
    for analysed in dict.fromkeys([step, first_update_step(run) + 1]):
        plan = replace(run.plan, steps=analysed + 1)
        analysis = analysis_of(experiment, plan, max(analysed - 1, 0))
        if cause := explain_difference(experiment, run, analysis, name):
            return cause
    stored = [each for each in [*learning, *sorted(run.buffers)] if each in run.half_tensors]
    return lost_updates(run, stored[0]) if stored else _from_set_up(experiment, run, name)


def explain_stall(experiment: Experiment, name: str) -> Finding | None:
    """For a buffer that hardly moves. None where no 16-bit op has a part in its update."""
    run = experiment.mixed
    if (blame := analysis_of_first_update(experiment, run).rounded.get(name)) is None:
        return None
    return finding(
        run,
        "lost-updates",
        blame.site,
        f"The new value of {name} is computed in {blame.dtype}, which drops so small a change.",
        "Compute the update in float32, from the buffer as it is stored.",
        blame.op,
    )


def explain_gradient(experiment: Experiment, comparison: Comparison, name: str) -> Finding:
    run = comparison.mixed
    if cause := _scale_dependence(experiment):
        return cause
    if cause := explain_sharded_gradient(experiment, comparison, name):
        return cause
    if cause := explain_difference(
        experiment, run, analysis_of_first_update(experiment, run), name
    ):
        return cause
    rounded = sorted(run.buffers & run.half_tensors.keys())
    if rounded and Moment.CAST_TO_16_BITS in run.sites:
        message = f"This cast rounds {rounded[0]} to {run.half_tensors[rounded[0]]} for good."
        site = replace(run.sites[Moment.CAST_TO_16_BITS], module=owner(rounded[0]))
        return finding(run, "precision-loss", site, message, "Keep that buffer in float32.")
    return _from_set_up(experiment, run, name)


def _from_set_up(experiment: Experiment, run: Run, name: str) -> Finding:
    """The last resort, where no op of the steps themselves is to blame."""
    analysis = analysis_with_set_up(experiment, run, first_update_step(run))
    return explain_difference(experiment, run, analysis, name) or unexplained(run, name)


def only_near_ties(experiment: Experiment, run: Run, deviation: Deviation) -> Finding | None:
    """A warning, where the gradients are right for the rankings that the mode happened to make."""
    analysis = analysis_of_first_update(experiment, run)
    if analysis.ranking is None or analysis.decision or _scale_dependence(experiment):
        return None
    errors = {name: error for name, error in analysis.errors.items() if name in deviation.limits}
    if not errors or worst_of(errors, deviation.limits).fails:
        return None
    ties = near_ties(run, analysis)
    return ties and replace(ties, severity="warning")


def explain_collapse(experiment: Experiment) -> Finding:
    """For a run whose updates were skipped however low the scale fell."""
    run = experiment.mixed
    step = run.skipped[0].step if run.began_with_a_skip else run.skipped[-1].step
    blames = analysis_of_step(experiment, run, step).gradients.values()
    if blame := max(blames, key=lambda each: each.error + (each.kind == "overflow"), default=None):
        return explain_blame(experiment.target.profile, run, blame)
    return finding(
        run,
        "scale-collapse",
        run.skipped[0].site,
        f"The scale fell to {number(run.final_scale or 1.0)} and updates were still skipped.",
        "Clear the gradients after a skipped update too, and look for an op whose backward is not "
        "finite, such as sqrt or a division at zero.",
    )


def _scale_dependence(experiment: Experiment) -> Finding | None:
    dependence = scale_dependence(experiment) if experiment.mixed.uses_scaler else None
    return explain_scale_dependence(experiment, dependence) if dependence else None


def unexplained(run: Run, name: str) -> Finding:
    site = replace(
        run.sites.get(Moment.FORWARD, Site()), module=None if name == WHOLE else owner(name)
    )
    return finding(
        run,
        "differs-from-fp32",
        site,
        "No single op disagrees with FP32. Code that depends on the dtype, or a choice such as "
        "argmax between nearly equal values, can do this.",
        "Run parts of the model in float32 with ampcheck.keep_fp32 to narrow it down. If the "
        "difference is harmless, accept it, or set loss_tolerance or gradient_tolerance.",
    )
