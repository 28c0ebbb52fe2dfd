"""The few numbers that the recorder reads from the device in a step, all in one wait."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from ampcheck.hooks import private
from ampcheck.hooks.ops import wraps_tensors
from ampcheck.hooks.patching import unobserved
from ampcheck.recorder.inspection import stored_values

_LARGEST_READ_WHOLE = 2**16
"""In elements, and only on a CPU, where a pass over all gradients takes a few percent of a step."""


def largest_magnitude(tensors: list[Tensor]) -> list[Tensor]:
    """One scalar for each device and dtype, which is finite if the tensors are.

    A GPU reads every element, in a few kernels. A CPU reads the first column of a large matrix,
    since a backward pass that meets a NaN puts it into whole rows of a weight's gradient.
    """
    groups = defaultdict(list)
    for tensor in map(stored_values, tensors):
        if not tensor.is_floating_point() or not tensor.numel() or wraps_tensors(type(tensor)):
            continue
        if tensor.is_cpu and tensor.dim() > 1 and tensor.numel() > _LARGEST_READ_WHOLE:
            tensor = tensor[:, 0]
        groups[tensor.device, tensor.dtype].append(tensor)
    return [torch.stack(private.norm_of_each(group, math.inf)).max() for group in groups.values()]


def read_all(tensors: dict[str, list[Tensor]]) -> dict[str, list[float]]:
    """The values of these scalar tensors, for one wait on each device that holds any."""
    values = {name: [math.nan] * len(each) for name, each in tensors.items()}
    by_device = defaultdict(list)
    with unobserved():
        for name, each in tensors.items():
            for index, tensor in enumerate(map(stored_values, each)):
                by_device[tensor.device].append((name, index, tensor.reshape(())))
        for entries in by_device.values():
            read = torch.stack([tensor for _, _, tensor in entries]).tolist()
            for (name, index, _), value in zip(entries, read, strict=True):
                values[name][index] = float(value)
    return values
