"""The time that a step has taken on a real device."""

from collections.abc import Hashable
from time import perf_counter
from typing import Any

import torch

from ampcheck.cost.shapes import described
from ampcheck.instrument.ops import Op
from ampcheck.instrument.patching import Patches
from ampcheck.virtual.arithmetic import Kernel, replace_emulated_products
from ampcheck.virtual.rules.products import summed_in_fp32

WORTH_SPARING = 0.01
"""Seconds. In a shorter product, what only its first call costs would count for too much."""
WORTH_REPLACING = 0.001
"""The seconds of the mean product, below which the way through Python would distort the time."""


class Clock:
    """Tells the time once the device has finished its work."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds: dict[Hashable, float] = {}
        self._products, self._product_seconds = 0, 0.0
        self._spared = 0.0

    def now_ms(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return (perf_counter() + self._spared) * 1e3

    def spare_emulated_products(self, patches: Patches) -> None:
        """A CPU that emulates bf16 takes twenty times as long over a step, and layers repeat.

        So each distinct product is timed once. When it comes again, it is computed the fast way,
        and the clock is put forward as if it had not been. Call it before each step,
        the warm-up included, which shows whether that pays.
        """
        pays = self._product_seconds >= WORTH_REPLACING * self._products
        if pays and self._device.type == "cpu":
            replace_emulated_products(patches, self._product)

    def _product(self, op: Op, kernel: Kernel, args: Any, kwargs: Any) -> Any:
        entered = perf_counter()
        key = op, described(args)
        if (seconds := self._seconds.get(key, 0.0)) >= WORTH_SPARING:
            result = summed_in_fp32(op, kernel, args, kwargs)
        else:
            began = perf_counter()
            result = kernel(*args, **kwargs)
            seconds = self._seconds[key] = perf_counter() - began
        self._products += 1
        self._product_seconds += seconds
        self._spared += seconds - (perf_counter() - entered)
        return result
