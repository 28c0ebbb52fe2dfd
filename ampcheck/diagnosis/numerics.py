"""Why a run's numbers differ from FP32's."""

from dataclasses import replace

import torch

from ampcheck.compare.experiment import Experiment
from ampcheck.diagnosis.findings import finding, listed, percent
from ampcheck.diagnosis.inspectors.blame import Analysis, Blame
from ampcheck.diagnosis.inspectors.shadow import Shadows
from ampcheck.diagnosis.sharding import explain_sharded_not_finite
from ampcheck.diagnosis.wording import explain_blame
from ampcheck.hardware.modes import FLOAT16
from ampcheck.instrument.sites import Site
from ampcheck.records.differences import first_gradients, learning_parameters, owner
from ampcheck.records.plan import BEFORE_TRAINING, Plan
from ampcheck.records.run import Moment, Run
from ampcheck.verdict import Finding

_TELLING = 0.25
"""An error from which an op explains a failure, whatever else is wrong in the step."""


def analysis_of(experiment: Experiment, plan: Plan, step: int) -> Analysis:
    """Runs the plan again, with FP32 shadows from `step` on."""
    inspection = Shadows.from_step(step)
    plan = replace(plan, inspection=inspection, watch_ranges=False, restarts_after_skips=False)
    return experiment.run(plan, "diagnosis").inspection or Analysis()


def analysis_of_step(experiment: Experiment, run: Run, step: int) -> Analysis:
    return analysis_of(experiment, replace(run.plan, steps=step + 1), step)


def analysis_of_first_update(experiment: Experiment, run: Run) -> Analysis:
    return analysis_of(experiment, replace(run.plan, steps=first_update_step(run) + 1), 0)


def analysis_with_set_up(experiment: Experiment, run: Run, step: int) -> Analysis:
    """From before training up to `step`: features or labels may have been computed in 16 bits."""
    if Moment.CAST_TO_16_BITS not in run.sites:
        return Analysis()
    return analysis_of(experiment, replace(run.plan, steps=step + 1), BEFORE_TRAINING)


def first_update_step(run: Run) -> int:
    update = first_gradients(run)
    return update.step if update else 0


def explain_not_finite(experiment: Experiment, run: Run) -> Finding:
    assert run.not_finite is not None
    if cause := explain_sharded_not_finite(experiment, run):
        return cause
    step, what = run.not_finite.step, run.not_finite.what
    if what in run.sizes and what not in run.buffers and (update := _spoilt_update(run, what)):
        return update
    analysis = analysis_of_step(experiment, run, step)
    blame = analysis.tensors.get(what) or analysis.gradients.get(what) or analysis.loss
    # A step that guards against a NaN loss never shows it to backward.
    blame = blame or analysis.first_not_finite or next(iter(analysis.overflows), None)
    if blame := blame or analysis_with_set_up(experiment, run, step).loss:
        return explain_blame(experiment.target.profile, run, blame)
    return attention_mask(run) or finding(
        run,
        "not-finite",
        run.sites.get(Moment.BACKWARD if what == "loss" else Moment.OPTIMIZER_MADE),
        "No single op of that step disagrees with FP32, so earlier updates led here.",
        "Look at the `gradients` check with fewer steps, or lower the learning rate.",
    )


def _spoilt_update(run: Run, name: str) -> Finding | None:
    update = next((u for u in reversed(run.updates) if name in u.parameters), None)
    if update is None:
        return None
    if update.overflowed and run.uses_scaler and update.scaler is None:
        return direct_step(run, update.site)
    if update.overflowed or run.half_tensors.get(name) != "float16":
        return None
    vanishing = [epsilon for epsilon in run.epsilons if epsilon < FLOAT16.smallest / 2]
    cause = f"eps={vanishing[0]:g} rounds to zero there" if vanishing else "small values vanish"
    return finding(
        run,
        "epsilon-vanishes",
        run.sites.get(Moment.OPTIMIZER_MADE),
        f"The optimizer keeps its moments in float16, like the weights, and {cause}. "
        f"Its update of {name} divides by zero although the gradient is finite.",
        "Keep FP32 weights (mode fp16 or fp16_master), or train in bf16. eps=1e-4 avoids the "
        "division, but changes the optimizer.",
    )


