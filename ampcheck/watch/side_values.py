"""The numbers that a step computes beside its training: validation losses, metrics, and guards.

No API says which these are, so they are told by their fate. A single number that was reduced from a
larger tensor is a side value if Python reads or tests it, or if nothing is ever made from it. So is
the size of a tensor that is copied to the host. The training loss, and the mean inside a
normalisation, go into further ops instead.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor, UntypedStorage

from ampcheck.instrument.ops import Op, aten, is_view, mutates, overloads, storage_of, tensors_in
from ampcheck.instrument.sites import Site
from ampcheck.instrument.sketch import norms, total
from ampcheck.records.run import SideValue
from ampcheck.virtual.placement import CPU, place_of
from ampcheck.watch.state import RunState

_GUARDS = overloads("nan_to_num nan_to_num_")
_CAST = aten._to_copy.default


class SideValues:
    """Fills `Run.side_values`. It waits for the device only where the step does so anyway."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._unused: dict[int, tuple[Site, Tensor]] = {}
        """The numbers that no op has taken yet, by storage."""
        self._seen: Counter[Site] = Counter()
        self.on_not_finite: Callable[[float], None] = lambda value: None
        """Called when the code looks at a would-be loss that is not finite."""

    def note(self, op: Op, args: tuple[Any, ...], output: Any) -> None:
        """Call it after each op of a forward pass."""
        is_number = isinstance(output, Tensor) and output.numel() == 1
        if not (self._unused or is_number or op is _CAST) or is_view(op):
            return
        inputs = tensors_in(args)
        is_float = isinstance(output, Tensor) and output.is_floating_point()
        is_looked_at = op in _GUARDS or not (is_float or mutates(op))
        for tensor in inputs:
            entry = self._unused.pop(id(storage_of(tensor)), None) if tensor.numel() == 1 else None
            if entry and is_looked_at:
                self._look(entry[0], tensor)
        if is_number and any(map(_is_from_data, inputs)):
            storage = storage_of(output)
            storage._ampcheck_reduced = True  # A count too, since it may be added to a float.
            if is_float:
                self._unused[id(storage)] = self._state.site(), output.detach()
        elif is_float and op is _CAST and _is_on_gpu(args[0]) and not _is_on_gpu(output):
            self._record(self._state.site(), norms([output])[0])

    def _look(self, site: Site, tensor: Tensor) -> None:
        self._record(site, value := total(tensor))
        if tensor.requires_grad and not math.isfinite(value):
            self.on_not_finite(value)

    def _record(self, site: Site, value: float) -> None:
        state = self._state
        if state.step not in state.run.overflowed_steps[-1:]:  # Such as the gradients' norm.
            state.run.side_values[SideValue(state.step, site, self._seen[site])] = value
        self._seen[site] += 1

    def end_step(self) -> None:
        for site, tensor in self._unused.values():
            self._record(site, total(tensor))
        self._unused.clear()
        self._seen.clear()


def _is_from_data(tensor: Tensor) -> bool:
    """A loss scale or a step count is a number too, but was never reduced from anything."""
    storage = storage_of(tensor)
    is_one_of_many = isinstance(storage, UntypedStorage) and storage.nbytes() > tensor.itemsize
    is_reduced = hasattr(storage, "_ampcheck_reduced")
    return is_reduced or is_one_of_many or tensor.numel() > 1 or tensor.requires_grad


def _is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda or place_of(tensor) != CPU
