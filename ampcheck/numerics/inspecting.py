"""Repeats a run under an inspector, which sees every op."""

from dataclasses import replace
from typing import Any

from ampcheck.errors import NotTheCasesFault, own_fault
from ampcheck.judge.table import Row
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.shadows.blame import Analysis
from ampcheck.numerics.shadows.shadow import Shadows
from ampcheck.run.observations import Kind
from ampcheck.run.plan import BEFORE_TRAINING
from ampcheck.run.record import Run, SiteKind
from ampcheck.run.watch.inspection import Inspector


def inspected(
    experiment: Experiment, run: Run, inspector: type[Inspector], steps: range, rank: int = 0
) -> Any:
    """Reruns these steps under the inspector, and returns its result.

    The result is None if the run ends before those steps.
    """
    # The last compared step of a script includes what it does once its epoch has been cut short.
    goes_on = steps.stop == run.plan.goes_on_after
    plan = replace(
        run.plan,
        steps=steps.stop + goes_on,
        inspection=inspector.from_step(steps.start),
        watch_ranges=False,
        restarts_after_skips=False,
        snapshot_after=None,
    )
    again = experiment.run(plan, "diagnosis")
    # The same steps ran without the inspector, so a new exception is ampcheck's own fault.
    if again.crash and not (run.crash or steps.stop > run.plan.steps):
        raise NotTheCasesFault(own_fault(again.crash.headline, again.crash.traceback))
    return again.ranks[rank if again.other_ranks else 0].inspection


def analysis_of(experiment: Experiment, run: Run, steps: range, rank: int = 0) -> Analysis:
    """Reruns these steps with FP32 shadows, and returns what the shadows found."""
    return inspected(experiment, run, Shadows, steps, rank) or Analysis()


def analysis_of_step(experiment: Experiment, run: Run, step: int, rank: int = 0) -> Analysis:
    return analysis_of(experiment, run, range(step, step + 1), rank)


def analysis_of_first_update(experiment: Experiment, run: Run) -> Analysis:
    return analysis_of(experiment, run, range(first_update_step(run) + 1))


def analysis_with_set_up(experiment: Experiment, run: Run, step: int) -> Analysis:
    """Analyses the set-up code as well as the steps up to `step`.

    Features or labels may have been computed in 16 bits before training began.
    """
    if SiteKind.CAST_TO_16_BITS not in run.sites:
        return Analysis()
    return analysis_of(experiment, run, range(BEFORE_TRAINING, step + 1))


def steps_behind(row: Row) -> range:
    """Returns the steps in which to look for a row's cause. An update may span several."""
    return range(0 if row.kind is Kind.GRADIENT else row.step, row.step + 1)


def first_update_step(run: Run) -> int:
    return run.first_update.step if run.first_update else 0
