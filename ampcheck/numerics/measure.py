"""A way to measure how far a run is from FP32, and a difference that it has found."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from ampcheck.hooks.sites import Site
from ampcheck.numerics.comparison import Comparison, Deviation, Errors, Subject, worst_of
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.shadows.blame import Blame
from ampcheck.run.observations import Kind
from ampcheck.run.plan import Fp32Region
from ampcheck.run.record import Run

Aspect = Literal["error", "spread", "underflow", "stall", "decay", "not finite", "event"]


@dataclass(frozen=True, kw_only=True)
class Measure:
    """One kind of error in one kind of observation, such as the bias of what a step logs.

    A measure only says how large each error is. `rule.differences` decides which are faults.
    """

    experiment: Experiment
    comparison: Comparison
    kind: Kind
    aspect: Aspect = "error"
    errors: Callable[[Run], Errors]
    """How far any run is from the reference, for each thing that is compared."""
    floors: Errors
    describe: Callable[[Deviation], tuple[int, str]]
    """The step at which an error shows, and a sentence that tells the user of it."""
    steps: int | None = None
    """How many steps `errors` needs, if not all."""
    tolerance: float | None = None
    """The user's own limit, which replaces the floors and the controls."""
    is_at_equal_weights: bool = False
    """Whether no update has come before, so that the error is that of one pass's arithmetic."""
    noise: Callable[[Run], Errors] | None = None
    """For whatever the code happens to log or keep: the largest error of each in a second FP32 run.

    A time, or a number that holds the loss scale, is not the same there, and cannot be judged.
    """

    @cached_property
    def deviation(self) -> Deviation:
        """Each error beside its limit."""
        if self.tolerance is not None:
            limits = dict.fromkeys(self.floors, self.tolerance)
            return worst_of(self.errors(self.comparison.mixed), limits)
        # One overflow is a fault, even if slightly different weights happen to avoid it.
        may_be_luck = self.aspect != "not finite"
        if self.comparison.mixed.plan.infers and self.kind != Kind.GRADIENT:
            may_be_luck = False  # A served model has only its own weights.
        return self.comparison.deviation(
            self.errors, self.floors, self.steps, self.noise, may_be_luck
        )

    def run_with(self, regions: Iterable[Fp32Region], watch_ranges: bool = False) -> Run:
        """The run that is judged, made again with these regions in FP32."""
        plan = self.comparison.mixed.plan
        plan = replace(
            plan,
            steps=self.steps or plan.steps,
            in_fp32=(*plan.in_fp32, *regions),
            watch_ranges=watch_ranges,
            restarts_after_skips=False,
        )
        return self.experiment.run(plan, "run with a part in FP32")

    def error_in(self, trial: Run, subject: Subject) -> float:
        """A trial that did not train as the judged run did shows nothing, so the error stands."""
        judged = self.comparison.mixed
        before = self.errors(judged)[subject]
        is_alike = trial.steps >= min(self.steps or judged.steps, judged.steps)
        if trial.is_broken or not is_alike or len(trial.skipped) > len(judged.skipped):
            return before
        return self.errors(trial).get(subject, before)


@dataclass(frozen=True, kw_only=True)
class Difference:
    """Something in which the mode differs from FP32 by more than rounding explains."""

    measure: Measure
    subject: Subject
    step: int
    reason: str
    """What was seen, in a sentence for the user."""
    cured_by: tuple[Site, ...] = ()
    """The lines that remove it when they are computed in FP32, if a run has shown that."""
    blame: Blame | None = None
    """The op in those lines that is at fault."""
    near_tie: Blame | None = None
    """If set, it is no fault: the values are right for this choice that the mode made."""

    @classmethod
    def of(cls, measure: Measure, part: Deviation) -> "Difference":
        step, reason = measure.describe(part)
        if part.subject.rank:
            reason = f"On rank {part.subject.rank}: {reason}"
        return cls(measure=measure, subject=part.subject, step=step, reason=reason)

    @property
    def changes_training(self) -> bool:
        """False for a value that no update depends on, as far as is known."""
        stored = self.measure.comparison.mixed.state.get(self.subject.name)
        is_a_variable = self.subject.rank > 0 or (stored is not None and stored.role == "other")
        if self.measure.kind == Kind.STATE:
            return not is_a_variable and self.measure.aspect != "not finite"
        return self.measure.kind in (Kind.LOSS, Kind.GRADIENT)

    @property
    def shadowed_steps(self) -> range:
        """The steps in which to look for its cause. An update's passes may span several."""
        return range(0 if self.measure.steps else self.step, self.step + 1)
