"""Finds the examples of a batch that have the largest loss."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ampcheck.hooks.patching import unobserved
from ampcheck.recorder.tape import Pass
from ampcheck.text import listed, number

_MOST_NAMED = 5


class ExampleLosses(TorchFunctionMode):
    """Watches one pass for the loss functions and means that reduce a batch to one number.

    The examples are taken to lie along the first axis of the pass's first tensor.
    """

    def __init__(self, passes: list[Pass]) -> None:
        super().__init__()
        shapes = [each.shape for each in passes[0].batch().values() if each.dim()]
        self._size = shapes[0][0] if shapes and len(passes) == 1 else 0
        self._losses: Tensor | None = None
        self._largest = -torch.inf

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and not result.dim() and result.requires_grad and self._size:
            if "reduction" in kwargs:
                with torch.no_grad(), suppress(RuntimeError, ValueError):
                    self._note(result, func(*args, **kwargs | {"reduction": "none"}))
            elif getattr(func, "__name__", "") in ("mean", "sum") and args:
                self._note(result, args[0])
        return result

    def _note(self, total: Tensor, terms: Tensor) -> None:
        """Of several terms of a loss, the largest is the one that has spiked."""
        with unobserved():
            has_examples = terms.dim() and len(terms) % self._size == 0 and terms.numel()
            if has_examples and float(total) > self._largest:
                self._largest = float(total)
                self._losses = terms.float().reshape(self._size, -1).mean(1)

    def describe(self) -> str:
        """Returns a sentence, which is empty if no loss could be told apart by example."""
        if self._losses is None or self._size < 2:
            return ""
        with unobserved():
            above_the_mean = int((self._losses > self._losses.mean()).sum())
            values, rows = self._losses.topk(min(_MOST_NAMED, max(1, above_the_mean)))
            typical = float(self._losses.median())
        named = [
            f"row {row} ({number(v)})"
            for row, v in zip(rows.tolist(), values.tolist(), strict=True)
        ]
        return (
            f"Of the {self._size} examples in batch.pt, whose median loss is {number(typical)}, "
            f"the largest loss is in {listed(named, _MOST_NAMED)}."
        )
