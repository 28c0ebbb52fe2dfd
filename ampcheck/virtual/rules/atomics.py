"""Sums that CUDA adds straight into a 16-bit result, one term at a time.

Each addition rounds, so a sum of like terms stops growing at about 256 terms in bfloat16 and 2,048
in float16. The CPU keeps most of these sums in FP32. Where its kernel stalls by itself, as in the
gradients of padding, `take` and `unfold`, no rule is needed.

Sources, in PyTorch's aten/src/ATen/native/cuda: Indexing.cu, ScatterGatherKernel.cu, Embedding.cu
and NLLLoss2d.cu.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks.ops import aten
from ampcheck.virtual.rules.table import Call, rule

_WARP = 32
_MOST_UNSORTED_TOKENS = 3072
"""With more, the gradient of an embedding is sorted by token and summed in FP32."""
_SUM, _MEAN = 2, 1
"""A loss's reduction, as aten ops number it."""


def add_in_turn(target: Tensor, indices: list[Any], terms: Tensor) -> Tensor:
    """`target[indices] += terms`, rounding after each term. None stands for a whole dimension.

    The CPU's 16-bit `index_put_` is just such a loop, and runs at the speed of compiled code.
    """
    return aten.index_put_(target, indices, terms, True)


def _slice_size(target: Tensor, indices: list[Tensor | None]) -> int:
    """How many neighbouring elements one index selects."""
    is_indexed: list[bool] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        is_indexed += [index is not None] * (index.dim() if index is not None and is_mask else 1)
    dims = [dim for dim, indexed in enumerate(is_indexed) if indexed] or [0]
    are_adjacent = dims[-1] - dims[0] == len(dims) - 1
    free = range(dims[-1] + 1 if are_adjacent else 0, target.dim())
    return math.prod(target.shape[dim] for dim in free if dim not in dims)


def _add_sorted(target: Tensor, indices: list[Any], terms: Tensor) -> Tensor:
    """CUDA's `index_put`, which sums in FP32 where a slice fits in one warp."""
    if _slice_size(target, indices) > _WARP:
        return add_in_turn(target.clone(), indices, terms)
    return aten.index_put_(target.float(), indices, terms.float(), True).to(target.dtype)


def _add_atomically(target: Tensor, indices: list[Any], terms: Tensor) -> Tensor:
    if torch.are_deterministic_algorithms_enabled():
        return _add_sorted(target, indices, terms)
    return add_in_turn(target.clone(), indices, terms)


@rule("index_put.default _index_put_impl.default _unsafe_index_put.default")
def _index_put(
    call: Call, target: Tensor, indices: Any, terms: Tensor, accumulate: bool = False, *_: Any
) -> Any:
    if not accumulate or target.dtype != terms.dtype:
        return NotImplemented
    return _add_sorted(target, indices, terms)


def _is_ordinary(target: Tensor, dim: int, index: Tensor, terms: Tensor) -> bool:
    """Whether the call is valid and has something to sum. Others are left to the CPU's kernel."""
    return (
        -target.dim() <= dim < target.dim() == terms.dim()
        and target.dtype == terms.dtype
        and target.layout == terms.layout == torch.strided
        and index.dtype in (torch.int32, torch.int64)
        and index.numel() > 1
        and int(_without_repeats(index).min()) >= 0
    )


def _without_repeats(index: Tensor) -> Tensor:
    """Undoes `expand` on an index tensor."""
    return index[tuple(slice(None) if stride else slice(1) for stride in index.stride())]


@rule("index_add.default")
def _index_add(
    call: Call, target: Tensor, dim: int, index: Tensor, terms: Tensor, *, alpha: float = 1
) -> Any:
    if not _is_ordinary(target, dim, index, terms) or index.dim() != 1:
        return NotImplemented
    dim %= target.dim()
    if terms.shape != (*target.shape[:dim], len(index), *target.shape[dim + 1 :]):
        return NotImplemented
    if alpha != 1:
        terms = terms * torch.full((2,), alpha, dtype=call.dtype)[0]
    return _add_atomically(target, [None] * dim + [index], terms)


