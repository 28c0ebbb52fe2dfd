"""Finds float16 totals that grow with the batch, and so would overflow in a larger one."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks.ops import Op, by_name, op_name, overloads
from ampcheck.hooks.patching import unobserved
from ampcheck.run.record import Total
from ampcheck.run.watch.state import RunState

_SUMS, _DIVISIONS = overloads("sum.default sum.dim_IntList"), overloads("div.Tensor div_.Tensor")
_LOSSES = overloads("nll_loss_forward.default nll_loss2d_forward.default")
MAY_TOTAL = _SUMS | _DIVISIONS | _LOSSES
_ONE_SIGN = 0.5
"""A sum grows with its number of terms if it is this share of their magnitudes' sum."""


def note_total(state: RunState, op: Op, args: Any, kwargs: Any, output: Tensor) -> None:
    """Call it for an op of `MAY_TOTAL` whose result is float16."""
    with unobserved():
        total = _total(op, by_name(op, args, kwargs), output, state.run.batch_shape)
    site = state.site()
    if total and total > state.run.totals.get(site, Total("", 0.0)).value:
        state.run.totals[site] = Total(op_name(op), total)


def _total(op: Op, arguments: dict[str, Any], output: Tensor, batch: tuple[int, ...]) -> float:
    values = arguments["self"]
    if op in _DIVISIONS:  # A count of tokens is rounded to float16 before it divides.
        count = arguments["other"]
        is_count = isinstance(count, Tensor) and count.dtype == torch.int64 and count.numel() == 1
        return float(count) if is_count else 0.0
    if op in _LOSSES:  # The kernel adds up all the losses before it takes their mean.
        terms = {1: arguments["target"].numel(), 2: 1}.get(arguments["reduction"], 0)
        return abs(float(output)) * terms if terms else 0.0
    axes = [axis % max(values.dim(), 1) for axis in arguments.get("dim") or range(values.dim())]
    lengths = {*batch[:-1], prod(batch[:2]), *batch[:2]}
    if not (values.dim() and output.numel() and any(values.shape[a] in lengths for a in axes)):
        return 0.0
    total, magnitudes = float(output.abs().max()), float(values.float().abs().sum(axes).max())
    return total if total >= _ONE_SIGN * magnitudes else 0.0
