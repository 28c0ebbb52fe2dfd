"""The few numbers that the recorder reads from the device in a step, all in one wait."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ampcheck.hooks import private
from ampcheck.hooks.ops import wraps_tensors
from ampcheck.hooks.patching import unobserved
from ampcheck.recorder.inspection import stored_values


def squared_norms(tensors: list[Tensor]) -> list[Tensor]:
    """Returns one scalar for each device and dtype. They add up to the squared norm of all tensors.

    Every element is read, so a NaN anywhere shows. Finite values above 1e19 overflow too.
    """
    groups = defaultdict(list)
    for tensor in _readable(tensors):
        groups[tensor.device, tensor.dtype].append(tensor)
    squares = []
    for (device, dtype), group in groups.items():
        if device.type == "cpu" and dtype == torch.float32:
            # On a CPU, BLAS takes a fraction of the time of torch's own norm.
            flat = (
                each.as_strided([each.numel()], [1]) if _is_dense(each) else each.flatten()
                for each in group
            )
            squares.append(torch.stack([each.dot(each) for each in flat]).sum())
        else:
            wide = torch.promote_types(dtype, torch.float32)
            squares.append(torch.stack(private.norm_of_each(group, 2, wide)).square().sum())
    return squares


def _is_dense(tensor: Tensor) -> bool:
    channels_last = tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
    return channels_last or tensor.is_contiguous()


def are_finite(tensors: list[Tensor]) -> bool:
    """It waits for the device, so it is only for a step whose norm was not finite."""
    with unobserved():
        return all(bool(each.isfinite().all()) for each in _readable(tensors))


def _readable(tensors: list[Tensor]) -> list[Tensor]:
    values = (each for each in map(stored_values, tensors) if not wraps_tensors(type(each)))
    return [each for each in values if each.is_floating_point() and each.numel()]


def read_all(tensors: Mapping[str, Sequence[Tensor | float]]) -> dict[str, list[float]]:
    """The values of these scalars, for one wait on each device that holds any."""
    values = {name: [math.nan] * len(each) for name, each in tensors.items()}
    by_device = defaultdict(list)
    with unobserved():
        for name, each in tensors.items():
            for index, scalar in enumerate(each):
                if isinstance(scalar, Tensor):
                    tensor = stored_values(scalar).reshape(())
                    by_device[tensor.device].append((name, index, tensor))
                else:
                    values[name][index] = float(scalar)
        for entries in by_device.values():
            read = torch.stack([tensor for _, _, tensor in entries]).tolist()
            for (name, index, _), value in zip(entries, read, strict=True):
                values[name][index] = float(value)
    return values
