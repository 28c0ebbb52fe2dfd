"""`Experiment`, the input of a check: one case on one target, with its runs made on demand."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from ampcheck.cases.settings import Settings
from ampcheck.drivers.base import Executor
from ampcheck.drivers.module import LARGE_MODEL
from ampcheck.drivers.runner import Runner
from ampcheck.hardware.target import Target
from ampcheck.numerics.comparison import Comparison
from ampcheck.numerics.measurements import Measurements
from ampcheck.performance.estimates import Estimator
from ampcheck.run.plan import Fp32Region, Plan
from ampcheck.run.record import Run, SiteKind
from ampcheck.verdict import Evidence

_FURTHER_STEPS = 8
"""The most that a script makes after the compared steps, and the most after it has resumed."""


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
    """The regions to keep in FP32, because a fix is being tried or their fault was accepted."""
    resumes: Plan | None = None
    """For a script that is started again: the run on whose files it starts."""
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
        """Whether the results are "measured" or "simulated".

        Reading this starts no run. A real device may have simulated torch.compile or a format.
        """
        made = vars(self.comparison).get("attempts", [])
        is_simulated = any(SiteKind.COMPILE in run.sites for run in made[-1:])
        is_simulated |= self.target.mode.scales_blocks
        return "measured" if self.target.profile.real and not is_simulated else "simulated"

    def run(self, plan: Plan, purpose: str, like: Run | None = None) -> Run:
        """Returns the run of a plan on this target. `purpose` is shown in the progress line."""
        return self.runner.run(self.target.profile, plan, purpose, like)

    @cached_property
    def comparison(self) -> Comparison:
        """The comparison of the first `steps` steps with FP32."""
        mode, steps = self.target.mode, self.settings.steps
        plan = Plan(mode=mode, steps=steps, watch_ranges=mode.is_16_bit, in_fp32=self.in_fp32)
        if self.resumes is not None:
            plan = replace(plan, steps=min(steps, _FURTHER_STEPS), resumes=self.resumes)
            return Comparison(self.runner, self.target.profile, plan)
        if self.executor.can_go_on and self.settings.whole_script:
            plan = replace(plan, steps=steps + _FURTHER_STEPS, goes_on_after=steps)
        return Comparison(self.runner, self.target.profile, plan, snapshot_after=max(1, steps // 3))

    @cached_property
    def later(self) -> Comparison:
        """A comparison of one update from partly trained weights.

        By then, layers that were initialised to zero no longer are.
        """
        plan = replace(
            self.mixed.plan,
            weights=self.comparison.reference.plan,
            draws=self.comparison.reference.plan.draws,
            until_first_update=True,
            watch_ranges=False,
        )
        return Comparison(self.runner, self.target.profile, plan)

    @cached_property
    def inference(self) -> Comparison:
        """A comparison of the outputs at the initial weights, over at most one pass of the data."""
        if not self.trains:
            return self.comparison
        plan = replace(self.comparison.plan, infers=True)
        return Comparison(self.runner, self.target.profile, plan)

    @property
    def trains(self) -> bool:
        """False for an inference-only case. For a script, this is known only after a run."""
        return not self.mixed.plan.infers

    @property
    def mixed(self) -> Run:
        return self.comparison.mixed

    @property
    def is_large(self) -> bool:
        """Whether the model is so large that searches should be limited to a few runs."""
        return self.mixed.model_size > LARGE_MODEL
