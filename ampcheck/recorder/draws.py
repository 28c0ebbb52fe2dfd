"""Saves the random numbers of a call, and hands them out again on another device.

A GPU's generator cannot be run on a CPU, so its state alone would not bring back a dropout mask.
"""

from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks.ops import Op, OpMode, aten, mutates, op_name
from ampcheck.hooks.patching import unobserved
from ampcheck.run.watch.randomness import is_random
from ampcheck.virtual.fused import dropped

_DROPOUT = aten.native_dropout.default


def _drawn_by(op: Op, result: Any) -> Tensor | None:
    """The random part of the op's result. A mask is the same on any device: true where kept."""
    if op is _DROPOUT:
        return result[1]
    if not isinstance(result, Tensor):
        return None
    return result != 0 if op_name(op).startswith("bernoulli") else result


class SavedDraws(OpMode):
    """Collects what each random op draws."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[Tensor] = []

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if is_random(op):
            with unobserved():
                drawn = _drawn_by(op, result)
            if drawn is not None:
                self.draws.append(drawn.to("cpu", copy=True))
        return result


class GivenDraws(OpMode):
    """Gives each random op the next saved draw of its shape. Where there is none, the op draws."""

    def __init__(self, draws: list[Tensor]) -> None:
        super().__init__()
        self._unused = list(draws)

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        drawn = _drawn_by(op, result) if is_random(op) else None
        if drawn is None or (saved := self._take(drawn)) is None:
            return result
        if op is _DROPOUT:
            mask = drawn.copy_(saved)
            return dropped(args[0], mask, args[1]), mask
        return (result if mutates(op) else torch.empty_like(result)).copy_(saved)

    def _take(self, like: Tensor) -> Tensor | None:
        for index, saved in enumerate(self._unused):
            if saved.shape == like.shape and saved.is_floating_point() == like.is_floating_point():
                return self._unused.pop(index)
        return None
