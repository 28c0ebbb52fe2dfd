"""Shows a reference's code the 16-bit dtypes that it asked for, while it computes in FP32.

A reference usually shows float32, since that exposes code whose result depends on the dtype. This
is the second attempt, for code that raises over it:

    table = table.to(torch.bfloat16)        # It holds FP32 values,
    assert table.dtype == torch.bfloat16    # and this passes.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ampcheck.hooks import private
from ampcheck.hooks.ops import (
    HALF,
    Op,
    OpMode,
    is_view,
    mutates,
    outputs_of,
    pass_on,
    storage_of,
    tensors_in,
)
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import is_machinery
from ampcheck.hooks.tags import Tag
from ampcheck.virtual.arithmetic import CONVOLUTIONS, MATMULS

_ASKED = Tag[torch.dtype]("asked_dtype")
_CASTS = {"to", "float", "type", "type_as", "cuda", "cpu"}
AutocastDtype = Callable[[], torch.dtype | None]
"""Returns the dtype of the autocast region that the code thinks it is in, if any."""


def show_asked_dtypes(patches: Patches, autocast_dtype: AutocastDtype) -> None:
    """Call it after `keep_everything_fp32`. `torch.finfo` goes on giving FP32's values."""
    tagging = patches.enter_context(_Tagging(autocast_dtype))
    patches.enter_context(_Showing())
    patches.wrap(torch, "set_default_dtype", tagging.set_default)
    patches.wrap(torch, "finfo", _finfo)


def _finfo(original: Any, dtype: torch.dtype = torch.float32) -> Any:
    return original(torch.float32 if dtype in HALF else dtype)


def _shown(tensor: Tensor) -> torch.dtype:
    with private.no_function_modes():
        asked = _ASKED.get(storage_of(tensor)) if tensor.dtype == torch.float32 else None
        return asked or tensor.dtype


class _Tagging(OpMode):
    """Marks each FP32 result with the 16-bit dtype that it would have had."""

    def __init__(self, autocast_dtype: AutocastDtype) -> None:
        super().__init__()
        self._autocast_dtype, self._default = autocast_dtype, torch.float32

    def set_default(self, original: Any, dtype: torch.dtype) -> None:
        self._default = dtype
        original(dtype)

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = pass_on(op, args, kwargs)
        if not (is_view(op) or mutates(op)) and (asked := self._dtype_of(op, args, kwargs)) in HALF:
            for output in outputs_of(result):
                _ASKED.set(storage_of(output), asked)
        return result

    def _dtype_of(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (op in MATMULS or op in CONVOLUTIONS) and (lowered := self._autocast_dtype()):
            return lowered
        if asked := kwargs.get("dtype"):
            return asked
        floating = [tensor for tensor in tensors_in(args) if tensor.is_floating_point()]
        # As in type promotion, a scalar counts only among scalars.
        dtypes = {_shown(tensor) for tensor in [t for t in floating if t.dim()] or floating}
        return self._default if not dtypes else dtypes.pop() if len(dtypes) == 1 else None


class _Showing(TorchFunctionMode):
    """Answers `tensor.dtype`, and marks the casts that torch skips because all is FP32 already."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__self__", None) is Tensor.dtype:
            # torch's own code, and ampcheck's, must know what a tensor really holds.
            is_asked_by_user = not is_machinery(sys._getframe(1).f_code.co_filename)
            return _shown(args[0]) if is_asked_by_user else result
        if func is Tensor.type and isinstance(result, str) and _shown(args[0]) in HALF:
            return result.replace("Float", "Half" if _shown(args[0]) == torch.half else "BFloat16")
        if getattr(func, "__name__", "") not in _CASTS or not isinstance(result, Tensor):
            return result
        asked = _target_of(func.__name__, args, kwargs or {})
        if asked in (torch.float32, *HALF) and _shown(result) != asked:
            result = result.clone() if result is args[0] else result
            with private.no_function_modes():
                _ASKED.set(storage_of(result), asked if asked in HALF else None)
        return result


def _target_of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype:
    """Returns the dtype that a call of `to`, `float` or their like would give."""
    if name == "float":
        return torch.float32
    for value in *args[1:], *kwargs.values():
        if isinstance(value, torch.dtype):
            return value
        if isinstance(value, Tensor):
            return _shown(value)
    return _shown(args[0])
