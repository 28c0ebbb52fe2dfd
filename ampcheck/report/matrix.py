"""Arranges one case's results in a table, with a row per target and a column per check."""

from dataclasses import dataclass

from ampcheck.report.baseline import regression_of
from ampcheck.report.result import Result

_WORDS = {"passed": "ok", "failed": "FAIL", "skipped": "skip", "xfailed": "xfail", "error": "ERROR"}
ESTIMATE_MARK = "~"


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One result as the table shows it, such as "ok ~1.80x"."""

    result: Result

    @property
    def state(self) -> str:
        """The outcome, or "warning" for a pass that has a warning."""
        verdict = self.result.verdict
        warns = any(finding.severity != "info" for finding in verdict.findings)
        return "warning" if verdict.outcome == "passed" and warns else verdict.outcome

    @property
    def word(self) -> str:
        is_warning = self.state == "warning"
        if is_warning and any(f.code == "inconclusive" for f in self.result.verdict.findings):
            return "inconclusive"
        return _WORDS.get(self.state, "warn")

    @property
    def figure(self) -> str:
        if change := regression_of(self.result.verdict):
            return change
        figure = _figure(self.result)
        is_estimate = figure and self.result.verdict.evidence == "estimated"
        return ESTIMATE_MARK + figure if is_estimate else figure

    @property
    def text(self) -> str:
        return f"{self.word} {self.figure}".strip()


@dataclass(frozen=True, kw_only=True)
class Row:
    """The results on one profile and in one mode, by the name of the check."""

    profile: str
    mode: str
    cells: dict[str, Cell]

    @property
    def evidence(self) -> str:
        """How the row's numeric results were obtained. Estimates are marked in their own cells."""
        seen = {cell.result.evidence for cell in self.cells.values()}
        return next((kind for kind in ("simulated", "measured", "estimated") if kind in seen), "")

    @property
    def skip_reason(self) -> str:
        """Why the whole row was skipped, if it was."""
        verdicts = [cell.result.verdict for cell in self.cells.values()]
        if any(verdict.outcome != "skipped" for verdict in verdicts):
            return ""
        return verdicts[0].reason or "skipped"


@dataclass(frozen=True, kw_only=True)
class Matrix:
    """One case's table of results, which every kind of report draws in its own way."""

    checks: list[str]
    rows: list[Row]


def matrix_of(results: list[Result]) -> Matrix:
    cells: dict[tuple[str, str], dict[str, Cell]] = {}
    for result in results:
        if result.profile:
            cells.setdefault((result.profile, result.mode), {})[result.check] = Cell(result=result)
    return Matrix(
        checks=list(dict.fromkeys(check for row in cells.values() for check in row)),
        rows=[Row(profile=key[0], mode=key[1], cells=row) for key, row in cells.items()],
    )


def size_text(mib: float) -> str:
    if mib >= 1024:
        return f"{mib / 1024:,.1f} GiB"
    return f"{mib:.0f} MiB" if mib >= 10 else f"{mib:.2g} MiB"


def _figure(result: Result) -> str:
    if result.check == "memory" and (peak := result.metric("peak_mib")) is not None:
        return size_text(peak)
    if result.check == "speed" and (speedup := result.metric("speedup")) is not None:
        return f"{speedup:.2f}x"
    if result.check == "tensor_cores" and (share := result.metric("tensor_core_share")) is not None:
        return f"{share:.0%}"
    return ""
