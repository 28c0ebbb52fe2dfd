"""Shows that a long check is still at work."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import NamedTuple

from ampcheck.interrupts import stop_if_interrupted
from ampcheck.report.text import first_line, printable

TERMINAL_DELAY = 1.0
TERMINAL_INTERVAL = 0.2
LOG_INTERVAL = 20.0


class Status(NamedTuple):
    """How a display shows a line that is later replaced."""

    show: str
    erase: str


# Saves the cursor and switches wrapping off, so that pytest's own line goes on undisturbed.
TERMINAL = Status(show="\x1b7\x1b[?7l\x1b[K {}\x1b[?7h\x1b8", erase="\x1b[K")
# Jupyter knows no escape codes, but a carriage return writes over the line.
NOTEBOOK = Status(show="\rampcheck: {:<80.80}", erase=f"\r{'':<90}\r")


def status_for(is_terminal: bool) -> Status | None:
    return TERMINAL if is_terminal and os.environ.get("TERM") != "dumb" else None


class Progress:
    """A status that changes in place, or without `status` a line now and then, as in a log."""

    def __init__(self, write: Callable[[str], object], status: Status | None) -> None:
        self._write, self._status = write, status
        self._test = ""
        self._left = 0
        self._due = 0.0
        self._shown = False

    @contextmanager
    def of(self, test: str, left: int = 0) -> Iterator[None]:
        """`left` is how many tests follow this one."""
        self._test, self._left, self._shown = test, left, False
        self._due = monotonic() + (TERMINAL_DELAY if self._status else LOG_INTERVAL)
        try:
            yield
        finally:
            if self._shown and self._status:
                self._write(self._status.erase)

    def show(self, text: str) -> None:
        """Called between steps, which is also the safe moment to stop for Ctrl-C."""
        stop_if_interrupted()
        if monotonic() < self._due:
            return
        self._due = monotonic() + (TERMINAL_INTERVAL if self._status else LOG_INTERVAL)
        text = printable(first_line(text))
        text += f"; {self._left} more to come" if self._left else ""
        if self._status:
            self._write(self._status.show.format(f"{self._test.rpartition('::')[2]}: {text}"))
        else:
            start = "" if self._shown else "\n"
            self._write(f"{start}ampcheck: {printable(self._test)}: {text}\n")
        self._shown = True
