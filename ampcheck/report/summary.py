"""`Report`, the object that `ampcheck.check` returns."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from ampcheck.report.causes import find_causes
from ampcheck.report.json_report import Record, record_of
from ampcheck.report.result import Result, unchecked_cases, without_minor_advice
from ampcheck.report.terminal import summary_lines
from ampcheck.report.text import failure_text
from ampcheck.verdict import Finding


class Report:
    """The verdicts of one call of `ampcheck.check`.

    Print it, or leave it as the last value of a notebook cell to see the HTML report.

        report = ampcheck.check(model, data=loader, compute_loss=loss)
        for finding in report.findings:
            print(finding.code, finding.fix)
        report.raise_on_failure()
    """

    def __init__(self, results: list[Result], root: Path, notes: Sequence[str] = ()) -> None:
        self._results, self._root = results, root
        self._shown = without_minor_advice(results)
        self.notes = list(notes)
        """Remarks on how the case was checked, such as which modules stayed in eval()."""
        self._causes = find_causes(results)

    @property
    def passed(self) -> bool:
        """Whether pytest would exit with 0: nothing failed, and no case was skipped entirely."""
        return not self._failures()

    @property
    def results(self) -> list[Record]:
        """One record for each check, profile and mode."""
        return [record_of(result) for result in self._results]

    @property
    def findings(self) -> list[Finding]:
        """The findings, with each cause listed once and errors first."""
        return [cause.finding for cause in self._causes if cause.finding]

    def raise_on_failure(self) -> None:
        """Raises an `AssertionError` that describes the first cause, unless the report passed."""
        __tracebackhide__ = True
        if failures := self._failures():
            raise AssertionError(failures[0])

    def _failures(self) -> list[str]:
        red = [cause for cause in self._causes if cause.kind in ("error", "failed")]
        texts = [f"{c.first.id}: {failure_text(c.first, self._root, c.elsewhere)}" for c in red]
        return [*texts, *unchecked_cases(self._results)]

    def __str__(self) -> str:
        width = shutil.get_terminal_size().columns
        lines = summary_lines(
            self._shown, self._root, width, lambda text, state: text, verbose=True
        )
        return "\n\n".join([*self._failures(), "\n".join(lines), *self.notes])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from ampcheck.report.page import render_page  # Jinja takes time to import.

        notices = [*unchecked_cases(self._results), *self.notes]
        return render_page(self._shown, self._root, notices, template="report.html")
