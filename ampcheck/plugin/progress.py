"""Shows that a long check is still at work."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from ampcheck.report.text import first_line, printable

TERMINAL_DELAY = 1.0
TERMINAL_INTERVAL = 0.2
LOG_INTERVAL = 20.0

_ERASE = "\x1b[K"
# Saves the cursor and switches wrapping off, so that pytest's own line goes on undisturbed.
_BESIDE_THE_CURSOR = "\x1b7\x1b[?7l" + _ERASE + " {}\x1b[?7h\x1b8"


class Progress:
    """A status beside the cursor in a terminal, and a line now and then in a log."""

    def __init__(self, descriptor: int, in_place: bool) -> None:
        self._descriptor = descriptor
        self._in_place = in_place
        self._test = ""
        self._due = 0.0
        self._shown = False

    @contextmanager
    def of(self, test: str) -> Iterator[None]:
        self._test, self._shown = test, False
        self._due = monotonic() + (TERMINAL_DELAY if self._in_place else LOG_INTERVAL)
        try:
            yield
        finally:
            if self._shown and self._in_place:
                self._write(_ERASE)

    def show(self, text: str) -> None:
        if monotonic() < self._due:
            return
        self._due = monotonic() + (TERMINAL_INTERVAL if self._in_place else LOG_INTERVAL)
        text = printable(first_line(text))
        if self._in_place:
            self._write(_BESIDE_THE_CURSOR.format(f"{self._test.rpartition('::')[2]}: {text}"))
        else:
            start = "" if self._shown else "\n"
            self._write(f"{start}ampcheck: {printable(self._test)}: {text}\n")
        self._shown = True

    def _write(self, text: str) -> None:
        with suppress(OSError):  # A closed pipe is no reason to stop the check.
            os.write(self._descriptor, text.encode(errors="replace"))
