"""A fast path that lets torch's own Adam and SGD update FP32 weights without being watched.

Their arithmetic is a third of a deep model's ops, and it cannot hide a fault: it rounds nothing to
16 bits, draws no random numbers and writes only to existing tensors.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from ampcheck.hooks import events, fast_paths, private
from ampcheck.hooks.events import HookOrder
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.virtual.gpu import active_gpu
from ampcheck.virtual.placement import place_of

_NEED_THE_DEVICE = ("fused", "capturable", "differentiable")


def install(patches: Patches, is_inspected: Callable[[list[Tensor]], bool]) -> None:
    """Installs the fast path. An update is still watched if `is_inspected(tensors)` is true."""
    if not fast_paths.are_on():
        return

    def update(original: Any, *lists: Any, **options: Any) -> Any:
        """Wraps the functional optimizer, whose first lists are weights, gradients and moments."""
        tensors = [each for values in lists[:4] for each in values]
        if not _are_plain(tensors, [options]) or is_inspected(tensors):
            return original(*lists, **options)
        with unobserved():
            return original(*lists, **options)

    patches.wrap(import_module("torch.optim.adam"), "adam", update)
    patches.wrap(import_module("torch.optim.sgd"), "sgd", update)
    if active_gpu():
        patches.wrap(*private.GATHER_FOR_ADAM, _gather)
        events.SCALER_UNSCALES.subscribe(patches, HookOrder.DEVICE, _unscale)


def _gather(original: Any, optimizer: Any, group: dict[str, Any], *lists: Any) -> Any:
    with _without_device_queries([group]):
        return original(optimizer, group, *lists)


def _unscale(original: Any, scaler: GradScaler, optimizer: Any, *args: Any) -> Any:
    with _without_device_queries(optimizer.param_groups if type(scaler) is GradScaler else []):
        return original(scaler, optimizer, *args)


def _without_device_queries(groups: list[dict[str, Any]]) -> AbstractContextManager[Any]:
    """Bypasses the virtual GPU while torch groups the weights and gradients by device and dtype.

    torch queries many attributes of each tensor for that. If they would all land in one group, the
    virtual GPU's answers make no difference.
    """
    with private.no_function_modes():
        weights = [each for group in groups for each in group["params"] if each.grad is not None]
        is_plain = _are_plain([*weights, *(weight.grad for weight in weights)], groups)
    return private.no_function_modes() if is_plain else nullcontext()


def _are_plain(tensors: list[Any], options: list[dict[str, Any]]) -> bool:
    """Whether all tensors are dense FP32 on one device, and no option needs the device.

    A None is a momentum buffer that does not exist yet. Tensors on two devices must take the slow
    path, so that it raises the error that CUDA would.
    """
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
