"""Lets torch's own Adam and SGD update FP32 weights without being watched op by op.

Their arithmetic is a third of a deep model's ops, and there is nothing in it to find: it rounds
nothing to 16 bits, draws nothing and writes only into tensors that exist.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from ampcheck.hooks import events, fast_paths, private
from ampcheck.hooks.events import Turn
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.virtual.gpu import active_gpu
from ampcheck.virtual.placement import place_of

_NEED_THE_DEVICE = ("fused", "capturable", "differentiable")


def install(patches: Patches, is_inspected: Callable[[list[Tensor]], bool]) -> None:
    """An update runs op by op after all if `is_inspected` says so of its tensors."""
    if not fast_paths.are_on():
        return

    def update(original: Any, *lists: Any, **options: Any) -> Any:
        """The first lists hold the weights, their gradients and their moments."""
        tensors = [each for values in lists[:4] for each in values]
        if not _are_plain(tensors, [options]) or is_inspected(tensors):
            return original(*lists, **options)
        with unobserved():
            return original(*lists, **options)

    patches.wrap(import_module("torch.optim.adam"), "adam", update)
    patches.wrap(import_module("torch.optim.sgd"), "sgd", update)
    if active_gpu():
        patches.wrap(*private.GATHER_FOR_ADAM, _gather)
        events.SCALER_UNSCALES.subscribe(patches, Turn.DEVICE, _unscale)


def _gather(original: Any, optimizer: Any, group: dict[str, Any], *lists: Any) -> Any:
    with _without_questions([group]):
        return original(optimizer, group, *lists)


def _unscale(original: Any, scaler: GradScaler, optimizer: Any, *args: Any) -> Any:
    with _without_questions(optimizer.param_groups if type(scaler) is GradScaler else []):
        return original(scaler, optimizer, *args)


def _without_questions(groups: list[dict[str, Any]]) -> AbstractContextManager[Any]:
    """torch asks each weight and gradient for its device and much else, to sort them into lists.

    Where all would land in one list, the virtual GPU need not be asked.
    """
    with private.no_function_modes():
        weights = [each for group in groups for each in group["params"] if each.grad is not None]
        is_plain = _are_plain([*weights, *(weight.grad for weight in weights)], groups)
    return private.no_function_modes() if is_plain else nullcontext()


def _are_plain(tensors: list[Any], options: list[dict[str, Any]]) -> bool:
    """None is a momentum that is still to be made. Tensors on two devices must go on to raise."""
    if any(each.get(name) for each in options for name in _NEED_THE_DEVICE):
        return False
    places = set()
    with private.no_function_modes():
        for tensor in tensors:
            if tensor is None or type(tensor) not in (Tensor, nn.Parameter):
                return False
            if tensor.dtype != torch.float32 or tensor.layout != torch.strided:
                return False
            places.add(place_of(tensor))
    return len(places) == 1
