"""Tensors that cross between a real GPU and a virtual one, when one process uses both.

Objects outlive a run. A notebook's criterion has its weights on the real GPU, and is then called on
the virtual one. A table that a helper module cached on the virtual GPU is read on the real one.
"""

import gc
from typing import Any

import torch
from torch import Tensor, nn

from ampcheck.hooks import private
from ampcheck.hooks.ops import mapped
from ampcheck.hooks.patching import unobserved
from ampcheck.virtual import streams
from ampcheck.virtual.placement import CPU, Allocation, place_of
from ampcheck.virtual.state import VirtualGpu

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


def bytes_on_real_gpus() -> dict[int, int]:
    """Returns the bytes that this process holds on each real GPU. It does not start CUDA."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return {index: size for index in range(count) if (size := torch.cuda.memory_allocated(index))}


def replaced_by_copies(gpu: VirtualGpu, func: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A call's arguments, with a copy on the virtual GPU in place of each real CUDA tensor.

    A tensor keeps its copy, so the code sees its own changes and the real tensor stays as it was.
    """
    # `Module.to` assigns to each weight's `data`, and that must move the weight itself.
    kept = 1 if func == _SET_DATA else 0
    with private.no_function_modes():
        copies, kwargs = mapped(lambda tensor: _copy_of(gpu, tensor), (args[kept:], kwargs))
    generator = kwargs.get("generator")
    if type(generator) is private.Generator and generator.device.type == "cuda":
        kwargs["generator"] = gpu.copies_of_generators.setdefault(
            generator, streams.CudaGenerator().manual_seed(generator.initial_seed())
        )
    return (*args[:kept], *copies), kwargs


def _copy_of(gpu: VirtualGpu, tensor: Tensor) -> Tensor:
    if not tensor.is_cuda:
        return tensor
    if tensor not in gpu.copies_of_real:
        index = tensor.get_device()
        with unobserved():
            copy = tensor.detach().cpu().requires_grad_(tensor.requires_grad)
        gpu.resize(max(gpu.count, index + 1))
        gpu.put(copy, index)
        gpu.copies_of_real[tensor] = copy
    found: Tensor = gpu.copies_of_real[tensor]
    return found


def move_leftovers_to_real_gpus() -> None:
    """Moves the tensors that have outlived their virtual GPU to the real GPU of the same index.

    The code that holds them made them on `cuda`, and expects to find them there.
    """
    if Allocation.alive:
        gc.collect()  # Most of them belong to an earlier run's model, which is garbage.
    if not Allocation.alive:
        return
    last = torch.cuda.device_count() - 1
    # By type, since `isinstance` makes a lazy proxy load what it stands for.
    for tensor in (each for each in gc.get_objects() if type(each) in (Tensor, nn.Parameter)):
        if tensor.is_cpu and tensor.layout == torch.strided and place_of(tensor) != CPU:
            tensor.data = tensor.data.cuda(min(place_of(tensor), last))
