"""Keeps a reference in FP32 even where the code calls `.half()` or `.bfloat16()`."""

from typing import Any

import torch

from ampcheck.instrument import private
from ampcheck.instrument.ops import (
    HALF,
    Op,
    OpMode,
    argument_names,
    aten,
    mapped,
    mutates,
    tensors_in,
    widened,
)
from ampcheck.instrument.patching import Patches


class _Widening(OpMode):
    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs.get("dtype") in HALF and not _will_get_a_storage(op, args):
            kwargs = {**kwargs, "dtype": torch.float32}
        if "out_dtype" in argument_names(op):
            args = tuple(torch.float32 if _is_16_bit_dtype(value) else value for value in args)
        # 16-bit data can still come from a file or from NumPy.
        if not op.is_view and not mutates(op) and any(t.dtype in HALF for t in tensors_in(args)):
            args = mapped(widened, args)
        return op(*args, **kwargs)


def _is_16_bit_dtype(value: Any) -> bool:
    return isinstance(value, torch.dtype) and value in HALF


def _will_get_a_storage(op: Op, args: tuple[Any, ...]) -> bool:
    """torch.load makes an empty tensor and then points it at the bytes in the file."""
    return op is aten.empty.memory_format and list(args[0]) == [0]


def keep_everything_fp32(patches: Patches) -> None:
    patches.enter_context(_Widening())
    patches.in_new_threads(_Widening)
    # Code that allows only the flash backend could not run in FP32 otherwise.
    patches.wrap(*private.SET_MATH_ATTENTION, lambda original, enabled: original(True))
