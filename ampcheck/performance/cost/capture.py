"""Sets up a `Recorder` on the current device, with either real or hollow tensors."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ampcheck.hardware.attention import Attention
from ampcheck.hooks import private
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import Site
from ampcheck.performance.cost.fused import fused_kernels
from ampcheck.performance.cost.hollow import HollowTensors
from ampcheck.performance.cost.recorder import Recorder
from ampcheck.performance.cost.shapes import Layout
from ampcheck.virtual.compiled import compiled_region
from ampcheck.virtual.fused import run_composite
from ampcheck.virtual.gpu import active_gpu
from ampcheck.virtual.placement import CPU, place_of


@dataclass(frozen=True)
class Capture:
    """A recording in progress."""

    recorder: Recorder
    attention: dict[Attention, bool]
    """Maps each kind of attention call that ran to whether it was fused."""


@contextmanager
def capture(
    device: torch.device,
    locate: Callable[[], Site] = Site,
    hollow: HollowTensors | None = None,
) -> Iterator[Capture]:
    """Records the ops that run on `device`, which is the CPU or the active virtual GPU.

    `locate` returns the site of the running op. With `hollow`, large ops are not computed.
    """
    gpu = active_gpu() if device.type == "cuda" else None
    recorder = Recorder(locate=locate)
    if gpu:
        recorder = Recorder(lambda t: place_of(t) != CPU, locate, partial(run_composite, gpu))
    with Patches() as patches:
        attention = {}
        if hollow:
            patches.enter_context(_beneath_other_modes(hollow))
            _watch_reads(hollow, patches)
        if gpu:
            patches.set(gpu, "rounds", hollow is None)
            patches.wrap(torch.compiler, "is_compiling", _is_compiling)
            attention = patches.enter_context(fused_kernels(gpu, recorder, hollow is not None))
        patches.enter_context(register_optimizer_step_pre_hook(recorder.before_update))
        patches.enter_context(register_optimizer_step_post_hook(recorder.after_update))
        patches.wrap(torch.UntypedStorage, "resize_", recorder.resize)
        patches.enter_context(recorder)
        yield Capture(recorder, attention)


def _is_compiling(original: Callable[[], bool]) -> bool:
    """Makes `torch.compiler.is_compiling` true inside regions that would be compiled.

    Libraries run different ops when compiled: transformers, for example, then always builds an
    attention mask. torch's own code still gets the real answer, because it asks in order to call
    into the compiler, which is not running.
    """
    caller = sys._getframe(2).f_globals.get("__name__", "")
    return original() or (compiled_region() is not None and caller.partition(".")[0] != "torch")


def state_of(model: nn.Module) -> list[Tensor]:
    """Returns the model's parameters and buffers."""
    return [*model.parameters(), *model.buffers()]


def hollow_out_meta(model: nn.Module, hollow: HollowTensors) -> nn.Module:
    """Replaces a model's meta tensors with hollow ones, and keeps tied weights tied."""
    made: dict[int, tuple[Tensor, Tensor]] = {}
    for module in model.modules():
        tables: list[dict[str, Any]] = [*private.tensor_tables(module), vars(module)]
        for table in tables:
            for name, old in list(table.items()):
                if isinstance(old, Tensor) and old.is_meta:
                    new = hollow.empty(Layout.of(old))
                    if isinstance(old, nn.Parameter):
                        new = nn.Parameter(new, old.requires_grad)
                    table[name] = made.setdefault(id(old), (old, new))[1]
    return model


@contextmanager
def _beneath_other_modes(mode: HollowTensors) -> Iterator[None]:
    """Enters `mode` below the active modes, since the virtual GPU must still track each op's
    device.
    """
    with private.dispatch_modes_set_aside() as others, mode:
        for other in reversed(others):
            private.push_dispatch_mode(other)
        try:
            yield
        finally:
            for _ in others:
                private.pop_dispatch_mode()


def _watch_reads(hollow: HollowTensors, patches: Patches) -> None:
    """Intercepts `tolist` and `numpy`, which read a tensor's values without dispatching an op."""

    def around(original: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if hollow.is_unknown(tensor):
            hollow.read(tensor)
        return original(tensor, *args, **kwargs)

    for name in ("tolist", "numpy"):
        patches.wrap(Tensor, name, around)
