"""Observes a run's state: every tensor that persists from one step to the next."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks.ops import dtype_name, storage_of
from ampcheck.hooks.patching import unobserved
from ampcheck.hooks.sketch import WIDTH, Sketches, norms, sketches_of
from ampcheck.run import weights
from ampcheck.run.observations import Key, Kind, Observation
from ampcheck.run.record import StateTensor
from ampcheck.run.watch import lineage
from ampcheck.run.watch.state import RunState
from ampcheck.run.watch.variables import Search

_MOST_VARIABLES = 1000


class StateTensors:
    """Records each state tensor when it is first seen, and again at the end of the run.

    A weight or buffer is stored as a sketch. An optimizer moment starts at zero and is compared
    only by magnitude, so just its norm is stored. Any other tensor may be a whole data set, so only
    a sample of it is stored.
    """

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._follows_lineage = state.plan.mode.is_16_bit
        self._kept = 0
        self.roots: list[Any] = []
        """The objects from which the search for the user's variables starts."""
        self.files: set[str] = set()
        """The user's source files that the search has come across."""

    def begin(self, buffers: set[str]) -> None:
        state = self._state
        for name, tensor in state.tensors.items():
            self._add(name, tensor, "buffer" if name in buffers else "weight")
        self._record(sketches_of(state.tensors), state.step)
        self._find_variables()

    def note_dtypes(self) -> None:
        """Records the dtypes again, since FSDP1 casts buffers only in the first forward pass."""
        for name, tensor in self._state.tensors.items():
            if name in self._state.run.state:
                self._state.run.state[name].dtype = dtype_name(tensor.dtype)

    def before_step(self) -> None:
        """Looks for new state at steps 1, 2, 4, 8 and so on, since most of it appears early."""
        if self._state.step.bit_count() == 1:
            self._find_moments()
            self._find_variables()

    def finish(self, steps: int) -> None:
        """Records the state as that after `steps` steps."""
        state = self._state
        self._find_moments()
        started = (name for name in state.tensors if Key(Kind.STATE, name, 0) in state.run.observed)
        model = {name: state.tensors[name] for name in started}
        moments, variables = state.moments(), state.variable_tensors()
        self._record(sketches_of(model) | _norms(moments) | _samples(variables), steps)
        for name, tensor in (model | moments | variables).items():
            stored = state.run.state[name]
            stored.rounding = stored.rounding or lineage.rounding_of(name, tensor)
            stored.is_carried = stored.role != "other" or lineage.descends_from(name, tensor)
        for name, tensor in variables.items():
            stored = state.run.state[name]
            sources = (each for each in lineage.origins_of(tensor) if each in model)
            alike = (each for each in sources if state.run.state[each].size == stored.size)
            stored.averages = next(alike, None)
        # Without a path to it, a tensor that each step computes afresh may be any temporary.
        for name in variables.keys() - state.variables.keys() if self._follows_lineage else ():
            if not state.run.state[name].is_carried:
                del state.run.observed[Key(Kind.STATE, name, steps)]

    def _add(self, name: str, tensor: Tensor, role: Any) -> None:
        size, dtype = weights.local(tensor).numel(), dtype_name(tensor.dtype)
        stored = self._state.run.state[name] = StateTensor(role=role, size=size, dtype=dtype)
        with unobserved():
            stored.shape = tuple(tensor.shape)
            stored.is_trained = tensor.is_leaf and tensor.requires_grad
        if role == "moment":
            stored.key, _, stored.weight = name.partition(" of ")
        lineage.start_following(name, tensor)

    def _record(self, values: Sketches, step: int) -> None:
        for name, each in values.items():
            self._state.run.observed[Key(Kind.STATE, name, step)] = Observation(values=each)

    def _find_moments(self) -> None:
        run = self._state.run
        with unobserved():
            zero = Observation(values=torch.zeros(1, device="cpu"))
            for name, moment in self._state.moments().items():
                if name not in run.state:
                    self._add(name, moment, "moment")
                    run.observed[Key(Kind.STATE, name, 0)] = zero

    def _find_variables(self) -> None:
        state = self._state
        if not state.plan.has_reference:
            return  # A script that runs as written has no reference.
        found: dict[str, Tensor] = {}
        with unobserved():
            known = [*state.trained_tensors(), *state.variable_tensors().values()]
            storages = {id(storage_of(tensor)) for tensor in known}
            # Under FSDP, a module's attributes are views of memory that is repeatedly freed.
            search = Search(self.roots, skipped=state.module_names if state.shards else ())
            named = list(search.variables())
            paths = {variable.name: variable for variable, _ in named}
            candidates = [(variable.name, tensor) for variable, tensor in named]
            if not state.shards:
                # A gradient outlives its step too, and is compared elsewhere.
                gradients = (t.grad for t in state.tensors.values() if t.is_leaf)
                of_gradients = {id(storage_of(each)) for each in gradients if each is not None}
                survivors = state.survivors.tensors().items()
                candidates += [
                    (n, t) for n, t in survivors if id(storage_of(t)) not in of_gradients
                ]
            state.run.unkept_variables = 0
            for name, tensor in candidates:
                if id(storage_of(tensor)) in storages or name in state.run.state:
                    continue
                storages.add(id(storage_of(tensor)))
                if self._kept >= _MOST_VARIABLES:
                    state.run.unkept_variables += 1
                    continue
                self._kept += 1
                found[name] = tensor
                if name in paths:
                    state.variables[name] = paths[name]
                self._add(name, tensor, "other")
        self.files |= search.files
        self._record(_samples(found), state.step)


def _norms(tensors: Mapping[str, Tensor]) -> Sketches:
    sizes = norms(tensors.values())
    with unobserved():
        return {
            name: torch.tensor([size], device="cpu")
            for name, size in zip(tensors, sizes, strict=True)
        }


def _samples(tensors: Mapping[str, Tensor]) -> Sketches:
    """Sketches a sample of each tensor. The stride is odd so as not to line up with rows."""
    with unobserved():
        flats = {name: tensor.detach().reshape(-1) for name, tensor in tensors.items()}
        return sketches_of({n: flat[:: len(flat) // WIDTH * 2 + 1] for n, flat in flats.items()})
