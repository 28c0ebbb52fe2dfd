"""Builds a case's model, optimizer and scaler on a device, and runs its steps."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ampcheck.cases.case import Case
from ampcheck.errors import InputError
from ampcheck.hardware.modes import BASELINE, Mode
from ampcheck.hooks import private
from ampcheck.hooks.isolation import save_random_state
from ampcheck.hooks.ops import widened
from ampcheck.hooks.sites import call_case
from ampcheck.hooks.widening import casts_as_written
from ampcheck.run.batches import map_batch
from ampcheck.run.half_weights import StaticScaler, use_master_weights
from ampcheck.run.precision import apply_tf32, dtype_of


class Trainer:
    """A case's model, optimizer and scaler, built for one mode on one device.

    Build it and run its steps inside `open_device` and `precision`:

        with open_device(profile) as device, precision(mode, device.type):
            loss = Trainer(case, mode, device).step(batch)
    """

    def __init__(
        self,
        case: Case,
        mode: Mode,
        device: torch.device,
        loss_scale: str | float = "dynamic",
        wrap: Callable[[nn.Module], nn.Module] = lambda model: model,
    ) -> None:
        """`wrap` is applied to the finished model before the optimizer is created."""
        self.case, self.mode, self.device = case, mode, device
        self.opens_autocast = mode.autocast
        self._is_reference = not mode.is_16_bit and mode != BASELINE
        self.model = wrap(self._make_model())
        self.optimizer = self._make_optimizer() if case.trains else None
        self.scaler = self._make_scaler(loss_scale)

    def step(self, batch: Any) -> Any:
        """Trains on a batch from `make_data`, and returns the loss as a tensor or a float.

        If the case does not train, this calls `infer` instead.
        """
        if not self.case.trains:
            return self.infer(batch)
        apply_tf32(self.mode)
        batch = map_batch(self._place, batch)
        if self.case.train_step is None:
            return self._textbook_step(batch)
        loss = call_case(self.case.train_step, self.model, batch, self.optimizer, self.scaler)
        return _checked(loss, "train_step", (Tensor, Real))

    def infer(self, batch: Any) -> Any:
        """Returns the case's outputs for a batch from `make_data`."""
        apply_tf32(self.mode)
        batch = map_batch(self._place, batch)
        with torch.no_grad(), self._autocast():
            return call_case(self.case.compute_outputs, self.model, batch)

    def _autocast(self) -> torch.autocast:
        dtype = dtype_of(self.mode) if self.opens_autocast else None
        return torch.autocast(self.device.type, dtype, enabled=self.opens_autocast)

    def _place(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self.device)
        if self.mode.casts_model and tensor.is_floating_point():
            return tensor.to(dtype_of(self.mode))
        return widened(tensor) if self._is_reference else tensor

    def _call_make_model(self) -> Any:
        """Builds the model. A reference gets its 16-bit casts back only if it raises without them.

        Some code insists on a dtype, as torchao does when it quantizes weights. Such a model is
        built as written, and is converted to FP32 afterwards.
        """
        if not self._is_reference:
            return call_case(self.case.make_model)
        restore_random_state = save_random_state()
        with suppress(Exception):
            return call_case(self.case.make_model)
        restore_random_state()
        with casts_as_written():
            return call_case(self.case.make_model)

    def _make_model(self) -> nn.Module:
        model = self._call_make_model()
        if not isinstance(model, nn.Module):
            raise InputError(f"make_model() returned {type(model).__name__}, not an nn.Module.")
        if self.case.trains and next(model.parameters(), None) is None:
            raise InputError(
                "make_model() returned a model with no parameters to train. To check only its "
                "outputs, define compute_outputs and no compute_loss."
            )
        places = {tensor.device for tensor in model.parameters()}
        if len(places) <= 1 or any(place.type != self.device.type for place in places):
            # A model that is already spread over several GPUs is left as it is.
            model.to(self.device)
        if self._is_reference:
            private.convert_tensors(model, widened)
        elif self.mode.master_weights:
            use_master_weights(model, dtype_of(self.mode))
        elif self.mode.casts_model:
            # If the user has already cast the model, any layer still in FP32 is meant to be.
            dtype = dtype_of(self.mode)
            if not any(parameter.dtype == dtype for parameter in model.parameters()):
                model.to(dtype)
        return model

    def _make_optimizer(self) -> Any:
        if self.case.make_optimizer is None:
            return torch.optim.AdamW(self.model.parameters())
        optimizer = call_case(self.case.make_optimizer, self.model)
        if self.case.train_step is None and not _all_of(Optimizer, optimizer):
            raise InputError(
                f"make_optimizer() returned {type(optimizer).__name__}, not an optimizer."
            )
        return optimizer

    def _make_scaler(self, loss_scale: str | float) -> Any:
        if not self.mode.scales_loss:
            return GradScaler(self.device.type, enabled=False)
        if self.case.make_scaler is not None:
            return call_case(self.case.make_scaler)
        if self.mode.master_weights and loss_scale != "dynamic":
            return StaticScaler(self.device.type, init_scale=float(loss_scale))
        return GradScaler(self.device.type)

    def _textbook_step(self, batch: Any) -> Tensor:
        optimizers = _all_of(Optimizer, self.optimizer)
        for optimizer in optimizers:
            optimizer.zero_grad()
        with self._autocast():
            loss = self._loss(batch)
        self.scaler.scale(loss).backward()
        for optimizer in optimizers:
            self.scaler.step(optimizer)
        scale = self.scaler.get_scale() if self._schedulers else 1.0
        self.scaler.update()
        if self._schedulers and self.scaler.get_scale() >= scale:
            self.step_schedulers()
        return loss

    @cached_property
    def _schedulers(self) -> list[LRScheduler]:
        found = _all_of(LRScheduler, self.optimizer)
        return [each for each in found if not isinstance(each, ReduceLROnPlateau)]

    def step_schedulers(self) -> None:
        for scheduler in self._schedulers:
            scheduler.step()

    def _loss(self, batch: Any) -> Tensor:
        loss: Tensor
        if self.case.compute_loss is not None:
            loss = call_case(self.case.compute_loss, self.model, batch)
            return _checked(loss, "compute_loss", (Tensor,))
        output = call_case(lambda: self.model(**batch)) if isinstance(batch, Mapping) else None
        found = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        if found is None:
            raise InputError(
                "The module has no compute_loss(model, batch) and no train_step, so each batch "
                "must be a dict for which model(**batch).loss is the loss. Define compute_loss."
            )
        return _checked(found, "model(**batch).loss", (Tensor,))


def _all_of(kind: type, value: Any) -> list[Any]:
    found: list[Any] = []
    map_batch(found.append, value, kind)
    return found


def _checked(loss: Any, origin: str, kinds: tuple[type, ...]) -> Any:
    if not isinstance(loss, kinds):
        raise InputError(f"{origin} must give the loss, but gave {type(loss).__name__}.")
    if isinstance(loss, Tensor) and loss.numel() != 1:
        raise InputError(
            f"{origin} must give a scalar loss, but gave shape {tuple(loss.shape)}. "
            "Reduce it, for example with .mean()."
        )
    return loss
