"""`Excerpt`, an experiment on a few steps of the production run."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from ampcheck.drivers.runner import Runner
from ampcheck.numerics.comparison import Comparison
from ampcheck.numerics.experiment import Experiment
from ampcheck.run.plan import Plan


@dataclass(kw_only=True)
class Excerpt(Experiment):
    """The steps of `plan`, which its runner makes at the full size or late in the run."""

    plan: Plan
    has_costs: ClassVar[bool] = False

    @classmethod
    def of(cls, experiment: Experiment, runner: Runner, **plan: Any) -> Self:
        """Returns the excerpt of this experiment. The keywords are fields of its `Plan`."""
        mode = experiment.target.mode
        return cls(
            runner=runner,
            measurements=experiment.measurements,
            target=experiment.target,
            in_fp32=experiment.in_fp32,
            plan=Plan(mode=mode, watch_ranges=mode.is_16_bit, **plan),
        )

    @cached_property
    def comparison(self) -> Comparison:
        plan = replace(self.plan, in_fp32=self.in_fp32, resumes=self.resumes)
        plan = replace(plan, late=None) if self.resumes else plan
        return Comparison(self.runner, self.target.profile, plan)

    @cached_property
    def inference(self) -> Comparison:
        if not self.trains:
            return self.comparison
        plan = replace(self.comparison.plan, infers=True, steps=1)
        return Comparison(self.runner, self.target.profile, plan)
