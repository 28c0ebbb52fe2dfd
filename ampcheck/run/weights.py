"""Reading and storing a model's weights and buffers. Of a sharded one, this rank's parts."""

from pathlib import Path

import torch
from torch import Tensor, nn

from ampcheck.hooks.ops import plain_tensors
from ampcheck.hooks.patching import unobserved
from ampcheck.integrations.fsdp import as_trained, pieces_of, plain_name


def parameters(model: nn.Module) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for name, parameter in model.named_parameters():
        found |= pieces_of(parameter) or {plain_name(name): as_trained(parameter)}
    return found


def of(model: nn.Module) -> dict[str, Tensor]:
    with unobserved():
        buffers = {plain_name(name): buffer for name, buffer in model.named_buffers()}
        return {
            name: tensor
            for name, tensor in (parameters(model) | buffers).items()
            if tensor.is_floating_point() or tensor.is_complex()
        }


def local(tensor: Tensor) -> Tensor:
    """The values that this process holds: of a DTensor, its shard."""
    return plain_tensors(tensor)[0] if hasattr(tensor, "placements") else tensor


def save(tensors: dict[str, Tensor], path: Path) -> Path:
    with unobserved():
        torch.save({name: local(tensor).detach() for name, tensor in tensors.items()}, path)
    return path


def path_of_rank(path: Path, rank: int) -> Path:
    """Where a rank's shards lie, beside rank 0's snapshot."""
    return path.with_suffix(f".{rank}.pt") if rank else path


def load(tensors: dict[str, Tensor], path: Path) -> None:
    with unobserved():
        for name, saved in torch.load(path, map_location="cpu", mmap=True).items():
            if name in tensors and local(tensors[name]).shape == saved.shape:
                local(tensors[name]).copy_(saved)
