"""Tells a batch's size, and makes the same batch at another."""

from typing import Any

import torch
from torch import Tensor

from ampcheck.training.batches import map_batch, tensors_of


def batch_size_of(batch: Any, loader_size: int | None = None) -> int | None:
    """None where it is unclear. A `DataLoader`'s own batch size also settles time-major data."""
    shapes = [tensor.shape for tensor in tensors_of(batch) if tensor.dim()]
    if not shapes:
        return None
    if loader_size and all(s[0] == loader_size or s.count(loader_size) == 1 for s in shapes):
        return loader_size
    leading = {shape[0] for shape in shapes}
    return leading.pop() or None if len(leading) == 1 else None


def unclear_batch_message(batch: Any) -> str:
    shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors_of(batch)[:6])
    return (
        f"batch_size is set, but the batch dimension is unclear: the batch holds "
        f"{f'tensors of shapes {shapes}' if shapes else 'no tensors'}. Put the batch first in "
        "every tensor, or drop batch_size and let make_data() give batches of the size to estimate."
    )


def resized(batch: Any, size: int, new_size: int) -> Any:
    """The batch's examples, repeated or cut to `new_size`, in the same memory format."""

    def resize(tensor: Tensor) -> Tensor:
        if not tensor.dim():
            return tensor
        rows = torch.arange(new_size, device=tensor.device) % size
        result = tensor.detach().index_select(tensor.shape.index(size), rows)
        return result.contiguous(memory_format=_format(tensor)).requires_grad_(tensor.requires_grad)

    return batch if new_size == size else map_batch(resize, batch)


def _format(tensor: Tensor) -> torch.memory_format:
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
    if last and tensor.is_contiguous(memory_format=last) and not tensor.is_contiguous():
        return last
    return torch.contiguous_format
