"""Reads, saves and loads a model's weights and buffers, or this rank's shards of them."""

from pathlib import Path

import torch
from torch import Tensor, nn

from ampcheck.hooks.ops import plain_tensors, storage_of
from ampcheck.hooks.patching import unobserved
from ampcheck.integrations.fsdp import pieces_of, plain_name
from ampcheck.integrations.trained import as_trained


def parameters(model: nn.Module) -> dict[str, Tensor]:
    """Returns the trained parameters by their original names, splitting FSDP1's flat ones."""
    found: dict[str, Tensor] = {}
    for name, parameter in model.named_parameters():
        found |= pieces_of(parameter) or {plain_name(name): as_trained(parameter)}
    return found


def of(model: nn.Module) -> dict[str, Tensor]:
    """Returns the model's floating-point and complex parameters and buffers by name."""
    with unobserved():
        buffers = {plain_name(name): buffer for name, buffer in model.named_buffers()}
        return {
            name: tensor
            for name, tensor in (parameters(model) | buffers).items()
            if tensor.is_floating_point() or tensor.is_complex()
        }


def local(tensor: Tensor) -> Tensor:
    """Returns the values that this process holds: the tensor itself, or what it only wraps.

    A DTensor wraps its local shard, and torchao wraps a weight that it quantizes in each step.
    """
    parts = plain_tensors(tensor)
    only_wraps = len(parts) == 1 and parts[0].dtype == tensor.dtype
    return parts[0] if only_wraps or hasattr(tensor, "placements") else tensor


def save(tensors: dict[str, Tensor], path: Path) -> Path:
    with unobserved():
        own = {name: local(tensor).detach() for name, tensor in tensors.items()}
        torch.save({name: tensor for name, tensor in own.items() if not _is_freed(tensor)}, path)
    return path


def _is_freed(tensor: Tensor) -> bool:
    """FSDP frees a gathered weight after its use, although an optimizer may still hold it."""
    storage = storage_of(tensor)
    return isinstance(storage, torch.UntypedStorage) and storage.nbytes() == 0


def path_of_rank(path: Path, rank: int) -> Path:
    """Returns the file for a rank's shards, next to rank 0's snapshot at `path`."""
    return path.with_suffix(f".{rank}.pt") if rank else path


def load(tensors: dict[str, Tensor], path: Path) -> None:
    """Copies a snapshot into the tensors that have the same name and shape."""
    with unobserved():
        for name, saved in torch.load(path, map_location="cpu", mmap=True).items():
            if name not in tensors or _is_freed(own := local(tensors[name])):
                continue
            if own.squeeze().shape == saved.squeeze().shape:
                own.copy_(saved.reshape(own.shape))
