"""The HTML page of a recording: its incidents, and charts of its loss scale, skips and ranges."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ampcheck.hardware.modes import FLOAT16
from ampcheck.recorder.folder import Recording, Row
from ampcheck.recorder.replay import Replayed
from ampcheck.report.charts import BOTTOM, LEFT, RIGHT, TOP, Axis, Plot
from ampcheck.report.page import templates
from ampcheck.report.result import plain

_MOST_RANGES = 4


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
    x = Axis(0, max(row.step for row in rows), LEFT, RIGHT)
    incidents = [each.step for each in recording.incidents.values()]
    charts = []
    if losses := _points(rows, lambda row: row.loss):
        y = Axis(min(v for _, v in losses), max(v for _, v in losses), BOTTOM, TOP)
        plot = _plot(losses, x, y, y.ticks(), incidents)
        charts.append(Chart(kind="loss", title="Loss", plot=plot, marked="incident"))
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
    points: list[tuple[int, float]],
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
