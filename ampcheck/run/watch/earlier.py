"""Follows the tensors that a window of late steps has from the steps before it.

They may come from the weights, as an agent's actions do. So they are no constants, and if they are
labels, two runs with different ones have not had the same batch.
"""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from ampcheck.hooks.ops import storage_of
from ampcheck.hooks.patching import unobserved
from ampcheck.hooks.sketch import checksum
from ampcheck.hooks.tags import Tag
from ampcheck.run.observations import Key, Kind, Observation
from ampcheck.run.watch import choices
from ampcheck.run.watch.state import RunState

_LABELS = Tag[tuple[object, int | None]]("earlier_labels")
"""The checksum of the earlier labels behind a tensor, or None if nothing earlier is behind it."""
_KEY = Key(Kind.INPUTS, "earlier labels", step=0)
_EXACT = 2**24
"""float32 holds every whole number below this."""


class Earlier:
    """Call its methods only with tensors that come from no weight within the window."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._mark = object()
        """Tells this window's tags from those of an earlier one."""

    @cached_property
    def _loaded(self) -> set[int]:
        """The ids of the storages of the weights and buffers, which every run has loaded alike."""
        return {id(storage_of(tensor)) for tensor in self._state.tensors.values()}

    def is_behind(self, tensor: Tensor) -> bool:
        return self._labels_of(tensor) is not None

    def pass_on(self, inputs: list[Tensor], outputs: Iterable[Tensor]) -> None:
        sums = [each for each in map(self._labels_of, inputs) if each is not None]
        for output in outputs:
            _LABELS.set(storage_of(output), (self._mark, sum(sums) if sums else None))

    def note_use(self, inputs: list[Tensor]) -> None:
        """Call it with the tensors that an op combines with results of the weights."""
        observed = self._state.run.observed
        if labels := sum(self._labels_of(tensor) or 0 for tensor in inputs):
            before = int(observed[_KEY].values) if _KEY in observed else 0
            with unobserved():
                values = torch.tensor([float((before + labels) % _EXACT)], device="cpu")
            observed[_KEY] = Observation(values=values)

    def _labels_of(self, tensor: Tensor) -> int | None:
        storage = storage_of(tensor)
        mark, labels = _LABELS.get(storage) or (None, None)
        if mark is not self._mark:
            labels = 0
            if id(storage) in self._loaded:
                labels = None
            elif choices.has_plain_values(tensor) and not tensor.is_floating_point():
                labels = checksum(tensor)
            _LABELS.set(storage, (self._mark, labels))
        return labels
