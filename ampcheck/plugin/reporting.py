"""Gathers the results, writes the reports and has the last word on the exit status."""

import os
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

from ampcheck import __version__
from ampcheck.cases.ids import TestId
from ampcheck.errors import InputError
from ampcheck.plugin.items import BASELINE
from ampcheck.plugin.options import given, typed
from ampcheck.report import github
from ampcheck.report.causes import Cause, find_causes
from ampcheck.report.files import (
    check_writable,
    holds_something,
    is_html_report,
    is_json_report,
    write_atomically,
)
from ampcheck.report.json_report import render_json
from ampcheck.report.result import Result, unchecked_cases, without_minor_advice
from ampcheck.report.terminal import summary_lines
from ampcheck.report.text import failure_text, first_line, headline, printable
from ampcheck.verdict import Verdict

_JSON, _HTML = "--ampcheck-json", "--ampcheck-html"
_ORDERLY = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
_COLOURS = {
    "title": "bold",
    "passed": "green",
    "failed": "red",
    "error": "red",
    "warning": "yellow",
    "xfailed": "yellow",
    "skipped": "light",
}


def option_path(config: pytest.Config, flag: str) -> Path | None:
    """A typed path starts from where pytest was started, and one in addopts from the root."""
    values = given(config, flag)
    folder = config.invocation_params.dir if typed(config, flag) else config.rootpath
    return folder / os.path.expanduser(values[-1]) if values else None


@dataclass(frozen=True)
class FailureRepr:
    """A failure's text in the form that pytest prints, with one line for its short summary."""

    text: str

    @property
    def reprcrash(self) -> SimpleNamespace:
        return SimpleNamespace(message=first_line(self.text), path="", lineno=0)

    def toterminal(self, writer: Any) -> None:
        writer.line(self.text)

    def __str__(self) -> str:
        return self.text


