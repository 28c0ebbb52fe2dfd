"""Computes FP8 ops in FP32, for references, controls and shadows."""

from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks import block_scales
from ampcheck.hooks.ops import Op, by_name, overloads

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
PRODUCTS = overloads("_scaled_mm.default _scaled_mm_v2.default")
_CLAMPS = overloads("clamp.default clamp_.default")
BLOCK = 128
"""The side length of a block of values that share one scale."""


def saturated_format(op: Op, args: Any, kwargs: Any) -> torch.dtype | None:
    """Returns the FP8 dtype whose full range this op clamps to, or None for any other op.

    Such a clamp is part of a saturating cast to FP8, of values or of NVFP4's scales.
    """
    if op not in _CLAMPS:
        return None
    given = by_name(op, args, kwargs)
    low, high = given.get("min"), given.get("max")
    infos = ((dtype, torch.finfo(dtype)) for dtype in FLOAT8)
    return next((d for d, info in infos if high == info.max and low in (info.min, info.tiny)), None)


def unsaturated(op: Op, args: Any, kwargs: Any, values: Tensor) -> Tensor:
    """Returns what such a clamp gives without FP8's limit. A scale still stays above zero."""
    is_a_scale = by_name(op, args, kwargs)["min"] > 0
    return values.clamp(min=torch.finfo().tiny) if is_a_scale else values.clone()


def rounding_error(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the error from rounding each value to the dtype's mantissa, ignoring its range."""
    fraction, exponent = torch.frexp(values.float())
    steps = 2 / torch.finfo(dtype).eps  # frexp returns a fraction between 0.5 and 1.
    return torch.ldexp((fraction * steps).round() / steps - fraction, exponent).nan_to_num(0.0)


def wide_product(op: Op, args: Any, kwargs: Any) -> Tensor:
    """Computes a scaled matmul from `PRODUCTS` in FP32, on any device and for any input dtype."""
    given = by_name(op, args, kwargs)
    left, right = args[:2]
    product = factor(left, given["scale_a"]) @ factor(right.T, given["scale_b"], True).T
    return product if given.get("bias") is None else product + given["bias"].float()


def factor(rows: Tensor, scales: Any, is_transposed: bool = False) -> Tensor:
    """Returns one side of a scaled matmul in FP32.

    The newer op takes a list of scales, whose second is that of a whole NVFP4 tensor.
    """
    first, *others = scales if isinstance(scales, list | tuple) else [scales]
    if size := block_scales.block_size_of(rows, first):
        values = block_scales.unscaled(rows, first, size)
    else:
        values = unscaled(rows, first.t() if is_transposed else first)
    return values * others[0] if others else values


def unscaled(rows: Tensor, scale: Tensor) -> Tensor:
    """Returns `rows` times their scale in FP32. The scale is per tensor, per row or per block."""
    scale = torch.atleast_2d(scale)
    for dim, size in enumerate(rows.shape):
        if scale.shape[dim] not in (1, size):
            scale = scale.repeat_interleave(BLOCK, dim).narrow(dim, 0, size)
    return rows.float() * scale
