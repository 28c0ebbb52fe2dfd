"""Tells the stand-ins whether to refuse what their libraries refuse, and notes which were used."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ampcheck.hooks import private
from ampcheck.virtual.placement import CPU, place_of


@dataclass
class Usage:
    is_strict: bool = True
    """False in an FP32 run, which a 16-bit kernel could not serve, on any card."""
    libraries: set[str] = field(default_factory=set)
    """The libraries whose stand-ins have computed something."""


USAGE = Usage()


def is_on_a_gpu(tensor: Tensor) -> bool:
    with private.no_function_modes():
        return tensor.is_cuda or place_of(tensor) != CPU


def is_before_ampere() -> bool:
    return torch.cuda.get_device_capability() < (8, 0)