@rule("scatter_add.default")
def _scatter_add(call: Call, target: Tensor, dim: int, index: Tensor, terms: Tensor) -> Any:
    if not _is_ordinary(target, dim, index, terms) or index.dim() != target.dim():
        return NotImplemented
    dim %= target.dim()
    terms = terms[tuple(map(slice, index.shape))]
    if terms.shape != index.shape:
        return NotImplemented
    indices: list[Any] = []
    for each, size in enumerate(index.shape):
        shape = [-1 if other == each else 1 for other in range(index.dim())]
        indices.append(_without_repeats(index) if each == dim else torch.arange(size).view(shape))
    indices[dim] = indices[dim].expand(*[-1] * dim, index.shape[dim], *[-1] * len(shape[dim + 1 :]))
    return _add_atomically(target, indices, terms)


@rule("scatter.reduce scatter.value_reduce")
def _scatter(call: Call, target: Tensor, dim: int, index: Tensor, terms: Any, reduce: str) -> Any:
    if reduce != "add":
        return NotImplemented
    if not isinstance(terms, Tensor):
        terms = target.new_full(index.shape, terms)
    return _scatter_add(call, target, dim, index, terms)


@rule("scatter_reduce.two")
def _scatter_reduce(
    call: Call,
    target: Tensor,
    dim: int,
    index: Tensor,
    terms: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Any:
    if reduce not in ("sum", "mean"):
        return NotImplemented
    start = target if include_self else target.scatter(dim, index, 0)
    total = _scatter_add(call, start, dim, index, terms)
    if reduce == "sum" or total is NotImplemented:
        return total
    # The count is such a sum too.
    start = torch.full_like(target, include_self)
    return total / _scatter_add(call, start, dim, index, torch.ones_like(terms)).clamp_(min=1)


@rule("embedding_dense_backward.default")
def _embedding_backward(
    call: Call, gradient: Tensor, tokens: Tensor, rows: int, padding: int, by_frequency: bool
) -> Any:
    """Each 32 tokens are summed in FP32, and those sums are added in 16 bits."""
    if by_frequency or not 0 < tokens.numel() <= _MOST_UNSORTED_TOKENS:
        return call.op(gradient.float(), tokens, rows, padding, by_frequency).to(call.dtype)
    width = gradient.shape[-1]
    keys = torch.arange(tokens.numel()) // _WARP * rows + tokens.flatten()
    keys, groups = keys.unique(return_inverse=True)
    sums = torch.zeros(len(keys), width, dtype=torch.float32)
    sums.index_add_(0, groups, gradient.reshape(len(groups), width).float())
    table = add_in_turn(gradient.new_zeros(rows, width), [keys % rows], sums.to(call.dtype))
    if padding >= 0:
        table[padding] = 0
    return table


@rule("nll_loss2d_forward.default")
def _nll_loss2d(
    call: Call, scores: Tensor, labels: Tensor, weight: Any, reduction: int, ignored: int
) -> Any:
    """Each image is summed in FP32. The images' sums, and their counts, are added in 16 bits."""
    if reduction not in (_SUM, _MEAN) or not labels.numel():
        return NotImplemented
    losses = call.op(scores, labels, weight, 0, ignored)[0]
    counted = labels != ignored
    weights = counted if weight is None else weight[labels * counted] * counted
    sums = torch.stack([each.sum((1, 2), dtype=torch.float32) for each in (losses, weights)], 1)
    first_row = labels.new_zeros(len(labels), dtype=torch.long)
    loss, count = add_in_turn(scores.new_zeros(1, 2), [first_row], sums.to(call.dtype))[0]
    return loss / count if reduction == _MEAN else loss.clone(), count.clone()
