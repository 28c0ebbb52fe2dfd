"""Shortens a script's epochs, so that it reaches its validation and its checkpoint."""

import os
import threading
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakKeyDictionary, WeakSet

from torch.utils.data import DataLoader

from ampcheck.hooks import private
from ampcheck.hooks.patching import Patches
from ampcheck.integrations.training_loops import end_the_epoch

FEW_BATCHES = 4


@dataclass
class _Pass:
    """One pass over a DataLoader."""

    batches: int = 0
    batches_at_update: int = 0
    """How many it had given at the latest update. Above 0 only if it feeds the training."""
    most: int | None = None
    is_over: bool = False


class _OwnPass:
    """An epoch of an endless loader, which is cut short in place of the iterator behind it."""

    def __init__(self, batches: Iterator[Any], next_batch: Callable[[Any, Any], Any]) -> None:
        self._batches, self._next_batch = batches, next_batch

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._next_batch(lambda _: next(self._batches), self)


def _is_endless(loader: DataLoader[Any]) -> bool:
    """Whether a subclass counts out epochs from a sampler that repeats for ever, as YOLO's does."""
    has_own_epochs = {"__iter__", "__len__"} <= vars(type(loader)).keys()
    return has_own_epochs and not isinstance(loader.batch_sampler, Sized | None)


class ShortEpochs:
    """From `start` on, every pass over a DataLoader ends early, as with `limit_train_batches`.

    The training pass ends at once, and later ones after a few batches. Passes that another thread
    consumes are left alone, since each run would cut those at another batch.
    """

    def __init__(self) -> None:
        self._passes: WeakKeyDictionary[Any, _Pass] = WeakKeyDictionary()
        self._place = os.getpid(), threading.get_ident()
        self._endless: set[type] = set()
        self._feeders: WeakSet[Any] = WeakSet()
        """Each is the one iterator from which an endless loader takes all its epochs."""
        self._batches_in_a_step = 0
        self._has_started = self._has_new_pass = False
        self.is_under_way = False
        """True from `start` to the first update of the next epoch, if there is an epoch to end."""

    def install(self, patches: Patches) -> None:
        self._patches = patches
        patches.wrap(DataLoader, "__iter__", self._begin_pass)
        patches.wrap(private.LoaderIterator, "__next__", self._next_batch)

    @property
    def worker_processes(self) -> set[int]:
        iterators = [*self._passes, *self._feeders]
        return {pid for iterator in iterators for pid in private.worker_pids(iterator)}

    @property
    def has_a_loader(self) -> bool:
        return self._batches_in_a_step > 0

    @property
    def _limit(self) -> int:
        """The next epoch must last for an update, also if its loader is read one batch ahead."""
        return max(FEW_BATCHES, self._batches_in_a_step + 1)

    def _begin_pass(self, original: Any, loader: DataLoader[Any]) -> Any:
        iterator, kind = original(loader), type(loader)
        if not _is_endless(loader):
            return self._added(iterator)
        self._feeders.add(iterator)
        if kind not in self._endless:
            self._endless.add(kind)
            self._patches.wrap(kind, "__iter__", self._begin_own_pass)
        return iterator

    def _begin_own_pass(self, original: Any, loader: DataLoader[Any]) -> Any:
        return self._added(_OwnPass(original(loader), self._next_batch))

    def _added(self, iterator: Any) -> Any:
        self._passes[iterator] = _Pass(most=self._limit if self._has_started else None)
        return iterator

    def _next_batch(self, original: Any, iterator: Any) -> Any:
        known = self._passes.get(iterator)
        if known is None or (os.getpid(), threading.get_ident()) != self._place:
            return original(iterator)
        try:
            if known.most is not None and known.batches >= known.most:
                raise StopIteration
            batch = original(iterator)
        except StopIteration:
            known.is_over = True
            raise
        self._has_new_pass |= self._has_started and known.batches == 0
        known.batches += 1
        return batch

    def note_update(self) -> None:
        self.is_under_way &= not self._has_new_pass
        for known in self._passes.values():
            if not known.is_over:
                in_this_step = known.batches - known.batches_at_update
                self._batches_in_a_step = max(self._batches_in_a_step, in_this_step)
                known.batches_at_update = known.batches

    def start(self) -> None:
        self.is_under_way = end_the_epoch() or self.has_a_loader
        self._has_started = self.is_under_way
        for known in self._passes.values() if self._has_started else ():
            known.most = known.batches + (0 if known.batches_at_update else self._limit)
