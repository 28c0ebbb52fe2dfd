"""The tests: each asks for one verdict and turns it into a pytest outcome."""

from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pytest

from ampcheck.cases.settings import Settings
from ampcheck.cases.source import ScriptSource, Source
from ampcheck.errors import InputError
from ampcheck.hardware.target import Target
from ampcheck.plugin.progress import Progress
from ampcheck.report.baseline import Baseline
from ampcheck.report.junit import junit_properties
from ampcheck.report.result import LOAD, Result
from ampcheck.report.text import failure_text, printable
from ampcheck.verdict import Verdict

if TYPE_CHECKING:
    from ampcheck.examination import Examination

BASELINE = pytest.StashKey[Baseline]()
PROGRESS = pytest.StashKey[Progress]()


class CaseRun:
    """Shares one examination among a case's tests, and lets go of it after the last."""

    def __init__(self, source: Source, settings: Settings) -> None:
        self.source = source
        self.settings = settings
        self._examination: Examination | None = None

    def examination(self, item: pytest.Item) -> "Examination":
        from ampcheck.examination import Examination

        if self._examination is None:
            progress = item.config.stash[PROGRESS]
            self._examination = Examination(self.source, self.settings, progress.show)
            assert item.parent is not None
            item.parent.addfinalizer(self._close)
        return self._examination

    def _close(self) -> None:
        examination, self._examination = self._examination, None
        if examination is not None:
            examination.close()


class ResultItem(pytest.Item):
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
            pytest.xfail(reason)

    def teardown(self) -> None:
        self.verdict = None  # Its curves are in the report by now.

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.nodeid.partition("::")[2]

    def _traceback_filter(self, excinfo: pytest.ExceptionInfo[BaseException]) -> Any:
        return excinfo.traceback.cut(path=__file__)  # pytest's own frames explain nothing.


class BrokenItem(ResultItem):
    """A module that could not be loaded. A collection error would stop the others too."""

    case: str
    message: str

    @classmethod
    def of(cls, parent: pytest.Collector, case: str, message: str) -> Self:
        item = cls.from_parent(parent, name=LOAD)
        item.case, item.message = case, message
        return item

    def examine(self) -> Verdict:
        return Verdict(outcome="error", reason=self.message)

    def result(self, verdict: Verdict) -> Result:
        return Result(
            id=self.nodeid, case=self.case, check=LOAD, verdict=verdict, position=self.position
        )

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.nodeid.rpartition("::")[0]


class CheckItem(ResultItem):
    run: CaseRun
    check: str
    target: Target
    fixturenames: tuple[str, ...] = ()

    @classmethod
    def of(cls, parent: pytest.Collector, run: CaseRun, check: str, target: Target) -> Self:
        name = f"{check}[{target.name}]"
        item = cls.from_parent(parent, name=name, nodeid=f"{parent.nodeid}::{name}")
        item.run, item.check, item.target = run, check, target
        if check == "speed" and target.profile.real and not hasattr(item.config, "workerinput"):
            item.fixturenames = ("benchmark",)  # What --benchmark-only and -skip look for.
        return item

    def examine(self) -> Verdict:
        with self.config.stash[PROGRESS].of(self.nodeid):
            try:
                examination = self.run.examination(self)
                verdict = examination.verdict(self.check, self.target, self._benchmark())
            except InputError as error:
                return Verdict(outcome="error", reason=str(error))
        baseline = self.config.stash.get(BASELINE, None)
        if baseline is None:
            return verdict
        settings = self.run.settings
        return baseline.judge(self.result(verdict), lambda f: settings.ignored(f, self.target))

    def result(self, verdict: Verdict) -> Result:
        profile = self.target.profile
        return Result(
            id=self.nodeid,
            case=self.run.source.name,
            check=self.check,
            profile=profile.name,
            mode=self.target.mode.name,
            device=profile.device_name,
            is_script=isinstance(self.run.source, ScriptSource),
            verdict=verdict,
            position=self.position,
        )

    def _benchmark(self) -> Any:
        """Built as pytest-benchmark builds it, since only test functions can ask for fixtures."""
        session = self.config.pluginmanager.get_plugin("pytest-benchmark")
        if session is None or not self.fixturenames:
            return None
        from pytest_benchmark.fixture import BenchmarkFixture

        return BenchmarkFixture(
            self,
            add_stats=session.benchmarks.append,
            logger=session.logger,
            warner=self.warn,
            disabled=session.disabled,
            **{**session.options, "group": self.nodeid.rpartition("::")[0]},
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
        result = item.result(_as_reported(item.verdict, report) if item.verdict else _cut_off(call))
        if item.verdict and result.is_red and result.verdict is item.verdict:
            report.longrepr = failure_text(result, item.config.invocation_params.dir)
        elif item.verdict and result.verdict.outcome == "skipped":
            report.longrepr = (str(item.path), 1, f"Skipped: {printable(result.verdict.reason)}")
        report.ampcheck = result.pack()  # type: ignore[attr-defined]
        return report


def _cut_off(call: pytest.CallInfo[None]) -> Verdict:
    """No verdict came: something skipped the test, or ampcheck itself raised."""
    assert call.excinfo is not None
    if call.excinfo.errisinstance((pytest.skip.Exception, pytest.xfail.Exception)):
        return Verdict(outcome="skipped", reason=str(call.excinfo.value))
    return Verdict(outcome="error", reason=f"The check itself failed: {call.excinfo.exconly()}")


def _as_reported(verdict: Verdict, report: pytest.TestReport) -> Verdict:
    """A conftest may have marked the test xfail."""
    if verdict.outcome in ("failed", "error") and hasattr(report, "wasxfail"):
        return replace(verdict, outcome="xfailed")
    return verdict
