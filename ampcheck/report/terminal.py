"""The summary that ends a run: its verdict, each case's matrix, then each cause once."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from ampcheck.report.baseline import regression_of
from ampcheck.report.causes import Cause, find_causes
from ampcheck.report.matrix import ESTIMATE_MARK, Cell, Matrix, matrix_of
from ampcheck.report.places import place
from ampcheck.report.result import Result, by_case
from ampcheck.report.text import first_line, printable

Paint = Callable[[str, str], str]
"""Gives a text the colour of a state, such as "failed"."""

_EVIDENCE = {
    "measured": "measured: on the device at hand",
    "simulated": "simulated: real arithmetic, rounded as the GPU would",
    "estimated": f"{ESTIMATE_MARK} estimated: from the cost model",
}


def summary_lines(
    results: list[Result], root: Path, width: int, paint: Paint, verbose: bool = False
) -> Iterator[str]:
    if results:
        sentence, state = overall_verdict(results)
        yield from (paint(line, state) for line in textwrap.wrap(sentence, width))
        yield ""
    for case, own in by_case(results).items():
        yield paint(printable(case), "title")
        yield from _table(matrix_of(own), paint)
        for cause in find_causes(own):
            yield from _cause_lines(cause, root, width, paint)
        yield from _expected_failures(own, width, paint, verbose)
        yield ""
    seen = {result.evidence for result in results}
    yield from (meaning for kind, meaning in _EVIDENCE.items() if kind in seen)


def overall_verdict(results: list[Result]) -> tuple[str, str]:
    """The run in one sentence, and the state that gives it its colour."""
    counts = Counter(Cell(result=result).word for result in results)
    total = len(results) - counts["skip"]
    if not total:
        return "Nothing was checked: every check was skipped.", "skipped"
    of_all = f"of {total} check{'s' * (total > 1)}"
    if counts["FAIL"] or counts["ERROR"]:
        words = {"FAIL": "failed", "ERROR": "met an error"}
        parts = [f"{counts[word]} {told}" for word, told in words.items() if counts[word]]
        return f"Not passed: {of_all}, {' and '.join(parts)}.", "failed"
    words = {"inconclusive": "could not tell", "warn": "warned", "xfail": "expected no gain"}
    parts = [f"{counts[word]} {told}" for word, told in words.items() if counts[word]]
    if not parts:
        return f"No fault found: {total} {of_all} passed.", "passed"
    state = "warning" if counts["inconclusive"] or counts["warn"] else "passed"
    return f"No fault found: {of_all}, {counts['ok']} passed, {', '.join(parts)}.", state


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
    if regression_of(cause.first.verdict):
        yield from _wrapped(cause.first.verdict.reason, width)
    elif finding and cause.kind in ("warning", "note"):
        yield from _wrapped(finding.message, width)
        if finding.fix:
            yield from _wrapped(f"Fix: {finding.fix}", width)
    yield from _wrapped(cause.scope, width)


def _expected_failures(
    results: list[Result], width: int, paint: Paint, verbose: bool
) -> Iterator[str]:
    """A reason's first sentence is often shared. Its figures, which follow, never are."""
    by_reason: dict[str, Cause] = {}
    for result in results:
        if result.verdict.outcome == "xfailed":
            own = result.verdict.reason
            if not verbose:
                own = own.partition(". ")[0].removesuffix(".") + "."
                own = own.replace(f" {result.profile} ", " the GPU ")
            # `speed` gives the reason that `tensor_cores` does, with its figures after it.
            reason = next((told for told in by_reason if told.startswith(own)), own)
            group = by_reason.setdefault(reason, Cause(kind="note", finding=None))
            group.results.append(result)
    for reason, group in by_reason.items():
        yield f"  {paint('xfailed', 'xfailed')}: {printable(group.affected)}"
        yield from _wrapped(reason, width)
    if by_reason and not verbose:
        yield "  -v gives the figures, and the batch from which AMP pays."


def _wrapped(text: str, width: int) -> Iterator[str]:
    for line in textwrap.wrap(text, width - 5, break_long_words=False, break_on_hyphens=False):
        yield f"    {printable(line)}"
