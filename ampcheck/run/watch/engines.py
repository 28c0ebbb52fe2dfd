"""Shows DeepSpeed's engine to the watcher as a plain optimizer and a GradScaler.

The engine still does all the work. Beside it stand FP32 copies of the whole weights, an optimizer
of those copies whose `step` is the engine's update, and a scaler that has the engine's scale:

    engine.backward(loss)   ->  scaler.scale(loss), and then the engine's backward pass
    the engine's update     ->  scaler.step(optimizer); scaler.update(the engine's new scale)

So steps are found, recorded and disturbed as in any other script, by code that knows no DeepSpeed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from ampcheck.errors import CannotCheck
from ampcheck.hooks.imports import after_import
from ampcheck.hooks.patching import Patches
from ampcheck.integrations import deepspeed
from ampcheck.integrations.deepspeed_weights import WholeWeights, is_partitioned
from ampcheck.integrations.stand_ins import deepspeed_ops
from ampcheck.integrations.trained import IS_MANAGED, TRAINED_AS
from ampcheck.run.record import SiteKind
from ampcheck.run.watch.interventions import inject_before_reduction
from ampcheck.run.watch.state import RunState
from ampcheck.virtual.gpu import active_gpu


class Engines:
    """Adopts each engine that the code makes."""

    def __init__(self, state: RunState) -> None:
        self.state = state
        self.is_skipping: Callable[[], bool] = lambda: False
        """Whether a long run leaves out the arithmetic of the present step."""
        self._adopted: list[_Adopted] = []

    def install(self, patches: Patches) -> None:
        if not active_gpu():  # A virtual one has them already.
            deepspeed_ops.install(patches, refuses_others=False)
        after_import(patches, deepspeed.ENGINE_MODULE, partial(self._patch, patches))

    def _patch(self, patches: Patches, module: ModuleType) -> None:
        patches.wrap(module.DeepSpeedEngine, "__init__", self._create)
        patches.wrap(module.DeepSpeedEngine, deepspeed.TAKE_OPTIMIZER, _take_optimizer)
        if not self.state.plan.mode.is_16_bit:
            patches.wrap(module.DeepSpeedEngine, deepspeed.CHECK_CONFIG, _configure_for_fp32)
        # ZeRO-3 gathers and frees weights in the middle of each pass.
        offload = import_module("deepspeed.runtime.zero.parameter_offload").DeepSpeedZeRoOffload
        for name in "pre_sub_module_forward_function", "post_sub_module_forward_function":
            patches.wrap(offload, name, self.call_inside)

    def _create(self, original: Any, engine: Any, *args: Any, **kwargs: Any) -> None:
        if type(engine).__name__ != "DeepSpeedEngine":
            raise CannotCheck(f"ampcheck cannot follow DeepSpeed's {type(engine).__name__}.")
        self.state.note(SiteKind.ENGINE_MADE)
        with _in_the_engine(self.state):
            original(engine, *args, **kwargs)
            if self.state.plan.has_reference and deepspeed.has_a_grad_scaler(engine):
                raise CannotCheck(
                    "ampcheck cannot follow the GradScaler inside DeepSpeed's torch_autocast. "
                    "Check the job with bfloat16 there, or with DeepSpeed's own fp16 section."
                )
            if engine.basic_optimizer is not None:
                self._adopted.append(_Adopted(engine, self))

    def call_inside(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with _in_the_engine(self.state):
            return original(*args, **kwargs)

    @property
    def copies(self) -> set[int]:
        """The ids of the tensors that stand for the engines' weights."""
        return {id(copy) for each in self._adopted for copy in each.copies.values()}

    def read_weights(self) -> None:
        """Call it before the first step, since the code may have loaded a checkpoint."""
        for each in self._adopted:
            each.read_weights()

    def write_weights(self) -> None:
        """Call it after changing the copies."""
        for each in self._adopted:
            each.write_weights()


def _configure_for_fp32(original: Any, engine: Any) -> None:
    original(engine)
    deepspeed.use_fp32(engine)


def _take_optimizer(original: Any, engine: Any, optimizer: Any) -> Any:
    IS_MANAGED.set(optimizer, True)
    return original(engine, optimizer)


@contextmanager
def _in_the_engine(state: RunState) -> Iterator[None]:
    before, state.is_in_an_engine = state.is_in_an_engine, True
    try:
        yield
    finally:
        state.is_in_an_engine = before


class EngineScaler(GradScaler):
    """Has the scale of an engine, which decides itself how that scale changes."""

    def __init__(self, own: deepspeed.OwnScaler | None) -> None:
        self.is_static = own is None or not own.is_dynamic
        self.hysteresis = own.hysteresis if own else 1
        self.lowest = own.lowest if own else 0.0
        self._own = own
        super().__init__(init_scale=own.scale if own else 1.0, enabled=own is not None)

    def set_growth_interval(self, new_interval: int) -> None:
        assert self._own is not None
        self._own.grow_after(new_interval)


