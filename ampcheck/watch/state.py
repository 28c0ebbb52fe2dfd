"""What the parts of the watcher know in common while a run goes on."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ampcheck.instrument.ops import Op
from ampcheck.instrument.patching import Patches
from ampcheck.instrument.shards import Shard
from ampcheck.instrument.sites import Site, user_site
from ampcheck.records.plan import BEFORE_TRAINING, Plan
from ampcheck.records.run import Moment, Run, Update


@dataclass
class RunState:
    """Where a run stands: its step, the model's tensors, and the record that is being filled."""

    run: Run
    device: torch.device
    rank: int = 0
    step: int = 0
    has_begun: bool = False
    """False while the model is being built."""
    patches: Patches = field(default_factory=Patches)
    """Undone when the run ends."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """The weights and buffers, by name."""
    tensor_names: dict[int, str] = field(default_factory=dict)
    shards: dict[str, Shard] = field(default_factory=dict)
    """The weights that FSDP manages, by name."""
    module_names: dict[int, str] = field(default_factory=dict)
    idle_weights: set[int] = field(default_factory=set)
    """The storages of the weights whose update was skipped in this step."""
    update: Update | None = None
    """The update that is being attempted now."""
    latest_updates: dict[int, Update] = field(default_factory=dict)
    """By optimizer."""
    unread_ranges: list[tuple[Site, Op, Tensor]] = field(default_factory=list)
    """The smallest and largest value of this step's watched ops, still on the device."""
    compile_site: Site | None = None
    """The latest call of `torch.compile`. What it returned may never run."""
    is_unscaling: bool = False
    is_stepping: bool = False
    """Inside an optimizer's own arithmetic, which a closure's forward and backward are not."""

    @property
    def plan(self) -> Plan:
        return self.run.plan

    @property
    def step_or_before(self) -> int:
        return self.step if self.has_begun else BEFORE_TRAINING

    def attempts_in_step(self, optimizer: int) -> int:
        """How many attempts to update that optimizer has finished in this step."""
        latest = self.latest_updates.get(optimizer)
        return latest.attempt + 1 if latest and latest.step == self.step else 0

    def site(self) -> Site:
        """The user's line and module that are running now."""
        return user_site(self.module_names)

    def note(self, moment: Moment) -> None:
        """Records where this happens, the first time that it does."""
        if moment not in self.run.sites:
            self.run.sites[moment] = self.site()

    def name_of(self, tensor: Tensor) -> str:
        """Also names what an optimizer trains outside the model."""
        if id(tensor) not in self.tensor_names:
            name = f"(parameter {len(self.tensor_names)} outside the model)"
            self.tensor_names[id(tensor)] = name
            self.tensors[name], self.run.sizes[name] = tensor, tensor.numel()
        return self.tensor_names[id(tensor)]
