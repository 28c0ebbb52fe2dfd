"""How CUDA's 16-bit kernels read scalars.

A Python number, a 0-dim tensor on the host and `alpha` stay in FP32. A 0-dim tensor on the GPU is
an operand like any other, and is rounded to 16 bits first: `loss / mask.sum()` is 0 once the count
passes 65,504. The CPU has it nearly the other way round. See `opmath_gpu_kernel_with_scalars` in
PyTorch's aten/src/ATen/native/cuda/Loops.cuh.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks.ops import HALF, by_name, op_name
from ampcheck.virtual.placement import CPU, place_of
from ampcheck.virtual.rules.table import Call, rule

C_NAMES = {torch.float16: "Half", torch.bfloat16: "BFloat16", torch.float32: "Float"}


def _as_read(operand: Any, dtype: torch.dtype, may_stay_wide: bool = True) -> Any:
    if not isinstance(operand, Tensor):
        return operand
    if may_stay_wide and place_of(operand) == CPU:
        return operand.float()
    return operand.to(dtype).float()


@rule("add.Tensor add.Scalar sub.Tensor sub.Scalar rsub.Tensor rsub.Scalar")
def _add(call: Call, left: Any, right: Any, alpha: Any = 1) -> Any:
    if alpha == 1 and getattr(left, "dtype", None) == getattr(right, "dtype", None):
        return NotImplemented
    if (dtype := torch.result_type(left, right)) not in HALF:
        return NotImplemented
    return call.op(_as_read(left, dtype), _as_read(right, dtype), alpha=alpha).to(dtype)


@rule("mul.Tensor div.Tensor div.Tensor_mode floor_divide.default")
def _multiply(call: Call, left: Any, right: Any, **options: Any) -> Any:
    if not isinstance(right, Tensor) or getattr(left, "dtype", None) == right.dtype:
        return NotImplemented
    if (dtype := torch.result_type(left, right)) not in HALF:
        return NotImplemented
    # Division has a special case for a scalar divisor only.
    left = _as_read(left, dtype, may_stay_wide=op_name(call.op) == "mul")
    return call.op(left, _as_read(right, dtype), **options).to(dtype)


@rule("_foreach_mul.Tensor _foreach_div.Tensor")
def _multiply_each(call: Call, tensors: list[Tensor], scalar: Tensor) -> Any:
    if place_of(scalar) == CPU or any(tensor.dtype != call.dtype for tensor in tensors):
        return NotImplemented
    return call.op(tensors, scalar.to(call.dtype))


@rule(
    "scalar_tensor.default full.default full_like.default new_full.default fill.Scalar",
    dtypes=None,
)
def _fill(call: Call, *args: Any, **kwargs: Any) -> Any:
    """Refuses a constant that overflows the dtype. The CPU skips this test for a single element,
    such as the constant that `where` makes.
    """
    given = by_name(call.op, args, kwargs)
    dtype = given.get("dtype") or getattr(given.get("self"), "dtype", None)
    value = given.get("fill_value", given.get("value", given.get("s", 0)))
    if dtype in HALF and torch.finfo(dtype).max < abs(value) < math.inf:
        raise RuntimeError(
            f"value cannot be converted to type c10::{C_NAMES[dtype]} without overflow"
        )
    return NotImplemented
