"""What a check is given: one case on one target, with every run and figure made on demand."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from ampcheck.cases.settings import Settings
from ampcheck.drivers.base import Executor
from ampcheck.drivers.runner import LARGE_MODEL, Runner
from ampcheck.hardware.target import Target
from ampcheck.numerics.comparison import Comparison
from ampcheck.numerics.measurements import Measurements
from ampcheck.performance.estimates import Estimator
from ampcheck.run.plan import Fp32Region, Plan
from ampcheck.run.record import Moment, Run
from ampcheck.verdict import Evidence


@dataclass
class Experiment:
    """A case on one profile and in one mode.

    Nothing runs until a check asks for it, and then only once:

        experiment.mixed                   # the steps in the mode
        experiment.comparison.reference    # the same steps in FP32
        experiment.run(plan, "purpose")    # any other run

    The runner and the measurements belong to the case, so its experiments share what they can.
    """

    runner: Runner
    measurements: Measurements
    target: Target
    in_fp32: tuple[Fp32Region, ...] = ()
    """What stays in FP32, because a fix is being tried or its fault was accepted."""
    has_costs: ClassVar[bool] = True
    """Whether there is a step whose time and memory can be estimated."""

    @property
    def executor(self) -> Executor:
        return self.runner.executor

    @property
    def estimator(self) -> Estimator:
        return self.measurements.estimator

    @property
    def settings(self) -> Settings:
        return self.executor.settings

    @property
    def evidence(self) -> Evidence:
        """Compiled code may have been simulated on a real device too. Asking starts no run."""
        made = vars(self.comparison).get("attempts", [])
        is_simulated = any(Moment.COMPILE in run.sites for run in made[-1:])
        return "measured" if self.target.profile.real and not is_simulated else "simulated"

    def run(self, plan: Plan, purpose: str, like: Run | None = None) -> Run:
        return self.runner.run(self.target.profile, plan, purpose, like)

    @cached_property
    def comparison(self) -> Comparison:
        """The compared steps."""
        mode, steps = self.target.mode, self.settings.steps
        plan = Plan(mode=mode, steps=steps, watch_ranges=mode.is_16_bit, in_fp32=self.in_fp32)
        return Comparison(self.runner, self.target.profile, plan, snapshot_after=max(1, steps // 3))

    @cached_property
    def later(self) -> Comparison:
        """One update from weights that have trained a while, when no layer is still all zero."""
        plan = replace(
            self.mixed.plan,
            weights=self.comparison.reference.plan,
            until_first_update=True,
            watch_ranges=False,
        )
        return Comparison(self.runner, self.target.profile, plan)

    @cached_property
    def inference(self) -> Comparison:
        """The case's outputs at its first weights, for one pass over the data at most."""
        if not self.trains:
            return self.comparison
        plan = replace(self.comparison.plan, infers=True)
        return Comparison(self.runner, self.target.profile, plan)

    @property
    def trains(self) -> bool:
        """False for a case that only computes outputs. Of a script, only a run can tell."""
        return not self.mixed.plan.infers

    @property
    def mixed(self) -> Run:
        return self.comparison.mixed

    @property
    def is_large(self) -> bool:
        """Whether searches should keep to a few runs."""
        return sum(self.mixed.sizes.values()) > LARGE_MODEL
