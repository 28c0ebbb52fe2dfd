"""The two questions about new code beside old code, for two revisions or two functions."""

from collections.abc import Iterator
from functools import cache

from ampcheck.judge.compare import Ruling, compare, judge
from ampcheck.judge.equivalence import SameGradients, buffer_rows, mask_rows, update_rows
from ampcheck.judge.gradients import GradientRows
from ampcheck.judge.losses import loss_rows
from ampcheck.judge.outputs import output_rows
from ampcheck.judge.state import state_rows
from ampcheck.judge.table import Measure, Table, Test
from ampcheck.numerics.comparison import Comparison
from ampcheck.numerics.question import Question
from ampcheck.numerics.versions import Versions
from ampcheck.run.observations import Kind
from ampcheck.run.plan import Plan
from ampcheck.run.record import Run


def table_in_fp32(versions: Versions, plan: Plan) -> Table:
    """Compares all that both versions compute in the FP32 run of `plan`."""
    old = versions.old_run(plan)
    measures: list[Measure] = (
        [output_rows, mask_rows] if old.plan.infers else [loss_rows, update_rows]
    )
    measures.append(SameGradients(old))
    if old.is_call:
        measures.append(buffer_rows)

    @cache  # The table is made again after each control.
    def measure(run: Run, reference: Run, mixed: Run) -> Table:
        rows = (row for each in measures for row in each(run, reference, mixed))
        return [row for row in rows if row.test is not Test.SPREAD]

    return compare(versions.in_fp32(plan, measure), measure)


def ruling_on(table: Table) -> Ruling:
    """Judges the table, with the faults in the order in which their values were computed."""
    ruling = judge(table)
    order = [Kind.OUTPUT, Kind.LOSS, Kind.GRADIENT, Kind.STATE]
    ruling.faults.sort(key=lambda row: (row.step > 0, order.index(row.kind), row.step))
    return ruling


def questions_in_the_mode(
    versions: Versions, new: Comparison, old: Comparison
) -> Iterator[Question]:
    """Yields the questions whether the new code is less accurate. All four runs must have ended."""
    if new.mixed.plan.infers:
        yield versions.in_the_mode(new, old, lambda reference: output_rows)
    else:
        yield versions.in_the_mode(new, old, lambda reference: loss_rows)
    if all(run.first_gradients for run in (new.mixed, new.reference, old.mixed, old.reference)):
        yield versions.in_the_mode(new, old, GradientRows)
        if not new.mixed.plan.infers:
            yield versions.in_the_mode(new, old, lambda reference: state_rows)
