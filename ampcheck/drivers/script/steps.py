"""Finds where a script's steps begin and end.

A step is everything up to a round of updates. It ends only when the next one's work starts, so
that the scaler's update and the schedulers still belong to it.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ampcheck.drivers.script.model import Modules, as_one_model, unwrapped
from ampcheck.errors import CannotCheck, InputError
from ampcheck.hooks import events, private
from ampcheck.hooks.events import HookOrder
from ampcheck.hooks.ops import in_backward
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.sites import Site
from ampcheck.integrations.deepspeed import is_engine
from ampcheck.integrations.fsdp import is_sharded
from ampcheck.integrations.trained import IS_MANAGED, parameters_of

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


class Steps:
    """Watches forward passes, backward passes and updates, and calls back at each boundary."""

    def __init__(self, modules: Modules | None = None, may_begin_late: bool = False) -> None:
        """With `may_begin_late`, a model that is not found sooner is found at its first update."""
        self._may_begin_late = may_begin_late
        self.on_begin: Callable[[nn.Module, Inputs], Inputs] = lambda model, inputs: inputs
        """Called before the first training pass, whose inputs it may change."""
        self.on_start: Callable[[], None] = lambda: None
        """Called before each step's first training pass."""
        self.on_inputs: Callable[[Inputs], None] = lambda inputs: None
        """Called with the inputs of that pass, if it is a call of the model."""
        self.on_end: Callable[[], None] = lambda: None
        self.on_update: Callable[[], None] = lambda: None
        """Called after each optimizer's attempt to update, and so before the step has ended."""
        self.on_custom_training: Callable[[], None] = lambda: None
        """Called if it turns out that the script needs `CustomSteps`."""
        self.is_skipping: Callable[[], bool] = lambda: False
        """Whether the arithmetic is being skipped, so that the gradients tell nothing."""
        self.has_begun = False
        self.has_own_gradients = False
        """Whether the updates use gradients that `backward` did not put there."""
        self.model_site = Site()
        self.count = 0
        self.was_skipped = False
        """Whether the step that is ending left out an update."""
        self._modules = modules or Modules()
        self._process, self._thread = os.getpid(), threading.get_ident()
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._has_scaler = False
        self._members: set[int] = set()
        self._first_call: tuple[nn.Module, Inputs] | None = None
        """The model's first call, while all its calls have been without gradients."""
        self._trained: list[Tensor] = []
        self._irregular: set[int] = set()
        """The optimizers that do not update in every round."""
        self._in_scaler = False
        self._is_sharded = False
        self._new_step()

    def _new_step(self) -> None:
        self._attempted: dict[int, set[int]] = {}
        self._has_started = self._has_gradients = self._may_be_cleared = False
        self._has_rescaled = self.was_skipped = self._has_inputs = False
        self.loss: float | None = None
        """The step's loss, if it never goes through `backward`."""

    def install(self, patches: Patches) -> None:
        self._modules.install(patches)
        events.OPTIMIZER_MADE.subscribe(patches, HookOrder.STEPS, self._create_optimizer)
        events.SCALER_MADE.subscribe(patches, HookOrder.STEPS, self._create_scaler)
        events.MODULE_CALLED.subscribe(patches, HookOrder.STEPS, self._forward)
        events.SCALER_SCALES.subscribe(patches, HookOrder.STEPS, self._scale)
        events.BACKWARD.subscribe(patches, HookOrder.STEPS, self._backward)
        events.SCALER_STEPS.subscribe(patches, HookOrder.STEPS, self._step_through_scaler)
        events.SCALER_UPDATES.subscribe(patches, HookOrder.STEPS, self._rescale)
        patches.enter_context(register_optimizer_step_post_hook(self.note_update))

    def _create_optimizer(self, original: Any, optimizer: Optimizer, *a: Any, **kw: Any) -> None:
        original(optimizer, *a, **kw)
        self._optimizers.append(weakref.ref(optimizer))

    def _create_scaler(self, original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._has_scaler = True

    def _forward(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Reentrant checkpointing makes its first pass without gradients.
        is_training = torch.is_grad_enabled() or (module.training and private.in_custom_function())
        if not self.has_begun and is_training and self._is_trained(module):
            if _has_lazy_layers(module):
                _materialise(lambda: original(module, *args, **kwargs))
            args, kwargs = self._begin(self._parameters_to_train(module), module, (args, kwargs))
        elif not self.has_begun and self._first_call is None and self._is_trained(module):
            self._first_call = module, (args, kwargs)
        if id(module) in self._members and self._is_in_loop():
            self._before_work(is_training)
            if is_training and not self._has_inputs:
                self._has_inputs = True
                self.on_inputs((args, kwargs))
        return original(module, *args, **kwargs)

    def _is_in_loop(self) -> bool:
        """Whether this is the training loop, and not a loader's worker, a replica or backward."""
        here = os.getpid(), threading.get_ident()
        return here == (self._process, self._thread) and not in_backward()

    @property
    def has_updated(self) -> bool:
        """Whether the step that is under way has tried an update."""
        return bool(self._attempted)

    @property
    def is_updated_by_hand(self) -> bool:
        return False

    @property
    def optimizers(self) -> list[Optimizer]:
        alive = (optimizer for ref in self._optimizers if (optimizer := ref()) is not None)
        return [optimizer for optimizer in alive if not IS_MANAGED.get(optimizer)]

    def _parameters_to_train(self, module: nn.Module) -> list[Tensor]:
        if optimizers := self.optimizers:
            return [p for optimizer in optimizers for p in parameters_in(optimizer)]
        # An optimizer that is not torch's shows itself only later, to the scaler.
        return list(module.parameters()) if self._has_scaler and _is_in_autocast() else []

    def _is_trained(self, module: nn.Module) -> bool:
        if os.getpid() != self._process:
            return False
        if self._may_begin_late and _has_lazy_layers(module):
            return False
        weights = parameters_of(module)
        # Inside functional_call, a module holds tensors that live only as long as the transform.
        own = {id(p) for p in weights if p.requires_grad and not private.is_functorch_wrapper(p)}
        return bool(own) and any(id(p) in own for p in self._parameters_to_train(module))

    def _begin(self, trained: list[Tensor], module: nn.Module, inputs: Inputs) -> Inputs:
        if any(map(nn.parameter.is_lazy, trained)):
            raise InputError("The model has lazy layers. Call it once before making the optimizer.")
        roots = self._modules.roots(set(map(id, trained)), module) or [module]
        self.model_site = self._modules.site_of(unwrapped(roots[0]))
        return self._start_watching(trained, roots, as_one_model(roots), inputs)

    def _start_watching(
        self, trained: list[Tensor], roots: list[nn.Module], model: nn.Module, inputs: Inputs
    ) -> Inputs:
        self._trained, self._first_call = trained, None
        self._modules.stop()
        self._is_sharded = any(is_sharded(root) or is_engine(root) for root in roots)
        self._members = {id(member) for root in roots for member in root.modules()}
        self.has_begun, self._thread = True, threading.get_ident()
        return self.on_begin(model, inputs)

    def _scale(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._first_call:  # Gradient caching has its loss before any pass with gradients.
            self._begin(self._parameters_to_train(self._first_call[0]), *self._first_call)
        if self.has_begun and self._is_in_loop():
            self._before_work(is_training=True, look_again=True)
        return original(*args, **kwargs)

    def _backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        is_training = self.has_begun and kwargs.get("accumulate_grad") and self._is_in_loop()
        if is_training:
            self._before_work(is_training=True, look_again=True)
        result = original(*args, **kwargs)
        if is_training and self._may_have_gradients():
            self._has_gradients = self._may_be_cleared = True
        return result

    def _step_through_scaler(
        self, original: Any, scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._in_scaler = True
        try:
            result = original(scaler, optimizer, *args, **kwargs)
        finally:
            self._in_scaler = False
        if scaler.is_enabled():
            with unobserved():
                self.was_skipped |= any(private.overflow_flags(scaler, optimizer))
        self._note_attempt(optimizer)
        return result

    def note_update(self, optimizer: Optimizer, *arguments: Any) -> None:
        if not (self._in_scaler or IS_MANAGED.get(optimizer)):
            self._note_attempt(optimizer)

    def _note_attempt(self, optimizer: Any) -> None:
        if not self.has_begun and self._may_begin_late:
            self._begin(parameters_in(optimizer), nn.Module(), ((), {}))
            self._has_gradients = True
        elif not self.has_begun:
            self.on_custom_training()
            raise CannotCheck(
                "ampcheck cannot tell the script's model: it updates weights before it has called "
                "a torch.nn.Module or entered autocast outside vmap(grad(...)). Call the model as "
                "model(inputs), and make the optimizer before that."
            )
        elif not (self._has_gradients or self.count) and self._has_any_gradient():
            self.on_custom_training()  # They come from torch.autograd.grad.
        if id(optimizer) in self._attempted:
            self._irregular.update(map(id, self._awaited()))
        self._attempted[id(optimizer)] = set(map(id, parameters_in(optimizer)))
        self.on_update()

    def _rescale(self, original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._has_rescaled = True

    def _awaited(self) -> list[Optimizer]:
        """Returns the optimizers that have yet to update in this step, such as a GAN's second."""
        updated = set().union(*self._attempted.values())
        return [
            optimizer
            for optimizer in self.optimizers
            if id(optimizer) not in self._irregular
            and updated.isdisjoint(map(id, parameters_in(optimizer)))
        ]

    def _before_work(self, is_training: bool, look_again: bool = False) -> None:
        if self._has_gradients and self._is_over(look_again):
            self._end()
        if is_training and not self._has_started:
            self._has_started = True
            self.on_start()

    def _is_over(self, look_again: bool) -> bool:
        look, self._may_be_cleared = self._may_be_cleared or look_again, False
        if self._attempted:
            return not self._awaited()
        # A guard of the script's own may drop an update without asking the optimizer.
        return self._has_rescaled or (look and self._gradients_are_cleared())

    def _may_have_gradients(self) -> bool:
        """False after a backward pass that stops at cached activations and reaches no weight."""
        return self._has_any_gradient() or self._is_sharded or bool(self._attempted)

    def _has_any_gradient(self) -> bool:
        with unobserved():
            return any(p.is_leaf and p.grad is not None for p in self._trained)

    def _gradients_are_cleared(self) -> bool:
        if self._is_sharded or self.is_skipping():
            return False  # FSDP keeps them out of sight until it has reduced them.
        with unobserved():
            gradients = (p.grad for p in self._trained if p.is_leaf and p.grad is not None)
            return not any(g.is_sparse or g.any() for g in gradients)

    def _end(self) -> None:
        self.count += 1
        self.was_skipped |= not self._attempted
        try:
            self.on_end()
        finally:
            self._new_step()

    def end_last(self) -> None:
        """Ends the last step. Call it when the script has ended, since no more work will come."""
        if self._has_gradients and (self._attempted or self._has_rescaled):
            self._end()


def parameters_in(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _has_lazy_layers(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, module.parameters()))


def _materialise(forward: Callable[[], Any]) -> None:
    with torch.no_grad():
        forward()
    torch.clear_autocast_cache()  # Its casts have no gradient.


def _is_in_autocast() -> bool:
    """Whether an autocast region is open, even one that the mode has disabled."""
    depth = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    return depth > 0
