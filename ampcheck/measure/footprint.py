"""A step's memory on a real GPU, as its allocator reports it."""

import gc
from dataclasses import dataclass

import torch

from ampcheck.hardware.modes import Mode
from ampcheck.hardware.profile import Profile
from ampcheck.measure.workload import Workload, warmed_up
from ampcheck.training.precision import precision


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """The peak bytes of a step, without what this process held before, such as cuBLAS's."""

    allocated: int
    reserved: int


def measure_footprint(workload: Workload, profile: Profile, mode: Mode) -> Footprint | None:
    """None if the step runs out of memory."""
    with workload.on(profile) as device, precision(mode, device.type):
        _make_workspaces(device)
        _release()
        before = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
        try:
            _steady_steps(workload, mode, device)
            found = Footprint(
                allocated=torch.cuda.max_memory_allocated(device) - before[0],
                reserved=torch.cuda.max_memory_reserved(device) - before[1],
            )
        except torch.OutOfMemoryError:
            found = None
        _release()  # Only now: the exception's traceback held the step's tensors.
    return found


def _steady_steps(workload: Workload, mode: Mode, device: torch.device) -> None:
    cycle = warmed_up(workload, mode, device)
    torch.cuda.reset_peak_memory_stats(device)
    cycle()


def _make_workspaces(device: torch.device) -> None:
    """cuBLAS keeps a workspace from each thread's first product, forward and backward.

    Made here, they are in no step's peak. Otherwise they would be in that of the first to run.
    """
    weight = torch.ones(16, 16, device=device, requires_grad=True)
    torch.addmm(weight[0], weight, weight).mm(weight).sum().backward()


def _release() -> None:
    gc.collect()
    torch.cuda.empty_cache()
