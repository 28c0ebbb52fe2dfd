"""`Skipper`, which lets a training loop run without the arithmetic of its steps."""

import os
import re
import threading
from collections.abc import Callable, Hashable
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ampcheck.hooks import events, private
from ampcheck.hooks.events import HookOrder
from ampcheck.hooks.ops import in_backward
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.sites import user_site
from ampcheck.integrations.trained import IS_MANAGED
from ampcheck.run.batches import map_batch, tensors_of
from ampcheck.run.weights import local

Shapes = list[torch.Size]
_LOSSES = [n for n in vars(nn.functional) if re.fullmatch(r"[a-z].*_loss|.*cross_entropy.*", n)]
"""They are skipped too. Over a large vocabulary, a loss is much of a step's arithmetic."""


class Skipper:
    """While `is_on`, a model's call returns an earlier result, and nothing is trained.

    Backward, clipping, the scaler and the update do nothing, and the gradients stay at zero. All
    other code really runs, so counters, schedules, running sums and the data's order advance.

        skipper.install(patches)
        train_one_step()  # Each call's first result is kept.
        skipper.turn(on=True)
    """

    def __init__(self) -> None:
        self.is_on = False
        self._made: list[Optimizer] = []
        self.active: list[Optimizer] = []
        """The optimizers that have been asked to update."""
        self.scalers: list[GradScaler] = []
        self.on_call: Callable[[Hashable, list[Tensor], bool], None] = lambda *_: None
        """Called before each outermost call of a module that has weights.

        It gets a key for the module and the calling line, the inputs, and whether the key is new.
        """
        self.on_result: Callable[[Hashable, Any], None] = lambda key, result: None
        self.on_backward: Callable[[list[Tensor]], None] = lambda roots: None
        """Both are called afterwards, whether or not the work was skipped."""
        self.before_update: Callable[[Optimizer], None] = lambda optimizer: None
        """Called whether or not the update is then skipped."""
        self.on_skipped_update: Callable[[Optimizer], None] = lambda optimizer: None
        self.model = nn.Module()
        self._results: dict[Hashable, _EarlierResult] = {}
        self._trained: dict[Tensor, Tensor | None] = {}
        """Each tensor that has had a gradient, with the zeros that stand in for one."""
        self._place = os.getpid(), threading.get_ident()
        self._is_inside = False

    def install(self, patches: Patches) -> None:
        events.MODULE_CALLED.subscribe(patches, HookOrder.SKIPPING, self._call_module)
        events.BACKWARD.subscribe(patches, HookOrder.SKIPPING, self._backward)
        events.OPTIMIZER_MADE.subscribe(patches, HookOrder.SKIPPING, self._create_optimizer)
        events.SCALER_MADE.subscribe(patches, HookOrder.SKIPPING, self._create_scaler)
        events.SCALER_STEPS.subscribe(patches, HookOrder.SKIPPING, self._step_through_scaler)
        events.SCALER_UPDATES.subscribe(patches, HookOrder.SKIPPING, self._unless_on)
        patches.wrap(GradScaler, "unscale_", self._unless_on)
        patches.wrap(Optimizer, "zero_grad", self._unless_on)
        patches.wrap(nn.Module, "zero_grad", self._unless_on)
        # A loss that is no longer computed would seem to have reached a plateau.
        patches.wrap(ReduceLROnPlateau, "step", self._unless_on)
        patches.wrap(nn.utils, "clip_grad_norm_", self._clip)
        for name in _LOSSES:
            patches.wrap(nn.functional, name, self._loss)

    @property
    def optimizers(self) -> list[Optimizer]:
        """The code's optimizers. One inside an engine has another that stands for it."""
        return [optimizer for optimizer in self._made if not IS_MANAGED.get(optimizer)]

    def turn(self, on: bool) -> None:
        """Call it between two steps."""
        if on != self.is_on:
            self.is_on = on
            with unobserved():
                for tensor in self._trained:
                    if tensor.grad is not None:
                        local(tensor.grad).zero_()

    def _unless_on(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        return None if self.is_on else original(*args, **kwargs)

    def _is_outermost(self) -> bool:
        is_nested = self._is_inside or in_backward() or private.in_torch_func()
        return not is_nested and (os.getpid(), threading.get_ident()) == self._place

    def _call_module(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_outermost():
            return original(module, *args, **kwargs)
        key = id(module), user_site(), torch.is_grad_enabled()
        is_new = key not in self._results
        if is_new and next(module.parameters(), None) is None:
            return original(module, *args, **kwargs)
        inputs = tensors_of((args, kwargs))
        self.on_call(key, inputs, is_new)
        result = self._call(key, inputs, original, (module, *args), kwargs)
        self.on_result(key, result)
        return result

    def _call(
        self, key: Hashable, inputs: list[Tensor], function: Any, args: Any, kwargs: Any
    ) -> Any:
        if self.is_on and key in self._results:
            return self._results[key].fitted(_shapes(inputs))
        self._is_inside = True
        try:
            result = function(*args, **kwargs)
        finally:
            self._is_inside = False
        if key not in self._results:
            self._results[key] = _EarlierResult(result, _shapes(inputs))
        return result

    def _clip(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        return self._call(original, [], original, args, kwargs)

    def _loss(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_outermost():
            return original(*args, **kwargs)
        key = original, user_site(), torch.is_grad_enabled(), kwargs.get("reduction")
        return self._call(key, tensors_of(args[:1]), original, args, kwargs)

    def _backward(self, original: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_outermost():
            return original(roots, *args, **kwargs)
        result: Any = ()
        if not self.is_on:
            result = original(roots, *args, **kwargs)
            self._note_gradients()
        elif kwargs.get("accumulate_grad"):
            self._keep_gradients_present()
        else:  # This is torch.autograd.grad.
            _, _, creates_graph, inputs, *_ = args
            result = tuple(torch.zeros_like(x).requires_grad_(creates_graph) for x in inputs)
        self.on_backward([root for root in roots if isinstance(root, Tensor)])
        return result

    def _note_gradients(self) -> None:
        with private.no_function_modes():
            groups = (group for each in self.optimizers for group in each.param_groups)
            for tensor in *self.model.parameters(), *(p for g in groups for p in g["params"]):
                if tensor.is_leaf and tensor.grad is not None:
                    self._trained.setdefault(tensor)

    def _keep_gradients_present(self) -> None:
        with private.no_function_modes():
            first = next(iter(self._trained), None)
            if first is None or first.grad is not None:
                return
            for tensor, zeros in self._trained.items():
                if tensor.grad is None:
                    zeros = torch.zeros_like(tensor) if zeros is None else zeros
                    tensor.grad = self._trained[tensor] = zeros

    def _create_scaler(self, original: Any, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        self.scalers.append(scaler)

    def _step_through_scaler(
        self, original: Any, scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self.is_on:
            return optimizer.step(*args, **kwargs)
        self._note_update(optimizer)
        return original(scaler, optimizer, *args, **kwargs)

    def _create_optimizer(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """Replaces the instance's `step` now, since a scheduler keeps the method that it finds."""
        original(optimizer, *args, **kwargs)
        self._made.append(optimizer)

        @wraps(type(optimizer).step)
        def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            return self._update(optimizer, *args, **kwargs)

        optimizer.step = MethodType(step, optimizer)

    def _update(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if IS_MANAGED.get(optimizer):
            return type(optimizer).step(optimizer, *args, **kwargs)
        closure = kwargs.get("closure") or (args[0] if args else None)
        # Lightning's whole pass is in the closure, so only that shows which step this is.
        if callable(closure):
            results = [closure()]

            def first_from_memory() -> Any:
                return results.pop() if results else closure()

            args, kwargs = (first_from_memory,), {k: v for k, v in kwargs.items() if k != "closure"}
        self._note_update(optimizer)
        if self.is_on:
            self.on_skipped_update(optimizer)
            return args[0]() if callable(closure) else None
        return type(optimizer).step(optimizer, *args, **kwargs)

    def _note_update(self, optimizer: Any) -> None:
        if optimizer not in self.active:
            self.active.append(optimizer)
        self.before_update(optimizer)


def _shapes(tensors: list[Tensor]) -> Shapes:
    with private.no_function_modes():
        return [tensor.shape for tensor in tensors if not tensor.is_nested]


class _EarlierResult:
    """What a call once returned, to be handed out again for other inputs."""

    def __init__(self, result: Any, shapes: Shapes) -> None:
        with unobserved():
            self._result = map_batch(lambda t: t.detach().requires_grad_(t.requires_grad), result)
        self._shapes = shapes
        self._latest: tuple[Shapes, Any, list[int]] | None = None
        """The latest copy, which serves again unless the code has changed it in place."""

    def fitted(self, shapes: Shapes) -> Any:
        """Returns the result, with each axis that had an input's length at that input's new one."""
        latest = self._latest
        if latest is None or latest[0] != shapes or latest[2] != _versions(latest[1]):
            axes = zip(self._shapes, shapes, strict=False)
            changes = {
                (axis, old, new): None
                for before, after in axes
                for axis, (old, new) in enumerate(zip(before, after, strict=False))
                if old != new
            }
            lengths = [(old, new) for _, old, new in sorted(changes)]
            copy = map_batch(partial(_resized, lengths), self._result)
            latest = self._latest = shapes, copy, _versions(copy)
        return map_batch(lambda tensor: tensor, latest[1])


def _versions(result: Any) -> list[int]:
    with private.no_function_modes():
        return [0 if t.is_inference() else private.version_of(t) for t in tensors_of(result)]


def _resized(lengths: list[tuple[int, int]], tensor: Tensor) -> Tensor:
    """Each change applies to one axis, since a batch of 10 may well have 10 classes."""
    result, unchanged = tensor.clone(), list(tensor.shape)
    for old, new in lengths:
        if old and old in unchanged:
            axis = unchanged.index(old)
            unchanged[axis] = -1
            result = result.index_select(axis, torch.arange(new, device=tensor.device) % old)
    return result
