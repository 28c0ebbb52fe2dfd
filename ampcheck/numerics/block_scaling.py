"""Checks that a block-scaled matmul is given the scales by which its factors were divided.

An FP32 reference cannot show this, since it would be given the same wrong scales.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ampcheck.hooks import block_scales, float8
from ampcheck.hooks.ops import (
    Op,
    aten,
    by_name,
    is_pointwise,
    outputs_of,
    overloads,
    pass_on,
    storage_of,
    tensors_in,
)
from ampcheck.hooks.patching import unobserved
from ampcheck.hooks.sites import Site
from ampcheck.hooks.tags import Tag
from ampcheck.run.watch.inspection import Inspector
from ampcheck.run.watch.state import RunState

_DIVISORS = Tag[Tensor]("block_divisors")
"""For values on their way to a narrow format, what each block was divided by."""
_DIVIDING, _MULTIPLYING = overloads("div.Tensor div_.Tensor"), overloads("mul.Tensor mul_.Tensor")
_KEEPING_THE_ORDER = (aten._to_copy.default, aten.clone.default)
_SIZES = (block_scales.MX_BLOCK, block_scales.NV_BLOCK)
_ROUNDING_OF_A_SCALE = 0.125
"""Code may divide by a scale before it is rounded to e4m3, whose last place is this large."""


class WrongScales(NamedTuple):
    site: Site
    argument: str
    share: float
    """The fraction of the blocks that get another scale than their own."""


class MatchScales(Inspector):
    """The inspector that follows each block's divisor to the matmul."""

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._first: WrongScales | None = None

    def wants_update(self, tensors: list[Tensor]) -> bool:
        return False

    def inspect(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = pass_on(op, args, kwargs)
        with unobserved():
            if op in float8.PRODUCTS:
                given = by_name(op, args, kwargs)
                self._compare(args[0], given["scale_a"], "scale_a")
                self._compare(args[1].T, given["scale_b"], "scale_b")
            elif is_pointwise(op) or op in _KEEPING_THE_ORDER:
                for output in outputs_of(result):
                    _DIVISORS.set(storage_of(output), _divisors_after(op, tensors_in(args)))
        return result

    def _compare(self, rows: Tensor, scales: Any, argument: str) -> None:
        scales, divisors = tensors_in([scales])[0], _DIVISORS.get(storage_of(rows))
        size = block_scales.block_size_of(rows, scales)
        if self._first or divisors is None or size is None or scales.element_size() != 1:
            return
        values = block_scales.unpacked(rows)
        if values.numel() != size * len(divisors):
            return  # It is a part of the tensor that was scaled.
        given = block_scales.unscaled(torch.ones_like(values), scales, size).reshape(-1, size)[:, 0]
        ratios = (given / divisors)[values.reshape(-1, size).abs().amax(1) > 0]
        if size == block_scales.NV_BLOCK and len(ratios):
            ratios = ratios / ratios.median()  # The whole tensor has a scale of its own.
        if wrong := int(((ratios - 1).abs() > _ROUNDING_OF_A_SCALE).sum()):
            self._first = WrongScales(self.state.site(), argument, wrong / len(ratios))

    def result(self) -> WrongScales | None:
        return self._first


def _divisors_after(op: Op, inputs: list[Tensor]) -> Tensor | None:
    if len(inputs) == 2 and (op in _DIVIDING or op in _MULTIPLYING):
        blocks, factors = inputs
        is_blocked = blocks.dim() > 1 and blocks.shape[-1] in _SIZES
        if is_blocked and factors.shape == (*blocks.shape[:-1], 1):
            flat = factors.float().flatten()
            return flat.clone() if op in _DIVIDING else flat.reciprocal()
    known = (_DIVISORS.get(storage_of(tensor)) for tensor in inputs)
    return next((divisors for divisors in known if divisors is not None), None)
