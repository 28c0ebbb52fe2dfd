"""Cumulative sums and products, whose running total CUDA keeps in 16 bits. The CPU's is FP32.

How much is lost depends on the order of the work, and so on the dimension. The three orders are
those of `scan_dim` in PyTorch's aten/src/ATen/native/cuda/ScanUtils.cuh.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ampcheck.hooks.ops import HALF, current_node, op_name
from ampcheck.virtual.rules.table import Call, rule

Combine = Callable[..., Tensor]
_COMBINE: dict[str, Combine] = {
    "cumsum": torch.add,
    "cumprod": torch.mul,
    "_logcumsumexp": torch.logaddexp,
    "logcumsumexp": torch.logaddexp,
}
# CUB's default tuning for 2-byte values: 128 threads of 30 values make a tile, and a tile looks
# back over 32 others at once.
_VALUES_A_THREAD, _THREADS_A_ROUND = 30, 128 * 32


@rule("cumsum.default cumprod.default logcumsumexp.default _logcumsumexp.default", dtypes=None)
def _scan(call: Call, values: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    if (dtype or values.dtype) not in HALF or not -values.dim() <= dim < values.dim():
        return NotImplemented
    if not values.numel() or _stands_in_for_a_division():
        return NotImplemented
    combine = _COMBINE[op_name(call.op)]
    values = values.to(dtype or values.dtype)
    length = values.shape[dim]
    if values.numel() == length:
        return _scan_flat(values.flatten(), combine).view(values.shape)
    if dim % values.dim() < values.dim() - 1:
        return _scan_in_turn(values, dim, combine)
    rows = values.reshape(-1, length)
    return _scan_in_blocks(rows, _block_size(*rows.shape), combine).view(values.shape)


def _stands_in_for_a_division() -> bool:
    """Under a dispatch mode, the gradient of `prod` uses scans where a GPU would divide."""
    node = current_node()
    return node is not None and node.name().startswith("ProdBackward")


def _scan_in_turn(values: Tensor, dim: int, combine: Combine) -> Tensor:
    """Along an outer dimension one thread walks the whole length, so long sums stall."""
    totals = values.clone(memory_format=torch.contiguous_format)
    slices = totals.unbind(dim)
    for before, current in pairwise(slices):
        combine(before, current, out=current)
    return totals


def _block_size(rows: int, length: int) -> int:
    """Two values for each of the 16 to 512 threads that share a row."""
    exponent = 9 + (length - 1).bit_length() - (rows - 1).bit_length()
    return 2 << (9 if exponent < 0 else min(max(exponent // 2, 4), 9))  # It is unsigned in CUDA.


def _scan_in_blocks(rows: Tensor, size: int, combine: Combine) -> Tensor:
    """Along the last dimension: a tree within each block, and a carry from block to block."""
    length = rows.shape[1]
    size = min(size, 1 << (length - 1).bit_length())
    # With the rows innermost, every step below works on long runs of memory.
    totals = F.pad(rows.T, (0, 0, 0, -length % size)).contiguous()
    carry = None
    for block in totals.split(size):
        if carry is not None:
            combine(block[0], carry, out=block[0])
        for level in range(int(math.log2(size))):
            left, right = block.view(-1, 2, 1 << level, len(rows)).unbind(1)
            combine(right, left[:, -1:], out=right)
        carry = block[-1]
    return totals[:length].T.contiguous()


def _scan_flat(values: Tensor, combine: Combine) -> Tensor:
    """A single row goes to CUB: each thread walks its own values, from the total before them."""
    padded = F.pad(values, (0, -len(values) % _VALUES_A_THREAD))
    threads = padded.view(-1, _VALUES_A_THREAD).T.clone(memory_format=torch.contiguous_format)
    own_totals = _scan_in_turn(threads, 0, combine)[-1:]
    before = _scan_in_blocks(own_totals, _THREADS_A_ROUND, combine)[0, :-1]
    combine(before, threads[0, 1:], out=threads[0, 1:])
    return _scan_in_turn(threads, 0, combine).T.flatten()[: len(values)].clone()
