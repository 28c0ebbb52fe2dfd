"""Keeps a reference run in FP32, even where the code calls `.half()` or casts to FP8."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from ampcheck.hooks import float8, private
from ampcheck.hooks.ops import (
    HALF,
    PLAIN_VIEWS,
    Op,
    OpMode,
    argument_names,
    aten,
    mapped,
    mutates,
    overloads,
    pass_on,
    storage_of,
    tensors_in,
    widened,
)
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.tags import Tag

_STANDS_FOR = Tag[torch.dtype]("float8")
"""Marks the storage of an FP32 tensor with the FP8 dtype that the code asked for."""
_BITS_OF = Tag[torch.Tensor]("bits_of")
"""Marks the storage of an int32 tensor with the FP32 values whose bits it was computed from."""
_ADDING = overloads("add.Tensor add_.Tensor")
_MASKING = overloads("bitwise_and.Scalar bitwise_and_.Scalar")
_BFLOAT16_BITS = (-0x10000, 0xFFFF0000)
_is_paused = ContextVar("is_paused", default=False)


class _Widening(OpMode):
    """Runs in FP32 every op that would create or read a 16-bit or FP8 tensor."""

    def __init__(self, float8_rounding: float) -> None:
        super().__init__()
        self._float8_rounding = float8_rounding

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op in PLAIN_VIEWS or _is_paused.get():
            return pass_on(op, args, kwargs)
        if (op in _ADDING or op in _MASKING) and args[0].dtype == torch.int32:
            return _without_rounding_by_bits(op, args, kwargs)
        if op is aten.view.dtype and (args[0].dtype, args[1]) == (torch.float32, torch.int32):
            _BITS_OF.set(storage_of(args[0]), args[0].clone())
        if op is aten.view.dtype and args[0].dtype == torch.float32 and args[1] in float8.FLOAT8:
            return args[0].detach()  # It stands for a tensor that has this dtype already.
        if op in float8.PRODUCTS:
            return float8.wide_product(op, args, kwargs)
        if float8.saturated_format(op, args, kwargs):
            values = float8.unsaturated(op, args, kwargs, args[0])
            return args[0].copy_(values) if mutates(op) else values
        if kwargs.get("dtype") in float8.FLOAT8 and not _will_get_a_storage(op, args):
            result = op(*args, **kwargs | {"dtype": torch.float32})
            _STANDS_FOR.set(storage_of(result), kwargs["dtype"])
            return self._rounded(result)
        if kwargs.get("dtype") in HALF and not _will_get_a_storage(op, args):
            kwargs = {**kwargs, "dtype": torch.float32}
        if "out_dtype" in argument_names(op):
            args = tuple(torch.float32 if _is_16_bit_dtype(value) else value for value in args)
        # 16-bit data can still come from a file or from NumPy.
        if not op.is_view and any(tensor.dtype in HALF for tensor in tensors_in(args)):
            args = args if mutates(op) else mapped(widened, args)
        result = pass_on(op, args, kwargs)
        return self._rounded(result) if op is aten.copy_.default else result

    def _rounded(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._float8_rounding and (dtype := _STANDS_FOR.get(storage_of(tensor))):
            tensor.add_(float8.rounding_error(tensor, dtype), alpha=self._float8_rounding)
        return tensor


def _without_rounding_by_bits(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Undoes `(x.view(int32) + noise) & 0xFFFF0000`, which rounds to bfloat16 by hand."""
    sources = (_BITS_OF.get(storage_of(tensor)) for tensor in tensors_in(args))
    exact = next((values for values in sources if values is not None), None)
    result = pass_on(op, args, kwargs)
    if exact is None or exact.shape != result.shape:
        return result
    if op in _ADDING:
        _BITS_OF.set(storage_of(result), exact)
    elif args[1] in _BFLOAT16_BITS:
        result.copy_(exact.view(torch.int32))
    return result


def _is_16_bit_dtype(value: Any) -> bool:
    return isinstance(value, torch.dtype) and value in HALF


def _will_get_a_storage(op: Op, args: tuple[Any, ...]) -> bool:
    """Whether this creates the empty tensor that torch.load then points at a file's bytes."""
    return op is aten.empty.memory_format and list(args[0]) == [0]


@contextmanager
def casts_as_written() -> Iterator[None]:
    """Pauses `keep_everything_fp32` in this thread."""
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)


def _set_wide_default(original: Any, dtype: torch.dtype) -> None:
    """A factory with no dtype takes the default inside its kernel, where no mode sees it."""
    original(torch.float32 if dtype in HALF else dtype)


def keep_everything_fp32(patches: Patches, float8_rounding: float = 0.0) -> None:
    """Makes all ops run in FP32, in this thread and in new ones, until `patches` is closed.

    A cast to FP8 keeps FP32's range, and the fraction `float8_rounding` of its rounding error.
    """
    patches.enter_context(_Widening(float8_rounding))
    patches.in_new_threads(partial(_Widening, float8_rounding))
    patches.wrap(torch, "set_default_dtype", _set_wide_default)
    # Keep math attention enabled, or code that allows only the flash backend could not run in FP32.
    patches.wrap(*private.SET_MATH_ATTENTION, lambda original, enabled: original(True))
