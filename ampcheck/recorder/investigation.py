"""Finds out why a step's loss or gradients are not finite, by repeating the step."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ampcheck.diagnosis.locate import finding
from ampcheck.diagnosis.not_finite import explain_low_scale, explain_non_finite_update
from ampcheck.hardware.modes import MODES
from ampcheck.hardware.profile import Profile
from ampcheck.hooks.ops import dtype_name
from ampcheck.hooks.patching import unobserved
from ampcheck.hooks.sites import Site
from ampcheck.recorder.inspection import Look, stored_values
from ampcheck.recorder.models import Models
from ampcheck.recorder.repeat import Repeater
from ampcheck.recorder.tape import CannotRepeat, Pass
from ampcheck.run.plan import Plan
from ampcheck.run.record import Run, SiteKind, StateTensor, Update
from ampcheck.verdict import Finding

_NOT_REPRODUCED = (
    "it came out finite when it was repeated, so it depends on something that the recorder does "
    "not keep, such as a variable that changes during the step"
)


@dataclass(frozen=True, kw_only=True)
class Step:
    """What the recorder knows of a step just before its update."""

    number: int
    passes: list[Pass]
    losses: list[float]
    """One for each pass."""
    site: Site
    optimizer: Any = None
    scale: float | None = None
    scale_tensor: Tensor | None = None
    has_bad_gradients: bool = False
    has_bad_weights: bool = False

    @property
    def bad_passes(self) -> list[Pass]:
        pairs = zip(self.passes, self.losses, strict=True)
        return [each for each, loss in pairs if not math.isfinite(loss)]

    @property
    def is_skipped(self) -> bool:
        return self.has_bad_gradients and self.scale is not None

    @property
    def may_be_routine(self) -> bool:
        """Whether it looks like a skip that too high a loss scale has caused."""
        return self.is_skipped and not self.bad_passes


class CuredByLowerScale(Exception):
    """The loss is not finite only at the job's scale, as one with a gradient penalty may be."""


@dataclass(frozen=True, kw_only=True)
class Cause:
    """A finding, with the pass in which it happened and the look that showed it."""

    finding: Finding
    taped: Pass | None = None
    look: Look | None = None
    obstacle: str = ""
    """Why there is no look, as a clause."""

    @property
    def came_with_an_input(self) -> bool:
        return bool(self.look and self.look.origin and self.look.origin.was_given)


def repeat_step(step: Step, repeater: Repeater, profile: Profile) -> Cause | None:
    """The first op that a repeat shows at fault. Raises `CannotRepeat` where no pass can run."""
    if repeater.with_all_ranks:
        # Every rank must make the same calls, whatever it finds.
        looks = [(each, _look_at(each, step, repeater)) for each in step.passes]
        causes = (_cause(step, each, look, profile, None) for each, look in looks)
        return next(filter(None, causes), None)
    suspects = step.bad_passes or step.passes
    for taped in [each for each in suspects if not each.tape.obstacle] or suspects:

        def again(look: Look, taped: Pass = taped) -> None:
            with suppress(torch.OutOfMemoryError):  # The first look's finding then stands.
                repeater.run(taped, look)

        if cause := _cause(step, taped, _look_at(taped, step, repeater), profile, again):
            return cause
    if step.is_skipped and step.bad_passes:
        at_own_scale = replace(repeater, scale=None)
        if _look_at(taped, step, at_own_scale).failed_in_forward:
            raise CuredByLowerScale
    return None


def _look_at(taped: Pass, step: Step, repeater: Repeater) -> Look:
    # The job's gradients are still alive, so there may be no room for the activations.
    for has_gradients in True, False:
        look = Look(step.number)
        try:
            repeater.run(taped, look, has_gradients=has_gradients)
            return look
        except CannotRepeat:
            raise
        except torch.OutOfMemoryError:
            if repeater.with_all_ranks:
                break
        except Exception as error:
            raise CannotRepeat(f"repeating it raised {headline(error)}") from None
    raise CannotRepeat("the device has too little free memory to repeat it")


def headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}".rstrip(".: ")


def _cause(
    step: Step, taped: Pass, look: Look, profile: Profile, again: Callable[[Look], None] | None
) -> Cause | None:
    if look.origin is None:
        return None
    # Compiled kernels round less than the eager repeat does, so its overflow may not be the job's.
    is_doubtful = taped.tape.is_compiled and not look.origin.in_backward
    has_finite_loss = not any(each is taped for each in step.bad_passes)
    if has_finite_loss and step.is_skipped and (look.failed_in_forward or is_doubtful):
        return None
    found = look.explain(profile, again)
    if step.is_skipped and not look.failed_in_forward:
        found = replace(found, message=f"{found.message} No lower loss scale cures the gradient.")
    if taped.tape.is_compiled:
        told = "The job ran this step compiled, and the recorder repeated it eagerly."
        found = replace(found, message=f"{found.message} {told}")
    return Cause(finding=found, taped=taped, look=look)


def _empty_run() -> Run:
    return Run(plan=Plan(mode=MODES["fp16"], steps=1))


def unexplained(step: Step, obstacle: str | None) -> Cause:
    """For a step that could not be repeated, or whose repeat showed nothing."""
    taped, obstacle = (step.bad_passes or step.passes)[0], obstacle or _NOT_REPRODUCED
    what = "the loss" if step.bad_passes else "a gradient"
    message = (
        f"At step {step.number}, {what} is not finite. The recorder cannot name the op, because "
        f"{obstacle}."
    )
    fix = "Resume from the last checkpoint under `ampcheck run`, which watches every op."
    found = finding(_empty_run(), "not-finite", taped.site, message, fix)
    return Cause(finding=found, taped=taped, obstacle=obstacle)


def collapsed_scale(step: Step) -> Cause:
    assert step.scale is not None
    found = explain_low_scale(_empty_run(), step.number, step.scale, step.site)
    return Cause(finding=found, obstacle="the scale fell over many steps, and not in one")


def non_finite_weight(step: Step, models: Models) -> Cause | None:
    """For the first of the optimizer's weights that holds NaN or inf. A -inf may be a mask."""
    groups = step.optimizer.param_groups if step.optimizer else []
    with unobserved():
        non_finite = [
            (weight, group)
            for group in groups
            for weight in group["params"]
            if weight.is_floating_point() and not (stored_values(weight) < math.inf).all()
        ]
    if not non_finite:
        return None
    weight, group = non_finite[0]
    name, run = _name_of(weight, models), _empty_run()
    run.sites[SiteKind.OPTIMIZER_MADE] = step.site
    run.state[name] = StateTensor(role="weight", size=1, dtype=dtype_name(weight.dtype))
    obstacle = "the weight was not finite before that step began"
    seen = f"At step {step.number}, the weight {name} is not finite."
    if step.number == 0:
        fix = "Look at how it was initialised, or resume from an earlier checkpoint."
        found = finding(run, "not-finite", step.site, f"{seen} It was so before any update.", fix)
        return Cause(finding=found, obstacle=obstacle)
    epsilon = group["eps"] if isinstance(group.get("eps"), float) else None
    update = Update(step=step.number, optimizer=0, site=step.site, parameters=(name,))
    run.updates.append(replace(update, epsilon=epsilon))
    if epsilon is not None and (known := explain_non_finite_update(run, name)):
        return Cause(finding=replace(known, message=f"{seen} {known.message}"), obstacle=obstacle)
    message = f"{seen} No loss or gradient was seen to be so, which leaves the update itself."
    fix = "Look at the learning rate, the optimizer's state, and any code that writes the weights."
    return Cause(finding=finding(run, "not-finite", step.site, message, fix), obstacle=obstacle)


def _name_of(weight: Tensor, models: Models) -> str:
    for key in models.all_keys():
        for prefix, module in models.names(key):
            for name, each in module.named_parameters(recurse=False):
                if each is weight:
                    return f"{prefix}.{name}".removeprefix(".")
    return f"of shape {tuple(weight.shape)}"
