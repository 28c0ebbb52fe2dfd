"""Tells the stand-ins whether to refuse what their libraries refuse, and notes which were used."""

from dataclasses import dataclass, field

import torch


@dataclass
class Usage:
    is_strict: bool = True
    """False in an FP32 run, which a 16-bit kernel could not serve, on any card."""
    libraries: set[str] = field(default_factory=set)
    """The libraries whose stand-ins have computed something."""


USAGE = Usage()


def is_before_ampere() -> bool:
    return torch.cuda.get_device_capability() < (8, 0)
