"""Turns an exception from the user's code into plain data."""

import dis
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from ampcheck.errors import InputError
from ampcheck.instrument.sites import site_of_error, users_traceback
from ampcheck.records.run import Crash
from ampcheck.training.precision import written_for_cuda
from ampcheck.virtual.gpu import active_gpu
from ampcheck.virtual.limits import unsimulated_feature

_TORCH = Path(torch.__file__).parent
_BACKWARD = torch.autograd.backward.__code__, torch.autograd.grad.__code__
_OBSERVERS = [
    Path(__file__).parents[1] / name for name in ("instrument", "records", "watch", "diagnosis")
]
"""The folders whose code only looks on, so that no mistake of the user's can make it raise."""


class FailedOp(NamedTuple):
    """The last op that raised, which the exception alone does not name."""

    message: str
    name: str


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
        in_backward=any(f.f_code in _BACKWARD for f, _ in traceback.walk_tb(error.__traceback__)),
        is_bad_input=isinstance(error, InputError),
        is_out_of_memory=is_out_of_memory or "can't allocate memory" in str(error),
        written_for_cuda=device.type == "cpu" and written_for_cuda(error),
        unsimulated=unsimulated_feature(error) if is_virtual else None,
        is_ours=_is_ours(error),
        traceback=users_traceback(error, with_machinery=_is_ours(error)),
    )


def _is_ours(error: BaseException) -> bool:
    """Every op passes through our modes, so an error's last frame outside torch is often ours.

    It is not our fault if that frame only handed the call on, or raised as CUDA would.
    """
    last, entry = None, error.__traceback__
    while entry is not None:
        if not Path(entry.tb_frame.f_code.co_filename).is_relative_to(_TORCH):
            last = entry
        entry = entry.tb_next
    if last is None or Path(last.tb_frame.f_code.co_filename).parent not in _OBSERVERS:
        return False
    instruction = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    return instruction not in ("CALL_FUNCTION_EX", "RAISE_VARARGS", "RERAISE")
