"""Tells which ops make a discrete choice from floating-point values, such as an argmax."""

from typing import Any

import torch
from torch import Tensor

from ampcheck.hardware.modes import FLOAT16
from ampcheck.hooks.ops import Op, aten, by_name, op_name, overloads

RANKINGS = overloads(
    "sort.default sort.stable topk.default argmax.default argmin.default max.dim min.dim"
)
COMPARISONS = overloads(
    " ".join(f"{name}.Scalar {name}.Tensor" for name in ("gt", "ge", "lt", "le", "eq", "ne"))
)
SAMPLING = aten.multinomial.default
_CAST = aten._to_copy.default
_ROUNDINGS = overloads(
    " ".join(f"{name}.default {name}_.default" for name in ("floor", "ceil", "round", "trunc"))
)
MAY_CHOOSE = RANKINGS | COMPARISONS | _ROUNDINGS | {SAMPLING, _CAST}


def is_choice(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call ranks, compares, samples from or rounds floating-point values."""
    if op not in MAY_CHOOSE:
        return False
    if op is _CAST:
        dtype = kwargs.get("dtype")
        if dtype is None or dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
            return False
    return has_plain_values(args[0]) and args[0].is_floating_point()


def has_plain_values(tensor: Tensor) -> bool:
    """Whether the tensor is dense and holds at least one real number, which can be read."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    is_real = not (tensor.is_complex() or tensor.is_quantized)
    is_float8 = tensor.is_floating_point() and tensor.itemsize == 1
    return is_dense and is_real and not is_float8 and tensor.numel() > 0


def ranked_scores(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, int]:
    """Returns the scores that a ranking was given, and the dimension along which it ranks them."""
    default = None if op_name(op).startswith("arg") else -1
    dim = by_name(op, args, kwargs).get("dim", default)
    scores = args[0]
    return (scores.flatten(), 0) if dim is None or not scores.dim() else (scores, dim)


def centred(scores: Tensor, dim: int) -> Tensor:
    """Returns the scores in FP32 minus their mean along `dim`, with zeros where they are masked.

    A common offset does not affect a ranking.
    """
    scores = scores.float()
    is_ranked = scores.abs() < FLOAT16.largest / 2
    mean = scores.where(is_ranked, torch.nan).nanmean(dim, keepdim=True)
    return (scores - mean).where(is_ranked, 0)
