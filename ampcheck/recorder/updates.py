"""Notices each attempt to update the weights: by an optimizer, a `GradScaler` or DeepSpeed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim.optimizer import register_optimizer_step_pre_hook
from wrapt import register_post_import_hook

from ampcheck.hooks import private
from ampcheck.hooks.patching import Patches
from ampcheck.integrations import deepspeed
from ampcheck.recorder.taping import add_hooks


@dataclass(kw_only=True)
class Attempt:
    """One attempt to update, before it has changed any weight. Its tensors have not been read."""

    optimizer: Any
    scale: Tensor | float | None = None
    """The loss scale, if there is one."""
    lowest_scale: float = 0.0
    """The scale below which the scaler does not go."""
    overflows: list[Tensor | float] | None = None
    """Flags that are not zero if the update is skipped, or None if nothing can skip it."""
    norm: Tensor | float | None = None
    """The gradient norm before clipping, if the job has computed it."""
    is_norm_whole: bool = False
    """Whether that norm is known to cover every gradient."""
    are_losses_scaled: bool = False
    loss_weight: float = 1.0
    """The factor by which a library multiplies each loss that it accumulates."""


@dataclass
class Updates:
    """Calls `on_attempt` once for each attempt, and `on_loss` with each loss given to DeepSpeed."""

    on_attempt: Callable[[Attempt], None]
    on_loss: Callable[[Tensor], None]
    _pending: Callable[[], Attempt] | None = None
    """Describes the attempt that a scaler or an engine has begun, until it has been told."""
    _is_inside: bool = False
    _norms: list[Tensor] = field(default_factory=list)
    _is_installed: bool = False

    def install(self, patches: Patches) -> None:
        self._is_installed = True
        patches.callback(setattr, self, "_is_installed", False)
        add_hooks(patches, GradScaler, "step", self._enter_scaler, self._leave)
        hook = torch.compiler.disable(self._before_optimizer)
        patches.enter_context(register_optimizer_step_pre_hook(hook))
        self._keep_result(patches, *private.TOTAL_NORM)
        register_post_import_hook(partial(self._in_deepspeed, patches), deepspeed.ENGINE_MODULE)

    def begin_pass(self) -> None:
        """An exception may have ended the last attempt early."""
        self._pending, self._is_inside, self._norms = None, False, []

    def _keep_result(self, patches: Patches, owner: Any, name: str) -> None:
        """Clipping hides a spike from the optimizer, but computes the norm before it clips."""
        original = getattr(owner, name)

        def total_norm(tensors: Any, norm_type: Any = 2.0, *args: Any, **kwargs: Any) -> Any:
            norm = original(tensors, norm_type, *args, **kwargs)
            if not torch.compiler.is_compiling() and norm_type == 2:
                self._norms = [*self._norms[-7:], norm]
            return norm

        private.never_compile_frames_of(total_norm)
        patches.set(owner, name, total_norm)

    def _in_deepspeed(self, patches: Patches, module: Any) -> None:
        if self._is_installed:
            engine = module.DeepSpeedEngine
            add_hooks(patches, engine, "backward", self._before_engines_backward)
            add_hooks(patches, engine, deepspeed.UPDATE, self._enter_engine, self._leave, True)

    def _before_engines_backward(self, engine: Any, loss: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(loss, Tensor):
            self.on_loss(loss)

    def _enter_engine(self, engine: Any, *args: Any, **kwargs: Any) -> None:
        scaler = deepspeed.own_scaler(engine)
        scale = scaler.scale if scaler else None  # The update may change it.

        def attempt() -> Attempt:
            norm = deepspeed.gradient_norm(engine)
            return Attempt(
                optimizer=engine.basic_optimizer,
                scale=scale,
                lowest_scale=scaler.lowest if scaler else 0.0,
                overflows=[float(deepspeed.has_skipped(engine))]
                if scaler or deepspeed.has_skipped(engine)
                else None,
                norm=norm,
                is_norm_whole=norm is not None,
                loss_weight=1 / engine.gradient_accumulation_steps(),
            )

        self._pending, self._is_inside = attempt, True

    def _enter_scaler(self, scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        def attempt() -> Attempt:
            return Attempt(
                optimizer=optimizer,
                scale=private.current_scale(scaler),
                overflows=list(private.overflow_flags(scaler, optimizer)),
                norm=self._clipped_norm(),
                are_losses_scaled=True,
            )

        if scaler.is_enabled():
            self._pending, self._is_inside = attempt, True

    def _leave(self) -> None:
        """A skipped update never reaches the optimizer's hook, and has changed no weight."""
        self._is_inside = False
        self._tell_pending()

    def _tell_pending(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            self.on_attempt(pending())

    def _clipped_norm(self) -> Tensor | None:
        """Several clips, each of some of the weights, do not give the whole norm."""
        norms, self._norms = self._norms, []
        return norms[0] if len(norms) == 1 else None

    def _before_optimizer(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        closure = args[1] if args[1:] else kwargs.get("closure")
        if not callable(closure):
            self._before_update(optimizer)
            return None
        # Lightning runs the forward and the backward pass inside the optimizer's step.
        checked = _followed_by(closure, torch.compiler.disable(self._before_update), optimizer)
        if args[1:]:
            return (args[0], checked, *args[2:]), kwargs
        return args, {**kwargs, "closure": checked}

    def _before_update(self, optimizer: Any) -> None:
        if self._is_inside:
            self._tell_pending()
        else:
            self.on_attempt(Attempt(optimizer=optimizer, norm=self._clipped_norm()))


def _followed_by(
    closure: Callable[[], Any], check: Callable[[Any], None], optimizer: Any
) -> Callable[[], Any]:
    def checked_closure() -> Any:
        loss = closure()
        check(optimizer)
        return loss

    private.never_compile_frames_of(checked_closure)
    return checked_closure
