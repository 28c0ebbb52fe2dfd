"""Measures a step's memory on a real GPU, as its allocator reports it."""

import gc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch

from ampcheck.hooks import private
from ampcheck.hooks.sites import Site
from ampcheck.performance.probe import Probe
from ampcheck.run.record import Region


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """A step's peak allocated and reserved bytes, as if the process ran nothing else."""

    allocated: int
    reserved: int


class MemoryGauge(Probe[Footprint]):
    """Measures the allocator's peak, minus what the process held before the model was built."""

    def open(self, device: torch.device, regions: Mapping[Region, Site]) -> Self:
        release_memory()
        self._allocated = self._reserved = 0
        if torch.cuda.is_initialized():
            self._allocated = torch.cuda.memory_allocated(device)
            self._reserved = torch.cuda.memory_reserved(device)
        return super().open(device, regions)

    def start(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.device)

    def stop(self, steps: int) -> Footprint:
        return Footprint(
            allocated=torch.cuda.max_memory_allocated(self.device) - self._allocated,
            reserved=torch.cuda.max_memory_reserved(self.device) - self._reserved,
        )


def release_memory() -> None:
    """Frees the GPU memory that earlier steps left behind.

    That includes cuBLAS's workspaces, which outlive a step. The next step allocates them again, so
    they count in every measured peak and not only in the first.
    """
    gc.collect()
    if torch.cuda.is_initialized():
        private.clear_cublas_workspaces()
        torch.cuda.empty_cache()
