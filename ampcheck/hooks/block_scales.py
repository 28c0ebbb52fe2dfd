"""The block-scaled formats MXFP8, MXFP4 and NVFP4, computed in FP32 on any device.

A block is 32 or 16 neighbours along the axis that a product sums over, and has one scale.
"""

from math import ceil

import torch
from torch import Tensor
from torch.nn import functional as F

MX_BLOCK, NV_BLOCK = 32, 16
FP4 = torch.float4_e2m1fn_x2
_E4M3 = torch.finfo(torch.float8_e4m3fn)
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
LARGEST_FP4 = _FP4_VALUES[-1]


def as_mxfp8(values: Tensor) -> Tensor:
    """Rounds along the last axis. Each scale is rounded up to a power of two, as cuBLAS has it."""
    blocks = _blocks(values, MX_BLOCK)
    exponents = (blocks.abs().amax(-1, keepdim=True) / _E4M3.max).log2().ceil()
    scales = exponents.clamp(-126, 127).exp2()
    return _joined(_as_e4m3(blocks / scales) * scales, values)


def as_nvfp4(values: Tensor) -> Tensor:
    """Rounds to nearest along the last axis, with a dynamic scale for the whole tensor."""
    blocks = _blocks(values, NV_BLOCK)
    largest = blocks.abs().amax(-1, keepdim=True)
    whole = (largest.max() / (_E4M3.max * LARGEST_FP4)).clamp(min=torch.finfo().tiny)
    scales = _as_e4m3((largest / LARGEST_FP4 / whole).clamp(min=_E4M3.tiny)) * whole
    return _joined(_as_fp4(blocks / scales) * scales, values)


def _blocks(values: Tensor, size: int) -> Tensor:
    return F.pad(values.float(), (0, -values.shape[-1] % size)).unflatten(-1, (-1, size))


def _joined(blocks: Tensor, like: Tensor) -> Tensor:
    return blocks.flatten(-2)[..., : like.shape[-1]]


def _as_e4m3(values: Tensor) -> Tensor:
    return values.clamp(_E4M3.min, _E4M3.max).to(torch.float8_e4m3fn).float()


def _as_fp4(values: Tensor) -> Tensor:
    values = values.clamp(-LARGEST_FP4, LARGEST_FP4)
    gaps = values.abs().clamp(min=1).log2().floor().exp2() / 2
    return (values / gaps).round() * gaps


def unpacked(rows: Tensor) -> Tensor:
    """Returns a matrix's values in FP32. FP4 holds two in each byte, the first in the low half."""
    if rows.dtype != FP4:
        return rows.float()
    codes = rows.view(torch.uint8).long()
    table = torch.tensor([*_FP4_VALUES, *(-value for value in _FP4_VALUES)], device=rows.device)
    return table[torch.stack([codes % 16, codes // 16], -1).flatten(-2)]


def count_scales(rows: int, blocks: int) -> int:
    """Returns the number of scales in cuBLAS's layout, which has tiles of 128 rows by 4 blocks."""
    return ceil(rows / 128) * 128 * ceil(blocks / 4) * 4


def block_size_of(rows: Tensor, scales: Tensor) -> int | None:
    """Returns the size of a factor's blocks, or None if its scales are not those of these formats.

    An FP32 run has widened the scales, so there the factor's dtype must tell.
    """
    if scales.dtype == torch.float8_e8m0fnu:
        return MX_BLOCK
    return NV_BLOCK if rows.dtype == FP4 or scales.dtype == torch.float8_e4m3fn else None


def unscaled(rows: Tensor, scales: Tensor, size: int) -> Tensor:
    """Returns `rows` times their blocks' scales, which are in cuBLAS's swizzled layout."""
    values = unpacked(rows)
    count, blocks = len(values), ceil(values.shape[1] / size)
    # Within a tile, rows 0, 32, 64 and 96 lie side by side, then rows 1, 33, 65 and 97, and so on.
    tiles = scales.float().reshape(ceil(count / 128), ceil(blocks / 4), 32, 4, 4)
    plain = tiles.permute(0, 3, 2, 1, 4).flatten(0, 2).flatten(1)[:count, :blocks]
    return values * plain.repeat_interleave(size, 1)[:, : values.shape[1]]
