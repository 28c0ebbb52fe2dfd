"""Reading, perturbing and storing a model's weights and buffers."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor, nn

from ampcheck.virtual.patching import unobserved


def of(model: nn.Module) -> dict[str, Tensor]:
    with unobserved():
        return {
            name: tensor
            for name, tensor in chain(model.named_parameters(), model.named_buffers())
            if tensor.is_floating_point() or tensor.is_complex()
        }


def perturb(parameters: Iterable[Tensor], size: float, seed: int) -> None:
    """Multiplies each weight by a random factor within `size` of 1."""
    generator = torch._C.Generator().manual_seed(seed)
    with unobserved():
        for parameter in parameters:
            factors = torch.empty(parameter.shape, dtype=torch.float32, device="cpu")
            factors.uniform_(1 - size, 1 + size, generator=generator)
            parameter.mul_(factors.to(parameter.device))


def save(tensors: dict[str, Tensor], path: Path) -> Path:
    with unobserved():
        torch.save({name: tensor.detach() for name, tensor in tensors.items()}, path)
    return path


def load(tensors: dict[str, Tensor], path: Path) -> None:
    with unobserved():
        for name, saved in torch.load(path, map_location="cpu", mmap=True).items():
            if name in tensors and tensors[name].shape == saved.shape:
                tensors[name].copy_(saved)
