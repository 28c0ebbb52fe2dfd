"""Gives a reference the random numbers that the mixed run drew before its first step.

Code may draw more numbers in one dtype than in another, as transformers does when it initialises a
copy of a 16-bit weight in vain. Every later weight and data set would then differ. So the state of
the generator is saved before each draw, and restored for the same draw on the same line.
"""

from collections import Counter
from collections.abc import Hashable
from math import prod
from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks.ops import Op, OpMode, in_backward, op_name, pass_on
from ampcheck.hooks.patching import unobserved
from ampcheck.hooks.sites import stack_as_text
from ampcheck.run.plan import DrawsForAnotherRevision, Recorded
from ampcheck.run.watch.inspection import Inspector
from ampcheck.run.watch.randomness import is_random
from ampcheck.run.watch.state import RunState
from ampcheck.virtual.gpu import active_gpu

_MOST_SAVED = 1024
"""The most states to save for one line. Its later draws simply follow from these."""


class _Draws:
    """Gives each draw of the set-up a key, which is the same in every run.

    For another revision, the draws of the steps get keys too, since added logging may draw numbers.
    Its code may have been moved or rewritten, so each draw has several, with the most exact first.
    """

    def __init__(self, state: RunState, recorded: Recorded) -> None:
        self._state = state
        self._is_for_other_code = isinstance(recorded, DrawsForAnotherRevision)
        self._counts: Counter[Hashable] = Counter()

    def keys(self, op: Op, args: tuple[Any, ...]) -> list[Hashable]:
        draws = self._descriptions(op, args) if is_random(op) and not in_backward() else []
        self._counts.update(draws)
        return [(draw, self._counts[draw]) for draw in draws if self._counts[draw] <= _MOST_SAVED]

    def _descriptions(self, op: Op, args: tuple[Any, ...]) -> list[Hashable]:
        if self._is_for_other_code:
            step, trains = self._state.step_or_before, torch.is_grad_enabled()
            stack, libraries = stack_as_text(), stack_as_text(only_libraries=True)
            places: list[Hashable] = [stack, (step, stack)]
            if libraries:  # The line that calls a framework's `fit` may have been edited.
                places.append(("in", libraries))
            places += [(step, stack[:1], trains), (step, trains), step]
            return [(op_name(op), _count_of(args), place) for place in places]
        if self._state.has_begun:
            return []
        sizes = [value.shape if isinstance(value, Tensor) else value for value in args]
        return [(self._state.site(), op_name(op), repr(sizes))]

    def generators(self, kwargs: dict[str, Any]) -> list[Any]:
        if (own := kwargs.get("generator")) is not None:
            return [own]
        device = self._state.device
        if device.type == "cpu" or active_gpu() or not torch.cuda.is_initialized():
            return [torch.default_generator]
        return [torch.default_generator, torch.cuda.default_generators[device.index or 0]]


def _count_of(args: tuple[Any, ...]) -> int:
    """Returns how many numbers an op draws, or for `randperm` how many it shuffles."""
    for value in args:
        if isinstance(value, Tensor | list | tuple):
            return value.numel() if isinstance(value, Tensor) else prod(value)
    return int(args[0]) if args else 0


class RecordDraws(Inspector):
    """The inspector that saves the states."""

    def __init__(self, state: RunState, recorded: Recorded | None = None) -> None:
        super().__init__(state)
        self._recorded = recorded or Recorded()
        self._draws = _Draws(state, self._recorded)

    def inspect(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if keys := self._draws.keys(op, args):
            with unobserved():
                states = [generator.get_state() for generator in self._draws.generators(kwargs)]
            self._recorded.values.update(dict.fromkeys(keys, states))
        return pass_on(op, args, kwargs)

    def result(self) -> Recorded:
        return self._recorded


class GivenDraws(OpMode):
    """The dispatch mode that restores the states in `Plan.draws`."""

    def __init__(self, state: RunState) -> None:
        super().__init__()
        self._state, self._draws = state, _Draws(state, state.plan.draws[0])
        self._replaced: dict[tuple[int, ...], list[Tensor]] = {}
        """The state that each draw was given, by a checksum of the one that it had."""

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_random(op):
            recorded = self._state.plan.draws[self._state.rank].values
            known = (recorded[key] for key in self._draws.keys(op, args) if key in recorded)
            with unobserved():
                self._restore(self._draws.generators(kwargs), next(known, []))
        return pass_on(op, args, kwargs)

    def _restore(self, generators: list[Any], states: list[Tensor]) -> None:
        own = tuple(hash(bytes(generator.get_state().tolist())) for generator in generators)
        if in_backward():
            # Checkpointing rewinds the generator, and must then draw what the forward pass did.
            states = self._replaced.get(own, [])
        else:
            self._replaced[own] = states
        for generator, saved in zip(generators, states, strict=False):
            generator.set_state(saved)
