"""Models whose weights are 16-bit, with or without FP32 master copies."""

from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler

from ampcheck.hooks import private


def use_master_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Forward and backward see 16-bit weights, and BatchNorm stays FP32, as in apex's O2.

    The parameters themselves are the master copies, so the user's optimizer, clipping and
    `zero_grad` work on them unchanged.
    """
    lender = _Lender(dtype)
    for module in model.modules():
        if not isinstance(module, private.BatchNorm):
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.is_floating_point():
                    setattr(module, name, buffer.to(dtype))
        module.register_forward_pre_hook(lender.lend, prepend=True)
        module.register_forward_hook(lender.take_back, always_call=True)


class _Lender:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._depth = 0
        self._masters: list[tuple[dict[str, Any], str, nn.Parameter]] = []

    def lend(self, outermost: nn.Module, inputs: Any) -> None:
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

    def take_back(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self._depth -= 1
        while self._depth == 0 and self._masters:
            slots, name, master = self._masters.pop()
            slots[name] = master


class StaticScaler(GradScaler):
    """Skips an update that overflowed, but never changes its scale."""

    def update(self, new_scale: Any = None) -> None:
        super().update(self.get_scale())
