"""`Versions`, which makes the runs that compare new code with old: two revisions or functions."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ampcheck.hardware.modes import FP32
from ampcheck.judge.compare import compare
from ampcheck.judge.equivalence import NoLessAccurate
from ampcheck.judge.table import Measure, Runs, Status
from ampcheck.numerics.alignment import renamed
from ampcheck.numerics.comparison import CONTROLS, Comparison
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.question import Question
from ampcheck.numerics.rounding import CoarseFp32, ExactSums
from ampcheck.run.plan import Plan
from ampcheck.run.record import Run

MeasureOf = Callable[[Run], Measure]
"""Returns a measure, given the FP32 run that shows which weights learn."""


@dataclass
class Versions:
    """The same experiment on the new code and on the old.

    In FP32, the old code is the new code's reference. In the mode, each has its own.
    """

    new: Experiment
    old: Experiment
    names: dict[str, str]
    """The new code's name for each of the old code's weights."""
    title: str
    """What a message calls the old code, such as "main"."""
    _renamed: dict[Plan, Run] = field(default_factory=dict)

    def new_run(self, plan: Plan) -> Run:
        return self.new.run(plan, "FP32")

    def old_run(self, plan: Plan) -> Run:
        if plan not in self._renamed:
            run = self.old.run(plan, f"FP32 at {self.title}")
            self._renamed[plan] = renamed(run, self.names, self.title)
        return self._renamed[plan]

    def in_fp32(self, plan: Plan, measure: Measure) -> Runs:
        """Makes the runs that tell whether the two versions agree on one kind of value.

        A control whose weights are off by FP32's epsilon rounds differently in every op, as another
        order of summation does. Either version may be the noisier one, so both have controls.
        """
        runs = Runs(mixed=self.new_run(plan), reference=self.old_run(plan))
        plans = [replace(plan, perturbation=FP32.epsilon, repeat=n) for n in range(CONTROLS)]
        for control in *plans, replace(plan, inspection=ExactSums.from_step(0)):
            if not _differs(runs, measure):
                return runs
            own = (*runs.own_controls, self.new_run(control))
            controls = (*runs.controls, self.old_run(control))
            runs = replace(runs, controls=controls, own_controls=own, retries=own)
        if _differs(runs, measure):
            coarse = replace(plan, inspection=CoarseFp32.from_step(0))
            runs = replace(runs, coarse=self.old_run(coarse))
        return runs

    def in_the_mode(self, new: Comparison, old: Comparison, measure_of: MeasureOf) -> Question:
        """Returns the question whether the new code is further from its FP32 run than the old."""
        mixed, reference = (renamed(run, self.names, "FP32") for run in (old.mixed, old.reference))
        errors = {row.key: row.error for row in measure_of(reference)(mixed, reference, mixed)}
        measure = NoLessAccurate(measure_of(new.reference), errors, self.title)
        return Question(self.new, new, measure, is_calibrated=False)


def _differs(runs: Runs, measure: Measure) -> bool:
    return any(row.status is Status.DIFFERS for row in compare(runs, measure))
