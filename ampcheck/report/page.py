"""The HTML report, which is a single file that needs no JavaScript and no network."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ampcheck.report import charts, places
from ampcheck.report.causes import find_causes
from ampcheck.report.covered import covered_lines
from ampcheck.report.json_report import versions
from ampcheck.report.matrix import Cell, matrix_of, size_text
from ampcheck.report.overview import overview_of
from ampcheck.report.result import Result, by_case, case_labels, plain


@dataclass(frozen=True, kw_only=True)
class Bar:
    """One bar in the speed chart or the memory chart."""

    cell: Cell
    width: float
    baseline: float | None
    """The position of the FP32 mark. Like `width`, it is in percent of the longest bar."""
    note: str


def templates(root: Path) -> Environment:
    """Returns the pages' templates, which show paths relative to `root`."""
    environment = Environment(
        loader=PackageLoader("ampcheck.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        place=partial(places.place, root=root),
        source_line=partial(places.source_line, root=root),
        library_place=places.library_place,
        docs_page=places.docs_page,
        edges={
            "left": charts.LEFT,
            "right": charts.RIGHT,
            "top": charts.TOP,
            "bottom": charts.BOTTOM,
        },
    )
    return environment


def render_page(
    results: list[Result], root: Path, notices: list[str], template: str = "page.html"
) -> str:
    """Returns the report as HTML.

    The template `report.html` gives only the page's content, for embedding in a notebook.
    """
    environment = templates(root)
    page = environment.get_template(template).render(
        cases=[_case(name, own) for name, own in by_case(results).items()],
        overview=overview_of(results),
        causes=find_causes(results),
        labels=case_labels(results),
        counts=Counter(result.verdict.outcome for result in results),
        notices=notices,
        covered=list(covered_lines(results)),
        versions=versions(),
    )
    return plain(page)


def _case(name: str, results: list[Result]) -> dict[str, Any]:
    return {
        "name": name,
        "results": results,
        "matrix": matrix_of(results),
        "losses": _charts(results, charts.loss_plot),
        "scales": _charts(results, charts.scale_plot),
        "ranges": _charts(results, charts.range_chart),
        "speed": _bars(results, "speedup", lambda result: 1.0, _step_time),
        "memory": _bars(results, "peak_mib", lambda r: r.metric("baseline_peak_mib"), _fp32_peak),
    }


def _charts(
    results: list[Result], draw: Callable[[Mapping[str, Any]], object]
) -> list[tuple[object, list[Result]]]:
    """Returns each distinct chart once, with the results that share it.

    Profiles with the same arithmetic give identical charts.
    """
    drawn: list[tuple[object, list[Result]]] = []
    for result in results:
        if chart := draw(result.verdict.series):
            sharers = next((own for other, own in drawn if other == chart), None)
            if sharers is None:
                drawn.append((chart, [result]))
            else:
                sharers.append(result)
    return drawn


def _bars(
    results: list[Result],
    metric: str,
    baseline_of: Callable[[Result], float | None],
    note_of: Callable[[Result], str],
) -> list[Bar]:
    rows = [(r, value, baseline_of(r)) for r in results if (value := r.metric(metric))]
    longest = max((max(value, baseline or 0) for _, value, baseline in rows), default=1)
    return [
        Bar(
            cell=Cell(result=result),
            width=round(100 * value / longest, 1),
            baseline=baseline and round(100 * baseline / longest, 1),
            note=note_of(result),
        )
        for result, value, baseline in rows
    ]


def _step_time(result: Result) -> str:
    step = result.metric("step_ms")
    return f"{step:,.{0 if step >= 100 else 1}f} ms" if step else ""


def _fp32_peak(result: Result) -> str:
    peak = result.metric("baseline_peak_mib")
    return f"vs {size_text(peak)}" if peak else ""
