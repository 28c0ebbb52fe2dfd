"""The pytest items. Each asks for one verdict, and turns it into a pytest outcome."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ampcheck.api.collect import BrokenCase, Entry, RequestedCase
from ampcheck.errors import InputError
from ampcheck.findings import LOAD
from ampcheck.hardware.target import Target
from ampcheck.interrupts import interruptible
from ampcheck.report.baseline import Baseline
from ampcheck.report.junit import junit_properties
from ampcheck.report.progress import Progress
from ampcheck.report.result import Result
from ampcheck.report.text import failure_text, printable
from ampcheck.verdict import Verdict

if TYPE_CHECKING:
    from ampcheck.api.examination import Examination

BASELINE = pytest.StashKey[Baseline]()
PROGRESS = pytest.StashKey[Progress]()
_BENCHMARK_OPTIONS = ("only", "enable", "save", "autosave", "json", "compare", "histogram")
_SHOWN_LINES = 10


class SharedExamination:
    """Shares one examination among a case's tests, and lets go of it after the last."""

    def __init__(self, case: RequestedCase) -> None:
        self.case = case
        self._examination: Examination | None = None
        self._tests: list[tuple[str, Target]] = []
        """Those that the user selected."""

    def verdict(self, item: "CheckItem") -> Verdict:
        examination = self._examination or self._open(item)
        selected = {check for check, target in self._tests if target == item.target}
        return examination.verdict(item.check, item.target, selected)

    def _open(self, item: "CheckItem") -> "Examination":
        from ampcheck.api.examination import Examination  # Imports torch.

        self._tests = [
            (other.check, other.target)
            for other in item.session.items
            if isinstance(other, CheckItem) and other.shared is self
            if not other.get_closest_marker("skip")
        ]
        case, progress = self.case, item.config.stash[PROGRESS]
        self._examination = Examination(case.source, case.settings, progress.show, self._tests)
        assert item.parent is not None
        item.parent.addfinalizer(self._close)
        return self._examination

    def _close(self) -> None:
        examination, self._examination = self._examination, None
        if examination is not None:
            examination.close()


class ResultItem(pytest.Item):
    """A test whose outcome is a verdict."""

    position = 0
    verdict: Verdict | None = None

    def examine(self) -> Verdict:
        raise NotImplementedError

    def result(self, verdict: Verdict) -> Result:
        raise NotImplementedError

    def setup(self) -> None:
        # The work is done here because pytest says "error" only of a failure outside the call.
        self.verdict = self.examine()
        self.user_properties += junit_properties(self.result(self.verdict), self.config.rootpath)
        if self.verdict.outcome == "error":
            pytest.fail(self.verdict.reason, pytrace=False)

    def runtest(self) -> None:
        assert self.verdict is not None
        reason = printable(self.verdict.reason)
        if self.verdict.outcome == "failed":
            pytest.fail(reason, pytrace=False)
        if self.verdict.outcome == "skipped":
            pytest.skip(reason)
        if self.verdict.outcome == "xfailed":
            raise pytest.xfail.Exception(reason, pytrace=False)

    def teardown(self) -> None:
        self.verdict = None  # Its curves are in the report by now.

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.nodeid.partition("::")[2]

    def _traceback_filter(self, excinfo: pytest.ExceptionInfo[BaseException]) -> Any:
        return excinfo.traceback.cut(path=__file__)  # pytest's own frames explain nothing.


class BrokenItem(ResultItem):
    """Reports a module that could not be loaded. A collection error would stop the other modules
    too.
    """

    def __init__(self, *, case: BrokenCase, **node: Any) -> None:
        super().__init__(**node)
        self.case = case

    def examine(self) -> Verdict:
        return self.case.result().verdict

    def result(self, verdict: Verdict) -> Result:
        return replace(self.case.result(verdict), position=self.position)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.case.id


