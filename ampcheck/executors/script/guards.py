"""Sees a loss that is not finite although a script's guard keeps it from `backward`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ampcheck.instrument import events, private
from ampcheck.instrument.events import Turn
from ampcheck.instrument.patching import Patches
from ampcheck.instrument.sketch import total

_MOST_IN_A_ROW = 20
_READERS = [
    (Tensor, "item __float__ isnan isinf isfinite"),
    (torch, "isnan isinf isfinite"),
]


class Guards:
    """Such a value counts only if training does not go on, since a guard may replace it."""

    def __init__(self, on_stuck: Callable[[], None]) -> None:
        self.refused: list[float] = []
        """What the script has looked at since its last backward pass, and found not finite."""
        self._on_stuck = on_stuck

    def install(self, patches: Patches) -> None:
        for owner, names in _READERS:
            for name in names.split():
                patches.wrap(owner, name, self._read)
        events.BACKWARD.subscribe(patches, Turn.STEPS, self._backward)

    def _read(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if args and _could_be_a_loss(args[0]) and not math.isfinite(value := total(args[0])):
            self.refused.append(value)
            if len(self.refused) > _MOST_IN_A_ROW:
                self._on_stuck()
        return original(*args, **kwargs)

    def _backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.refused.clear()
        return original(*args, **kwargs)


def _could_be_a_loss(value: Any) -> bool:
    with private.no_function_modes():
        return isinstance(value, Tensor) and value.requires_grad and value.numel() == 1
