"""Records every optimizer's attempts to update its weights."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ampcheck.hooks import events, private
from ampcheck.hooks.events import HookOrder
from ampcheck.hooks.ops import aten, storage_of
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.sites import user_site
from ampcheck.hooks.sketch import LARGEST_EXACT, checksums, norms, sketches_of, total, zero_shares
from ampcheck.integrations.fsdp import pieces_of
from ampcheck.run.observations import Key, Kind, Observation
from ampcheck.run.record import SiteKind, Update
from ampcheck.run.watch.interventions import OverflowInjector
from ampcheck.run.watch.state import RunState
from ampcheck.run.weights import local

KEPT_GRADIENTS = 3
"""The number of each optimizer's first updates whose gradients are kept for comparison."""


def _owned(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Updates:
    """Records each optimizer step as an `Update`, with its gradients and whether it was applied.

    An attempt begins in `scaler.step` if there is a scaler, since that may never call the
    optimizer. Otherwise it begins in the optimizer's own `step`.
    """

    def __init__(self, state: RunState) -> None:
        self.state = state
        self.first: dict[int, Update] = {}
        """The first update of each optimizer, by its index."""
        self._taken: Counter[int] = Counter()
        self._depth = 0
        self._was_called = False
        self._checksums: dict[str, int] = {}
        self._before_decay: dict[str, Tensor] = {}
        self.injector = OverflowInjector(state)
        self.on_gradients: Callable[[], None] = lambda: None
        """Called when an optimizer is about to use its gradients."""

    def install(self, patches: Patches) -> None:
        patches.enter_context(register_optimizer_step_pre_hook(self._before_step))
        patches.enter_context(register_optimizer_step_post_hook(self._after_step))
        events.OPTIMIZER_MADE.subscribe(patches, HookOrder.WATCHER, self._create)
        patches.wrap(Optimizer, "zero_grad", self._clear)
        patches.wrap(torch.nn.Module, "zero_grad", self._clear)
        patches.wrap(LRScheduler, "step", self._schedule)

    def number(self, optimizer: Any) -> int:
        """Returns the optimizer's index, assigning the next one if it is new."""
        optimizers = self.state.optimizers
        if not any(optimizer is known for known in optimizers):
            optimizers.append(optimizer)
        return next(n for n, known in enumerate(optimizers) if known is optimizer)

    def _create(self, original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        self.state.note(SiteKind.OPTIMIZER_MADE)
        original(optimizer, *args, **kwargs)

    def _clear(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self.state.run.updates:
            self.state.note(SiteKind.ZERO_GRAD)
        return original(*args, **kwargs)

    def _schedule(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self.state.idle_weights:
            self.state.note(SiteKind.SCHEDULER_AFTER_SKIP)
        return original(*args, **kwargs)

    def _parameters(self, optimizer: Any) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for parameter in _owned(optimizer):
            found |= pieces_of(parameter) or {self.state.name_of(parameter): parameter}
        return found

    def _gradients(self, optimizer: Any) -> dict[str, Tensor]:
        with unobserved():
            parameters = self._parameters(optimizer).items()
            return {name: p.grad for name, p in parameters if p.grad is not None}

    def before_gradients_are_read(self, optimizer: Any) -> None:
        if self.state.plan.overflows:
            self.injector.inject_where_missed(self._gradients(optimizer))

    def begin(self, optimizer: Any) -> Update:
        self.before_gradients_are_read(optimizer)
        run = self.state.run
        imposed = self.state.plan.learning_rates[len(run.updates) : len(run.updates) + 1]
        for group, rate in zip(optimizer.param_groups, *imposed, strict=False) if imposed else ():
            group["lr"] = rate
        epsilons = (group.get("eps") for group in optimizer.param_groups)
        self.state.update = Update(
            step=self.state.step,
            optimizer=self.number(optimizer),
            attempt=self.state.attempts_in_step(self.number(optimizer)),
            site=user_site(),
            parameters=tuple(self._gradients(optimizer)),
            learning_rates=tuple(float(g.get("lr") or 0) for g in optimizer.param_groups),
            epsilon=min((each for each in epsilons if type(each) is float), default=None),
        )
        self._was_called, self._checksums = False, {}
        self.state.idle_weights.clear()
        return self.state.update

    @contextmanager
    def watching_foreign(self, optimizer: Any) -> Iterator[None]:
        """Watches an optimizer that is not a `torch.optim.Optimizer`, and so runs no step hooks.

        A scaler accepts any object that has `param_groups` and `step`.
        """

        def step(original: Any, *args: Any, **kwargs: Any) -> Any:
            self._before_step(optimizer, (), {})
            result = original(*args, **kwargs)
            self._after_step(optimizer, (), {})
            return result

        with Patches() as patches:
            if not isinstance(optimizer, Optimizer):
                patches.wrap(optimizer, "step", step)
            yield

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        if self._depth > 1:
            return None  # This is the inner optimizer of a wrapper, which is already being watched.
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._take_gradients(optimizer)
            return None

        def then_take_gradients() -> Any:
            loss = closure()
            if not self._was_called or self.state.update is None:
                self._take_gradients(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], then_take_gradients, *args[2:]), kwargs
        return args, {**kwargs, "closure": then_take_gradients}

    def _take_gradients(self, optimizer: Any) -> None:
        if not self.state.has_begun:
            return
        run = self.state.run
        update = self.state.update or self.begin(optimizer)
        self._was_called = self.state.is_stepping = True
        gradients = self._gradients(optimizer)
        self.on_gradients()
        fused_scale = getattr(optimizer, "grad_scale", None)  # A fused optimizer unscales itself.
        scale = 1.0 if fused_scale is None else total(fused_scale)
        sizes = [size / scale for size in norms(gradients.values())]
        update.overflowed = not all(map(math.isfinite, sizes))
        if update.overflowed or self.injector.is_in(gradients):
            self._checksums = self._checksums_of(optimizer)
            return
        if self.state.step == self.state.plan.zero_gradients_at:
            self._before_decay = self._moment_samples(optimizer)
            with unobserved():
                aten._foreach_zero_(list(gradients.values()))
        for name, size in zip(gradients, sizes, strict=True):
            weight = run.state[name]
            typical = size / max(weight.size, 1) ** 0.5
            weight.peak_gradient = max(typical, weight.peak_gradient or 0.0)
        # Only the reference's peaks are used.
        if not (run.plan.mode.is_16_bit or run.plan.perturbation):
            self._note_peak_elements(gradients, scale)
        if self._taken[update.optimizer] < KEPT_GRADIENTS:
            self._observe(update, gradients, scale)

    def _observe(self, update: Update, gradients: dict[str, Tensor], scale: float) -> None:
        zeros = {} if self._taken[update.optimizer] else zero_shares(gradients)
        with unobserved():
            for name, values in sketches_of(gradients).items():
                seen = Observation(values=values / scale, zero_share=zeros.get(name, 0.0))
                key = Key(Kind.GRADIENT, name, update.step, update.attempt)
                self.state.run.observed.setdefault(key, seen)

    def _note_peak_elements(self, gradients: dict[str, Tensor], scale: float) -> None:
        weights = self.state.run.state
        small = {name: g for name, g in gradients.items() if weights[name].size <= LARGEST_EXACT}
        if not small:
            return
        latest = sketches_of(small)
        with unobserved():
            aten._foreach_abs_.default(list(latest.values()))
            aten._foreach_div_.Scalar(list(latest.values()), scale)
            for name, values in latest.items():
                earlier = weights[name].peak_elements
                weights[name].peak_elements = values if earlier is None else values.maximum(earlier)

    def _checksums_of(self, optimizer: Any) -> dict[str, int]:
        return checksums(self._parameters(optimizer) | self.state.moments_of(optimizer))

    def _moment_samples(self, optimizer: Any) -> dict[str, Tensor]:
        with unobserved():
            moments = self.state.moments_of(optimizer).items()
            flats = {n: local(m).flatten() for n, m in moments if m.is_floating_point() and m.dim()}
            return {
                n: f[:: len(f) // LARGEST_EXACT + 1].to("cpu", torch.float64, copy=True)
                for n, f in flats.items()
            }

    def _observe_decay(self, optimizer: Any) -> None:
        """Records the mean fraction by which the elements of each moment have shrunk."""
        before, self._before_decay = self._before_decay, {}
        for name, after in self._moment_samples(optimizer).items():
            with unobserved():
                if name not in before or not (is_set := before[name] != 0).any():
                    continue
                shares = 1 - after[is_set] / before[name][is_set]
                seen = Observation(values=shares.mean())
            self.state.run.observed[Key(Kind.DECAY, name)] = seen

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._depth -= 1
        self.state.is_stepping &= self._depth > 0
        if self._depth == 0 and self.state.update is not None and self.state.update.scaler is None:
            self.end(optimizer, found_overflow=False)

    def end(self, optimizer: Any, found_overflow: bool) -> None:
        update, self.state.update = self.state.update, None
        assert update is not None
        gradients = self._gradients(optimizer)
        update.injected = self.injector.is_in(gradients)
        self.injector.forget(gradients)
        update.overflowed |= found_overflow
        if self._checksums:
            before = self._checksums
            after = self._checksums_of(optimizer).items()
            # A fused optimizer creates its state even when it skips.
            update.changed = tuple(key for key, value in after if before.get(key, value) != value)
        if self._before_decay:
            self._observe_decay(optimizer)
        update.taken = self._was_called and (bool(update.changed) or not update.overflowed)
        # What stands in for a script's own updates steps after them, and knows what came of them.
        update.taken = getattr(optimizer, "has_changed_weights", update.taken)
        self.state.run.updates.append(update)
        self.first.setdefault(update.optimizer, update)
        self.state.latest_updates[update.optimizer] = update
        self._taken[update.optimizer] += update.taken
        if not update.taken:
            with private.no_function_modes():
                weights = self._parameters(optimizer).values()
                self.state.idle_weights.update(id(storage_of(weight)) for weight in weights)
