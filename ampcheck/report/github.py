"""Writes the annotations and the job summary for GitHub Actions."""

import re
from collections.abc import Iterator
from pathlib import Path

from ampcheck.report.causes import Cause, find_causes
from ampcheck.report.covered import covered_lines
from ampcheck.report.matrix import ESTIMATE_MARK, Matrix, matrix_of
from ampcheck.report.overview import Overview, overview_of
from ampcheck.report.places import place, relative
from ampcheck.report.result import Result, by_case, case_labels
from ampcheck.report.text import first_line, printable

MAX_ANNOTATIONS = 10
"""GitHub shows this many errors and this many warnings for a step, and silently drops the rest."""
MAX_SUMMARY_BYTES = 900_000
"""GitHub drops a step's summary that is over 1 MiB."""
_CHART_STYLE = (
    '%%{init: {"xyChart": {"height": 240}, '
    '"themeVariables": {"xyChart": {"plotColorPalette": "#8b949e, #1f63c6"}}}}%%'
)


def annotations(results: list[Result], root: Path, workspace: Path) -> Iterator[str]:
    """Yields a workflow command that annotates each cause's line, up to GitHub's limit."""
    causes = find_causes(results)
    for level, kinds in ("error", ("failed", "error")), ("warning", ("warning",)):
        shown = [cause for cause in causes if cause.kind in kinds]
        rest = shown[MAX_ANNOTATIONS - 1 :] if len(shown) > MAX_ANNOTATIONS else []
        for cause in shown[: len(shown) - len(rest)]:
            yield _annotation(level, cause, root, workspace)
        if rest:
            yield f"::{level} title=ampcheck::{len(rest)} more are in the job summary."


def _annotation(level: str, cause: Cause, root: Path, workspace: Path) -> str:
    finding = cause.finding
    file = finding.file if finding and finding.file else cause.first.id.partition("::")[0]
    properties = {
        "file": relative(str(root / file), workspace),
        "line": finding.line if finding else None,
        "title": f"ampcheck: {finding.code if finding else cause.first.check}",
    }
    listed = ",".join(f"{key}={_property(str(v))}" for key, v in properties.items() if v)
    return f"::{level} {listed}::{_data(chr(10).join(_sentences(cause)))}"


def job_summary(results: list[Result], root: Path, notices: list[str]) -> str:
    """Returns the job summary as Markdown: a table of all cases, the causes, and then each case."""
    blocks = ["## ampcheck", *(f"**{_markdown(notice)}**" for notice in notices)]
    blocks.append("\n".join(_overview(overview_of(results))))
    blocks += map(_markdown, covered_lines(results))
    labels = case_labels(results)
    for cause in find_causes(results):
        if cause.kind != "note" or _is_an_accepted_change(cause):
            blocks.append(_bullet(cause, root, labels[cause.first.case_id]))
    for case, own in by_case(results).items():
        blocks += [f"### {_markdown(case)}", "\n".join(_table(matrix_of(own))), _curves(own)]
    blocks.append(_markdown(f"{ESTIMATE_MARK} marks an estimate from the cost model."))
    text = "\n\n".join(filter(None, blocks)) + "\n"
    if len(text.encode()) > MAX_SUMMARY_BYTES:
        kept = text.encode()[:MAX_SUMMARY_BYTES].rpartition(b"\n")[0].decode()
        return f"{kept}\n\nThe rest is left out because of GitHub's size limit. See the log.\n"
    return text


def _is_an_accepted_change(cause: Cause) -> bool:
    """A reviewer must see that a pull request alters the numbers, although it passes."""
    return cause.finding is not None and cause.finding.code == "not-equivalent"


def _overview(overview: Overview) -> Iterator[str]:
    if not overview.rows:
        return
    yield _table_line(["model", *overview.checks])
    yield "|" + "---|" * (1 + len(overview.checks))
    for label, cells in overview.rows.items():
        texts = [cells[check].text if check in cells else "" for check in overview.checks]
        yield _table_line([label, *texts])


def _curves(results: list[Result]) -> str:
    """Returns a Mermaid chart of the loss at two revisions, if the case was compared with one."""
    for series in (result.verdict.series for result in results):
        curves = series.get("reference_loss", []), series.get("loss", [])
        if "against" in series and all(curve and None not in curve for curve in curves):
            lines = [f"  line [{', '.join(f'{v:.6f}' for v in curve)}]" for curve in curves]
            axes = f'  x-axis "step" 0 --> {max(len(curves[1]) - 1, 1)}', '  y-axis "loss"'
            legend = (
                f"The loss in FP32 is grey at {series['against']}, and blue in the working tree."
            )
            chart = ["```mermaid", _CHART_STYLE, "xychart-beta", *axes, *lines, "```"]
            return "\n".join([_markdown(legend), "", *chart])
    return ""


def _table(matrix: Matrix) -> Iterator[str]:
    if not matrix.rows:
        return
    yield _table_line(["profile", "mode", "evidence", *matrix.checks])
    yield "|" + "---|" * (3 + len(matrix.checks))
    for row in matrix.rows:
        cells = [row.cells[check].text if check in row.cells else "" for check in matrix.checks]
        evidence = f"skipped: {first_line(row.skip_reason)}" if row.skip_reason else row.evidence
        yield _table_line([row.profile, row.mode, evidence, *cells])


def _table_line(texts: list[str]) -> str:
    return "| " + " | ".join(map(_markdown, texts)) + " |"


def _bullet(cause: Cause, root: Path, case: str) -> str:
    title = f"{cause.finding.code} {place(cause.finding, root)}" if cause.finding else ""
    lines = [f"**{cause.kind}** {_markdown(title)}", *map(_markdown, _sentences(cause, case))]
    return "- " + "<br>".join(lines)


def _sentences(cause: Cause, case: str = "") -> list[str]:
    fix = cause.finding.fix if cause.finding else ""
    sentences = (*cause.account, fix and f"Fix: {fix}", cause.scope(case))
    return [sentence for sentence in sentences if sentence]


def _markdown(text: str) -> str:
    """Escapes the punctuation that has a meaning in Markdown, so that the text stays literal."""
    return re.sub(r"([\\`*_\[\]<>|~&#$@!:])", r"\\\1", printable(text)).replace("\n", "<br>")


def _data(text: str) -> str:
    return printable(text).replace("%", "%25").replace("\n", "%0A")


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")
