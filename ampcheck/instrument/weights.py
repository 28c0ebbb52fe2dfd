"""Reading and storing a model's weights and buffers."""

from itertools import chain
from pathlib import Path

import torch
from torch import Tensor, nn

from ampcheck.instrument.patching import unobserved


def of(model: nn.Module) -> dict[str, Tensor]:
    with unobserved():
        return {
            name: tensor
            for name, tensor in chain(model.named_parameters(), model.named_buffers())
            if tensor.is_floating_point() or tensor.is_complex()
        }


def save(tensors: dict[str, Tensor], path: Path) -> Path:
    with unobserved():
        torch.save({name: tensor.detach() for name, tensor in tensors.items()}, path)
    return path


def load(tensors: dict[str, Tensor], path: Path) -> None:
    with unobserved():
        for name, saved in torch.load(path, map_location="cpu", mmap=True).items():
            if name in tensors and tensors[name].shape == saved.shape:
                tensors[name].copy_(saved)
