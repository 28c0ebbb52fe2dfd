"""What makes an FP32 run a control: errors the size of rounding, where no fault could be."""

from collections.abc import Iterable
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor, nn

from ampcheck.instrument import private
from ampcheck.instrument.patching import unobserved


def perturb(parameters: Iterable[Tensor], size: float, seed: int) -> None:
    """Multiplies each weight by a random factor within `size` of 1."""
    generator = private.Generator().manual_seed(seed)
    with unobserved():
        for parameter in parameters:
            factors = torch.empty(parameter.shape, dtype=torch.float32, device="cpu")
            factors.uniform_(1 - size, 1 + size, generator=generator)
            parameter.mul_(factors.to(parameter.device))


def round_incoming_gradients(model: nn.Module, size: float, seed: int) -> None:
    """A weight's gradient is a sum whose terms may cancel, and their rounding does not."""
    grid = Random(seed).uniform(1, 2)  # So that each control rounds differently.

    def after_forward(module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad and output.dtype == torch.float32:
            output.register_hook(partial(_rounded, size, grid))

    for module in model.modules():
        has_weights = next(module.parameters(recurse=False), None) is not None
        if has_weights and not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_hook(after_forward)


def _rounded(size: float, grid: float, gradient: Tensor | None) -> Tensor | None:
    """To within `size` of itself and with FP32's range, by Veltkamp's splitting."""
    if gradient is None or gradient.layout != torch.strided:
        return None
    exact = gradient.detach() * grid
    stretched = exact * (size * 2.0**24 + 1)
    return gradient + (stretched - (stretched - exact) - exact) / grid
