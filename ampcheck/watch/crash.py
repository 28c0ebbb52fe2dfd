"""Turns an exception from the user's code into plain data."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from ampcheck.errors import InputError
from ampcheck.instrument.sites import site_of_error
from ampcheck.records.run import Crash
from ampcheck.training.precision import written_for_cuda
from ampcheck.virtual.gpu import active_gpu
from ampcheck.virtual.limits import unsimulated_feature


class FailedOp(NamedTuple):
    """The last op that raised, which the exception alone does not name."""

    message: str
    name: str
    node: int | None


def crash_of(
    error: BaseException,
    device: torch.device,
    step: int | None = None,
    module_names: Mapping[int, str] | None = None,
    failed: FailedOp | None = None,
) -> Crash:
    """Call it while the device is still open."""
    if failed and failed.message not in str(error):
        failed = None  # The code caught that op's error, and this is another.
    is_virtual = active_gpu() is not None and device.type == "cuda"
    is_out_of_memory = isinstance(error, (torch.OutOfMemoryError, MemoryError))
    return Crash(
        step=step,
        kind=type(error).__name__,
        message=str(error),
        site=site_of_error(error, module_names),
        op=failed.name if failed else None,
        node=failed.node if failed else None,
        is_bad_input=isinstance(error, InputError),
        is_out_of_memory=is_out_of_memory or "can't allocate memory" in str(error),
        written_for_cuda=device.type == "cpu" and written_for_cuda(error),
        unsimulated=unsimulated_feature(error) if is_virtual else None,
    )
