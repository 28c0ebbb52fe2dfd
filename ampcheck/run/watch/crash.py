"""Turns an exception from the user's code into plain data."""

import dis
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from ampcheck.errors import InputError
from ampcheck.hooks.sites import is_machinery, site_of_error, users_traceback
from ampcheck.run.precision import written_for_cuda
from ampcheck.run.record import Crash
from ampcheck.virtual.gpu import active_gpu
from ampcheck.virtual.limits import unsimulated_feature

_TORCH = Path(torch.__file__).parent
_BACKWARD = torch.autograd.backward.__code__, torch.autograd.grad.__code__
_AMPCHECK = Path(__file__).parents[2]
_RECORDS = [f"run/{name}.py" for name in ("distances", "observations", "plan", "record", "weights")]
_OBSERVERS = [
    _AMPCHECK / name for name in ("hooks", "run/watch", "numerics", "diagnosis", *_RECORDS)
]
"""The code that only looks on, so that no mistake of the user's can make it raise."""
_BUGS = (AttributeError, KeyError, NameError, ZeroDivisionError)
"""What torch never raises for a wrong argument. In the simulator, these are its own faults."""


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
        is_from_torch=_is_from_torch(error),
        is_ours=is_ours(error),
        traceback=users_traceback(error, with_machinery=is_ours(error)),
    )


def _is_from_torch(error: BaseException) -> bool:
    """Every op passes through our modes, so an error of a kernel ends in a frame of ours."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        Path(file).is_relative_to(each) for file in files[-1:] for each in (_TORCH, _AMPCHECK)
    )


def is_ours(error: BaseException) -> bool:
    """Whether ampcheck's own code is at fault, going by the innermost frame outside torch.

    It is not our fault if that frame only handed the call on, or raised as CUDA would.
    """
    last, entry = None, error.__traceback__
    while entry is not None:
        file = entry.tb_frame.f_code.co_filename
        if Path(file).is_relative_to(_AMPCHECK) or not is_machinery(file):
            last = entry
        entry = entry.tb_next
    if last is None or isinstance(error, InputError):
        return False
    code = last.tb_frame.f_code
    instruction = dis.opname[code.co_code[last.tb_lasti]]
    if instruction in ("CALL_FUNCTION_EX", "RAISE_VARARGS", "RERAISE"):
        return False
    path = Path(code.co_filename)
    is_simulators = isinstance(error, _BUGS) and path.is_relative_to(_AMPCHECK / "virtual")
    return is_simulators or any(path.is_relative_to(package) for package in _OBSERVERS)