class _WholeOptimizer(torch.optim.Optimizer):
    """An optimizer of the whole weights' copies. Its groups only show the engine's rates."""

    def __init__(self, copies: list[Tensor], engine: Any) -> None:
        others: list[dict[str, Any]] = [{"params": []} for _ in engine.optimizer.param_groups[1:]]
        super().__init__([{"params": copies}, *others], {})
        self._engine = engine
        self.update: Callable[[], None] = lambda: None
        self.has_changed_weights = False

    def show_rates(self) -> None:
        for shown, group in zip(
            self.param_groups, self._engine.optimizer.param_groups, strict=True
        ):
            shown.update({name: group[name] for name in ("lr", "eps") if name in group})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for shown, group in zip(
            self.param_groups, self._engine.optimizer.param_groups, strict=True
        ):
            group["lr"] = shown["lr"]  # A plan may have imposed it.
        self.update()


class _Adopted:
    """One engine, with the copies, the optimizer and the scaler that stand for it."""

    def __init__(self, engine: Any, engines: Engines) -> None:
        self._engine, self._engines, self._weights = engine, engines, WholeWeights(engine)
        state = engines.state
        self.copies: dict[Tensor, Tensor] = {}
        for parameter in engine.module.parameters():
            if parameter.requires_grad or is_partitioned(parameter):
                copy = self._weights.read(parameter).clone().requires_grad_(parameter.requires_grad)
                self.copies[parameter] = copy
                TRAINED_AS.set(parameter, copy)
                if parameter.requires_grad and (state.plan.overflows or state.plan.forced_skips):
                    parameter.register_hook(partial(inject_before_reduction, state, copy))
        self._trained = {p: copy for p, copy in self.copies.items() if copy.requires_grad}
        self._optimizer = _WholeOptimizer(list(self._trained.values()), engine)
        self._own = deepspeed.own_scaler(engine, scales_in_fp32=state.plan.mode.scales_loss)
        self._scaler = EngineScaler(self._own)
        patches = state.patches
        patches.wrap(engine, "backward", self._backward)
        patches.wrap(engine, "scale", self._scale)
        patches.wrap(engine, "step", engines.call_inside)
        patches.wrap(engine, deepspeed.UPDATE, self._update)

    @property
    def _state(self) -> RunState:
        return self._engines.state

    def read_weights(self) -> None:
        with _in_the_engine(self._state):
            for parameter, copy in self._trained.items():
                copy.data.copy_(self._weights.read(parameter))

    def write_weights(self) -> None:
        with _in_the_engine(self._state):
            for parameter, copy in self.copies.items():
                self._weights.write(parameter, copy.data)

    def _show_loss(self, loss: Tensor, share: float) -> None:
        with _in_the_engine(self._state):
            self._scaler.scale(loss.detach().float() * share)
            if self._own is not None:
                self._own.impose(self._scaler.get_scale())

    def _backward(
        self, original: Any, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Any:
        self._show_loss(
            loss, 1 / self._engine.gradient_accumulation_steps() if scale_wrt_gas else 1
        )
        if self._engines.is_skipping():
            loss.backward()  # type: ignore[no-untyped-call]  # It only marks the step.
            return loss
        with _in_the_engine(self._state):
            return original(loss, retain_graph=retain_graph, scale_wrt_gas=scale_wrt_gas)

    def _scale(self, original: Any, loss: Tensor) -> Any:
        self._show_loss(loss, 1)
        with _in_the_engine(self._state):
            return original(loss)

    def _update(self, original: Any, *args: Any, **kwargs: Any) -> None:
        if self._engines.is_skipping():
            return self._skip_update(partial(original, *args, **kwargs))
        optimizer, scaler, has_updated = self._optimizer, self._scaler, False

        def update() -> None:
            nonlocal has_updated
            has_updated = True
            original(*args, **kwargs)
            optimizer.has_changed_weights = not deepspeed.has_skipped(self._engine)
            self.read_weights()

        optimizer.update, optimizer.has_changed_weights = update, False
        optimizer.show_rates()
        self._show_gradients()
        scaler.step(optimizer)
        if not has_updated:
            update()  # The engine finds the overflow too, and skips in its own way.
        scaler.update(self._own.scale if self._own else None)
        for copy in self._trained.values():
            copy.grad = None

    def _skip_update(self, take_step: Callable[[], None]) -> None:
        """Advances the engine's counters and its schedule, and leaves the weights as they are."""
        self._optimizer.show_rates()
        self._optimizer.step()
        with Patches() as patches:
            deepspeed.leave_out_update(self._engine, patches)
            take_step()

    def _show_gradients(self) -> None:
        state = self._state
        applied = (self._own.scale if self._own else 1.0) * state.plan.extra_loss_scale
        for parameter, copy in self._trained.items():
            if (gradient := self._weights.gradient(parameter)) is not None:
                copy.grad = gradient.to(copy.device).mul_(self._scaler.get_scale() / applied)
        state.note_overflow([copy.grad for copy in self._trained.values() if copy.grad is not None])
