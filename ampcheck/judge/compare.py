"""The one rule that decides whether a value is right, for every kind of value.

An error passes if it is below its floor. Above that, only a recorded run can excuse it:

    the controls      This model magnifies any rounding as much.
    with_choices      It is gone once FP32 makes the same choices at near ties.
    repeat            It differs between two equal FP32 runs too, as a time does.
    coarse            In FP32 it is nothing but rounding noise.
    saturated         A function's inputs lie where an activation is flat.
    the retries       It was bad luck, and does not show from slightly different weights.

A run can also convict. An error that the controls allow is still a fault if it vanishes when a few
lines run in FP32. An ill-conditioned op magnifies a control's error too, and so raises its own
limit. Ordinary rounding adds up over the whole network, and cannot be removed in one place.
"""

from dataclasses import dataclass, replace
from math import inf

from ampcheck.judge import floors
from ampcheck.judge.table import Measure, Row, RowKey, Runs, Status, Table, Test
from ampcheck.run.distances import loss_drifts
from ampcheck.run.observations import FEW, Kind
from ampcheck.run.record import Run

CONTROL_MULTIPLE = 4.0
"""How many times a control's error is allowed.

A control is perturbed only once, while the mode rounds at every op.
"""
REPEATABLE = 2.0**-10
"""The largest relative difference between two FP32 runs, even on a GPU.

A value that differs by more contains something like a time or the loss scale.
"""
CURED = 0.25
"""Lines are the sole cause of an error if keeping them in FP32 leaves at most this share of it."""

Errors = dict[RowKey, float]


def compare(runs: Runs, measure: Measure) -> Table:
    """Returns a row for each value that `measure` finds, with its limit and its status."""
    evidence = _Evidence(runs, measure)
    return [_judged(row, evidence) for row in measure(runs.mixed, runs.reference, runs.mixed)]


@dataclass(frozen=True)
class Ruling:
    """The rows of a table that the user must hear of. The check fails if there are `faults`."""

    faults: list[Row]
    """In the order of the measure's tests, and the worst first within each."""
    not_compared: list[Row]
    near_ties: list[Row]


def judge(table: Table) -> Ruling:
    """Returns the ruling on a table. Nothing that is found out later can change it."""
    tests = list(dict.fromkeys((row.kind, row.test) for row in table))
    faults = [row for row in table if row.status is Status.DIFFERS]
    faults.sort(key=lambda row: (tests.index((row.kind, row.test)), -row.ratio))
    return Ruling(
        faults=faults,
        not_compared=[r for r in table if r.status in (Status.INCONCLUSIVE, Status.NOT_COMPARED)],
        near_ties=[row for row in table if row.is_near_tie],
    )


class _Evidence:
    """The errors of every run other than the mixed one. A run that broke shows nothing."""

    def __init__(self, runs: Runs, measure: Measure) -> None:
        self.runs, self._measure = runs, measure
        self.controls = [self.errors_of(control) for control in runs.controls]
        self.controls += [self.errors_of(control, runs.mixed) for control in runs.own_controls]
        self.retries = [self.errors_of(retry) for retry in runs.retries if not retry.is_broken]
        self.repeat, self.coarse = self.errors_of(runs.repeat), self.errors_of(runs.coarse)
        self.saturated = self.errors_of(runs.saturated)
        self.with_choices: Errors | None = None
        if runs.with_choices and not any(run.is_broken for run in runs.with_choices):
            self.with_choices = self.errors_of(*runs.with_choices)
        # If the training itself does not repeat, every value differs, and that excuses none.
        drifts = loss_drifts(runs.repeat, runs.reference) if runs.repeat else []
        self.repeatable = max(REPEATABLE, FEW * max(drifts, default=0.0))

    def errors_of(self, run: Run | None, reference: Run | None = None) -> Errors:
        if run is None or run.is_broken:
            return {}
        rows = self._measure(run, reference or self.runs.reference, self.runs.mixed)
        return {row.key: row.error for row in rows if not row.why_not}


