"""Shows progress, so that the user can see that a long check is still running."""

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
    """The format strings with which a display shows a status line, and later erases it."""

    show: str
    erase: str


# This saves the cursor and turns wrapping off, so that pytest's own line is not disturbed.
TERMINAL = Status(show="\x1b7\x1b[?7l\x1b[K {}\x1b[?7h\x1b8", erase="\x1b[K")
# Jupyter does not support these escape codes, but a carriage return overwrites the line.
NOTEBOOK = Status(show="\rampcheck: {:<80.80}", erase=f"\r{'':<90}\r")


def status_for(is_terminal: bool) -> Status | None:
    return TERMINAL if is_terminal and os.environ.get("TERM") != "dumb" else None


class Progress:
    """Reports the progress of the running test.

    With a `status`, one line is updated in place. Without one, as in a CI log, a new line is
    printed from time to time.
    """

    def __init__(self, write: Callable[[str], object], status: Status | None) -> None:
        self._write, self._status = write, status
        self._test = ""
        self._left = 0
        self._due = 0.0
        self._shown = False

    @contextmanager
    def of(self, test: str, left: int = 0) -> Iterator[None]:
        """Shows the progress of `test` inside the block. `left` is the number of tests after it."""
        self._test, self._left, self._shown = test, left, False
        self._due = monotonic() + (TERMINAL_DELAY if self._status else LOG_INTERVAL)
        try:
            yield
        finally:
            if self._shown and self._status:
                self._write(self._status.erase)

    def show(self, text: str) -> None:
        """Updates the status if it is due.

        It is called between steps, so it also handles Ctrl-C.
        """
        stop_if_interrupted()
        if monotonic() < self._due:
            return
        self._due = monotonic() + (TERMINAL_INTERVAL if self._status else LOG_INTERVAL)
        text = printable(first_line(text))
        text += f"; checks still to run: {self._left}" if self._left else ""
        if self._status:
            self._write(self._status.show.format(f"{self._test.rpartition('::')[2]}: {text}"))
        else:
            start = "" if self._shown else "\n"
            self._write(f"{start}ampcheck: {printable(self._test)}: {text}\n")
        self._shown = True
