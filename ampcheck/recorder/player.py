"""Plays the taped calls of a step again, on copies of its models."""

import math
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ampcheck.hooks import private
from ampcheck.hooks.ops import in_backward
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.sites import call_user
from ampcheck.hooks.widening import keep_everything_fp32
from ampcheck.numerics.overflow_handling import LOWEST_USABLE_SCALE
from ampcheck.recorder.copies import ModelCopier
from ampcheck.recorder.guard import Guard
from ampcheck.recorder.inspection import Look
from ampcheck.recorder.models import Models, has_weights
from ampcheck.recorder.tape import Call, Context, Pass
from ampcheck.recorder.values import Copier, Slot, tensors_by_path


@dataclass(kw_only=True)
class Player:
    """Plays passes on the same inputs, and with the same random numbers.

        played = Player(models=models, device=device).play(step.passes, look)

    Every play starts from new copies, so none affects the models or the next play.
    """

    models: Models
    device: torch.device
    is_in_job: bool = True
    """Whether the job is still running, so that the play stops before anything unsafe."""
    scale: float | None = None
    """The job's loss scale, by which each pass's result has been multiplied."""
    at_lowest_scale: bool = True
    """Whether to replace that scale by the lowest usable one, at which no overflow is routine."""
    in_fp32: bool = False
    prepare: Callable[[str, nn.Module], object] = lambda key, model: None
    """Gets the key and the copy of each model before it is called, as to apply a fix."""
    modes: Callable[[], Iterable[AbstractContextManager[Any]]] = tuple
    """Returns further modes to enter for a play."""
    on_output: Callable[[str, Tensor], None] | None = None
    """Gets a name and the value of each tensor that a call of a model returns."""

    def play(self, passes: list[Pass], look: Look | None = None, backward: bool = True) -> "Played":
        """Raises `CannotRepeat` if the passes cannot be played, or not safely."""
        played = Played(self, look, ModelCopier(self.is_in_job, self.in_fp32))
        with Patches() as patches:
            patches.enter_context(torch.compiler.set_stance("force_eager"))
            # A cached cast would otherwise keep a copy's weight alive for the job's own region.
            patches.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            patches.callback(played.copier.classes.restore)
            if self.is_in_job:
                patches.enter_context(Guard(played.copier, self.device).watching())
            if self.in_fp32:
                keep_everything_fp32(patches)
            patches.wrap(*private.MODULE_CALL, played.call_a_copy)
            for mode in self.modes():
                patches.enter_context(mode)
            if look:
                patches.enter_context(look.watching())
            for taped in passes:
                played.add(taped, backward)
        return played


@dataclass
class Played:
    """One play, and what came of it."""

    player: Player
    look: Look | None
    copier: ModelCopier
    losses: list[Tensor] = field(default_factory=list)
    """Each pass's result, without the loss scale."""
    names: dict[int, str] = field(default_factory=dict)
    """The name of each copied module, by its id."""
    called: set[str] = field(default_factory=set)
    """The names of the modules that have run."""
    _copies: set[int] = field(default_factory=set)
    _thread: int = field(default_factory=threading.get_ident)
    _gradient_scale: float = 1.0

    def add(self, taped: Pass, backward: bool) -> None:
        player, look, tape = self.player, self.look, taped.tape
        scale, replaced, first_gradient = player.scale or 1.0, {}, 1.0
        self._gradient_scale = scale
        if player.scale is not None and player.at_lowest_scale:
            self._gradient_scale = LOWEST_USABLE_SCALE
            if taped.scale_slot in tape.given:
                scale = LOWEST_USABLE_SCALE
                replaced[taped.scale_slot] = torch.full_like(tape.given[taped.scale_slot], scale)
            else:  # The loss was scaled inside a module or a compiled function, or by DeepSpeed.
                first_gradient = LOWEST_USABLE_SCALE / max(scale, LOWEST_USABLE_SCALE)
        results = tape.play(
            taped.slot, self._stand_in, self._inputs_copier, self._make_call, replaced
        )
        with unobserved():
            self.losses += [each.float().mean() / scale for each in results[:1]]
        if look:
            look.judge(results)
        if backward and not (look and look.has_failed):
            roots = [each for each in results if each.grad_fn is not None]
            if look:
                look.differentiate(roots, self.copier.leaves, first_gradient)
            elif roots:
                gradients = [torch.full_like(each, first_gradient) for each in roots]
                call_user(torch.autograd.backward, roots, gradients)

    @property
    def loss(self) -> float:
        with unobserved():
            return math.fsum(map(float, self.losses))

    @property
    def gradient_norm(self) -> float:
        """Known after a play with backward and with no look."""
        weights = (each for each in self.copier.leaves if isinstance(each, nn.Parameter))
        with unobserved():
            norms = [float(each.grad.float().norm()) for each in weights if each.grad is not None]
        return math.hypot(*norms) / self._gradient_scale

    def _stand_in(self, tensor: Tensor) -> Tensor:
        """A weight among the inputs is then the very one that the model's copy has."""
        copied: Tensor = self.copier.copy(tensor)
        return copied

    def _inputs_copier(self, fill: Callable[[Slot], Tensor]) -> Copier:
        return _InputsCopier(fill, self.copier)

    def _make_call(self, call: Call, args: Any, kwargs: Any) -> Any:
        context = Context(call.context.has_gradients, {}) if self.player.in_fp32 else call.context
        function = call.function()
        if isinstance(function, nn.Module):
            function = self._copy_of(function)
        elif call.is_compiled:
            function = self.copier.copy(function)
        with context.entered():
            if self.look is None:
                result = call_user(lambda: function(*args, **kwargs))
            else:
                result = self.look.call(function, call.site, args, kwargs)
        if self.player.on_output and (call.is_of_a_model or call.is_compiled):
            for path, tensor in tensors_by_path(result).items():
                self.player.on_output(f"the output{path} of {call.name}", tensor)
        return result

    def call_a_copy(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Code may also reach a model through a global variable or an argument."""
        is_ours = threading.get_ident() == self._thread or in_backward()
        if id(module) in self.names:
            self.called.add(self.names[id(module)])
        if not is_ours or id(module) in self._copies:
            return original(module, *args, **kwargs)
        return self._copy_of(module)(*args, **kwargs)

    def _copy_of(self, module: nn.Module) -> nn.Module:
        models = self.player.models
        module = self.copier.original_of(module)
        key = models.key_of(module) if has_weights(module) else models.holding(module)
        whole = self.copier.module(module if key is None else models[key])
        if id(whole) not in self._copies:
            if key is not None:
                models.main = models.main or key  # The taper does not see a compiled call's model.
                self.player.prepare(key, whole)
                self.names.update({id(each): name for name, each in models.names(key, whole)})
            if self.look and key is not None:
                self.look.name(self.names, whole)
        copied = self.copier.module(module)
        self._copies.update(map(id, (*whole.modules(), *copied.modules())))
        return copied


class _InputsCopier(Copier):
    """A tape keeps the job's own modules, functions and arrays. A play gets copies of them."""

    def __init__(self, fill: Callable[[Slot], Tensor], copier: ModelCopier) -> None:
        super().__init__(fill)
        self._copier = copier

    def other(self, value: Any) -> Any:
        return value if isinstance(value, nn.Module) else self._copier.copy(value)
