"""`Measure`, which says how far a run is from FP32, and `Difference`, an error that it found."""

from collections.abc import Callable, Container, Iterable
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
    """One kind of error in one kind of observation, such as the bias of the logged values.

    A measure only computes the size of each error. `rule.differences` decides which are faults:

        for difference in differences(loss_curve(experiment)):
            print(difference.reason)
    """

    experiment: Experiment
    comparison: Comparison
    kind: Kind
    aspect: Aspect = "error"
    errors: Callable[[Run], Errors]
    """Returns any run's error against the reference, for each subject."""
    floors: Errors
    describe: Callable[[Deviation], tuple[int, str]]
    """Returns the step at which an error appears, and a sentence that describes it to the user."""
    steps: int | None = None
    """The number of steps that `errors` needs, or None for all of them."""
    tolerance: float | None = None
    """The user's own limit, which replaces the floors and the controls."""
    is_at_equal_weights: bool = False
    """Whether no update came before, so that the error comes from a single pass's arithmetic."""
    noise: Callable[[Run], Errors] | None = None
    """Returns each subject's largest error in a second FP32 run, for arbitrary logged values.

    A time, or a number that includes the loss scale, differs even there, so it is not compared.
    """
    persistent: Container[Subject] = ()
    """The subjects whose error is the median of many steps, and so is no accident."""

    @cached_property
    def deviation(self) -> Deviation:
        """The worst error beside its limit, with those of all the other subjects."""
        if self.tolerance is not None:
            limits = dict.fromkeys(self.floors, self.tolerance)
            return worst_of(self.errors(self.comparison.mixed), limits)
        # One overflow is a fault, even if slightly different weights happen to avoid it.
        may_be_luck = self.aspect != "not finite"
        if self.comparison.mixed.plan.infers and self.kind != Kind.GRADIENT:
            may_be_luck = False  # In inference the weights are fixed, so no error is bad luck.
        return self.comparison.deviation(
            self.errors, self.floors, self.steps, self.noise, may_be_luck
        )

    def run_with(self, regions: Iterable[Fp32Region], watch_ranges: bool = False) -> Run:
        """Repeats the mixed run with these regions in FP32."""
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
        """Returns the subject's error in a trial run.

        If the trial failed, ended early or skipped more updates, it proves nothing, and the
        original error is returned.
        """
        judged = self.comparison.mixed
        before = self.errors(judged)[subject]
        is_alike = trial.steps >= min(self.steps or judged.steps, judged.steps)
        if trial.is_broken or not is_alike or len(trial.skipped) > len(judged.skipped):
            return before
        return self.errors(trial).get(subject, before)


@dataclass(frozen=True, kw_only=True)
class Difference:
    """A value that differs from FP32's by more than rounding explains."""

    measure: Measure
    subject: Subject
    step: int
    reason: str
    """What was seen, in a sentence for the user."""
    cured_by: tuple[Site, ...] = ()
    """The lines whose computation in FP32 removes the difference, if a run has shown that."""
    blame: Blame | None = None
    """The op in those lines that is at fault."""
    near_tie: Blame | None = None
    """If set, the difference is no fault, because it follows from this choice at a near tie."""

    @classmethod
    def of(cls, measure: Measure, part: Deviation) -> "Difference":
        step, reason = measure.describe(part)
        if part.subject.rank:
            reason = f"On rank {part.subject.rank}: {reason}"
        return cls(measure=measure, subject=part.subject, step=step, reason=reason)

    @property
    def changes_training(self) -> bool:
        """Whether any update depends on the value, as far as is known."""
        stored = self.measure.comparison.mixed.state.get(self.subject.name)
        is_a_variable = self.subject.rank > 0 or (stored is not None and stored.role == "other")
        if self.measure.kind == Kind.STATE:
            return not is_a_variable and self.measure.aspect != "not finite"
        return self.measure.kind in (Kind.LOSS, Kind.GRADIENT)

    @property
    def shadowed_steps(self) -> range:
        """The steps in which to look for the cause. An accumulated update spans several steps."""
        return range(0 if self.measure.steps else self.step, self.step + 1)
