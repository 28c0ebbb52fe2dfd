"""The terminal summary: the overall verdict, one list of causes, and a table for each case."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

from ampcheck.report.baseline import regression_of
from ampcheck.report.causes import Cause, find_causes
from ampcheck.report.covered import covered_lines
from ampcheck.report.matrix import ESTIMATE_MARK, Cell, Matrix, matrix_of
from ampcheck.report.places import place
from ampcheck.report.result import Result, by_case, case_labels
from ampcheck.report.text import first_line, printable
from ampcheck.verdict import Finding

Paint = Callable[[str, str], str]
"""A function that colours a text for a state, such as "failed"."""

_EVIDENCE = {
    "measured": "measured: on this machine's own device",
    "simulated": "simulated: computed on the CPU, and rounded as that GPU would round",
    "estimated": f"{ESTIMATE_MARK} estimated: from a model of that GPU's speed and memory",
}


def summary_lines(
    results: list[Result],
    root: Path,
    width: int,
    paint: Paint,
    verbose: bool = False,
    complete: bool = True,
) -> Iterator[str]:
    """Yields the lines of the summary, with its prose wrapped to `width` columns."""
    if results:
        sentence, state = overall_verdict(results, complete)
        yield from (paint(line, state) for line in textwrap.wrap(sentence, width))
        for paragraph in covered_lines(results):
            yield from textwrap.wrap(printable(paragraph), width, break_on_hyphens=False)
        yield ""
    labels = case_labels(results)
    if causes := list(filterfalse(_is_about_coverage, find_causes(results))):
        for number, cause in enumerate(causes, 1):
            case = labels[cause.first.case_id] if len(labels) > 1 else ""
            yield f"{number}. {paint(cause.kind, cause.kind)}: {printable(_title(cause, root))}"
            for paragraph in (*_details(cause), cause.scope(case)):
                yield from _wrapped(paragraph, width)
        yield ""
    for case, own in by_case(results).items():
        _, is_numbered, number_among_scripts = labels[case].rpartition(" #")
        title = f"{case} (#{number_among_scripts})" if is_numbered and own[0].is_script else case
        yield paint(printable(title), "title")
        yield from _table(matrix_of(own), paint)
        yield from _expected_failures(own, width, paint, verbose)
        yield from _not_checked(own, root, width, paint)
        yield ""
    seen = {result.evidence for result in results}
    yield from (meaning for kind, meaning in _EVIDENCE.items() if kind in seen)


def overall_verdict(results: list[Result], complete: bool = True) -> tuple[str, str]:
    """Returns one sentence that sums up the run, and the state that decides its colour."""
    counts = Counter(Cell(result=result).word for result in results)
    total = len(results) - counts["skip"]
    if not complete and not (counts["FAIL"] or counts["ERROR"]):
        done = f"{total} check{'s' * (total != 1)}"
        return f"No verdict: the run was stopped early, after {done} without a failure.", "warning"
    if not total:
        return "Nothing was checked: every check was skipped.", "skipped"
    of_all = f"of {total} check{'s' * (total > 1)}"
    skipped = f" Skipped: {counts['skip']} more." if counts["skip"] else ""
    if counts["FAIL"] or counts["ERROR"]:
        words = {"FAIL": "failed", "ERROR": "met an error"}
        parts = [f"{counts[word]} {text}" for word, text in words.items() if counts[word]]
        return f"Not passed: {of_all}, {' and '.join(parts)}.{skipped}", "failed"
    words = {"inconclusive": "inconclusive", "warn": "warned", "xfail": "xfailed"}
    parts = [f"{counts[word]} {text}" for word, text in words.items() if counts[word]]
    if not parts:
        return f"No fault found: {total} {of_all} passed.{skipped}", "passed"
    state = "warning" if counts["inconclusive"] or counts["warn"] else "passed"
    too_small = [r.profile for r in results if any(map(_is_out_of_memory, r.verdict.findings))]
    lead = "No fault found"
    if too_small:
        lead = f"The step may not fit on {', '.join(dict.fromkeys(too_small))}"
    return f"{lead}: {of_all}, {counts['ok']} passed, {', '.join(parts)}.{skipped}", state


def _is_out_of_memory(finding: Finding) -> bool:
    return finding.code == "out-of-memory" and not finding.accepted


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
    # The last entry of a line is not padded, so a long skip reason does not widen a column.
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


def _title(cause: Cause, root: Path) -> str:
    finding = cause.finding
    return f"{finding.code} at {place(finding, root)}" if finding else first_line(cause.message)


def _details(cause: Cause) -> Iterator[str]:
    """Yields the text under a cause's title.

    pytest has already printed each failure in full, so only its fix is repeated.
    """
    if regression_of(cause.first.verdict):
        yield cause.first.verdict.reason
    if finding := cause.finding:
        if cause.kind in ("warning", "note"):
            yield finding.message
        if finding.fix and not finding.accepted:
            yield f"Fix: {first_line(finding.fix)}"


def _is_about_coverage(cause: Cause) -> bool:
    return cause.finding is not None and cause.finding.code in ("not-checked", "not-compared")


def _not_checked(results: list[Result], root: Path, width: int, paint: Paint) -> Iterator[str]:
    """Yields a line for each part of one case that no compared run reached."""
    if causes := list(filter(_is_about_coverage, find_causes(results))):
        yield f"  {paint('Not checked', causes[0].kind)}:"
    for finding in (cause.finding for cause in causes if cause.finding):
        where = place(replace(finding, module=None), root)
        yield from _wrapped(f"{where}: {finding.message}" if where else finding.message, width)


def _expected_failures(
    results: list[Result], width: int, paint: Paint, verbose: bool
) -> Iterator[str]:
    """Yields the xfailed tests, grouped by reason.

    Tests often share a reason's first sentence but never its figures, so the figures are shown only
    with -v.
    """
    by_reason: dict[str, Cause] = {}
    for result in results:
        if result.verdict.outcome == "xfailed":
            own = result.verdict.reason
            if not verbose:
                own = own.partition(". ")[0].removesuffix(".") + "."
                own = own.replace(f" {result.profile} ", " the GPU ")
            # `speed` gives the same reason as `tensor_cores`, followed by its figures.
            reason = next((known for known in by_reason if known.startswith(own)), own)
            group = by_reason.setdefault(reason, Cause(kind="note", finding=None))
            group.results.append(result)
    for reason, group in by_reason.items():
        yield f"  {paint('xfailed', 'xfailed')}: {printable(group.affected)}"
        yield from _wrapped(reason, width)
    if by_reason and not verbose:
        yield "  Run with -v to see the figures, and the batch size from which AMP is faster."


def _wrapped(text: str, width: int) -> Iterator[str]:
    wrapper = textwrap.TextWrapper(width - 5, break_long_words=False, break_on_hyphens=False)
    for paragraph in text.split("\n"):
        yield from (f"    {printable(line)}" for line in wrapper.wrap(paragraph))