def direct_step(run: Run, site: Site) -> Finding:
    return finding(
        run,
        "direct-step",
        site,
        "The optimizer is stepped directly. Only scaler.step() makes sure that its gradients are "
        "unscaled, and skips an update whose gradients overflowed.",
        "Call scaler.step(optimizer) in place of optimizer.step().",
    )


def explain_difference(
    experiment: Experiment, run: Run, analysis: Analysis, name: str
) -> Finding | None:
    """`name` is the weight or buffer that differs most."""
    if analysis.stale:
        weight, site = analysis.stale
        return finding(
            run,
            "stale-weight-cache",
            site,
            f"This forward pass uses a 16-bit copy of {weight} that autocast cached before the "
            "weight changed. The cache lasts until the outermost autocast region ends.",
            "Close the autocast region before backward and the optimizer's step, or pass "
            "cache_enabled=False.",
        )
    blame = analysis.tensors.get(name) or analysis.gradients.get(name)
    blame = blame or analysis.loss or analysis.decision
    # The shadows make the same choices and get the same mask, so a small error explains nothing.
    if not blame or (blame.kind == "rounding" and blame.error < _TELLING):
        if cause := attention_mask(run):
            return cause
        blame = analysis.decision or blame
    learning = analysis.gradients.keys() & learning_parameters(experiment.comparison.reference)
    blame = blame or _commonest([analysis.gradients[each] for each in sorted(learning)])
    return (
        explain_blame(experiment.target.profile, run, blame) if blame else near_ties(run, analysis)
    )


def attention_mask(run: Run) -> Finding | None:
    """For the masks that cuDNN's attention reads otherwise than the other backends do."""
    if site := run.sites.get(Moment.MISREAD_ATTENTION_MASK):
        message = "cuDNN's attention reads this float32 mask as if it had the queries' dtype."
        return finding(run, "attention-mask", site, message, "Pass mask.to(query.dtype).")
    if site := run.sites.get(Moment.EMPTY_ATTENTION_ROWS):
        message = (
            "The step depends on a row of attention whose mask is all False. The other backends "
            "give it zeros, and cuDNN's lets it attend to every key (recorded with torch 2.11)."
        )
        fix = (
            "Zero the output of such rows yourself, or leave them out of the loss; or call "
            "torch.backends.cuda.enable_cudnn_sdp(False)."
        )
        return finding(run, "attention-mask", site, message, fix)
    return None


def near_ties(run: Run, analysis: Analysis) -> Finding | None:
    if (blame := analysis.ranking) is None:
        return None
    return finding(
        run,
        "near-ties",
        blame.site,
        f"{blame.op} decides between values that {blame.dtype} can hardly tell apart, and "
        "chooses otherwise than in FP32.",
        "If it matters which of them wins, compute its input in float32.",
        blame.op,
    )


def _commonest(blames: list[Blame]) -> Blame | None:
    return max(blames, key=blames.count, default=None)


def lost_updates(run: Run, name: str) -> Finding:
    """For a weight or buffer that is stored in 16 bits and did not move as in FP32."""
    dtype = run.half_tensors[name]
    site = replace(run.sites.get(Moment.CAST_TO_16_BITS, Site()), module=owner(name))
    if owner(name) in run.half_batch_norms:
        return replace(batch_norm_in_half(run), severity="error", module=owner(name))
    return finding(
        run,
        "lost-updates",
        site,
        f"{name} is stored in {dtype}, which drops any change smaller than "
        f"{percent(torch.finfo(getattr(torch, dtype)).eps / 2)} of the value.",
        "Keep it in float32 and let autocast make the 16-bit copies, or use an optimizer with "
        "master weights or stochastic rounding.",
    )


def batch_norm_in_half(run: Run) -> Finding:
    return finding(
        run,
        "batchnorm-in-half",
        replace(run.sites.get(Moment.CAST_TO_16_BITS, Site()), module=run.half_batch_norms[0]),
        f"BatchNorm keeps its running statistics in 16 bits ({listed(run.half_batch_norms)}), "
        "where their small changes are lost and a variance can overflow.",
        "Call .float() on the BatchNorm layers. They accept 16-bit inputs.",
        severity="warning",
    )
