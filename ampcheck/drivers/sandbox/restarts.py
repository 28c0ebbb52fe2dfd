"""Keeps the end of a loader's worker from interrupting a call that waits for the supervisor.

Python takes an interrupted `connect` for one that is under way, and does not repeat `mkdir`. So
system calls are restarted after SIGCHLD.
"""

import _thread
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ampcheck.hooks.patching import Patches

_WAKE_SECONDS = 0.1


def install(patches: Patches) -> None:
    patches.wrap(signal, "signal", _restarting_after_sigchld)
    if sys.version_info < (3, 12):
        patches.in_new_threads(_asking_for_the_gil)


def _restarting_after_sigchld(original: Any, number: int, handler: Any) -> Any:
    previous = original(number, handler)
    if number == signal.SIGCHLD:
        signal.siginterrupt(number, False)
    return previous


@contextmanager
def _asking_for_the_gil() -> Iterator[None]:
    """Has a hidden thread take the GIL now and then, for as long as the calling thread runs.

    A main thread whose wait is restarted leaves the signal pending. In Python 3.11, a traced thread
    then spins at its next function call, until any other thread asks for the GIL.
    """
    running, waking = _thread.allocate_lock(), _thread.allocate_lock()

    def wake() -> None:
        while not running.acquire(timeout=_WAKE_SECONDS):
            pass
        waking.release()

    running.acquire()
    waking.acquire()
    _thread.start_new_thread(wake, ())
    process = os.getpid()
    try:
        yield
    finally:
        running.release()
        if os.getpid() == process:  # A forked child has no copy of the hidden thread.
            waking.acquire()  # A start-up is shared only if it leaves no thread behind.
