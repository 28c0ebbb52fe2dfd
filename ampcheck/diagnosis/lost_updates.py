"""Explains state that changes less than in FP32 because it is stored or updated in 16 bits."""

from dataclasses import replace

import torch

from ampcheck.diagnosis.locate import finding
from ampcheck.hooks.op_names import usual_name
from ampcheck.hooks.sites import Site
from ampcheck.hooks.sketch import norm
from ampcheck.judge import floors
from ampcheck.judge.state import described
from ampcheck.judge.table import Subject
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.shadows.blame import Blame
from ampcheck.run.distances import owner
from ampcheck.run.record import Run, SiteKind
from ampcheck.text import listed, percent
from ampcheck.verdict import Finding

_FOR_A_WEIGHT = (
    "Keep the weights in float32 and let autocast make the 16-bit copies, or use an optimizer "
    "with master weights, Kahan summation or stochastic rounding."
)
_FOR_OTHER_STATE = "Create this tensor in float32, and update it in float32."


def explain_lost_updates(run: Run, subject: Subject, is_decay: bool = False) -> Finding | None:
    """Explains a tensor whose updates are rounded away.

    Returns None unless the tensor is stored in 16 bits, or is rounded to 16 bits when it is
    updated.
    """
    name, stored = subject.name, run.ranks[subject.rank].state.get(subject.name)
    if stored is None or not (stored.rounding or (stored.is_16_bit and stored.role != "other")):
        return None
    module = None if stored.role == "other" else owner(stored.weight or name)
    rounding = stored.rounding
    fix = _FOR_A_WEIGHT if stored.role == "weight" else _FOR_OTHER_STATE
    if stored.role == "moment":
        fix = (
            "Keep the optimizer's state in float32. torch's optimizers give it the weights' dtype."
        )
    if module in run.half_batch_norms and stored.role == "buffer":
        return replace(batch_norm_in_half(run), severity="error", module=module)
    if rounding and rounding.lost_decay and (is_decay or not stored.is_the_models):
        op = usual_name(rounding.op)
        message = (
            f"`{op}` changes {described(run, name)} by {percent(rounding.lost_decay)} in FP32, "
            f"but in {rounding.dtype} that change is rounded away. So the decay or moving average "
            "never takes effect."
        )
        site = replace(rounding.site, module=module)
        return finding(run, "lost-updates", site, message, fix, op)
    dtype = rounding.dtype if rounding else stored.dtype
    verb = "stored" if stored.is_16_bit else "updated"
    message = (
        f"Here, {described(run, name)} is {verb} in {dtype}, which drops any change smaller than "
        f"{percent(torch.finfo(getattr(torch, dtype)).eps / 2)} of the value."
    )
    cast = run.sites.get(SiteKind.CAST_TO_16_BITS)
    # In a `_true` mode ampcheck casts the model, so the cast has no line in the user's code.
    is_cast_by_user = cast is not None and cast.file is not None
    if rounding and not (is_cast_by_user and stored.is_the_models and stored.is_16_bit):
        site = rounding.site
    elif stored.role == "moment":
        site = run.updates[0].site
    else:
        site = cast or Site()
    return finding(run, "lost-updates", replace(site, module=module), message, fix)


def explain_accumulation(run: Run, blame: Blame) -> Finding | None:
    """Explains an error from the sum of the micro-batches' gradients, if that is what is blamed."""
    passes, site = run.passes["backward", 0], run.sites.get(SiteKind.BACKWARD)
    is_a_sum = blame.in_backward and blame.op in ("add", "add_") and blame.kind == "rounding"
    if not (is_a_sum and passes > 1 and run.half_tensors and site and blame.site.line == site.line):
        return None
    message = (
        f"The gradients of {passes:,} micro-batches are added up in {blame.dtype}, the dtype of "
        "the weights. The later ones are largely rounded away."
    )
    fix = "After each backward pass, add the gradients to float32 tensors, and clear them."
    return finding(run, "lost-updates", site, message, fix)


def stalled_weight(experiment: Experiment) -> Subject | None:
    """Returns the 16-bit weight or buffer that lags FP32 most, if it has clearly moved less."""
    run, expected = experiment.mixed, experiment.comparison.reference.movement
    shares = {
        name: norm(run.movement[name]) / norm(expected[name])
        for name in run.half_tensors
        if name in run.movement and name in expected and norm(expected[name]) > 0
    }
    slowest = min(shares, key=shares.__getitem__, default=None)
    return Subject(slowest) if slowest and shares[slowest] < 1 - floors.NOISE else None


def batch_norm_in_half(run: Run) -> Finding:
    """Returns the warning for BatchNorm layers whose running statistics are in 16 bits."""
    return finding(
        run,
        "batchnorm-in-half",
        replace(run.sites.get(SiteKind.CAST_TO_16_BITS, Site()), module=run.half_batch_norms[0]),
        f"BatchNorm keeps its running statistics in 16 bits ({listed(run.half_batch_norms)}), "
        "where their small changes are lost and a variance can overflow.",
        "Call .float() on the BatchNorm layers. They accept 16-bit inputs.",
        severity="warning",
    )
