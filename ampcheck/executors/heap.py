"""Spares a case's runs the time that Python and the C library spend on tidying memory."""

import ctypes
import gc
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT_BLOCK = 32 * 2**20
"""The most that glibc allows. By itself it comes to this too, once it has freed such a block."""
_MOST_KEPT, _USUALLY_KEPT = 2**30, 2 * _LARGEST_KEPT_BLOCK
_aside, _uses = threading.Lock(), count()


@contextmanager
def older_objects_set_aside() -> Iterator[None]:
    """A collection then looks only at newer objects, and not at all that libraries imported.

    Only the outermost use sets anything aside. For several cases, enter it once around them all.
    """
    if next(_uses):
        gc.collect()  # What an earlier case left behind would otherwise stay.
    if _aside.locked():
        yield
        return
    with _aside:
        gc.freeze()
        try:
            yield
        finally:
            gc.unfreeze()


@contextmanager
def freed_memory_kept() -> Iterator[None]:
    """glibc hands a step's tensors back to the system, which zeroes them again for the next."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
    libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, _USUALLY_KEPT)
        libc.malloc_trim(0)
