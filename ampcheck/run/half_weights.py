"""Runs a model on 16-bit weights with FP32 master copies, and provides a static loss scaler."""

from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler

from ampcheck.hooks import private


def use_master_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Makes the forward and backward passes use 16-bit weights, as apex's O2 does.

    BatchNorm stays in FP32. The parameters themselves are the FP32 master copies, so the user's
    optimizer, clipping and `zero_grad` work on them unchanged.
    """
    swapper = _WeightSwapper(dtype)
    for module in model.modules():
        if not isinstance(module, private.BatchNorm):
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.is_floating_point():
                    setattr(module, name, buffer.to(dtype))
        module.register_forward_pre_hook(swapper.swap_in, prepend=True)
        module.register_forward_hook(swapper.restore, always_call=True)


class _WeightSwapper:
    """Forward hooks that swap in 16-bit copies of the weights during the outermost module call."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._depth = 0
        self._masters: list[tuple[dict[str, Any], str, nn.Parameter]] = []

    def swap_in(self, outermost: nn.Module, inputs: Any) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        copies: dict[int, torch.Tensor] = {}
        for module in outermost.modules():
            if isinstance(module, private.BatchNorm):
                continue
            slots, _ = private.tensor_tables(module)
            for name, master in slots.items():
                if master is not None and master.is_floating_point():
                    if id(master) not in copies:
                        copies[id(master)] = master.to(self._dtype)
                    self._masters.append((slots, name, master))
                    slots[name] = copies[id(master)]

    def restore(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self._depth -= 1
        while self._depth == 0 and self._masters:
            slots, name, master = self._masters.pop()
            slots[name] = master


class StaticScaler(GradScaler):
    """A GradScaler that skips updates that overflowed, but never changes its scale."""

    is_static = True

    def update(self, new_scale: Any = None) -> None:
        super().update(self.get_scale())
