"""The HTML page of a recording: its incidents, and charts of its curves, loss scale and ranges."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, product
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from ampcheck.hardware.modes import FLOAT16
from ampcheck.recorder.folder import CurveRow, Recording, Row
from ampcheck.recorder.replay import Replayed
from ampcheck.report.charts import BOTTOM, LEFT, RIGHT, TOP, Axis, Plot
from ampcheck.report.page import templates
from ampcheck.report.result import plain

_MOST_RANGES = 4
_CURVES = {"loss": "Loss", "gradient_norm": "Gradient norm", "learning_rate": "Learning rate"}
_COLUMNS = 120
"""A curve is drawn as this many means, each in a band from its lowest to its highest value."""
_WIDE = 30
"""Positive values that differ by more than this factor get a logarithmic axis."""


@dataclass(frozen=True, kw_only=True)
class Chart:
    kind: str
    title: str
    plot: Plot
    marked: str
    """What a mark stands for."""
    legend: str = ""


def render_timeline(
    recordings: list[Recording], replayed: list[Replayed], notices: list[str], root: Path
) -> str:
    """The charts are of each job's first rank, and of each rank that has an incident."""
    shown = [each for each in recordings if each.rows and (each.incidents or each.job.rank == 0)]
    page = templates(root).get_template("recording.html")
    runs = [(each, _charts(each)) for each in shown]
    return plain(page.render(runs=runs, replayed=replayed, notices=notices))


def _charts(recording: Recording) -> list[Chart]:
    rows = recording.rows
    x = Axis(
        0, max([*(r.step for r in rows), *(r.last_step for r in recording.curves)]), LEFT, RIGHT
    )
    incidents = [each.step for each in recording.incidents.values()]
    # A recording of schema 1 has only the loss, and only at some steps.
    sampled = (row for row in rows if row.loss is not None)
    curves = recording.curves or [
        CurveRow(step=row.step, last_step=row.step, optimizer=0, loss=[row.loss or 0.0] * 3)
        for row in sampled
    ]
    charts = list(_curve_charts(curves, x, incidents))
    if scales := _points(rows, lambda row: _log2(row.scale)):
        # The scale holds from one row to the next, so it is drawn as stairs.
        ends = [*(step for step, _ in scales[1:]), int(x.high)]
        stairs = [
            (at, v) for (step, v), end in zip(scales, ends, strict=True) for at in (step, end)
        ]
        skips = [row.step for row in rows if row.skipped]
        plot, legend = _log_plot(stairs, x, skips), f"There were {len(skips):,} skipped updates."
        title = "Loss scale"
        charts.append(Chart(kind="scale", title=title, plot=plot, marked="skipped", legend=legend))
    ranges = {
        label: _points(rows, lambda row, label=label: _log2(row.ranges.get(label)))  # type: ignore[misc]
        for label in dict.fromkeys(label for row in rows for label in row.ranges)
    }
    closest = sorted(filter(ranges.get, ranges), key=lambda each: -max(v for _, v in ranges[each]))
    for label in closest[:_MOST_RANGES]:
        plot = _log_plot(ranges[label], x, incidents, limit=math.log2(FLOAT16.largest))
        title, legend = f"Largest value of {label}", "The dashed line is where float16 ends."
        charts.append(Chart(kind="range", title=title, plot=plot, marked="incident", legend=legend))
    return charts


