"""Saves the weights and the optimizers' state of one run, and loads them into another."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ampcheck.hooks.ops import HALF
from ampcheck.hooks.patching import unobserved
from ampcheck.hooks.sketch import checksums
from ampcheck.run import weights
from ampcheck.virtual.placement import is_on_gpu


def frozen_checksums(model: nn.Module) -> dict[str, int]:
    with unobserved():
        tensors = weights.of(model).items()
        return checksums({n: t for n, t in tensors if _is_plain(t) and not t.requires_grad})


def save_state(
    model: nn.Module, optimizers: list[Optimizer], path: Path, unchanged: dict[str, int]
) -> None:
    """It leaves out the tensors that still have these checksums, such as a frozen base model."""
    same = {name for name, now in frozen_checksums(model).items() if unchanged.get(name) == now}
    with unobserved():
        trained = [
            (parameter.detach(), _plain_entries(optimizer.state.get(parameter, {})))
            for optimizer, parameter in _trained(optimizers)
            if _is_plain(parameter)
        ]
        changed = ((name, t) for name, t in weights.of(model).items() if name not in same)
        tensors = {name: tensor.detach() for name, tensor in changed if _is_plain(tensor)}
        torch.save((tensors, trained), path)


def load_state(model: nn.Module, optimizers: list[Optimizer], path: Path, widens: bool) -> None:
    """With `widens`, the state that an optimizer has not made yet is made in FP32."""
    with unobserved():
        tensors, trained = torch.load(path, map_location="cpu", mmap=True)
    for name, tensor in weights.of(model).items():
        _copy(tensor, tensors.get(name))
    own = [(each, parameter) for each, parameter in _trained(optimizers) if _is_plain(parameter)]
    for (optimizer, parameter), (values, entries) in zip(own, trained, strict=False):
        if not _copy(parameter, values):
            continue
        for key, (saved, was_on_gpu) in entries.items():
            state = optimizer.state[parameter]
            if not isinstance(saved, Tensor):
                state[key] = saved
            elif not _copy(state.get(key), saved):
                dtype = torch.float32 if widens and saved.dtype in HALF else saved.dtype
                state[key] = saved.to(parameter.device if was_on_gpu else "cpu", dtype, copy=True)


def _trained(optimizers: list[Optimizer]) -> list[tuple[Optimizer, Tensor]]:
    return [
        (each, p) for each in optimizers for group in each.param_groups for p in group["params"]
    ]


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided


def _plain_entries(state: dict[Any, Any]) -> dict[Any, tuple[Any, bool]]:
    """Returns each tensor and number, with whether it is on the GPU."""
    numbers = {key: (value, False) for key, value in state.items() if type(value) in (int, float)}
    tensors = {key: (t.detach(), is_on_gpu(t)) for key, t in state.items() if _is_plain(t)}
    return numbers | tensors


def _copy(target: Any, saved: Tensor | None) -> bool:
    with unobserved():
        fits = saved is not None and _is_plain(target) and target.shape == saved.shape
        if fits:
            target.copy_(saved)
    return fits
