"""Lets torch's own Adam and SGD update FP32 weights without being watched op by op.

Their arithmetic is a third of a deep model's ops, and there is nothing in it to find: it rounds
nothing to 16 bits, draws nothing and writes only into tensors that exist.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from ampcheck.instrument import private
from ampcheck.instrument.patching import Patches, unobserved
from ampcheck.virtual.placement import place_of

_NEED_THE_DEVICE = ("fused", "capturable", "differentiable")


def install(patches: Patches) -> None:
    for name in "adam", "sgd":
        patches.wrap(import_module(f"torch.optim.{name}"), name, _update)


def _update(original: Any, *lists: Any, **options: Any) -> Any:
    """The first lists hold the weights, their gradients and their moments."""
    is_special = any(map(options.get, _NEED_THE_DEVICE))
    if is_special or not _are_plain([each for values in lists[:4] for each in values]):
        return original(*lists, **options)
    with unobserved():
        return original(*lists, **options)


def _are_plain(tensors: list[Tensor | None]) -> bool:
    """None is a momentum that is still to be made. Tensors on two devices must go on to raise."""
    places = set()
    with private.no_function_modes():
        for tensor in tensors:
            if tensor is None or type(tensor) not in (Tensor, nn.Parameter):
                return False
            if tensor.dtype != torch.float32 or tensor.layout != torch.strided:
                return False
            places.add(place_of(tensor))
    return len(places) == 1
