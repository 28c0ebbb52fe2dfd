"""Records which virtual device each tensor is on, and refuses the mixes that CUDA refuses.

A tensor's "place" is the index of its GPU, or `CPU`.
"""

import threading
from typing import Any, ClassVar

import torch
from torch import Tensor

from ampcheck.hooks import private
from ampcheck.hooks.ops import Op, mutates, overloads, storage_of
from ampcheck.hooks.tags import Tag
from ampcheck.virtual.memory import Memory

CPU = -1
"""The place of a CPU tensor, which is also what `Tensor.get_device` returns for it."""

_CPU_DEVICE = torch.device("cpu")
_CROSS_DEVICE = overloads(
    "copy_ set_ is_set_to is_same_size resize_as_ fill_.Tensor bernoulli_.Tensor "
    "_has_compatible_shallow_copy_type _pack_padded_sequence _ctc_loss _ctc_loss_backward"
)
_INDEXING = overloads("index.Tensor index_put index_put_ _index_put_impl_ _unsafe_index")
_WITHOUT_CPU_SCALARS = overloads("cat stack")


class Allocation:
    """Marks a storage as being on a virtual GPU, and counts its bytes until it is freed."""

    __slots__ = ("memory", "place", "size")
    alive: ClassVar[int] = 0
    """The number of allocations in this process, including those of virtual GPUs now closed."""

    def __init__(self, place: int, memory: Memory, size: int) -> None:
        self.place, self.memory, self.size = place, memory, size
        Allocation.alive += 1
        memory.bytes.add(size)
        memory.blocks.add(1)

    def __del__(self) -> None:
        type(self).alive -= 1
        self.memory.bytes.remove(self.size)
        self.memory.blocks.remove(1)


ALLOCATION = Tag[Allocation]("allocation")


class Context(threading.local):
    """What the current thread is doing. It places the ops whose arguments name no device."""

    current = 0
    """As `torch.cuda.current_device`."""
    call: int | None = None
    """The place of the torch function that is running. Its temporaries go there too."""
    forced = False
    """Whether that function was told its device, which then overrules its inputs' devices."""
    checked = False
    """Whether the ops of that function must have all their tensors on one device."""
    last = CPU
    """The place of the latest op. Backward formulas make their temporaries there."""
    matmul_dtype: torch.dtype | None = None
    """What autocast makes of the matmul inside the op that is running."""


def place_of(tensor: Tensor) -> int:
    """The index of the GPU that holds this tensor, whether that is virtual or real, or `CPU`."""
    storage = storage_of(tensor)
    if (allocation := ALLOCATION.get(storage)) is not None:
        return int(allocation.place)
    device = storage.device
    return CPU if device == _CPU_DEVICE or device.type != "cuda" else int(device.index)


def is_on_gpu(tensor: Tensor) -> bool:
    with private.no_function_modes():
        return tensor.is_cuda or place_of(tensor) != CPU


def device_at(place: int) -> torch.device:
    return torch.device("cpu") if place == CPU else torch.device("cuda", place)


def check_mix(op: Op, args: tuple[Any, ...], tensors: list[Tensor], place: int) -> None:
    """Raises CUDA's error if the op has a tensor that is not at `place`, and may not have one."""
    if op in _CROSS_DEVICE or op.namespace != "aten" or op.__name__.startswith("_foreach"):
        return
    if op in _INDEXING:
        place = place_of(args[0])
        if any(place_of(index) not in (CPU, place) for index in args[1] if index is not None):
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor "
                f"({device_at(place)})"
            )
        tensors = [value for value in args[2:3] if isinstance(value, Tensor)]
    for tensor in tensors:
        other = place_of(tensor)
        is_output = mutates(op) and tensor is args[0]
        is_scalar = other == CPU and tensor.dim() == 0 and op not in _WITHOUT_CPU_SCALARS
        if other != place and (is_output or not is_scalar):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{device_at(max(place, other))} and {device_at(min(place, other))}!"
            )
