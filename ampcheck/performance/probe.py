"""The interface between what measures a step and what runs it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Generic, Self, TypeVar

import torch
from torch import nn

from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import Site
from ampcheck.run.record import Region

Figure = TypeVar("Figure")


class Probe(ABC, Generic[Figure]):
    """Takes one figure, such as the time or the peak memory, from the steps after a warm-up.

    An executor runs the user's steps until the probe has its figure:

        footprint = executor.drive(profile, mode, MemoryGauge(), batch_size)

    So each figure has one definition, for modules and for scripts. A probe may be pickled and sent
    to a script's process, and must not touch the device before `open`.
    """

    is_passive = True
    """Whether the step must run as it would without ampcheck: compiled, and under no torch mode."""
    device: torch.device
    regions: Mapping[Region, Site]
    """The autocast regions as the user wrote them."""

    def __init__(self, warm_ups: int = 1) -> None:
        self.warm_ups = warm_ups
        """The updates still to come before measuring. The first creates the optimizer's state."""

    def open(self, device: torch.device, regions: Mapping[Region, Site]) -> Self:
        """Called before the model is built."""
        self.device, self.regions = device, regions
        return self

    def begin(self, model: nn.Module, patches: Patches) -> None:
        """Called before the first step. `patches` lasts until there is a figure."""

    @abstractmethod
    def start(self) -> None:
        """Called before each measured update, and again if the scaler skipped that one."""

    @abstractmethod
    def stop(self, steps: int) -> Figure | None:
        """Called after an update that took `steps` batches. None asks for another update."""

    def before_step(self) -> None:
        if self.warm_ups <= 0:
            self.start()

    def after_step(self, was_skipped: bool, steps: int = 1) -> Figure | None:
        if was_skipped:
            return None
        self.warm_ups -= 1
        return self.stop(steps) if self.warm_ups < 0 else None

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
