"""Spares a case's runs the time that Python's garbage collector spends on imported libraries."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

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
