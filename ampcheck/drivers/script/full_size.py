"""Brings a script's batches to the production size, and keeps it within the host's memory."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from ampcheck.hooks import private
from ampcheck.hooks.patching import Patches
from ampcheck.run.batches import batch_size_of
from ampcheck.run.growing import Shape, grown

_SHARE_OF_FREE_MEMORY = 0.8


def grow_batches(patches: Patches, shape: Shape, on_grown: Callable[[], None]) -> None:
    """Makes every DataLoader join as many of its batches as `shape` needs."""

    def next_batch(original: Any, loader: Any) -> Any:
        def others() -> Iterator[Any]:
            while True:
                try:
                    yield original(loader)
                except StopIteration:
                    return

        batch, loader_size = original(loader), private.loader_batch_size(loader)
        if batch_size_of(batch, loader_size) is None:
            return batch
        on_grown()
        return grown(batch, others(), shape, loader_size)

    patches.wrap(private.LoaderIterator, "__next__", next_batch)


def limit_memory() -> None:
    """Makes an allocation fail in this process before the host would run out of memory."""
    if sys.platform == "linux":
        process = psutil.Process()
        free = int(_SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available)
        limit, hard = process.memory_info().data + free, process.rlimit(psutil.RLIMIT_DATA)[1]
        process.rlimit(psutil.RLIMIT_DATA, (limit if hard < 0 else min(limit, hard), hard))
