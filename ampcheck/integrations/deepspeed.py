"""Reads and sets the state of DeepSpeed's engine, with no collective."""

from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks.imports import after_import
from ampcheck.hooks.patching import Patches

NAME = "DeepSpeed"
ENGINE_MODULE = "deepspeed.runtime.engine"
COLLECTIVES_MODULE = "deepspeed.comm.torch"
UPDATE = "_take_model_step"
"""The engine's method that updates the weights, or skips the update. `step` calls it only once the
gradients of all micro-batches have been added up."""
TAKE_OPTIMIZER = "_do_optimizer_sanity_check"
"""The engine's method that sees the torch optimizer before it is wrapped, and perhaps stepped."""
STAGING = "_needs_cpu_staging"
CHECK_CONFIG = "_do_sanity_check"
"""The engine's method that is the first to read its configuration."""


def has_skipped(engine: Any) -> bool:
    """Whether the update that is under way has found an overflow."""
    return bool(getattr(engine.optimizer, "overflow", False))


def gradient_norm(engine: Any) -> Tensor | float | None:
    """Returns the unscaled norm over all ranks, once the update under way has computed it."""
    norm = vars(engine.optimizer).get("_global_grad_norm")
    return norm if isinstance(norm, Tensor) or norm else None


def leave_out_update(engine: Any, patches: Patches) -> None:
    """Until `patches` is closed, the engine's update changes no weight and finds no overflow."""
    patches.set(engine, "gradient_clipping", lambda: 0.0)
    patches.set(engine, "zero_grad", lambda: None)
    for name in "step", "zero_grad":
        patches.set(engine.optimizer, name, lambda *args, **kwargs: None)
    patches.set(engine.optimizer, "overflow", False)


def has_a_grad_scaler(engine: Any) -> bool:
    """Whether the engine scales with torch's scaler, as it does for `torch_autocast` in float16."""
    with_zero = getattr(engine.optimizer, "torch_autocast_gradscaler", None)
    return bool(with_zero or vars(engine).get("torch_autocast_z0_gradscaler"))


def is_engine(module: object) -> bool:
    return any(kind.__module__ == ENGINE_MODULE for kind in type(module).__mro__)


def use_fp32(engine: Any) -> None:
    """Changes the configuration of an engine that is being built, so that it trains in FP32."""
    config = vars(engine)["_config"]
    vars(engine)["was_written_for_fp16"] = config.float16_config.enabled
    # Without ZeRO, only the 16-bit optimizers can skip, and they count their steps from another
    # start. So they stay, and their tensors are widened like all others.
    if config.zero_enabled:
        config.float16_config.enabled = config.bfloat16_config.enabled = False
    config.grad_accum_dtype = config.communication_data_type = None


class OwnScaler:
    """An engine's loss scaler. ZeRO's and the plain float16 optimizers' differ in a few names."""

    def __init__(self, engine: Any) -> None:
        optimizer = engine.optimizer
        self._scaler = getattr(optimizer, "loss_scale_config", None) or optimizer.loss_scaler
        self._lowest_name = "min_scale" if hasattr(self._scaler, "min_scale") else "min_loss_scale"
        self.is_dynamic: bool = engine.dynamic_loss_scale()
        self.hysteresis: int = getattr(self._scaler, "delayed_shift", 1)
        """The number of overflows after which the scale falls."""
        lowest = getattr(self._scaler, self._lowest_name, None) if self.is_dynamic else None
        self.lowest: float = lowest or 0.0
        """The scale at which another overflow makes DeepSpeed raise, or 0 for a static scale."""

    @property
    def scale(self) -> float:
        return float(self._scaler.cur_scale)

    def impose(self, scale: float) -> None:
        if scale != self.scale and scale <= self.lowest:
            self.lowest = 0.0  # The user's run would not be here, so it must not raise.
            setattr(self._scaler, self._lowest_name, 0.0)
        self._scaler.cur_scale = scale

    def grow_after(self, updates: int) -> None:
        # DeepSpeed does not count the first update.
        self._scaler.scale_window = max(updates - 1, 1)


def own_scaler(engine: Any, scales_in_fp32: bool = False) -> OwnScaler | None:
    """Returns the scaler of an engine that is written for float16. An FP32 run may get one."""
    if engine.fp16_enabled():
        return OwnScaler(engine)
    if not (
        scales_in_fp32 and vars(engine).get("was_written_for_fp16") and engine.zero_optimization()
    ):
        return None
    engine.optimizer.loss_scaler = import_module(
        "deepspeed.runtime.fp16.loss_scaler"
    ).CreateLossScaler(
        torch.float16,
        engine.loss_scale(),
        engine.dynamic_loss_scale(),
        engine.dynamic_loss_scale_args(),
    )
    return OwnScaler(engine)


def treat_gloo_as_nccl(patches: Patches) -> None:
    """Keeps DeepSpeed from copying a virtual GPU's tensors to the CPU for gloo, and back.

    It copies a collective's input back too, which undoes ZeRO-3's reduce-scatter in place.
    """

    def patch(module: ModuleType) -> None:
        patches.set(module, STAGING, lambda *args, **kwargs: False)

    after_import(patches, COLLECTIVES_MODULE, patch)
