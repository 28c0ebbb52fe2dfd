"""Turns the judge's rulings into verdicts. Diagnosis adds text, and cannot change an outcome."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ampcheck.diagnosis.causes import explain
from ampcheck.diagnosis.doubts import inconclusive, near_ties, not_compared, nothing_in_16_bits
from ampcheck.diagnosis.repair import tried_fix
from ampcheck.errors import own_fault
from ampcheck.judge.compare import Ruling, judge
from ampcheck.judge.table import Row, Status, Subject, Test, largest_errors
from ampcheck.numerics.excerpt import Excerpt
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.question import Difference, Question
from ampcheck.run.observations import Kind
from ampcheck.run.record import Run
from ampcheck.verdict import Finding, Outcome, Verdict

_RESULTS = (Kind.LOSS, Kind.GRADIENT, Kind.OUTPUT)
"""A check exists to compare these, so it is inconclusive without them."""


class WarningsFailed(Exception):
    """A check found no fault, and then diagnosis raised `error` while it looked for warnings.

    That is reported as ampcheck's own error, but the checks that depend on this one still run.
    """

    def __init__(self, error: Exception) -> None:
        super().__init__(f"{type(error).__name__}: {error}")
        self.error = error


def verdict(
    experiment: Experiment, outcome: Outcome, reason: str, *findings: Finding, **data: Any
) -> Verdict:
    """Returns a verdict that is labelled with the experiment's evidence: measured or simulated."""
    return Verdict(
        outcome=outcome, reason=reason, evidence=experiment.evidence, findings=findings, **data
    )


def failure(
    experiment: Experiment, reason: str, diagnose: Callable[[], Finding], **data: Any
) -> Verdict:
    """Returns a failed verdict, whatever `diagnose` returns or raises.

    Every fault of the numeric checks becomes a verdict here.
    """
    try:
        cause = replace(diagnose(), severity="error")
    except Exception as error:
        details = own_fault(f"{type(error).__name__}: {error}", traceback.format_exc())
        message = f"The fault is real, but the search for its cause failed. {details}"
        fix = "Run parts of the model in float32 with ampcheck.keep_fp32 to narrow down the cause."
        cause = Finding(code="not-explained", message=message, fix=fix)
    return verdict(experiment, "failed", reason, cause, **data)


def tried_if_possible(
    experiment: Experiment, check: Callable[[Experiment], Verdict], failed: Verdict
) -> Verdict:
    """Returns the failed verdict, with the result of trying its fix in the first finding."""
    try:
        cause = tried_fix(experiment, check, failed.findings[0])
    except Exception as error:
        details = own_fault(f"{type(error).__name__}: {error}", traceback.format_exc())
        cause = failed.findings[0]
        cause = replace(cause, fix=f"{cause.fix}\nThis could not be tried. {details}")
    return replace(failed, findings=(replace(cause, severity="error"), *failed.findings[1:]))


@dataclass
class Judgement:
    """Turns one check's questions into verdicts: a failure for each fault, and then a pass.

    judgement = Judgement(experiment)
    yield from judgement.failures(Question(experiment, experiment.comparison, state_rows))
    yield judgement.passed()
    """

    experiment: Experiment
    metrics: dict[str, float | None] = field(default_factory=dict)
    series: dict[str, Any] = field(default_factory=dict)
    warnings: list[Finding] = field(default_factory=list)
    _rulings: list[tuple[Run, Ruling]] = field(default_factory=list)
    _near_ties: list[Finding] = field(default_factory=list)
    _left_out: list[Row] = field(default_factory=list)
    has_accepted_a_cause: bool = False
    """Whether the user has accepted a fault from which other differences may follow."""

    def failures(self, question: Question) -> Iterator[Verdict]:
        """Yields a failed verdict for each row that differs.

        The caller reads past a failure only if the user has accepted it, so that fault is still in
        the run. If it changes the training or some state, the user has also accepted what follows
        from it: the later differences that have no cause of their own.
        """
        ruling = judge(question.table)
        self.add(question.runs.mixed, ruling)
        self.metrics = largest_errors(question.table) | self.metrics
        if ruling.near_ties:
            self._near_ties += near_ties(question.runs)
        for row in ruling.faults:
            diagnose = partial(explain, Difference(question, row))
            failed = failure(self.experiment, row.reason, diagnose, **self.data)
            if self.has_accepted_a_cause and failed.findings[0].code == "differs-from-fp32":
                message = f"{row.reason} The fault that you accepted may be the cause."
                self.warnings.append(
                    replace(failed.findings[0], severity="warning", message=message)
                )
            else:
                yield failed
                self.has_accepted_a_cause |= self._has_consequences(row)

    def add(self, run: Run, ruling: Ruling) -> None:
        """Keeps the ruling on a run, so that a pass tells what it could not compare."""
        self._rulings.append((run, ruling))

    def _has_consequences(self, row: Row) -> bool:
        # A stall spoils what is logged from it. That excuses nothing in the first steps, where it
        # has had no time to, so a logged value that is wrong for another reason is found there.
        is_late_stall = row.test is Test.STALL and isinstance(self.experiment, Excerpt)
        return row.changes_training or is_late_stall

    def leave_out(self, what: str, why_not: str) -> None:
        """Lists values that were not compared, because the run that has them could not be made."""
        self._left_out.append(Row(kind=Kind.STATE, subject=Subject(what), why_not=why_not))

    def passed(self, *warnings: Finding) -> Verdict:
        """Returns the passing verdict, with its warnings and a note on what was not compared."""
        by_place: dict[object, Finding] = {}
        for warning in (*self.warnings, *self._doubts(), *warnings):
            by_place.setdefault((warning.code, warning.line, warning.module), warning)
        return verdict(
            self.experiment, "passed", "", *by_place.values(), *self._notes(), **self.data
        )

    @property
    def data(self) -> dict[str, Any]:
        """The keywords of a verdict that hold the figures."""
        return {"metrics": self.metrics, "series": self.series}

    def _doubts(self) -> Iterator[Finding]:
        mode, run = self.experiment.target.mode, self.experiment.mixed
        if mode.is_16_bit and not run.dtypes and not run.is_call:
            yield nothing_in_16_bits(run)
        yield from self._near_ties
        for judged, ruling in self._rulings:
            for row in filter(_is_worth_a_warning, ruling.not_compared):
                yield inconclusive(judged, row)

    def _notes(self) -> Iterable[Finding]:
        by_reason: dict[str, list[Row]] = defaultdict(list)
        rows = [row for _, ruling in self._rulings for row in ruling.not_compared]
        for row in *rows, *self._left_out:
            if not _is_worth_a_warning(row):
                by_reason[row.why_not].append(row)
        return [not_compared(rows) for rows in by_reason.values()]


def _is_worth_a_warning(row: Row) -> bool:
    return not row.is_detail and (row.status is Status.INCONCLUSIVE or row.kind in _RESULTS)