class Reporting:
    """The part of the plugin that collects results. Under xdist only the controller has it."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.paths = {flag: path for flag in (_JSON, _HTML) if (path := option_path(config, flag))}
        for flag, path in self.paths.items():
            check_writable(path, flag, is_json_report if flag == _JSON else is_html_report)
        if len({path.resolve() for path in self.paths.values()}) < len(self.paths):
            raise InputError(f"{_JSON} and {_HTML} name the same file.")
        self._results: dict[str, Result] = {}
        self._red_reports: dict[str, pytest.TestReport] = {}
        self._problems: list[str] = []
        """What makes the exit status non-zero although no test failed."""
        self._notices: list[str] = []
        self._written: list[Path] = []
        self._was_cut_short = False
        self._is_complete = True
        self._all_red: dict[str, list[pytest.TestReport]] = {}
        """pytest's own lists of failures and errors, while it is shown only one for each cause."""

    @property
    def results(self) -> list[Result]:
        return sorted(self._results.values(), key=lambda result: result.position)

    @property
    def _shown(self) -> list[Result]:
        """The results as people read them. The JSON report always has all."""
        is_verbose = self.config.get_verbosity() > 0
        return self.results if is_verbose else without_minor_advice(self.results)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "ampcheck"):
            self._results[report.nodeid] = Result.unpack(report.ampcheck)
            if isinstance(report.longrepr, str):  # Our own text, not a traceback.
                self._red_reports[report.nodeid] = report
        elif report.failed and TestId.parse(report.nodeid).is_whole:
            self._results.setdefault(report.nodeid, self._lost(report))
            self._was_cut_short = True

    def pytest_keyboard_interrupt(self) -> None:
        """Also called for `pytest.exit`, whose status may be any."""
        self._was_cut_short = True

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        refused = session.exitstatus == pytest.ExitCode.USAGE_ERROR
        if refused or self.config.getoption("collectonly"):
            return
        results = self.results
        stopped = session.shouldfail or session.shouldstop or self._was_cut_short
        self._is_complete = complete = not stopped and session.exitstatus in _ORDERLY
        if complete:
            self._problems += self._nothing_checked(results)
        else:
            self._notices.append("The run was stopped early, so some checks did not run.")
        self._notices += self._baseline_notices(results)
        self._write_reports(results, complete)
        for cause in find_causes(results):
            self._tell_once(cause)
        if self._problems and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_terminal_summary")
    def pytest_terminal_summary_in_order(self, terminalreporter: Any) -> Generator[None]:
        """Has pytest print one failure for each cause, in the order of the summary's list."""
        causes = [each for each in find_causes(self.results) if each.kind in ("failed", "error")]
        places = {result.id: n for n, cause in enumerate(causes) for result in cause.results}
        repeats = {result.id for cause in causes for result in cause.results[1:]}
        stats = terminalreporter.stats
        for kind in {"failed", "error"} & stats.keys():
            self._all_red[kind] = sorted(stats[kind], key=lambda red: places.get(red.nodeid, -1))
            stats[kind] = [red for red in self._all_red[kind] if red.nodeid not in repeats]
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.stats.update(self._all_red)  # The short summary lists every test.
        results = self._shown
        if not (results or self._problems or self._written or self._notices):
            return
        writer = self.config.get_terminal_writer()

        def paint(text: str, state: str) -> str:
            return writer.markup(text, **({_COLOURS[state]: True} if state in _COLOURS else {}))

        terminalreporter.section("ampcheck")
        folder, verbose = self.config.invocation_params.dir, self.config.get_verbosity() > 0
        lines = [
            *(paint(printable(problem), "failed") for problem in self._problems),
            *summary_lines(results, folder, writer.fullwidth, paint, verbose, self._is_complete),
            *(paint(printable(notice), "warning") for notice in self._notices),
            *(f"Report: {path}" for path in self._written),
        ]
        if _on_github():
            workspace = Path(os.environ.get("GITHUB_WORKSPACE", self.config.rootpath))
            lines += github.annotations(results, self.config.rootpath, workspace)
        for line in lines:
            terminalreporter.line(line)

    def _lost(self, report: pytest.TestReport) -> Result:
        """The result of a test whose xdist worker died."""
        test = TestId.parse(report.nodeid)
        return Result(
            id=report.nodeid,
            case=test.name or Path(test.file).stem,
            check=test.check or "",
            profile=test.profile or "",
            mode=test.mode or "",
            verdict=Verdict(outcome="error", reason=str(report.longrepr)),
            position=max((result.position for result in self._results.values()), default=0),
        )

    def _nothing_checked(self, results: list[Result]) -> Iterator[str]:
        yield from unchecked_cases(results)
        baseline = self.config.stash.get(BASELINE, None)
        if baseline and results and not any(map(baseline.entry, results)):
            yield (
                "The baseline holds none of these tests, so nothing was compared and the run "
                "fails. Write it for the same cases, profiles and modes."
            )

    def _baseline_notices(self, results: list[Result]) -> Iterator[str]:
        baseline = self.config.stash.get(BASELINE, None)
        if baseline is None:
            return
        yield from dict.fromkeys(filter(None, map(baseline.refusal, results)))
        if baseline.version != __version__:
            yield (
                f"The baseline is from ampcheck {baseline.version}, and this is {__version__}: its "
                "estimates, memory and warnings were not compared. Write a new one."
            )
        missing = sum(baseline.entry(result) is None for result in results)
        if 0 < missing < len(results):
            yield f"The baseline lacks {missing} of these {len(results)} tests."

    def _why_keep(self, path: Path, results: list[Result], complete: bool) -> str | None:
        """Why the report that is there must not be replaced by this run's."""
        if not holds_something(path):
            return None
        if not results:
            return "this run has no results"
        baseline = option_path(self.config, "--ampcheck-baseline")
        has_passed = complete and not self._problems and not any(r.is_red for r in results)
        if baseline and baseline.exists() and path.samefile(baseline) and not has_passed:
            return "it is the baseline, and this run did not pass"
        return None

    def _write_reports(self, results: list[Result], complete: bool) -> None:
        root = self.config.rootpath
        notices = [*self._problems, *self._notices]
        for flag, path in self.paths.items():
            if reason := self._why_keep(path, results, complete):
                self._notices.append(f"{path} was left as it is: {reason}.")
                continue
            if flag == _JSON:
                text = render_json(results, root, complete)
            else:
                from ampcheck.report.page import render_page  # Jinja takes time to import.

                text = render_page(self._shown, root, notices)
            try:
                write_atomically(path, text)
                self._written.append(path)
            except OSError as error:
                self._problems.append(f"{flag}: cannot write {path}: {error.strerror}.")
        if _on_github() and results and (summary := os.environ.get("GITHUB_STEP_SUMMARY")):
            try:
                with open(summary, "a", encoding="utf-8") as file:
                    file.write(github.job_summary(self._shown, root, notices))
            except OSError as error:
                self._notices.append(f"Cannot write the job summary {summary}: {error.strerror}.")

    def _tell_once(self, cause: Cause) -> None:
        """Shortens the repeats in the terminal. JUnit has taken each one's full text by now."""
        if cause.kind not in ("failed", "error"):
            return
        first, *repeats = cause.results
        folder = self.config.invocation_params.dir
        texts = {first.id: failure_text(first, folder, cause.elsewhere)}
        for repeat in repeats:
            own = f"{first_line(headline(repeat))}\nSame cause as {first.name}."
            texts[repeat.id] = printable(own)
        for test, text in texts.items():
            if test in self._red_reports:
                self._red_reports[test].longrepr = FailureRepr(text)  # type: ignore[assignment]


def _on_github() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"
