"""Keeps every step's loss, gradient norm and learning rate, in a file that grows slowly.

Each of the first steps gets a line. Later lines each cover a two-thousandth of the run so far, with
the lowest, the mean and the highest value. A million steps so take about 15,000 lines.
"""

import math
import time
from collections import defaultdict
from typing import Any

from ampcheck.recorder.folder import Writer

_LINES_FOR_THE_RUN_SO_FAR = 2000
_SECONDS_BETWEEN_WRITES = 1.0


class Curves:
    """Collects the values of one process, with a series for each optimizer of a step."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._first_step = self._last_step = 0
        self._values: dict[int, dict[str, list[float]]] = {}
        self._unwritten: list[dict[str, Any]] = []
        self._written_at = -math.inf

    def add(self, step: int, optimizer: int, values: dict[str, float | None]) -> None:
        width = max(1, self._first_step // _LINES_FOR_THE_RUN_SO_FAR)
        if step >= self._first_step + width:
            self._end_line()
            self._first_step = step
            if time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
                self._write()
        self._last_step = step
        series = self._values.setdefault(optimizer, defaultdict(list))
        for name, value in values.items():
            if value is not None and math.isfinite(value):
                series[name].append(value)

    def flush(self) -> None:
        self._end_line()
        self._first_step = self._last_step
        self._write()

    def _end_line(self) -> None:
        for optimizer, series in self._values.items():
            line = {"step": self._first_step, "last_step": self._last_step, "optimizer": optimizer}
            self._unwritten.append(line | {name: _summary(each) for name, each in series.items()})
        self._values = {}

    def _write(self) -> None:
        lines, self._unwritten, self._written_at = self._unwritten, [], time.monotonic()
        self._writer.add_curves(lines)


def _summary(values: list[float]) -> list[float]:
    mean = math.fsum(values) / len(values)
    return [float(f"{each:.6g}") for each in (min(values), mean, max(values))]
