"""The mutable state that the watcher's parts share during a run."""

import math
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal

import torch
from torch import Tensor

from ampcheck.hooks.ops import Op, dtype_name, op_name
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.sites import Site, user_site
from ampcheck.hooks.sketch import norms
from ampcheck.integrations.fsdp import Shard, pieces_of
from ampcheck.run.plan import BEFORE_TRAINING, Plan
from ampcheck.run.record import Event, Run, SiteKind, StateTensor, Update
from ampcheck.run.watch.survivors import Survivors
from ampcheck.run.watch.variables import Variable


@dataclass
class RunState:
    """The current state of a run: its step, the model's tensors, and the record being filled in."""

    run: Run
    device: torch.device
    rank: int = 0
    step: int = 0
    initial_scale: float | None = None
    has_begun: bool = False
    """False while the model is being built."""
    patches: Patches = field(default_factory=Patches)
    """The patches to undo when the run ends."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """The weights and buffers, by name."""
    tensor_names: dict[int, str] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    """The path to each tensor that the user's code holds outside the model, by name."""
    survivors: Survivors = field(default_factory=Survivors)
    weight_storages: set[int] = field(default_factory=set)
    """The ids of the storages that the weights had when the first step began."""
    used_storages: set[int] = field(default_factory=set)
    """The ids of the storages that the first step multiplied or cast."""
    optimizers: list[Any] = field(default_factory=list)
    shards: dict[str, Shard] = field(default_factory=dict)
    """The weights that FSDP manages, by name."""
    module_names: dict[int, str] = field(default_factory=dict)
    idle_weights: set[int] = field(default_factory=set)
    """The ids of the storages of the weights whose update was skipped in this step."""
    update: Update | None = None
    """The update that is being attempted now."""
    latest_updates: dict[int, Update] = field(default_factory=dict)
    """The latest update of each optimizer, by its index."""
    unread_ranges: list[tuple[Site, Op, Tensor]] = field(default_factory=list)
    """The smallest and largest value of this step's watched ops, still on the device."""
    compile_site: Site | None = None
    """Where `torch.compile` was last called. The function that it returned may never run."""
    has_lost_a_decay: bool = False
    is_unscaling: bool = False
    is_in_an_engine: bool = False
    """Whether DeepSpeed's own bookkeeping is running, whose values differ rightly from FP32's."""
    is_stepping: bool = False
    """Whether an optimizer's own arithmetic is running. A closure's passes do not count."""

    @property
    def plan(self) -> Plan:
        return self.run.plan

    @property
    def step_or_before(self) -> int:
        return self.step if self.has_begun else BEFORE_TRAINING

    def attempts_in_step(self, optimizer: int) -> int:
        """Returns how many update attempts this optimizer has finished in the current step."""
        latest = self.latest_updates.get(optimizer)
        return latest.attempt + 1 if latest and latest.step == self.step else 0

    def site(self) -> Site:
        """Returns the user's line and the module that are running now."""
        return user_site(self.module_names)

    def note(self, moment: SiteKind) -> None:
        """Records the current site for this kind of event, unless it has happened before."""
        if moment not in self.run.sites:
            self.run.sites[moment] = self.site()

    def note_event(self, event: Event) -> None:
        """Records the event, unless the same one was already recorded in this step."""
        this_step = takewhile(lambda each: each.step == event.step, reversed(self.run.events))
        if not any((each.what, each.site) == (event.what, event.site) for each in this_step):
            self.run.events.append(event)

    def note_overflow(self, gradients: list[Tensor]) -> None:
        """Records this step as one that overflowed, if one of these gradients is not finite."""
        known = self.run.overflowed_steps
        if self.step not in known[-1:] and not math.isfinite(sum(norms(gradients))):
            known.append(self.step)

    def note_infinity(self, kind: Literal["overflow", "guard"], op: Op, site: Site) -> None:
        if self.step not in self.run.overflowed_steps[-1:]:
            step = self.step_or_before
            self.note_event(Event(kind=kind, what=op_name(op), step=step, site=site))

    def moments_of(self, optimizer: Any) -> dict[str, Tensor]:
        """Returns the optimizer's state tensors, under names such as "exp_avg of head.bias"."""

        def name(parameter: Tensor) -> str:
            """Names a parameter. An FSDP1 flat parameter is named after its first weight."""
            return next(iter(pieces_of(parameter)), None) or self.name_of(parameter)

        return {
            f"{key} of {name(parameter)}": value
            for group in optimizer.param_groups
            for parameter in group["params"]
            for key, value in getattr(optimizer, "state", {}).get(parameter, {}).items()
            if isinstance(value, Tensor)
        }

    def moments(self) -> dict[str, Tensor]:
        """Returns the state tensors of every optimizer, without their step counters."""
        with unobserved():
            return {
                name: moment
                for optimizer in self.optimizers
                for name, moment in self.moments_of(optimizer).items()
                if moment.is_floating_point() and moment.dim()
            }

    def trained_tensors(self) -> list[Tensor]:
        return [*self.moments().values(), *self.tensors.values()]

    def variable_tensors(self) -> dict[str, Tensor]:
        """Returns the tensor that each known variable holds now, with or without a path to it."""
        with unobserved():
            found = {name: variable.tensor() for name, variable in self.variables.items()}
            found |= {n: t for n, t in self.survivors.tensors().items() if n in self.run.state}
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    def name_of(self, tensor: Tensor) -> str:
        """Returns a parameter's name, and registers it first if it lies outside the model."""
        if id(tensor) not in self.tensor_names:
            name = f"(parameter {len(self.tensor_names)} outside the model)"
            self.tensor_names[id(tensor)] = name
            self.tensors[name] = tensor
            self.run.state[name] = StateTensor(
                role="weight", size=tensor.numel(), dtype=dtype_name(tensor.dtype)
            )
        return self.tensor_names[id(tensor)]
