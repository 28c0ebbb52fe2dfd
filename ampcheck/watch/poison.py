"""Plants a plan's overflows in the gradients, and follows whether they are still there."""

import math
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ampcheck.instrument import private
from ampcheck.instrument.ops import in_backward
from ampcheck.instrument.patching import unobserved
from ampcheck.instrument.sketch import norm, sketch, total

if TYPE_CHECKING:
    from ampcheck.watch.watcher import Watcher


class Poison:
    def __init__(self, watcher: "Watcher") -> None:
        self.watcher = watcher
        self._reached: set[tuple[str, int]] = set()
        self._poisoned: set[str] = set()

    def hook(self) -> None:
        """In backward, so that clipping and DistributedDataParallel meet it as a real one."""
        watcher = self.watcher
        for name in {overflow.parameter for overflow in watcher.plan.overflows}:
            if name in watcher.tensors:
                register = watcher.tensors[name].register_post_accumulate_grad_hook
                watcher.patches.enter_context(register(partial(self._plant, name)))

    def plant_where_missed(self, gradients: Mapping[str, Tensor]) -> None:
        """For gradients that no hook saw: assigned by hand, or of a tensor outside the model."""
        for name in gradients:
            if (name, self.watcher.step) not in self._reached:
                self._plant(name, self.watcher.tensors[name])

    def _plant(self, name: str, parameter: Tensor) -> None:
        watcher = self.watcher
        due = [o for o in watcher.plan.overflows if (o.parameter, o.step) == (name, watcher.step)]
        latest = watcher.updates.latest.values()
        # Once its update is over, what arrives belongs to the next one.
        if not due or any(u.step == watcher.step and name in u.parameters for u in latest):
            return
        self._reached.add((name, watcher.step))
        # Past DistributedDataParallel's averaging, one rank's overflow would have reached them all.
        for overflow in due:
            if overflow.rank in (None, watcher.rank) or not in_backward():
                with unobserved():
                    gradient: Any = parameter.grad
                    values = private.sparse_values(gradient) if gradient.is_sparse else gradient
                    values[(0,) * values.dim()] = float(overflow.value)
                self._poisoned.add(name)

    def is_in(self, gradients: Mapping[str, Tensor]) -> bool:
        # `!= 0` also holds for NaN. A gradient that was zeroed has lost its poison.
        return any(norm(sketch(gradients[name])) != 0 for name in self._poisoned & gradients.keys())

    def forget(self, gradients: Mapping[str, Tensor]) -> None:
        self._poisoned -= gradients.keys()

    def forget_what_was_cleared(self) -> None:
        for name in list(self._poisoned):
            gradient = self.watcher.tensors[name].grad
            if gradient is None or math.isfinite(total(gradient)):
                self._poisoned.remove(name)
