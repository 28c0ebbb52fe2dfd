"""Tells which tensors of two versions of a model correspond, and how their first values arose."""

import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ampcheck.hooks.ops import Op, is_view, mutates, outputs_of, storage_of, tensors_in
from ampcheck.hooks.patching import unobserved
from ampcheck.hooks.sketch import norm
from ampcheck.hooks.tags import Tag
from ampcheck.judge.compare import REPEATABLE
from ampcheck.run.observations import Kind
from ampcheck.run.plan import DrawsForAnotherRevision, Recorded
from ampcheck.run.record import Run
from ampcheck.run.watch.draws import RecordDraws
from ampcheck.run.watch.inspection import Inspector
from ampcheck.run.watch.randomness import is_random
from ampcheck.run.watch.state import RunState

_IS_RANDOM = Tag[bool]("is_random")
_BY_TENSOR = (Kind.STATE, Kind.GRADIENT)
_FEWEST_TO_CORRELATE = 4
_OVERWRITES = ("aten::copy_", "aten::fill_", "aten::zero_")


class Start(NamedTuple):
    """What `RecordStart` has found on one rank."""

    draws: Recorded
    random_tensors: set[str]
    """The weights and buffers whose first values depend on a random number."""


class RecordStart(RecordDraws):
    """The inspector that records every draw, and follows those of the set-up into the model."""

    def __init__(self, state: RunState) -> None:
        super().__init__(state, DrawsForAnotherRevision())
        self._random: set[str] | None = None

    def inspect(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.state.has_begun and self._random is None:
            with unobserved():
                tensors = self.state.tensors.items()
                self._random = {name for name, t in tensors if _IS_RANDOM.get(storage_of(t))}
        result = super().inspect(op, args, kwargs)
        if not (self.state.has_begun or is_view(op)):
            inputs = tensors_in(args[1:] if op.name().startswith(_OVERWRITES) else args)
            is_drawn = is_random(op) or any(_IS_RANDOM.get(storage_of(t)) for t in inputs)
            for output in outputs_of(result):
                storage = storage_of(output)
                is_part = mutates(op) and output.nbytes < output.untyped_storage().nbytes()
                _IS_RANDOM.set(storage, is_drawn or (is_part and _IS_RANDOM.get(storage)))
        return result

    def result(self) -> Any:
        return Start(super().result(), self._random or set())


class ListImports(Inspector):
    """The inspector that tells which files the run has imported."""

    @property
    def is_active(self) -> bool:
        return False

    def result(self) -> set[Path]:
        # A lazy module would import itself if it were asked for an attribute.
        specs = (object.__getattribute__(m, "__dict__").get("__file__") for m in _modules())
        return {Path(file).resolve() for file in specs if isinstance(file, str)}


def _modules() -> list[Any]:
    return [each for each in list(sys.modules.values()) if issubclass(type(each), type(sys))]


def same_start(new: Run, old: Run, name: str, old_name: str) -> bool:
    """Whether a tensor of the new code starts with exactly the values of one of the old code."""
    own, other = new.start[name], old.start[old_name]
    return own.shape == other.shape and own.nan_to_num().equal(other.nan_to_num())


def matched_names(new: Run, old: Run, by_values_first: bool = False) -> dict[str, str]:
    """Maps the old code's weights and buffers to the new code's, leaving out those with no match.

    Only tensors of one shape can match. Each test pairs what the surer ones before it have left.
    """

    def has_the_name(old_name: str, name: str) -> bool:
        return old_name == name

    def has_the_values(old_name: str, name: str) -> bool:
        return same_start(new, old, name, old_name)

    def has_both(old_name: str, name: str) -> bool:
        return has_the_name(old_name, name) and has_the_values(old_name, name)

    def has_the_gradient(old_name: str, name: str) -> bool:
        """All LayerNorms start alike, and a layer that was inserted shifts the names after it."""
        own, other = new.first_gradients.get(name), old.first_gradients.get(old_name)
        if own is None or other is None or not has_the_values(old_name, name):
            return False
        return norm(own - other) < REPEATABLE * norm(other)

    first = [has_both, has_the_values] if by_values_first else []
    matched: dict[str, str] = {}
    for shape in dict.fromkeys(_shape(old, name) for name in _tensors(old)):
        old_names, names = ([n for n in _tensors(r) if _shape(r, n) == shape] for r in (old, new))
        for test in has_the_gradient, *first, has_the_name, has_the_values:
            for old_name in list(old_names):
                # Most tensors have kept their name, so that one is tried first.
                candidates = sorted(names, key=lambda name: name != old_name)
                if name := next((each for each in candidates if test(old_name, each)), None):
                    matched[old_name] = name
                    old_names.remove(old_name)
                    names.remove(name)
        matched |= _by_their_ends(old_names, names)
    return matched


def _by_their_ends(old_names: list[str], names: list[str]) -> dict[str, str]:
    """Pairs the names that alone have their last parts, as when a parent module was renamed."""
    matched: dict[str, str] = {}
    for length in range(max((name.count(".") for name in names), default=0) + 1, 0, -1):
        ends: dict[tuple[str, ...], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, own in enumerate(
            [set(old_names) - matched.keys(), {*names} - {*matched.values()}]
        ):
            for name in own:
                ends[tuple(name.split(".")[-length:])][side].append(name)
        matched |= {old[0]: new[0] for old, new in ends.values() if len(old) == len(new) == 1}
    return matched


def _tensors(run: Run) -> list[str]:
    return [name for name in run.sizes if name in run.start]


def _shape(run: Run, name: str) -> tuple[int, ...]:
    """A Linear layer and a 1 x 1 convolution have the same weights."""
    return tuple(length for length in run.state[name].shape if length != 1)


def are_independent(new: Run, old: Run, name: str, old_name: str) -> bool:
    """Whether two random tensors come from other draws, and not from the same ones, rescaled."""
    own, other = new.start[name], old.start[old_name]
    if len(own) < _FEWEST_TO_CORRELATE:
        return True
    return not abs(float(torch.stack([own, other]).double().corrcoef()[0, 1])) > 1 - REPEATABLE


def differ_in_size(new: Run, old: Run, name: str, old_name: str) -> bool:
    """Whether the norms of two random tensors are further apart than chance explains."""
    low, high = sorted([norm(new.start[name]), norm(old.start[old_name])])
    # Six standard deviations of a norm, whose sketch has an error of its own.
    return bool(high - low > 6 / len(new.start[name]) ** 0.5 * high)


def renamed(run: Run, names: dict[str, str], title: str) -> Run:
    """Returns the old code's run under the new code's names, without the tensors that it lacks."""
    observed = {
        key._replace(name=names[key.name]) if key.kind in _BY_TENSOR else key: seen
        for key, seen in run.observed.items()
        if key.kind not in _BY_TENSOR or key.name in names
    }
    return replace(
        run,
        title=title,
        observed=observed,
        state={names[name]: each for name, each in run.state.items() if name in names},
        updates=[
            replace(update, parameters=tuple(names[n] for n in update.parameters if n in names))
            for update in run.updates
        ],
        other_ranks=[renamed(rank, names, title) for rank in run.other_ranks],
    )
