"""Finds state by what it is: memory that a step writes outside autograd, and that outlives it.

This finds an average wherever the code keeps it, as in an object with slots, in a class attribute
or in a library's native container. variables.py finds most state too, and gives it a better name.
"""

from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from ampcheck.hooks.ops import HALF, storage_of
from ampcheck.hooks.sites import Site


class Survivors:
    """Remembers which line last wrote each storage, for as long as the storage lives."""

    def __init__(self) -> None:
        self._writes: WeakKeyDictionary[Any, tuple[Site, torch.dtype]] = WeakKeyDictionary()

    def note_write(self, tensor: Tensor, site: Site) -> None:
        storage = storage_of(tensor)
        if isinstance(storage, UntypedStorage) and tensor.dtype in (torch.float32, *HALF):
            self._writes.pop(storage, None)  # The order of the writes must be that of a step.
            self._writes[storage] = site, tensor.dtype

    def tensors(self) -> dict[str, Tensor]:
        """Returns a flat view of each living storage. Call it inside `unobserved`.

        A name is the same in every run and step, even if each step makes the tensor anew.
        """
        found: dict[str, Tensor] = {}
        counts: Counter[str] = Counter()
        for storage, (site, dtype) in list(self._writes.items()):
            if storage.nbytes() and storage.device.type != "meta":
                flat = torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
                name = f"the tensor of {len(flat):,} that {site.in_full} writes"
                counts[name] += 1
                found[name if counts[name] == 1 else f"{name} ({counts[name]})"] = flat
        return found
