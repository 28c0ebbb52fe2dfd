"""Makes SIGTERM, with which a CI runner cancels a job, clean up and report as Ctrl-C does."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def interrupting_on_sigterm() -> Iterator[None]:
    """A handler that someone else has set stays."""
    owner = os.getpid()

    def interrupt(number: int, frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)  # A second one does not wait for the clean-up.
        if os.getpid() != owner:  # A forked child, such as a pool's worker, just ends.
            signal.raise_signal(number)
        raise KeyboardInterrupt

    is_free = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if not is_free or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
