"""What the recorder knows of a step, and the findings that it makes of one inside the job."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ampcheck.diagnosis.locate import finding
from ampcheck.diagnosis.not_finite import explain_low_scale, explain_non_finite_update
from ampcheck.hardware.modes import MODES
from ampcheck.hardware.profile import Profile
from ampcheck.hooks.ops import dtype_name
from ampcheck.hooks.patching import unobserved
from ampcheck.hooks.sites import Site
from ampcheck.numerics.overflow_handling import LOWEST_USABLE_SCALE
from ampcheck.recorder.draws import SavedDraws
from ampcheck.recorder.inspection import Look, stored_values
from ampcheck.recorder.models import Models
from ampcheck.recorder.player import Player
from ampcheck.recorder.shards import is_split
from ampcheck.recorder.spikes import Spike
from ampcheck.recorder.tape import CannotRepeat, Pass
from ampcheck.run.plan import Plan
from ampcheck.run.record import Run, SiteKind, StateTensor, Update
from ampcheck.text import number
from ampcheck.verdict import Finding

_REPLAY = "Run `ampcheck replay` on the folder"
_RESUME = "Resume from the last checkpoint under `ampcheck run`, which watches every op."


@dataclass(frozen=True, kw_only=True)
class Step:
    """What the recorder knows of a step just before its update."""

    number: int
    passes: list[Pass]
    losses: list[float]
    """One for each pass, without the loss scale."""
    site: Site
    optimizer: Any = None
    scale: float | None = None
    lowest_scale: float = 0.0
    are_losses_scaled: bool = False
    """Whether each pass ends with the multiplication by the scale."""
    loss_weight: float = 1.0
    is_skipped: bool = False
    has_bad_gradients: bool = False
    has_bad_weights: bool = False

    @property
    def loss(self) -> float | None:
        return sum(self.losses) * self.loss_weight if self.losses else None

    @property
    def bad_passes(self) -> list[Pass]:
        pairs = zip(self.passes, self.losses, strict=True)
        return [each for each, loss in pairs if not math.isfinite(loss)]

    @property
    def is_faulty(self) -> bool:
        """Whether something is not finite, other than what too high a loss scale may cause.

        That includes a loss that holds scaled gradients, as a gradient penalty does.
        """
        if self.is_skipped and self.scale is not None:
            return any(not each.tape.has_scaled_gradients for each in self.bad_passes)
        return bool(self.bad_passes) or self.has_bad_gradients


class Cause(NamedTuple):
    """The finding that a repeat gave."""

    finding: Finding
    draws: list[Tensor]
    """The random numbers that it drew on a GPU, which a laptop could not draw again."""


def repeat_step(
    step: Step, passes: list[Pass], models: Models, device: torch.device, profile: Profile
) -> Cause | None:
    """Plays the passes on copies, and returns the first op at fault if they show one.

    It raises `CannotRepeat` if that is not known to be safe.
    """
    if any(is_split(models[key]) for key in models.all_keys()):
        raise CannotRepeat("its model is sharded over the ranks")
    draws = SavedDraws()
    scale = step.scale if step.are_losses_scaled else None
    player = Player(models=models, device=device, scale=scale)

    def play(look: Look, each: Player = player) -> None:
        try:
            each.play(passes, look, backward=not step.bad_passes)
        except torch.OutOfMemoryError:
            raise CannotRepeat("there is too little free memory to repeat it") from None
        except Exception as error:
            if isinstance(error, CannotRepeat) or is_the_devices(error):
                raise
            raise CannotRepeat(f"repeating it raised {headline(error)}") from None

    def again(look: Look) -> None:
        with suppress(CannotRepeat):  # The first look's finding then stands.
            play(look)

    play(look := Look(step.number), replace(player, modes=lambda: [draws] * (device.type != "cpu")))
    # Compiled kernels round less than the eager repeat does, so its overflow may not be the job's.
    if look.origin is None or (look.failed_in_forward and not step.bad_passes and step.is_skipped):
        return None
    found = look.explain(profile, again)
    if step.is_skipped and not look.failed_in_forward:
        found = replace(found, message=f"{found.message} No lower loss scale cures the gradient.")
    if any(each.tape.is_compiled for each in passes):
        told = "The job ran this step compiled, and the recorder repeated it eagerly."
        found = replace(found, message=f"{found.message} {told}")
    return Cause(found, draws.draws)


def is_the_devices(error: BaseException) -> bool:
    """Whether a GPU has reported a kernel's failure, which it does at whichever call comes next."""
    return isinstance(error, torch.AcceleratorError) or (
        isinstance(error, RuntimeError) and str(error).startswith(("CUDA error", "HIP error"))
    )


def headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}".rstrip(".: ")


def _empty_run() -> Run:
    return Run(plan=Plan(mode=MODES["fp16"], steps=1, is_watched=False))


def unexplained(step: Step, obstacle: str, can_be_replayed: bool = False) -> Finding:
    """For a step that could not be repeated, or whose repeat showed nothing."""
    what = "the loss" if step.bad_passes else "a gradient"
    message = (
        f"At step {step.number}, {what} is not finite. The recorder does not name the op in the "
        f"job, because {obstacle}."
    )
    fix = _RESUME
    if can_be_replayed:
        fix = f"{_REPLAY}, which names the op and the line."
    site = next((each.site for each in step.bad_passes or step.passes), step.site)
    return finding(_empty_run(), "not-finite", site, message, fix)


def explain_spike(step: Step, spike: Spike) -> Finding:
    message = (
        f"At step {step.number}, the {spike.what} is {number(spike.value)}, and it was about "
        f"{number(spike.usual)} in the steps before."
    )
    fix = f"{_REPLAY}, which tells whether precision is the cause."
    return finding(_empty_run(), "loss-spike", step.passes[0].site, message, fix)


def after_replay(found: Finding) -> Finding:
    """Returns the finding without the advice to replay it, for when that has been done."""
    return replace(found, fix=_RESUME) if found.fix.startswith(_REPLAY) else found


def collapsed_scale(step: Step) -> Finding:
    assert step.scale is not None
    found = explain_low_scale(_empty_run(), step.number, step.scale, step.site)
    if step.scale < LOWEST_USABLE_SCALE:
        return found
    message = (
        f"At step {step.number}, the updates are still skipped at a loss scale of "
        f"{number(step.scale)}, and the scaler goes no lower."
    )
    return replace(found, message=message)


def non_finite_weight(step: Step, models: Models) -> Finding | None:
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
    seen = f"At step {step.number}, the weight {name} is not finite."
    if step.number == 0:
        fix = "Look at how it was initialised, or resume from an earlier checkpoint."
        return finding(run, "not-finite", step.site, f"{seen} It was so before any update.", fix)
    epsilon = group["eps"] if isinstance(group.get("eps"), float) else None
    update = Update(step=step.number, optimizer=0, site=step.site, parameters=(name,))
    run.updates.append(replace(update, epsilon=epsilon))
    if epsilon is not None and (known := explain_non_finite_update(run, name)):
        return replace(known, message=f"{seen} {known.message}")
    message = f"{seen} No loss or gradient was seen to be so, which leaves the update itself."
    fix = "Look at the learning rate, the optimizer's state, and any code that writes the weights."
    return finding(run, "not-finite", step.site, message, fix)


def _name_of(weight: Tensor, models: Models) -> str:
    for key in models.all_keys():
        for prefix, module in models.names(key):
            for name, each in module.named_parameters(recurse=False):
                if each is weight:
                    return f"{prefix}.{name}".removeprefix(".")
    return f"of shape {tuple(weight.shape)}"
