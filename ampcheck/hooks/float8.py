"""Computes FP8 ops in FP32, for references, controls and shadows."""

from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks.ops import Op, by_name, overloads

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
PRODUCTS = overloads("_scaled_mm.default _scaled_mm_v2.default")
_CLAMPS = overloads("clamp.default clamp_.default")
BLOCK = 128
"""The side length of a block of values that share one scale."""


def saturated_format(op: Op, args: Any, kwargs: Any) -> torch.dtype | None:
    """Returns the FP8 dtype whose full range this op clamps to, or None for any other op.

    Such a clamp is part of a saturating cast to FP8.
    """
    if op not in _CLAMPS:
        return None
    given = by_name(op, args, kwargs)
    bounds = given.get("min"), given.get("max")
    return next((d for d in FLOAT8 if bounds == (torch.finfo(d).min, torch.finfo(d).max)), None)


def rounding_error(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the error from rounding each value to the dtype's mantissa, ignoring its range."""
    fraction, exponent = torch.frexp(values.float())
    steps = 2 / torch.finfo(dtype).eps  # frexp returns a fraction between 0.5 and 1.
    return torch.ldexp((fraction * steps).round() / steps - fraction, exponent).nan_to_num(0.0)


def wide_product(op: Op, args: Any, kwargs: Any) -> Tensor:
    """Computes a scaled matmul from `PRODUCTS` in FP32, on any device and for any input dtype."""
    given = by_name(op, args, kwargs)
    left, right = args[:2]
    # The newer op takes a list of scales for each factor.
    left_scale, right_scale = (
        scale[0] if isinstance(scale, list | tuple) else scale
        for scale in (given["scale_a"], given["scale_b"])
    )
    product = unscaled(left, left_scale) @ unscaled(right.T, right_scale.t()).T
    return product if given.get("bias") is None else product + given["bias"].float()


def unscaled(rows: Tensor, scale: Tensor) -> Tensor:
    """Returns `rows` times their scale in FP32. The scale is per tensor, per row or per block."""
    scale = torch.atleast_2d(scale)
    for dim, size in enumerate(rows.shape):
        if scale.shape[dim] not in (1, size):
            scale = scale.repeat_interleave(BLOCK, dim).narrow(dim, 0, size)
    return rows.float() * scale
