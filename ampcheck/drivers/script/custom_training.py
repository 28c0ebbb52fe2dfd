"""Finds the steps of a script in which no torch.optim optimizer trains a module's own weights.

Such a script updates its weights by hand, as Keras does, or takes its gradients from `torch.func`,
or gives its optimizer something else: master weights, or an input.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ampcheck.drivers.script.model import Modules, as_one_model, unwrapped, variable_tensors
from ampcheck.drivers.script.steps import Inputs, Steps, parameters_in
from ampcheck.errors import CannotCheck
from ampcheck.hooks import events, private
from ampcheck.hooks.events import HookOrder
from ampcheck.hooks.ops import in_backward
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.sites import user_site
from ampcheck.hooks.sketch import checksums, norms, total
from ampcheck.run.batches import tensors_of
from ampcheck.run.observations import named_tensors

_MOST_IDLE_PASSES = 200
"""A script that has made this many backward passes and changed nothing is not going to."""


def notice_updates_by_hand(patches: Patches, steps: Steps, action: Callable[[], None]) -> None:
    """Calls `action` if, with no optimizer in sight, what was differentiated then changes."""
    latest: list[Tensor] = []
    sums: list[int] = []
    passes = 0

    def compare(differentiated: Callable[[], list[Tensor]], is_functional: bool) -> None:
        nonlocal latest, sums, passes
        if steps.has_begun or steps.optimizers or in_backward() or private.in_torch_func():
            return
        current = differentiated()
        if sums and _checksums(current if is_functional else latest) != sums:
            action()
        latest, sums, passes = current, _checksums(current), passes + 1
        if passes > _MOST_IDLE_PASSES:
            raise untold_training()

    def backward(original: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
        compare(lambda: _leaves_behind(roots), is_functional=False)
        return original(roots, *args, **kwargs)

    def differentiate(original: Any, *call: Any) -> Any:
        compare(lambda: list(_arguments(*call).values()), is_functional=True)
        return original(*call)

    events.BACKWARD.subscribe(patches, HookOrder.STEPS, backward)
    patches.wrap(*private.FUNC_GRAD, differentiate)


def untold_training() -> CannotCheck:
    return CannotCheck(
        "The script computes gradients, but ampcheck cannot tell what it trains. It needs a "
        "torch.optim optimizer, tensors that are updated in place, or the arguments of "
        "torch.func.grad outside vmap. It also needs the forward pass to call a torch.nn.Module or "
        "to enter autocast."
    )


class _StandIn(Optimizer):
    """Steps where the script has updated by hand, so that the watcher sees a usual update."""

    has_changed_weights = False

    def step(self, closure: None = None) -> None: ...  # type: ignore[override]


class CustomSteps(Steps):
    """As `Steps`, where the trained tensors are all those that require a gradient.

    An update by hand is seen afterwards: the weights have changed when the next pass starts.
    """

    def __init__(self, modules: Modules | None = None, keeps_gradients: bool = True) -> None:
        """Without `keeps_gradients`, no gradient is copied, which would add to the memory."""
        super().__init__(modules=modules)
        self._keeps_gradients = keeps_gradients
        self._stand_in: _StandIn | None = None
        self._gradients: dict[Tensor, Tensor] = {}
        """Those of the latest backward pass, until an update has used them."""
        self._sums: list[int] = []
        self._has_modules = True

    def install(self, patches: Patches) -> None:
        super().install(patches)
        events.AUTOCAST_ENTERED.subscribe(patches, HookOrder.STEPS, self._enter_autocast)
        patches.wrap(*private.FUNC_GRAD, self._differentiate)

    @property
    def is_updated_by_hand(self) -> bool:
        return self._stand_in is not None

    def _gradients_are_cleared(self) -> bool:
        """Master weights get their gradients only after the last micro-batch."""
        is_apart = self.has_own_gradients and self._stand_in is None
        return not is_apart and super()._gradients_are_cleared()

    def _is_in_loop(self) -> bool:
        return super()._is_in_loop() and not private.in_torch_func()

    def _forward(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self.has_begun and torch.is_grad_enabled() and self._is_in_loop():
            # Keras first calls its layers on shapes, or on tensors that have no values.
            inputs = [each for each in tensors_of((args, kwargs)) if not each.is_meta]
            if inputs and any(each.requires_grad for each in (*inputs, *module.parameters())):
                args, kwargs = self._begin_with_all(module, (args, kwargs))
        if id(module) in self._members and self._is_in_loop():
            self._before_work(is_training=torch.is_grad_enabled())
        return original(module, *args, **kwargs)

    def _enter_autocast(self, original: Any, region: Any) -> Any:
        """This starts the forward pass of a model that is only tensors and functions."""
        if self._is_in_loop() and torch.is_grad_enabled():
            is_first = not self.has_begun and not _parameters_of(self._modules.alive())
            if is_first and (self.optimizers or _trainable_variables()):
                self._has_modules = False
                self._begin_with_all(nn.Module(), ((), {}))
            if not self._has_modules:
                self._before_work(is_training=True)
        return original(region)

    def _begin_with_all(self, called: nn.Module, inputs: Inputs) -> Inputs:
        owned = _parameters_of([called, *self._modules.alive()])
        trained = [each for optimizer in self.optimizers for each in parameters_in(optimizer)]
        trained = trained or [each for each in owned if each.requires_grad] + _trainable_variables()
        trained = list(dict.fromkeys(trained))
        roots = self._modules.roots(set(map(id, [*trained, *called.parameters()])), called)
        inside = set(_parameters_of(roots))
        names = {id(each): name for name, each in reversed(variable_tensors().items())}
        others = {
            names.get(id(each), f"parameter {number}"): each
            for number, each in enumerate(trained)
            if each not in inside
        }
        return self._begin_with(trained, roots, others, inputs)

    def _begin_with(
        self, trained: list[Tensor], roots: list[nn.Module], others: dict[str, Tensor], inputs: Any
    ) -> Inputs:
        if not self.optimizers:
            with unobserved():
                self._stand_in = _StandIn(trained, {})
        self.model_site = self._modules.site_of(unwrapped(roots[0])) if roots else user_site()
        return self._start_watching(trained, roots, as_one_model(roots, others), inputs)

    def _backward(self, original: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self.has_begun and self._is_in_loop()):
            return original(roots, *args, **kwargs)
        if kwargs.get("accumulate_grad"):
            if not self.count and not self._stand_in:
                self.has_own_gradients = set(self._trained).isdisjoint(_leaves_behind(roots))
            result = super()._backward(original, roots, *args, **kwargs)
            with unobserved():
                gradients = [each.grad for each in self._trained]
            self._has_gradients = True
            self._keep(zip(self._trained, gradients, strict=True))
            return result
        _, _, creates_graph, inputs, *_ = args  # This is torch.autograd.grad.
        if creates_graph or set(self._trained).isdisjoint(inputs):
            return original(roots, *args, **kwargs)
        self._before_work(is_training=True, look_again=True)
        result = original(roots, *args, **kwargs)
        self._note_pass(roots, zip(inputs, result, strict=True))
        return result

    def _differentiate(self, original: Any, *call: Any) -> Any:
        """`torch.func.grad` may get new tensors at every step, so fixed ones stand for them."""
        if not self._is_in_loop():
            return original(*call)
        arguments = _arguments(*call)
        if not self.has_begun and self.optimizers:
            self._begin_with_all(nn.Module(), ((), {}))
        elif not self.has_begun:
            with unobserved():
                fixed = {name: each.detach().requires_grad_() for name, each in arguments.items()}
            self._begin_with(list(fixed.values()), [], fixed, ((), {}))
        pairs = list(zip(self._trained, arguments.values(), strict=False))
        if self._stand_in is not None:
            with unobserved():
                if len(arguments) != len(self._trained) or any(
                    a.shape != b.shape for a, b in pairs
                ):
                    raise untold_training()
                for fixed_tensor, latest in pairs:
                    fixed_tensor.data = latest
        self._before_work(is_training=True)
        gradients, value = result = original(*call)
        loss = value[0] if isinstance(value, tuple) else value
        self._note_pass([loss], zip(self._trained, tensors_of(gradients), strict=False))
        return result

    def _note_pass(self, roots: Iterable[Tensor], gradients: Iterable[tuple[Tensor, Any]]) -> None:
        """For a pass that returns its gradients, of which the watcher sees nothing."""
        self.loss = (self.loss or 0.0) + sum(total(root) for root in roots)
        self._has_gradients = self.has_own_gradients = True
        self._keep(gradients)

    def _keep(self, gradients: Iterable[tuple[Tensor, Tensor | None]]) -> None:
        if self._stand_in is None:
            return
        with unobserved():
            self._gradients = {
                weight: gradient.detach().clone() if self._keeps_gradients else gradient
                for weight, gradient in gradients
                if gradient is not None and weight.is_leaf
            }
        self._sums = _checksums(self._gradients)
        self.on_update()  # It will be seen too late for what has to precede the script's next line.

    def _before_work(self, is_training: bool, look_again: bool = False) -> None:
        self._look_for_an_update()
        super()._before_work(is_training, look_again)

    def end_last(self) -> None:
        self._look_for_an_update()
        super().end_last()

    def _look_for_an_update(self) -> None:
        if not self._gradients or self._stand_in is None:
            return
        has_changed = _checksums(self._gradients) != self._sums
        if not has_changed:
            has_overflowed = not math.isfinite(sum(norms(self._gradients.values())))
            if not (has_overflowed and self._gradients_are_cleared()):
                return  # The script may be accumulating gradients.
        gradients, self._gradients = self._gradients, {}
        self._stand_in.has_changed_weights, self.was_skipped = has_changed, not has_changed
        with unobserved():
            current = [weight.grad for weight in self._trained]
            for weight in self._trained:
                weight.grad = gradients.get(weight)
            self._stand_in.step()
            for weight, gradient in zip(self._trained, current, strict=True):
                weight.grad = gradient


def _checksums(tensors: Iterable[Tensor]) -> list[int]:
    return list(checksums({str(number): each for number, each in enumerate(tensors)}).values())


def _parameters_of(modules: list[nn.Module]) -> list[Tensor]:
    with unobserved():
        return [each for module in modules for each in module.parameters() if not each.is_meta]


def _trainable_variables() -> list[Tensor]:
    return [each for each in variable_tensors().values() if each.is_leaf and each.requires_grad]


def _leaves_behind(roots: Iterable[Any]) -> list[Tensor]:
    """The tensors that a backward pass from these roots gives a gradient."""
    waiting = [getattr(root, "grad_fn", None) for root in roots]
    seen: dict[Any, None] = {}
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen[node] = None
            waiting += [following for following, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


def _arguments(
    function: Any, numbers: Any, has_aux: bool, args: Any, kwargs: Any
) -> dict[str, Tensor]:
    """The tensors that a call of `torch.func.grad` differentiates by, by name."""
    found: dict[str, Tensor] = {}
    for number in numbers if isinstance(numbers, tuple) else [numbers]:
        found |= named_tensors(args[number], "params" if number == 0 else f"argument {number}")
    return found
