"""`Probe`, the interface between code that measures a step and code that runs it."""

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
    """Measures one figure, such as the time or the peak memory, on the steps after a warm-up.

    An executor runs the user's steps until the probe has its figure:

        footprint = executor.drive(profile, mode, MemoryGauge(), batch_size)

    This way each figure is defined once for both modules and scripts. A probe may be pickled and
    sent to a script's process, so it must not touch the device before `open`.
    """

    is_passive = True
    """Whether the step must run as it would without ampcheck: compiled, and under no torch mode."""
    device: torch.device
    regions: Mapping[Region, Site]
    """The autocast regions as the user wrote them."""

    def __init__(self, warm_ups: int = 1) -> None:
        self.warm_ups = warm_ups
        """The warm-up updates that remain. The first one creates the optimizer's state."""

    def open(self, device: torch.device, regions: Mapping[Region, Site]) -> Self:
        """Called before the model is built."""
        self.device, self.regions = device, regions
        return self

    def begin(self, model: nn.Module, patches: Patches) -> None:
        """Called before the first step. `patches` stays open until the figure is ready."""

    @abstractmethod
    def start(self) -> None:
        """Called before each measured update, and again if the scaler skipped that one."""

    @abstractmethod
    def stop(self, steps: int) -> Figure | None:
        """Called after an update of `steps` batches.

        Returns the figure, or None for another update.
        """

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
