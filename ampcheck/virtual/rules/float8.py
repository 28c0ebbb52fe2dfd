"""`torch._scaled_mm`, the product of two FP8 matrices, as cuBLAS accepts and computes it.

The conditions are those of PyTorch's aten/src/ATen/native/cuda/ScaledBlas.cpp. Casts to FP8 need no
rule: both devices use the same code.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks import block_scales
from ampcheck.hooks.float8 import BLOCK, unscaled, wide_product
from ampcheck.hooks.ops import HALF, by_name, tensors_in
from ampcheck.virtual.limits import NotSimulated
from ampcheck.virtual.rules.table import Call, rule

_FORMATS = (torch.float8_e4m3fn, torch.float8_e5m2)
_BY_TENSOR, _BY_ROW = 0, 1
"""As `torch.nn.functional.ScalingType` numbers them."""
_ACCUMULATOR_BITS = 13
"""The fraction bits that Hopper's FP8 instructions keep. Simulated bit by bit, this gives the 0.05%
that an H200 lost on sums of 128 positive products."""
_LOSS_IN_LAST_PLACES = 1 / 3
"""What truncation takes from a product on average: less than half, since products are short."""
_SPLITS, _FEW_RESULTS, _GREAT_DEPTH = 4, 2**20, 4096
"""cuBLAS splits a deep product with few results between cores, by a rule that it does not publish.
Four parts explain the one such product that was recorded."""


@rule("_scaled_mm.default _scaled_mm_v2.default", dtypes=None)
def _scaled_mm(call: Call, left: Tensor, right: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    given = by_name(call.op, (left, right, *args), kwargs)
    capability = call.gpu.consult("capability")
    if capability < (8, 9):
        raise RuntimeError(
            "torch._scaled_mm is only supported on CUDA devices with compute capability "
            ">= 9.0 or 8.9, or ROCm MI300+"
        )
    bias, dtype = given.get("bias"), given.get("out_dtype") or left.dtype
    if has_block_scales(given):
        _check_block_scales(left, right, given, capability)
        _check_bias(bias, dtype)
        return wide_product(call.op, (left, right, *args), kwargs).to(dtype)
    left_scale, right_scale = _scales(given)
    _check_factors(left, right)
    _check_bias(bias, dtype)
    kinds = _scaling(left, left_scale), _scaling(right.T, right_scale.t())
    if None in kinds or (kinds[0] != kinds[1] and "block" not in kinds):
        raise RuntimeError(
            f"Invalid scaling configuration: for {list(left.shape)} @ {list(right.shape)}, the "
            "scales must be float32, and both be single values, or (M, 1) and (1, N), or blocks of "
            f"128. Got {list(left_scale.shape)} and {list(right_scale.shape)}."
        )
    if "row" in kinds and dtype not in HALF and capability != (9, 0):
        raise ValueError(
            "Only bf16 and fp16 high precision output types are supported for row-wise scaling."
        )
    if "block" in kinds:
        if capability != (9, 0):
            raise NotImplementedError("Scaling by blocks of 128 is only supported in CUDA for SM90")
        result = unscaled(left, left_scale) @ unscaled(right.T, right_scale.t()).T
    else:
        is_fast = given.get("use_fast_accum") and capability == (9, 0)
        result = (_fast_product if is_fast else torch.mm)(left.float(), right.float())
        result = result * left_scale.reshape(-1, 1) * right_scale.reshape(1, -1)
    return (result if bias is None else result + bias).to(dtype)


def _scales(given: dict[str, Any]) -> list[Tensor]:
    """The newer op takes lists of scales, and names their recipes."""
    scales = [given["scale_a"], given["scale_b"]]
    if "recipe_a" in given:
        if not {*given["recipe_a"], *given["recipe_b"]} <= {_BY_TENSOR, _BY_ROW}:
            raise NotSimulated("scaled_mm with blocks of 128")
        scales = [each[0] for each in scales]
    return scales


def has_block_scales(given: dict[str, Any]) -> bool:
    """Whether the arguments of a scaled matmul are in an MX format or in NVFP4."""
    return any(each.element_size() == 1 for each in tensors_in([given["scale_a"]]))


def _check_block_scales(
    left: Tensor, right: Tensor, given: dict[str, Any], capability: tuple[int, int]
) -> None:
    if capability < (10, 0):
        raise RuntimeError(
            "The MX and NVFP4 formats are only supported on CUDA devices with compute capability "
            ">= 10.0"
        )
    _check_factors(left, right, (*_FORMATS, block_scales.FP4))
    if left.dtype == block_scales.FP4 and given.get("use_fast_accum"):
        raise RuntimeError("`use_fast_accum` is not supported with the `Float4_e2m1fn_x2` dtype.")
    for rows, name in (left, "scale_a"), (right.T, "scale_b"):
        scales = tensors_in([given[name]])[0]
        depth = rows.shape[1] * (2 if rows.dtype == block_scales.FP4 else 1)
        size = block_scales.block_size_of(rows, scales) or block_scales.MX_BLOCK
        wanted = block_scales.count_scales(len(rows), math.ceil(depth / size))
        if scales.numel() != wanted or scales.element_size() != 1 or not scales.is_contiguous():
            raise RuntimeError(
                f"Invalid scaling configuration: with blocks of {size}, {name} must be contiguous "
                f"and swizzled, with {wanted} elements of one byte. Got {list(scales.shape)}."
            )


def _check_factors(
    left: Tensor, right: Tensor, formats: tuple[torch.dtype, ...] = _FORMATS
) -> None:
    if left.dim() != 2 or right.dim() != 2 or left.shape[1] != right.shape[0]:
        raise RuntimeError(f"mat1 and mat2 cannot be multiplied ({left.shape} and {right.shape})")
    if left.shape[1] % 16:
        raise RuntimeError(
            "Expected trailing dimension of mat1 to be divisible by 16 but got mat1 shape: "
            "({}x{}).".format(*left.shape)
        )
    if right.shape[1] % 16:
        raise RuntimeError("mat2 shape ({}x{}) must be divisible by 16".format(*right.shape))
    if left.dtype not in formats or right.dtype not in formats:
        raise RuntimeError(f"Expected Float8 matrices, got {left.dtype} and {right.dtype}")
    if left.dtype == right.dtype == torch.float8_e5m2:
        raise ValueError("Multiplication of two Float8_e5m2 matrices is not supported")
    if left.numel() and (left.stride(1) != 1 or right.stride(0) != 1):
        raise RuntimeError(
            "Only multiplication of row-major and column-major matrices is supported by cuBLASLt"
        )


def _check_bias(bias: Tensor | None, dtype: torch.dtype) -> None:
    if bias is not None and dtype == torch.float32:
        raise RuntimeError("Bias is not supported when out_dtype is set to Float32")
    if bias is not None and bias.dtype not in ((dtype,) if dtype in HALF else HALF):
        raise RuntimeError(f"Bias cannot be {bias.dtype} to compute {dtype} output")


def _scaling(rows: Tensor, scale: Tensor) -> str | None:
    """Returns what shares one scale: "tensor", "row" or "block". None if the scale does not fit."""
    count, blocks = len(rows), math.ceil(rows.shape[1] / BLOCK)
    if scale.dtype != torch.float32:
        return None
    if scale.numel() == 1 and (count != 1 or scale.dim() < 2):
        return "tensor"
    if scale.shape == (count, 1):
        return "row"
    return "block" if scale.shape in ((count, blocks), (math.ceil(count / BLOCK), blocks)) else None


def _fast_product(left: Tensor, right: Tensor) -> Tensor:
    """With `use_fast_accum`, the sum never moves to an FP32 register, and each product is cut off
    at the sum's last place. Sums of like signs come out too small; mixed signs lose little."""
    is_split = len(left) * right.shape[1] < _FEW_RESULTS and len(right) >= _GREAT_DEPTH
    parts = _SPLITS if is_split else 1
    result = left.new_zeros(len(left), right.shape[1])
    for rows, columns in zip(left.chunk(parts, 1), right.chunk(parts), strict=True):
        total = torch.zeros_like(result)
        # The truncation is modelled one block of the depth at a time.
        for a, b in zip(rows.split(BLOCK, 1), columns.split(BLOCK), strict=True):
            added = a @ b
            halfway = torch.add(total, added, alpha=0.5)
            last_place = halfway.abs_().log2_().floor_().sub_(_ACCUMULATOR_BITS).exp2_()
            typical_product = torch.outer(a.abs().mean(1), b.abs().mean(0))
            lost = last_place.mul_(_LOSS_IN_LAST_PLACES).div_(typical_product).nan_to_num_(0)
            total += added.mul_(1 - lost.clamp_(max=1))
        result += total
    return result
