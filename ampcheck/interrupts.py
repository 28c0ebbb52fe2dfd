"""Stops a check on Ctrl-C, and on the SIGTERM with which a CI runner cancels a job."""

import _thread
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

_RETRY_SECONDS = 0.5
"""How long an interrupt waits for a safe point, and then between attempts to raise it."""


@contextmanager
def interrupting_on_sigterm() -> Iterator[None]:
    """Turns SIGTERM into `KeyboardInterrupt`, unless another handler is already installed."""
    owner = os.getpid()

    def interrupt(number: int, frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)  # A second SIGTERM kills the process at once.
        if os.getpid() != owner:  # A forked child, such as a pool worker, just exits.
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


class _Interrupt:
    """Remembers an interrupt until it has actually stopped the check.

    Python raises `KeyboardInterrupt` wherever the main thread happens to be. Inside `__del__` or a
    weakref callback it is printed and dropped, and a bare `except` drops it too. Inside ampcheck's
    own set-up, it could leave torch patched. So the interrupt first waits for the next call of
    `stop_if_interrupted`. If that takes too long, it is raised wherever the code is, repeatedly,
    until it gets through.
    """

    def __init__(self) -> None:
        self.is_pending = False
        self._owner = os.getpid()
        self._is_open, self._lock = True, threading.Lock()
        self._ignored_sigint = signal.getsignal(signal.SIGINT) == signal.SIG_IGN

    def handle(self, previous: Any, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._owner:  # This is a forked child, such as a DataLoader worker.
            previous(number, frame)
        elif not self.is_pending:
            try:
                previous(number, frame)
            except KeyboardInterrupt:
                self.is_pending = True
                # A background job ignores SIGINT, but the retries are sent as SIGINT.
                if self._ignored_sigint:
                    signal.signal(signal.SIGINT, partial(self.handle, previous))
                # `threading.Thread` is patched during a run to enter the run's torch modes, so use
                # the low-level call.
                _thread.start_new_thread(self._insist, ())
        elif self._is_open and not _is_cleaning_up():
            raise KeyboardInterrupt

    def _insist(self) -> None:
        while self._is_open:
            time.sleep(_RETRY_SECONDS)
            with self._lock:
                if self._is_open and callable(signal.getsignal(signal.SIGINT)):
                    _interrupt_main_thread()

    def close(self) -> None:
        self._is_open = False
        with self._lock:
            pass  # Taking the lock waits for any signal that is being sent.
        if self._ignored_sigint and self.is_pending:
            signal.signal(signal.SIGINT, signal.SIG_IGN)


_interrupts: list[_Interrupt] = []


@contextmanager
def interruptible() -> Iterator[None]:
    """Makes Ctrl-C end this block with `KeyboardInterrupt`, even if the code inside swallows it.

    A signal handler that the user installed is still called, and decides whether the signal counts
    as an interrupt.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    interrupt = _Interrupt()
    with ExitStack() as stack:
        stack.callback(_raise_if_pending, interrupt)
        for number in signal.SIGINT, signal.SIGTERM:
            if callable(previous := signal.getsignal(number)):
                signal.signal(number, handler := partial(interrupt.handle, previous))
                stack.callback(_put_back, number, handler, previous)
        _interrupts.append(interrupt)
        stack.callback(_interrupts.pop)
        stack.callback(interrupt.close)
        yield


def stop_if_interrupted() -> None:
    """Raises a pending `KeyboardInterrupt`. Call it at safe points, such as between two steps."""
    if _interrupts and _interrupts[-1].is_pending:
        raise KeyboardInterrupt


def _raise_if_pending(interrupt: _Interrupt) -> None:
    if interrupt.is_pending and not _is_cleaning_up():
        raise KeyboardInterrupt


def _is_cleaning_up() -> bool:
    """Whether a `KeyboardInterrupt` is already propagating through `finally` and `__exit__`."""
    error = sys.exception()
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _interrupt_main_thread() -> None:
    if sys.platform == "win32":
        _thread.interrupt_main()
    else:  # A real signal also interrupts a blocking call, such as a wait for a worker.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def _put_back(number: int, ours: Any, previous: Any) -> None:
    if signal.getsignal(number) is ours:
        signal.signal(number, previous)
