"""The table across all cases, with which the HTML report and the GitHub summary open."""

from dataclasses import dataclass

from ampcheck.findings import CHECKS, LOAD
from ampcheck.report.matrix import Cell
from ampcheck.report.result import Result, by_case, case_labels

_WORST_FIRST = ("error", "failed", "warning", "xfailed", "passed", "skipped")


@dataclass(frozen=True, kw_only=True)
class WorstCell:
    """One check of one case, over all its profiles and modes."""

    state: str
    text: str
    """The worst outcome, and how many of the targets had it unless all did, as in "FAIL 1/4"."""


@dataclass(frozen=True, kw_only=True)
class Overview:
    checks: list[str]
    rows: dict[str, dict[str, WorstCell]]
    """By the case's label, in the order of the report's sections, and then by the check."""


def overview_of(results: list[Result]) -> Overview:
    ran = {result.check for result in results}
    checks, labels = [check for check in (LOAD, *CHECKS) if check in ran], case_labels(results)
    rows = {}
    for case, own in by_case(results).items():
        by_check = {check: [r for r in own if r.check == check] for check in checks}
        rows[labels[case]] = {check: _worst(found) for check, found in by_check.items() if found}
    return Overview(checks=checks, rows=rows)


def _worst(results: list[Result]) -> WorstCell:
    cells = [Cell(result=result) for result in results]
    cells = [cell for cell in cells if cell.state != "skipped"] or cells
    worst = min(cells, key=lambda cell: _WORST_FIRST.index(cell.state))
    count = sum(cell.state == worst.state for cell in cells)
    share = "" if count == len(cells) else f" {count}/{len(cells)}"
    return WorstCell(state=worst.state, text=worst.word + share)
