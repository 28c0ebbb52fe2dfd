"""Finds the tensors that are already out of range when a script starts from a checkpoint."""

import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ampcheck.hooks import events
from ampcheck.hooks.events import HookOrder
from ampcheck.hooks.ops import dtype_name, plain_tensors
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.sites import Site, user_site
from ampcheck.run import weights

CLOSE = 0.25
"""The share of the largest value from which a little more training is enough to overflow."""


class NearOverflow(NamedTuple):
    """A loaded tensor that is not finite, or close to the end of its range."""

    name: str
    largest: float
    dtype: str
    """The format whose range is meant."""
    site: Site


class Checkpoint:
    """Notices that a script loads a state, and finds what in it is already out of range."""

    def __init__(self) -> None:
        self._loaded_at: Site | None = None
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def install(self, patches: Patches) -> None:
        events.OPTIMIZER_MADE.subscribe(patches, HookOrder.STEPS, self._note_optimizer)
        patches.wrap(torch, "load", self._note_loading)
        for owner in (nn.Module, Optimizer):
            patches.wrap(owner, "load_state_dict", self._note_loading)

    def _note_optimizer(self, original: Any, optimizer: Optimizer, *a: Any, **kw: Any) -> None:
        original(optimizer, *a, **kw)
        self._optimizers.add(optimizer)

    def _note_loading(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._loaded_at = self._loaded_at or user_site()
        return original(*args, **kwargs)

    def strained(self, model: nn.Module) -> Iterator[NearOverflow]:
        """Yields the tensors that are out of range. Call it as the first forward pass begins."""
        parameters: dict[Tensor, str] = {tensor: name for name, tensor in model.named_parameters()}
        is_bf16 = torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") == torch.bfloat16
        for name, tensor in weights.of(model).items():
            is_weight = tensor in parameters
            # A new buffer may be infinite on purpose. Weights also come from `from_pretrained`.
            if is_weight or self._loaded_at:
                is_cast = tensor.dtype == torch.float32 and not is_bf16
                dtype = torch.float16 if is_cast else tensor.dtype
                yield from self._of(name, tensor, dtype, both_signs=is_weight)
        for optimizer in self._optimizers:
            for parameter, state in optimizer.state.items():
                owner = parameters.get(parameter, "a parameter outside the model")
                for key, value in state.items():
                    if isinstance(value, Tensor) and value.dim():
                        yield from self._of(f"the optimizer's {key} of {owner}", value, value.dtype)

    def _of(
        self, name: str, tensor: Tensor, dtype: torch.dtype, both_signs: bool = True
    ) -> Iterator[NearOverflow]:
        """Checks one tensor. Without `both_signs`, large negative values are taken for a mask."""
        tensor = plain_tensors(tensor)[0]
        if not (tensor.is_floating_point() and tensor.numel() and tensor.layout == torch.strided):
            return
        with unobserved():
            low, high = map(float, torch.aminmax(tensor.float()))
        largest = max(high, -low) if both_signs else high
        if math.isnan(largest) or largest >= CLOSE * torch.finfo(dtype).max:
            yield NearOverflow(name, largest, dtype_name(dtype), self._loaded_at or Site())
