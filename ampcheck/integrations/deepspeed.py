"""Reads the state of DeepSpeed's engine, without importing DeepSpeed and with no collective."""

from typing import Any, NamedTuple

from torch import Tensor

ENGINE_MODULE = "deepspeed.runtime.engine"
UPDATE = "_take_model_step"
"""The engine's method that updates the weights, or skips the update. `step` calls it only once the
gradients of all micro-batches have been added up."""


class LossScaler(NamedTuple):
    scale: float
    lowest: float
    """The scale at which another overflow makes DeepSpeed raise, or 0 for a static scale."""


def loss_scaler(engine: Any) -> LossScaler | None:
    """Returns the present state of the engine's scaler, which only float16 has."""
    if not engine.fp16_enabled():
        return None
    lowest = (engine.dynamic_loss_scale_args() or {}).get("min_scale", 1.0)
    optimizer = engine.optimizer
    # Without ZeRO, the optimizer keeps its scale in a configuration object.
    scale = getattr(optimizer, "loss_scale_config", optimizer).cur_scale
    return LossScaler(float(scale), float(lowest) if engine.dynamic_loss_scale() else 0.0)


def has_skipped(engine: Any) -> bool:
    """Whether the update that is under way has found an overflow."""
    return bool(getattr(engine.optimizer, "overflow", False))


def gradient_norm(engine: Any) -> Tensor | float | None:
    """Returns the unscaled norm over all ranks, once the update under way has computed it."""
    norm = vars(engine.optimizer).get("_global_grad_norm")
    return norm if isinstance(norm, Tensor) or norm else None
