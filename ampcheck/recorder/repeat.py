"""Makes the calls of a taped pass again, inside the running job."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ampcheck.numerics.overflow_handling import LOWEST_USABLE_SCALE
from ampcheck.recorder.inspection import Look
from ampcheck.recorder.models import Models, has_weights
from ampcheck.recorder.tape import Call, Pass, Tape
from ampcheck.recorder.undo import Undo


@dataclass(kw_only=True)
class Repeater:
    """Repeats the passes of one step, on the same inputs and with the same random numbers."""

    models: Models
    scale: Tensor | None = None
    """The scaler's own tensor. The repeat runs at the lowest usable scale instead."""
    on_model: Callable[[str], None] = lambda key: None
    """Hears the key of each model before it is called."""
    with_all_ranks: bool = False
    """Whether every rank is doing the same now. Only the forward pass is then repeated, since
    FSDP's backward pass would write the job's gradients."""
    called: dict[nn.Module, bool] = field(default_factory=dict)
    """The outermost modules with weights that the latest repeat called, and for each whether the
    job had called it with gradients."""

    def run(self, taped: Pass, look: Look | None, *modes: Any, has_gradients: bool = True) -> None:
        """The modes, which are context managers, are open during the repeat."""
        has_gradients = has_gradients and not self.with_all_ranks
        undo, self.called = Undo(self.with_all_ranks), {}
        known: set[int] = set()
        calls: list[Call] = []
        replaced, first_gradient = self._at_lowest_scale(taped.tape)

        def before_module(module: nn.Module, inputs: Any) -> None:
            if id(module) not in known:
                known.update(map(id, module.modules()))
                if has_weights(module):
                    self.called[module] = calls[-1].context.has_gradients
                    key = self.models.key_of(module)
                    # The taper does not see a model that a compiled function calls.
                    self.models.main = self.models.main or key
                    self.on_model(key)
                    if look:
                        look.name(self.models, key)

        def make_call(call: Call, args: Any, kwargs: Any) -> Any:
            calls.append(call)
            function = call.function()
            context = call.context if has_gradients else replace(call.context, has_gradients=False)
            with context.entered():
                if look is None:
                    return function(*args, **kwargs)
                return look.call(function, call.site, args, kwargs)

        with undo.opened(), register_module_forward_pre_hook(before_module), ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode)
            if look:
                stack.enter_context(look.watching())
            results = taped.tape.play(taped.slot, undo.stand_in, make_call, replaced)
            if look:
                look.judge(results)
                if has_gradients and taped.slot is not None and not look.has_failed:
                    look.differentiate(results, undo.leaves, first_gradient)

    def _at_lowest_scale(self, tape: Tape) -> tuple[dict[int, Tensor], float]:
        """The slots to replace, and the gradient with which to start the backward pass."""
        if self.scale is None:
            return {}, 1.0
        if (slot := tape.slot_of(self.scale)) is not None:
            return {slot: torch.full_like(self.scale, LOWEST_USABLE_SCALE)}, 1.0
        # The loss was scaled inside a module or a compiled function.
        return {}, LOWEST_USABLE_SCALE / max(float(self.scale), LOWEST_USABLE_SCALE)