def _judged(row: Row, evidence: _Evidence) -> Row:
    if row.why_not:
        return replace(row, status=Status.NOT_COMPARED)
    if (tolerance := _tolerance(row, evidence.runs)) is not None:
        status = Status.OK if row.error <= tolerance else Status.DIFFERS
        return replace(row, limit=tolerance, status=status, is_final=True)
    floor = _floor(row, evidence.runs)
    of_controls = [CONTROL_MULTIPLE * errors.get(row.key, 0.0) for errors in evidence.controls]
    row = replace(row, limit=floor if row.is_final else max([floor, *of_controls]))
    if convicted := _convicted(row, evidence):
        return convicted
    if row.error <= floor:
        return row
    if row.is_final:
        return replace(row, status=Status.DIFFERS)
    if why_not := _why_arbitrary(row, evidence):
        return replace(row, status=Status.NOT_COMPARED, why_not=why_not)
    # With a limit this wide, an all-zero value would pass, or a model that learns half as much.
    is_too_wide = row.limit >= (floors.HALF_LOST if row.kind is Kind.LOSS else 1.0)
    if evidence.with_choices is not None:
        left = _error_in(evidence.with_choices, row)
        if left <= (floor if is_too_wide else row.limit) and left < row.error:
            return replace(row, is_near_tie=True)
    is_luck = may_be_luck(row, evidence.runs.mixed) and any(
        _error_in(errors, row) <= row.limit for errors in evidence.retries
    )
    if not (row.error <= row.limit or is_luck):
        return replace(row, status=Status.DIFFERS)
    return replace(row, status=Status.INCONCLUSIVE if is_too_wide else Status.OK)


def _tolerance(row: Row, runs: Runs) -> float | None:
    if row.test is not Test.ERROR:
        return None
    return {Kind.LOSS: runs.loss_tolerance, Kind.GRADIENT: runs.gradient_tolerance}.get(row.kind)


def _floor(row: Row, runs: Runs) -> float:
    """If the user allows the loss to drift, a logged or summed loss may drift as much."""
    if row.kind in (Kind.READ, Kind.VARIABLE) and not row.test.is_yes_or_no:
        return max(row.floor, runs.loss_tolerance or 0.0)
    return row.floor


def _why_arbitrary(row: Row, evidence: _Evidence) -> str | None:
    """Returns a reason if FP32 runs disagree on the value, so that none of them is right."""
    if row.test.is_yes_or_no:
        return None
    # Whichever test the row makes, it is the value's plain error that shows this.
    keys = [row.key, (row.kind, Test.ERROR, row.subject)]
    is_unrepeatable = any(evidence.repeat.get(key, 0.0) > evidence.repeatable for key in keys)
    if is_unrepeatable and row.kind is not Kind.STATE:  # What is trained must not follow the scale.
        return "it differs between two FP32 runs, as a time or the loss scale does"
    if any(evidence.coarse.get(key, 0.0) > floors.HALF_LOST for key in keys):
        return "FP32's own rounding decides it, as for a tie or a sum that is zero by construction"
    of_activations = evidence.saturated.get(row.key, 0.0)
    if may_be_saturated(row, evidence.runs.mixed) and of_activations > floors.HALF_LOST * row.error:
        return "an activation is flat at these inputs, where 16 bits cannot show how it changes"
    return None


def may_be_saturated(row: Row, mixed: Run) -> bool:
    """Whether a flat activation can excuse the row.

    A function's inputs are made up by its test, while a model must be right on its real data.
    """
    is_about_change = row.kind is Kind.GRADIENT or row.test is Test.SPREAD
    return mixed.is_call and is_about_change and row.error > row.floor


def may_be_luck(row: Row, mixed: Run) -> bool:
    """Whether a retry can excuse the row.

    One ReLU that rounding flips can change a small parameter's gradient a lot. But one overflow is
    a fault even if other weights avoid it, and a served model's weights are fixed.
    """
    is_served = mixed.plan.infers and row.kind is not Kind.GRADIENT
    return row.test is not Test.NON_FINITE and not is_served


def _error_in(errors: Errors, row: Row) -> float:
    """Returns the row's error in another run. A value that is missing there proves nothing."""
    return errors.get(row.key, 0.0 if row.test.is_yes_or_no else inf)


def _convicted(row: Row, evidence: _Evidence) -> Row | None:
    """Returns the row as a fault if its error vanishes in the trial that was made for it."""
    if (trial := evidence.runs.trials.get(row.key)) is None:
        return None
    left = _error_in(evidence.errors_of(trial), row)
    if not left <= CURED * row.error:
        return None
    # Those lines may only have made a near tie go FP32's way, as in one example's dropped path.
    if evidence.with_choices and _error_in(evidence.with_choices, row) <= CURED * row.error:
        return None
    given = evidence.runs.mixed.plan.lines_in_fp32
    lines = tuple(line for line in trial.plan.lines_in_fp32 if line not in given)
    return replace(row, status=Status.DIFFERS, cured_by=lines, error_when_cured=left)
