"""The numbers that a step computes beside its training: validation losses, metrics, and guards.

No API says which these are, so they are told by their fate. A single number that was reduced from a
larger tensor is a side value if Python reads or tests it, or if nothing is ever made from it. So is
the size of a tensor that is copied to the host. The training loss, and the mean inside a
normalisation, go into further ops instead.

A NaN that goes into an argmax or a comparison is noted too, since their results cannot show it.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ampcheck.instrument import private
from ampcheck.instrument.ops import (
    HALF,
    Op,
    aten,
    is_view,
    mutates,
    overloads,
    storage_of,
    tensors_in,
)
from ampcheck.instrument.patching import Patches, unobserved
from ampcheck.instrument.sites import Site
from ampcheck.instrument.sketch import norms, total
from ampcheck.records.run import SideValue
from ampcheck.virtual.placement import CPU, place_of
from ampcheck.watch.state import RunState

_GUARDS = overloads("nan_to_num nan_to_num_")
_DECIDING = overloads(
    "argmax.default argmin.default max.dim min.dim topk.default sort.default sort.stable "
    "gt.Scalar gt.Tensor ge.Scalar ge.Tensor lt.Scalar lt.Tensor le.Scalar le.Tensor "
    "eq.Tensor ne.Tensor isnan.default nan_to_num.default nan_to_num_.default nansum.default"
)
"""`isfinite` is made of `eq`, and `nanmean` of `nansum`."""
_CAST = aten._to_copy.default


class SideValues:
    """Fills `Run.side_values`. It waits for the device where the step does, and at its end."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._unused: dict[int, tuple[Site, Tensor]] = {}
        """The numbers that no op has taken yet, by storage."""
        self._decided_on: list[tuple[Site, Tensor]] = []
        """The largest value of each tensor that labels or masks were made of. NaN if any is."""
        self._seen: Counter[Site] = Counter()
        self.on_copy: Callable[[Site, Tensor], None] = lambda site, tensor: None
        """Called with each floating tensor that the code copies to the host."""
        self.on_not_finite: Callable[[float], None] = lambda value: None
        """Called when the code looks at a would-be loss that is not finite."""

    def install(self, patches: Patches) -> None:
        for name in ("tolist", "__repr__"):
            patches.wrap(Tensor, name, _with_a_visible_copy)

    def note(self, op: Op, args: tuple[Any, ...], output: Any) -> None:
        """Call it after each op of a forward pass."""
        is_number = isinstance(output, Tensor) and output.numel() == 1 and not output.is_meta
        if op in _DECIDING:
            self._note_decision(args[0])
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
            self._record(site := self._state.site(), norms([output])[0])
            self.on_copy(site, args[0])

    def _note_decision(self, values: Tensor) -> None:
        is_dense = values.layout == torch.strided and not values.is_nested and not values.is_meta
        if is_dense and values.dtype in (torch.float32, *HALF) and values.numel() > 1:
            with unobserved():
                self._decided_on.append((self._state.site(), values.amax()))

    def _look(self, site: Site, tensor: Tensor) -> None:
        self._record(site, value := total(tensor))
        if self._state.has_begun and tensor.requires_grad and not math.isfinite(value):
            self.on_not_finite(value)

    def _record(self, site: Site, value: float) -> None:
        run, step = self._state.run, self._state.step_or_before
        if step not in run.overflowed_steps[-1:]:  # Such as the gradients' norm.
            run.side_values[SideValue(step, site, self._seen[site])] = value
        self._seen[site] += 1

    def end_step(self) -> None:
        for site, tensor in self._unused.values():
            self._record(site, total(tensor))
        sizes = norms(largest for _, largest in self._decided_on)
        for (site, _), size in zip(self._decided_on, sizes, strict=True):
            if math.isnan(size):
                self._record(site, size)
        self._unused.clear()
        self._decided_on.clear()
        self._seen.clear()


def _with_a_visible_copy(original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """For the methods that read a GPU's tensor without an op that a mode would see."""
    is_watched = private.count_dispatch_modes() > 0
    if is_watched and type(tensor) is Tensor and tensor.is_floating_point() and tensor.is_cuda:
        tensor.detach().cpu()
    return original(tensor, *args, **kwargs)


def _is_from_data(tensor: Tensor) -> bool:
    """A loss scale or a step count is a number too, but was never reduced from anything."""
    storage = storage_of(tensor)
    is_one_of_many = isinstance(storage, UntypedStorage) and storage.nbytes() > tensor.itemsize
    is_reduced = hasattr(storage, "_ampcheck_reduced")
    return is_reduced or is_one_of_many or tensor.numel() > 1 or tensor.requires_grad


def _is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda or place_of(tensor) != CPU
