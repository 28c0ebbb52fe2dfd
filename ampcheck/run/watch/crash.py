"""Turns an exception from the user's code into plain data."""

import dis
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from ampcheck.errors import InputError, OverBudget, ScriptExit
from ampcheck.hooks.sites import is_machinery, site_of_error, users_traceback
from ampcheck.run.precision import written_for_cuda
from ampcheck.run.record import Crash
from ampcheck.virtual.gpu import active_gpu
from ampcheck.virtual.limits import unsimulated_feature

_TORCH = Path(torch.__file__).parent
_BACKWARD = torch.autograd.backward.__code__, torch.autograd.grad.__code__
_AMPCHECK = Path(__file__).parents[2]
_RECORDS = [
    f"run/{name}.py" for name in ("distances", "observations", "plan", "record", "weights", "work")
]
_OBSERVERS = [
    _AMPCHECK / name
    for name in (
        "hooks",
        "run/watch",
        "run/late",
        "drivers/script/late.py",
        "numerics",
        "diagnosis",
        *_RECORDS,
    )
]
"""The code that only observes a run. An exception from it is never the user's mistake."""
_BUGS = (AttributeError, KeyError, NameError, ZeroDivisionError)
"""Exceptions that torch never raises for a bad argument.

In the simulator, they are its own bugs.
"""


class FailedOp(NamedTuple):
    """The last op that raised an exception. The exception itself does not name the op."""

    message: str
    name: str


def crash_of(
    error: BaseException,
    device: torch.device,
    step: int | None = None,
    module_names: Mapping[int, str] | None = None,
    failed: FailedOp | None = None,
) -> Crash:
    """Converts an exception into a `Crash`. Call it while the device is still open."""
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
        is_cut_off=isinstance(error, OverBudget),
        written_for_cuda=device.type == "cpu" and written_for_cuda(error),
        unsimulated=unsimulated_feature(error) if is_virtual else None,
        exit_code=error.exit_code if isinstance(error, ScriptExit) else None,
        is_from_torch=_is_from_torch(error),
        is_ours=is_ours(error),
        traceback=users_traceback(error, with_machinery=is_ours(error)),
    )


def _is_from_torch(error: BaseException) -> bool:
    """Whether torch raised the error. Ops pass through our modes, so a frame of ours counts too."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        Path(file).is_relative_to(each) for file in files[-1:] for each in (_TORCH, _AMPCHECK)
    )


def is_ours(error: BaseException) -> bool:
    """Whether ampcheck's own code is at fault, judging by the innermost frame outside torch.

    It is not at fault if that frame only forwarded the call, or deliberately raised as CUDA would.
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