class CheckItem(ResultItem):
    """One check of one case on one target."""

    def __init__(self, *, shared: SharedExamination, check: str, target: Target, **node: Any):
        super().__init__(**node)
        self.shared, self.check, self.target = shared, check, target
        is_timed = check == "speed" and target.profile.real
        # What --benchmark-only and --benchmark-skip look for.
        is_benchmark = is_timed and not hasattr(self.config, "workerinput")
        self.fixturenames = ("benchmark",) if is_benchmark else ()

    def examine(self) -> Verdict:
        items = self.session.items
        left = len(items) - items.index(self) - 1
        with interruptible(), self.config.stash[PROGRESS].of(self.nodeid, left):
            try:
                verdict = self.shared.verdict(self)
            except InputError as error:
                return Verdict(outcome="error", reason=str(error))
        if self.fixturenames and "rounds_ms" in verdict.series:
            self._hand_to_benchmark(verdict)
        baseline = self.config.stash.get(BASELINE, None)
        if baseline is None:
            return verdict
        settings = self.shared.case.settings
        return baseline.judge(self.result(verdict), lambda f: settings.ignored(f, self.target))

    def result(self, verdict: Verdict) -> Result:
        result = self.shared.case.result(self.check, self.target, verdict)
        return replace(result, position=self.position)

    def _hand_to_benchmark(self, verdict: Verdict) -> None:
        """Gives the timings to pytest-benchmark, whose fixture only test functions can request."""
        session = self.config.pluginmanager.get_plugin("pytest-benchmark")
        if session is None or session.disabled:
            return
        # Unasked, its table would only repeat the matrix.
        is_asked = any(self.config.getoption(f"benchmark_{name}") for name in _BENCHMARK_OPTIONS)
        if not is_asked and self.config.get_verbosity() <= 0:
            return
        from pytest_benchmark.fixture import BenchmarkFixture

        fixture = BenchmarkFixture(
            self,
            add_stats=session.benchmarks.append,
            logger=session.logger,
            warner=self.warn,
            disabled=False,
            **{**session.options, "group": self.shared.case.id},
        )
        metrics = verdict.metrics
        fixture.extra_info.update(
            baseline_ms=metrics["baseline_step_ms"], speedup=metrics["speedup"]
        )
        statistics = fixture._make_stats(iterations=1)
        for milliseconds in verdict.series["rounds_ms"]:
            statistics.update(milliseconds / 1e3)


def items_of(parent: pytest.Collector, entry: Entry) -> Iterator[ResultItem]:
    if isinstance(entry, BrokenCase):
        yield BrokenItem.from_parent(parent, name=LOAD, case=entry)
        return
    shared = SharedExamination(entry)
    for check, target in entry.tests:
        name = f"{check}[{target.name}]"
        yield CheckItem.from_parent(
            parent,
            name=name,
            nodeid=f"{entry.id}::{name}",
            shared=shared,
            check=check,
            target=target,
        )


class Outcomes:
    """Puts each test's result on pytest's report, which is what xdist sends to the controller."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        is_last_word = report.when == "call" or (report.when == "setup" and not report.passed)
        if not isinstance(item, ResultItem) or not is_last_word:
            return report
        verdict = _as_reported(item.verdict, report) if item.verdict else _cut_off(call)
        result = item.result(verdict)
        if result.is_red and verdict is item.verdict:
            report.longrepr = failure_text(result, item.config.invocation_params.dir)
        elif item.verdict and result.verdict.outcome == "skipped":
            report.longrepr = (str(item.path), 1, f"Skipped: {printable(result.verdict.reason)}")
        if item.config.get_verbosity() <= 0:
            report.sections = [(title, _last_lines(text)) for title, text in report.sections]
        report.ampcheck = result.pack()  # type: ignore[attr-defined]
        return report


def _last_lines(output: str) -> str:
    """Shortens captured output. A step prints again in every run, which would bury the verdict."""
    lines = output.rstrip("\n").split("\n")
    if (earlier := len(lines) - _SHOWN_LINES) <= 1:
        return output
    return "\n".join([f"({earlier:,} earlier lines: -v shows them)", *lines[earlier:], ""])


def _cut_off(call: pytest.CallInfo[None]) -> Verdict:
    """Makes a verdict for a test that gave none, because it was skipped or ampcheck raised."""
    assert call.excinfo is not None
    if call.excinfo.errisinstance((pytest.skip.Exception, pytest.xfail.Exception)):
        return Verdict(outcome="skipped", reason=str(call.excinfo.value))
    return Verdict(outcome="error", reason=f"The check itself failed: {call.excinfo.exconly()}")


def _as_reported(verdict: Verdict, report: pytest.TestReport) -> Verdict:
    """Adjusts the verdict if a conftest.py has marked the test as xfail."""
    if verdict.outcome in ("failed", "error") and hasattr(report, "wasxfail"):
        return replace(verdict, outcome="xfailed")
    return verdict
