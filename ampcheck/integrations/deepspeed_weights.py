"""Reads and writes whole weights and gradients in DeepSpeed's engine, at any ZeRO stage.

Under ZeRO these functions are collectives, so every rank must call them in the same order.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor


def _utilities() -> Any:
    return import_module("deepspeed.utils")


def is_partitioned(parameter: Tensor) -> bool:
    """Whether ZeRO-3 has left this rank only a part of the parameter."""
    return hasattr(parameter, "ds_id")


def _is_in_zero(parameter: Tensor) -> bool:
    return not vars(parameter).keys().isdisjoint(["_z3_optimizer", "_hp_mapping"])


def _gathered(parameter: Tensor, writes: bool) -> Any:
    gathering = import_module("deepspeed").zero.GatheredParameters
    return gathering(
        parameter, modifier_rank=0 if writes else None, enabled=is_partitioned(parameter)
    )


class WholeWeights:
    """The engine's weights as FP32 tensors of their own shapes, wherever it keeps them."""

    def __init__(self, engine: Any) -> None:
        optimizer = engine.optimizer
        self._masters: dict[Tensor, Tensor] = {}
        """Without ZeRO, the master weight of each 16-bit parameter."""
        if engine.zero_optimization():
            return
        for index, parameters in enumerate(getattr(optimizer, "fp16_groups", ())):
            if flat := getattr(optimizer, "fp32_groups_flat", None):
                masters = flat[index].data.split([each.numel() for each in parameters])
            else:
                masters = optimizer.fp32_groups[index]
            pairs = zip(parameters, masters, strict=True)
            self._masters |= {each: master.data.view_as(each) for each, master in pairs}

    def read(self, parameter: Tensor) -> Tensor:
        if parameter.requires_grad and _is_in_zero(parameter):
            master: Tensor = _utilities().safe_get_full_fp32_param(parameter)
            return master.detach()
        with _gathered(parameter, writes=False):
            return self._masters.get(parameter, parameter).data.to(torch.float32, copy=True)

    def write(self, parameter: Tensor, values: Tensor) -> None:
        with _gathered(parameter, writes=True):
            parameter.data.copy_(values)
        if parameter in self._masters:
            self._masters[parameter].copy_(values)
        elif parameter.requires_grad and _is_in_zero(parameter):
            _utilities().safe_set_full_fp32_param(parameter, values)

    def gradient(self, parameter: Tensor) -> Tensor | None:
        """Returns the mean over the ranks, still scaled. Call it just before the update."""
        found: Tensor | None = _utilities().safe_get_full_grad(parameter)
        return None if found is None else found.detach().to(torch.float32, copy=True)
