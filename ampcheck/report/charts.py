"""Computes the geometry of the HTML report's charts, which the template then draws."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

Values = Sequence[float | None]
"""One value for each step. None stands for a value that was not finite."""

LEFT, RIGHT, TOP, BOTTOM = 52, 408, 10, 150
"""The plot's edges in the template's viewBox."""


@dataclass(frozen=True)
class Axis:
    """Maps values from `low` to `high` linearly to positions from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5
        return round(self.start + min(max(share, 0), 1) * (self.end - self.start), 1)

    def ticks(
        self, label: Callable[[float], str] = "{:.4g}".format, least: float = 0
    ) -> list[tuple[float, str]]:
        """Returns about five round values, each as its position and its label."""
        if not 0 < self.high - self.low < math.inf:
            return [(self(self.low), label(self.low))]
        rough = max((self.high - self.low) / 5, least)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * m for m in (1, 2, 5, 10) if power * m >= rough)
        multiples = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self(n * step), label(n * step)) for n in multiples]


@dataclass(frozen=True, kw_only=True)
class Plot:
    """A line chart, as SVG path data and tick positions."""

    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    line: str
    reference: str = ""
    against: str = ""
    """The revision whose curve `reference` is, unless that is FP32's."""
    band: str = ""
    marks: list[tuple[float, int]] = field(default_factory=list)
    """The steps to highlight, each as its position and its number."""


@dataclass(frozen=True, kw_only=True)
class Span:
    """One layer's bar in the range chart. `start` and `width` are in percent of the axis."""

    label: str
    text: str
    start: float
    width: float
    overflows: bool


@dataclass(frozen=True, kw_only=True)
class Ranges:
    """The range chart: each layer's magnitudes, drawn over the range of the dtype."""

    spans: list[Span]
    start: float
    width: float
    """With `start`, the position of the dtype's own range, in percent of the axis."""
    smallest: float
    largest: float


def loss_plot(series: Mapping[str, Any]) -> Plot | None:
    """Returns the chart of the loss beside FP32's and the allowed band, if there is a loss."""
    loss, reference = series.get("loss") or [], series.get("reference_loss") or []
    edges = [
        (step, value - allowed, value + allowed)
        for step, (value, allowed) in enumerate(
            zip(reference, series.get("allowed") or [], strict=False)
        )
        if value is not None and allowed is not None
    ]
    seen = [v for v in (*loss, *reference) if v is not None]
    if not seen:
        return None
    seen += [value for _, *both in edges for value in both]
    x = Axis(0, max(len(loss), len(reference)) - 1, LEFT, RIGHT)
    y = Axis(min(seen), max(seen), BOTTOM, TOP)
    outline = [(s, high) for s, _, high in edges] + [(s, low) for s, low, _ in reversed(edges)]
    return Plot(
        x_ticks=x.ticks("{:.0f}".format, least=1),
        y_ticks=y.ticks(),
        line=_path(loss, x, y),
        reference=_path(reference, x, y),
        against=series.get("against", ""),
        band=" ".join(f"{x(step)},{y(value)}" for step, value in outline),
        marks=[(x(step), step) for step, value in enumerate(loss) if value is None],
    )


def scale_plot(series: Mapping[str, Any]) -> Plot | None:
    """Returns the chart of the loss scale with its skipped steps, if there is a scale."""
    powers = [math.log2(s) if s and s > 0 else None for s in series.get("scale") or []]
    seen = [power for power in powers if power is not None]
    if not seen:
        return None
    x = Axis(0, len(powers) - 1, LEFT, RIGHT)
    y = Axis(math.floor(min(seen)) - 1, math.ceil(max(seen)) + 1, BOTTOM, TOP)
    return Plot(
        x_ticks=x.ticks("{:.0f}".format, least=1),
        y_ticks=y.ticks("2^{:.0f}".format, least=1),
        line=_path(powers, x, y),
        marks=[(x(step), step) for step in series.get("skipped") or []],
    )


def range_chart(series: Mapping[str, Any]) -> Ranges | None:
    """Returns the chart of each layer's magnitudes on a logarithmic axis, if there are any."""
    limits, layers = series.get("limits"), list(_layers(series.get("ranges") or []))
    if not limits or not layers:
        return None
    low, high = math.log2(limits["smallest"]), math.log2(limits["largest"])
    margin = (high - low) / 8
    axis = Axis(low - margin, high + margin, 0, 100)

    def position(value: float) -> float:
        return axis(math.log2(value)) if value > 0 else 0

    spans = [
        Span(
            label=label,
            text=f"{smallest:.3g} to {largest:.3g}",
            start=position(smallest),
            width=round(position(largest) - position(smallest), 1),
            overflows=largest > limits["largest"],
        )
        for label, smallest, largest in layers
    ]
    return Ranges(
        spans=spans,
        start=axis(low),
        width=round(axis(high) - axis(low), 1),
        smallest=limits["smallest"],
        largest=limits["largest"],
    )


def _layers(ranges: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, float, float]]:
    for entry in ranges:
        largest = math.inf if entry.get("largest") is None else entry["largest"]
        smallest = largest if entry.get("smallest") is None else entry["smallest"]
        label = " ".join(filter(None, (entry.get("module"), entry.get("op"))))
        yield label, min(smallest, largest), largest


def _path(values: Values, x: Axis, y: Axis) -> str:
    """Returns an SVG path with a gap at each missing value. "h0" makes a lone point visible."""
    parts = []
    for _, run in groupby(enumerate(values), key=lambda point: point[1] is None):
        if points := [f"{x(step)},{y(value)}" for step, value in run if value is not None]:
            parts.append(f"M{'L'.join(points)}h0")
    return "".join(parts)