def _curve_charts(curves: list[CurveRow], x: Axis, incidents: list[int]) -> Iterator[Chart]:
    optimizers = sorted({row.optimizer for row in curves})
    for optimizer, (name, title) in product(optimizers, _CURVES.items()):
        rows = [row for row in curves if row.optimizer == optimizer and getattr(row, name)]
        if not rows:
            continue
        title += f" at update {optimizer + 1} of each step" * (len(optimizers) > 1)
        plot = _curve_plot(_columns(rows, name, x), x, incidents, shows_the_trend=False)
        legend = "The line is the mean, and the band reaches the lowest and highest values."
        yield Chart(kind=name, title=title, plot=plot, marked="incident", legend=legend)
        # The fall of the first steps, and any spike, would flatten a slow rise.
        late = replace(x, low=x.high // 4)
        if name == "loss" and len(rows := [r for r in rows if r.step >= late.low]) > _COLUMNS:
            marks = [step for step in incidents if step >= late.low]
            plot = _curve_plot(_columns(rows, name, late), late, marks, shows_the_trend=True)
            legend = "The axis follows the typical value, so that a slow rise shows."
            title += ", after the first quarter"
            yield Chart(kind="trend", title=title, plot=plot, marked="incident", legend=legend)


class _Column(NamedTuple):
    step: float
    lowest: float
    mean: float
    highest: float
    median: float


def _columns(rows: list[CurveRow], name: str, x: Axis) -> list[_Column]:
    columns = []
    for _, group in groupby(
        rows, lambda row: _COLUMNS * (row.step - x.low) // max(x.high - x.low, 1)
    ):
        steps, values = zip(*((row.step, getattr(row, name)) for row in group), strict=True)
        lowest, means, highest = zip(*values, strict=True)
        columns.append(
            _Column(fmean(steps), min(lowest), fmean(means), max(highest), median(means))
        )
    return columns


def _curve_plot(columns: list[_Column], x: Axis, marks: list[int], shows_the_trend: bool) -> Plot:
    line = [each.median if shows_the_trend else each.mean for each in columns]
    shown = line if shows_the_trend else [v for c in columns for v in (c.lowest, c.highest)]
    is_wide = min(shown) > 0 and max(shown) > _WIDE * min(shown)
    scaled: Callable[[float], float] = math.log10 if is_wide else float
    y = Axis(scaled(min(shown)), scaled(max(shown)), BOTTOM, TOP)
    ticks = y.ticks(lambda power: f"{10**power:.3g}") if is_wide else y.ticks()
    points = [(each.step, scaled(value)) for each, value in zip(columns, line, strict=True)]
    plot = _plot(points, x, y, ticks, marks)
    if shows_the_trend:
        return plot
    outline = [(c.step, c.highest) for c in columns] + [(c.step, c.lowest) for c in columns[::-1]]
    return replace(plot, band=" ".join(f"{x(step)},{y(scaled(value))}" for step, value in outline))


def _log2(value: float | None) -> float | None:
    return math.log2(value) if value and value > 0 else None


def _points(rows: list[Row], value_of: Callable[[Row], float | None]) -> list[tuple[int, float]]:
    return [(row.step, value) for row in rows if (value := value_of(row)) is not None]


def _log_plot(
    points: list[tuple[int, float]], x: Axis, marks: list[int], limit: float | None = None
) -> Plot:
    powers = [power for _, power in points] + ([] if limit is None else [limit])
    y = Axis(math.floor(min(powers)) - 1, math.ceil(max(powers)) + 1, BOTTOM, TOP)
    reference = "" if limit is None else f"M{LEFT},{y(limit)}H{RIGHT}"
    return _plot(points, x, y, y.ticks("2^{:.0f}".format, least=1), marks, reference)


def _plot(
    points: Sequence[tuple[float, float]],
    x: Axis,
    y: Axis,
    y_ticks: list[tuple[float, str]],
    marks: list[int],
    reference: str = "",
) -> Plot:
    # Steps that fall on the same point of the page are drawn once, however long the run.
    corners = dict.fromkeys(f"{x(step)},{y(value)}" for step, value in points)
    first_at = {x(step): step for step in reversed(marks)}
    return Plot(
        x_ticks=x.ticks("{:.0f}".format, least=1),
        y_ticks=y_ticks,
        line=f"M{'L'.join(corners)}h0",
        reference=reference,
        marks=sorted(first_at.items()),
    )
