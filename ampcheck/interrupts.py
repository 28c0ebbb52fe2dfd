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
"""How long an interrupt waits for a safe moment, and then between attempts to raise it."""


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


class _Interrupt:
    """An interrupt that is remembered until it has ended the check.

    Python raises `KeyboardInterrupt` wherever the main thread happens to be. Inside `__del__` or a
    weakref callback it is printed and dropped, and a bare `except` drops it too. Inside ampcheck's
    own set-up, it could leave torch patched. So it first waits for `stop_if_interrupted`. If that
    takes too long, it is raised wherever the code is, again and again until it gets through.
    """

    def __init__(self) -> None:
        self.is_pending = False
        self._owner = os.getpid()
        self._is_open, self._lock = True, threading.Lock()
        self._ignored_sigint = signal.getsignal(signal.SIGINT) == signal.SIG_IGN

    def handle(self, previous: Any, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._owner:  # A forked child, such as a loader's worker.
            previous(number, frame)
        elif not self.is_pending:
            try:
                previous(number, frame)
            except KeyboardInterrupt:
                self.is_pending = True
                # A background job ignores SIGINT, which the next attempts need.
                if self._ignored_sigint:
                    signal.signal(signal.SIGINT, partial(self.handle, previous))
                # Not `threading.Thread`, into which a run would enter its modes.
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
            pass  # Waits for a signal that is being sent.
        if self._ignored_sigint and self.is_pending:
            signal.signal(signal.SIGINT, signal.SIG_IGN)


_interrupts: list[_Interrupt] = []


@contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C inside always ends as a `KeyboardInterrupt`, whatever the code does with it.

    A handler of the user's own is still called, and decides whether the signal is an interrupt.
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
    """Call it where a `KeyboardInterrupt` is safe to raise, such as between two steps."""
    if _interrupts and _interrupts[-1].is_pending:
        raise KeyboardInterrupt


def _raise_if_pending(interrupt: _Interrupt) -> None:
    if interrupt.is_pending and not _is_cleaning_up():
        raise KeyboardInterrupt


def _is_cleaning_up() -> bool:
    """Whether a `KeyboardInterrupt` is already on its way up, through `finally` and `__exit__`."""
    error = sys.exception()
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _interrupt_main_thread() -> None:
    if sys.platform == "win32":
        _thread.interrupt_main()
    else:  # A real signal also ends a wait, such as that for a worker.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def _put_back(number: int, ours: Any, previous: Any) -> None:
    if signal.getsignal(number) is ours:
        signal.signal(number, previous)
