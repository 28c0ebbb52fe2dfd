"""`Question`, which makes the runs that the judge needs for one kind of value."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property

from ampcheck.judge.compare import compare, may_be_luck, may_be_saturated
from ampcheck.judge.table import Measure, Row, Runs, Status, Table, Test
from ampcheck.numerics.comparison import Comparison
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.trials import Trials
from ampcheck.run.observations import Kind
from ampcheck.run.plan import Fp32Region
from ampcheck.run.record import Run


@dataclass
class Question:
    """Whether one kind of value matches FP32's, such as the logged values.

        ruling = judge(Question(experiment, experiment.comparison, loss_rows).table)

    Most values are within their floors, and need only the mixed run and the reference. Each further
    run is made only while the table has a row that it could change.
    """

    experiment: Experiment
    comparison: Comparison
    measure: Measure
    steps: int | None = None
    """The number of steps that `measure` needs, or None for all of them."""
    is_arbitrary: bool = False
    """Whether the values may be anything that the code logs or keeps, such as a time, or a small
    difference of two outputs."""
    is_calibrated: bool = True
    """False if the measure's floors are the limits. No control or setting then changes them."""

    def __post_init__(self) -> None:
        measure = self.measure
        self._rows = cache(lambda run, reference, mixed: tuple(measure(run, reference, mixed)))

    @cached_property
    def table(self) -> Table:
        return compare(self.runs, self._rows)

    @cached_property
    def runs(self) -> Runs:
        """Makes the runs. It is the only part of judging that executes anything."""
        comparison, settings = self.comparison, self.experiment.settings
        runs = Runs(mixed=comparison.mixed, reference=comparison.reference)
        if self.is_calibrated:
            runs = replace(
                runs,
                loss_tolerance=settings.loss_tolerance,
                gradient_tolerance=settings.gradient_tolerance,
            )
        if comparison.mixed.plan.infers:  # A changed label is worth a word, even if it is allowed.
            runs = self._with_choices(runs)
        controls = comparison.controls(self.steps, rounds_outputs=self.is_arbitrary)
        while self.is_calibrated and self._differs(runs) and (control := next(controls, None)):
            runs = replace(runs, controls=(*runs.controls, control))
        runs = self._with_choices(runs)
        if self.is_arbitrary and self._is_in_doubt(runs):
            runs = replace(runs, repeat=comparison.repeat())
        if any(not row.test.is_yes_or_no for row in self._doubts(runs)):
            runs = replace(runs, coarse=comparison.coarse(self.steps))
        if flat := [r for r in compare(runs, self._rows) if may_be_saturated(r, runs.mixed)]:
            at_once = flat[0].kind is Kind.OUTPUT
            runs = replace(runs, saturated=comparison.with_rounded_activations(at_once))
        retries = comparison.retries(self.steps)
        while self._may_be_luck(runs) and (retry := next(retries, None)):
            runs = replace(runs, retries=(*runs.retries, retry))
        return self._with_trials(runs) if self.is_calibrated else runs

    def _doubts(self, runs: Runs) -> list[Row]:
        """Returns the rows that a further run could excuse, or make conclusive."""
        return [
            row
            for row in compare(runs, self._rows)
            if (row.status is Status.DIFFERS and not row.is_final)
            or (row.status is Status.INCONCLUSIVE and not row.is_detail)
        ]

    def _is_in_doubt(self, runs: Runs) -> bool:
        return bool(self._doubts(runs))

    def _differs(self, runs: Runs) -> bool:
        return any(row.status is Status.DIFFERS for row in self._doubts(runs))

    def _may_be_luck(self, runs: Runs) -> bool:
        differing = (row for row in self._doubts(runs) if row.status is Status.DIFFERS)
        return any(may_be_luck(row, runs.mixed) for row in differing)

    def _with_choices(self, runs: Runs) -> Runs:
        if runs.with_choices is None and self._is_in_doubt(runs):
            return replace(runs, with_choices=self.comparison.with_choices(self.steps))
        return runs

    def _with_trials(self, runs: Runs) -> Runs:
        """Looks for lines that cause an error which the limits allow, unless one is past them."""
        table = compare(runs, self._rows)
        if any(row.status is Status.DIFFERS for row in table):
            return runs
        allowed = [
            row
            for row in table
            if row.test is Test.ERROR and not (row.is_final or row.why_not or row.is_near_tie)
        ]
        return self._with_choices(replace(runs, trials=self.trials.search(allowed)))

    @property
    def trials(self) -> Trials:
        return Trials(self.experiment, self.comparison.mixed, self.run_with, self.error_in)

    def run_with(self, row: Row, regions: Iterable[Fp32Region], watch_ranges: bool = False) -> Run:
        """Repeats the mixed run with these regions in FP32, for as many steps as the row needs."""
        plan = self.comparison.mixed.plan
        is_first_step = row.is_at_equal_weights and not plan.infers
        plan = replace(
            plan,
            steps=row.step + 1 if is_first_step else self.steps or plan.steps,
            in_fp32=(*plan.in_fp32, *regions),
            watch_ranges=watch_ranges,
            restarts_after_skips=False,
        )
        return self.experiment.run(plan, "run with a part in FP32")

    def error_in(self, trial: Run, row: Row) -> float:
        """Returns the row's error in a trial run.

        If the trial failed, ended early or skipped more updates, it proves nothing, and the
        original error is returned.
        """
        mixed, reference = self.comparison.mixed, self.comparison.reference
        is_complete = trial.steps >= min(trial.plan.steps, mixed.steps)
        if trial.is_broken or not is_complete or len(trial.skipped) > len(mixed.skipped):
            return row.error
        errors = (each.error for each in self._rows(trial, reference, mixed) if each.key == row.key)
        return next(errors, 0.0 if row.test.is_yes_or_no else row.error)


@dataclass(frozen=True)
class Difference:
    """A row that the judge has found to differ, with what diagnosis needs to run it again."""

    question: Question
    row: Row

    @property
    def experiment(self) -> Experiment:
        return self.question.experiment

    @property
    def run(self) -> Run:
        return self.question.comparison.mixed

    def error_with(self, regions: Iterable[Fp32Region]) -> float:
        """Returns the error that is left with these regions in FP32."""
        return self.question.error_in(self.question.run_with(self.row, regions), self.row)
