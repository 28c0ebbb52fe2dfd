"""The summary that ends a run: each case's matrix, then each cause once."""

import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

from ampcheck.report.causes import Cause, find_causes
from ampcheck.report.matrix import ESTIMATE_MARK, Matrix, matrix_of
from ampcheck.report.places import place
from ampcheck.report.result import Result, by_case
from ampcheck.report.text import first_line, printable

Paint = Callable[[str, str], str]
"""Gives a text the colour of a state, such as "failed"."""

_EVIDENCE = {
    "measured": "measured: on the device at hand",
    "simulated": "simulated: real arithmetic on a virtual GPU",
    "estimated": f"{ESTIMATE_MARK} estimated: from the cost model",
}


def summary_lines(results: list[Result], root: Path, width: int, paint: Paint) -> Iterator[str]:
    for case, own in by_case(results).items():
        yield paint(printable(case), "title")
        yield from _table(matrix_of(own), paint)
        for cause in find_causes(own):
            yield from _cause_lines(cause, root, width, paint)
        yield from _expected_failures(own, width, paint)
        yield ""
    seen = {result.evidence for result in results}
    yield from (meaning for kind, meaning in _EVIDENCE.items() if kind in seen)


def _table(matrix: Matrix, paint: Paint) -> Iterator[str]:
    if not matrix.rows:
        return
    table = [[(title, "") for title in ("profile", "mode", "evidence", *matrix.checks)]]
    for row in matrix.rows:
        line = [(printable(row.profile), ""), (row.mode, "")]
        if row.skip_reason:
            line.append((printable(f"skipped: {first_line(row.skip_reason)}"), "skipped"))
        else:
            cells = [row.cells.get(check) for check in matrix.checks]
            line += [(row.evidence, ""), *((c.text, c.state) if c else ("", "") for c in cells)]
        table.append(line)
    # A line's last entry needs no padding, so a long skip reason widens no column.
    widths = [
        max((len(line[column][0]) for line in table if column < len(line) - 1), default=0)
        for column in range(len(table[0]))
    ]
    for line in table:
        padded = (
            paint(text, state) + " " * (width - len(text))
            for (text, state), width in zip(line, widths, strict=False)
        )
        yield "  " + "  ".join(padded).rstrip()


def _cause_lines(cause: Cause, root: Path, width: int, paint: Paint) -> Iterator[str]:
    """A failure's text stands in pytest's own section above, so here it is only named."""
    finding = cause.finding
    title = f"{finding.code} {place(finding, root)}" if finding else first_line(cause.message)
    yield f"  {paint(cause.kind, cause.kind)}: {printable(title).strip()}"
    if finding and cause.kind in ("warning", "note"):
        yield from _wrapped(finding.message, width)
        if finding.fix:
            yield from _wrapped(f"Fix: {finding.fix}", width)
    yield from _wrapped(cause.scope, width)


def _expected_failures(results: list[Result], width: int, paint: Paint) -> Iterator[str]:
    by_reason: dict[str, Cause] = {}
    for result in results:
        if result.verdict.outcome == "xfailed":
            # `speed` gives the reason that `tensor_cores` does, with its figures after it.
            own = result.verdict.reason
            reason = next((told for told in by_reason if told.startswith(own)), own)
            group = by_reason.setdefault(reason, Cause(kind="note", finding=None))
            group.results.append(result)
    for reason, group in by_reason.items():
        yield f"  {paint('xfailed', 'xfailed')}: {printable(group.affected)}"
        yield from _wrapped(reason, width)


def _wrapped(text: str, width: int) -> Iterator[str]:
    for line in textwrap.wrap(text, width - 5, break_long_words=False, break_on_hyphens=False):
        yield f"    {printable(line)}"
