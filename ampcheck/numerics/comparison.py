"""Compares a mixed-precision run with FP32, using limits that are calibrated on the model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from ampcheck.drivers.runner import Runner
from ampcheck.errors import InputError
from ampcheck.hardware.modes import FP32, MODES, SCALED_FP32
from ampcheck.hardware.profile import Profile
from ampcheck.hooks.sites import Site
from ampcheck.integrations.torch_compile import can_compile
from ampcheck.run.distances import starts_alike
from ampcheck.run.observations import Kind
from ampcheck.run.plan import Overflow, Plan
from ampcheck.run.record import Run, SiteKind


class Subject(NamedTuple):
    """One thing that is compared: a named tensor, or the values that one line reads from torch."""

    name: str
    site: Site | None = None
    rank: int = 0
    part: int = 0
    """An index that distinguishes several values that one line reads in the same step."""

    @property
    def label(self) -> str | Site:
        """The key under which an `Analysis` stores this subject."""
        return self.site or self.name

    def __str__(self) -> str:
        return f"{self.name or 'a value'} from {self.site}" if self.site else self.name


Errors = Mapping[Subject, float]
"""The relative error of each subject."""

CONTROLS = 3
RETRIES = 2
CONTROL_MULTIPLE = 4.0
"""How many times a control's error is allowed.

A control is perturbed only once, while the mode rounds at every op.
"""
FLOAT8_MULTIPLE = 2.0
"""The same multiple for FP8. It is lower because the control rounds wherever the step does."""
LOWEST_SCALE = 2.0**-14
"""The lowest loss scale that is tried, which is float16's smallest normal number.

A lower one would only flush gradients to zero.
"""
SETTLING_MARGIN = 4.0
"""A run restarts this many times below the scale that first worked, so that later batches fit."""
REPEATABLE = 2.0**-10
"""The largest relative difference between two FP32 runs, even on a GPU.

A value that differs by more contains something like a time or the loss scale.
"""
_FINEST = MODES["fp16"].epsilon


@dataclass(frozen=True, kw_only=True)
class Deviation:
    """One subject's error beside its limit.

    A comparison returns the subject that came closest to its limit, or went furthest past it.
    """

    subject: Subject
    seen: float
    allowed: float
    errors: Errors = field(default_factory=dict)
    limits: Errors = field(default_factory=dict)
    """With `errors`, the limit and the error of every subject in the same comparison."""

    def of(self, subject: Subject) -> "Deviation":
        """Returns the deviation of another subject in the same comparison."""
        seen, allowed = self.errors[subject], self.limits[subject]
        return replace(self, subject=subject, seen=seen, allowed=allowed)

    @property
    def failing(self) -> list["Deviation"]:
        """The deviation of every subject that is past its limit, worst first."""
        parts = [part for part in map(self.of, self.errors) if part.fails]
        return sorted(parts, key=lambda part: -part.ratio)

    @property
    def fails(self) -> bool:
        """Whether the error is above its limit, or is NaN."""
        return not self.seen <= self.allowed

    @property
    def ratio(self) -> float:
        """The error as a multiple of its limit."""
        if self.allowed > 0 and self.seen == self.seen:
            return self.seen / self.allowed
        return float("inf") if self.fails else 0.0


@dataclass
class Comparison:
    """A mixed-precision run, its FP32 reference, and the controls that set the limits.

    No fixed tolerance suits every model. A control is an FP32 run whose initial weights are
    perturbed by the mode's epsilon. Its distance from the reference shows how much this model
    magnifies rounding errors. Each run is made when it is first needed.

        comparison.mixed        # the steps in the mode
        comparison.reference    # the same steps in FP32
        comparison.deviation(errors, floors)    # the worst error, beside its limit
    """

    runner: Runner
    profile: Profile
    plan: Plan
    snapshot_after: int | None = None

    @cached_property
    def attempts(self) -> list[Run]:
        """The attempts at the mixed run, of which the last is the one that is checked.

        On a real GPU, code under torch.compile is really compiled in that attempt.
        """
        first_plan = replace(self.plan, restarts_after_skips=True, compiles=False)
        *early, eager = self._until_settled(first_plan)
        is_wanted = SiteKind.COMPILE in eager.sites and not eager.crash and not eager.plan.needs_ops
        if is_wanted and can_compile(self.profile):
            with suppress(InputError):  # Compiled code may hide a script's steps from ampcheck.
                *later, compiled = self._until_settled(replace(eager.plan, compiles=True))
                if compiled.was_compiled and not compiled.crash and compiled.draws == eager.draws:
                    return [*early, *later, _with_ops_of(eager, compiled)]
        return [*early, eager]

    def _until_settled(self, plan: Plan) -> list[Run]:
        """Restarts the run at lower loss scales until its first updates are no longer skipped.

        Early skips are normal, and would leave nothing to compare.
        """
        attempts = [self._attempt(plan)]
        while (scale := _lower_scale(attempts[-1])) is not None:
            attempts.append(self._attempt(replace(attempts[-1].plan, initial_scale=scale)))
        return attempts

    def _attempt(self, plan: Plan) -> Run:
        return self.runner.run(self.profile, plan, plan.mode.name)

    @property
    def mixed(self) -> Run:
        """The run in the mode, after its loss scale has settled."""
        return self.attempts[-1]

    @cached_property
    def reference(self) -> Run:
        """The same steps in FP32. It skips the same updates as the mixed run."""
        mixed = self.mixed
        skips = [(u.step, u.parameters[0]) for u in mixed.skipped if u.parameters]
        reference = self._reference(skips)
        # A step with its own check for NaN skips an update without calling the optimizer.
        attempted = {update.step for update in mixed.updates}
        unasked = [
            (update.step, update.parameters[0])
            for update in reference.updates
            if update.parameters and update.step not in attempted and update.step < mixed.steps
        ]
        if unasked and attempted and not (skipping := self._reference(skips + unasked)).is_broken:
            return skipping
        # Skips are forced by injecting an overflow, which the user's code may not handle.
        return self._reference([]) if skips and reference.is_broken else reference

    @cached_property
    def over_the_same_steps(self) -> "Comparison":
        """This comparison, cut to the steps that both runs made.

        The two can differ for a script that stops early, such as when it reaches a target loss.
        """
        steps = min(self.mixed.steps, self.reference.steps)
        if steps == max(self.mixed.steps, self.reference.steps):
            return self
        return Comparison(self.runner, self.profile, replace(self.mixed.plan, steps=steps))

    def _reference(self, skips: list[tuple[int, str]]) -> Run:
        plan = Plan(
            mode=SCALED_FP32 if skips else FP32,
            infers=self.mixed.plan.infers,
            zero_gradients_at=self.plan.zero_gradients_at,
            steps=self.mixed.steps if self.plan.until_first_update else self.plan.steps,
            initial_scale=1.0 if skips else None,
            overflows=tuple(Overflow(step=step, parameter=name) for step, name in skips),
            goes_on_after=self.plan.goes_on_after,
            resumes=self.plan.resumes,
            weights=self.plan.weights,
            snapshot_after=None if self.mixed.plan.infers else self.snapshot_after,
        )
        reference = self.runner.run(self.profile, plan, "FP32 reference", like=self.mixed)
        if not reference.is_broken and not starts_alike(self.mixed, reference):
            raise InputError(
                "The model starts with different weights in each run, so runs cannot be compared. "
                "Build a new model each time, and draw its weights from the random generators of "
                "torch, NumPy or random."
            )
        return reference

    def controls(self, steps: int | None = None, rounds_outputs: bool = False) -> Iterator[Run]:
        """Lazily yields FP32 runs whose initial weights are perturbed by the mode's epsilon."""
        plan = replace(
            self.reference.plan,
            steps=steps or self.reference.plan.steps,
            perturbation=self.plan.mode.epsilon,
            rounds_outputs=rounds_outputs,
            snapshot_after=None,
        )
        if SiteKind.CAST_TO_FLOAT8 in self.mixed.sites:
            # The control gets FP8's precision but not its narrow range. Only a well-scaled step can
            # match that.
            mode = replace(
                plan.mode,
                float8_layers=self.plan.mode.float8_layers,
                float8_rounding=FLOAT8_MULTIPLE / CONTROL_MULTIPLE,
            )
            plan = replace(plan, mode=mode)
        is_whole = steps is None and not (
            plan.infers or rounds_outputs or plan.mode.float8_rounding
        )
        plans = [replace(plan, repeat=repeat) for repeat in range(CONTROLS)]
        if is_whole and plan.perturbation > _FINEST:
            # Reuse the float16 control run. bfloat16 rounds more coarsely, so any error that
            # control allows is allowed here too.
            plans.insert(0, replace(plan, perturbation=_FINEST))
        for each in plans:
            # A full-length control starts with the same steps, and another check may have run it.
            whole = replace(each, steps=self.reference.plan.steps)
            control = self.runner.made(self.profile, whole, like=self.mixed)
            if control is None or control.is_broken:
                control = self.runner.run(self.profile, each, "FP32 control", like=self.mixed)
            if not control.is_broken:
                yield control

    def retries(self, steps: int | None = None) -> Iterator[Run]:
        """Yields the mixed run again, from the perturbed weights of the controls.

        A real fault shows up again, and bad luck does not. For example, one ReLU or argmax that
        rounding flips can change a small parameter's gradient a lot.
        """
        plan = replace(
            self.mixed.plan,
            steps=steps or self.mixed.plan.steps,
            perturbation=self.plan.mode.epsilon,
            restarts_after_skips=False,
            watch_ranges=False,
        )
        for repeat in range(RETRIES):
            retry = self.runner.run(
                self.profile, replace(plan, repeat=repeat), f"{plan.mode.name} again"
            )
            if not retry.is_broken:
                yield retry

    def repeat(self) -> Run:
        """Reruns the reference at the mixed run's loss scale, which changes no update in FP32."""
        plan = replace(self.reference.plan, repeat=1, snapshot_after=None)
        if self.mixed.uses_scaler:
            plan = replace(plan, mode=SCALED_FP32, initial_scale=self.mixed.plan.initial_scale)
        return self.runner.run(self.profile, plan, "repeat, to measure noise", like=self.mixed)

    def deviation(
        self,
        errors: Callable[[Run], Errors],
        floors: Errors,
        steps: int | None = None,
        noise: Callable[[Run], Errors] | None = None,
        may_be_luck: bool = True,
    ) -> Deviation:
        """Compares each error of the mixed run with its limit, and returns the worst.

        The limit is the subject's floor or a multiple of the controls' error, whichever is larger.
        `steps` is the number of steps that `errors` needs from a control. If `noise` is given,
        subjects that differ between two FP32 runs are left out. If `may_be_luck` is true, an error
        counts only if it also appears in every retry.
        """
        seen, allowed = dict(errors(self.mixed)), dict(floors)
        if noise and worst_of(seen, allowed).fails and not self.repeat().is_broken:
            apart = noise(self.repeat())
            seen = {each: error for each, error in seen.items() if apart.get(each, 0) <= REPEATABLE}
        controls = self.controls(steps, rounds_outputs=noise is not None)
        retries = self.retries(steps) if may_be_luck else iter(())
        while worst_of(seen, allowed).fails and (control := next(controls, None)):
            for each, error in errors(control).items():
                allowed[each] = max(allowed.get(each, 0.0), CONTROL_MULTIPLE * error)
        while worst_of(seen, allowed).fails and (retry := next(retries, None)):
            for each, error in errors(retry).items():
                if each in seen and error <= allowed[each] and not seen[each] <= allowed[each]:
                    seen[each] = error
        return worst_of(seen, allowed)


def worst_of(seen: Errors, allowed: Errors) -> Deviation:
    """Returns the deviation of the subject whose error is largest relative to its limit."""
    deviations = (
        Deviation(subject=each, seen=seen[each], allowed=allowed[each], errors=seen, limits=allowed)
        for each in seen
    )
    nothing = Deviation(subject=Subject(""), seen=0.0, allowed=0.0)
    return max(deviations, key=lambda deviation: deviation.ratio, default=nothing)


def _with_ops_of(eager: Run, compiled: Run) -> Run:
    """Returns the compiled run, plus the per-op observations that only the eager run could make."""
    sites = dict(eager.sites)
    del sites[SiteKind.COMPILE]
    reads = {} if eager.is_broken else eager.of_kind(Kind.READ)
    return replace(
        compiled,
        observed=compiled.observed | reads,
        state=compiled.state if eager.is_broken else compiled.state | eager.state,
        events=[] if eager.is_broken else eager.events,
        passes=eager.passes,
        sites=sites,
        dtypes=eager.dtypes,
        regions=eager.regions,
        engines=eager.engines,
        ranges=eager.ranges,
        coverage=eager.coverage,
    )


def _lower_scale(run: Run) -> float | None:
    """Returns the loss scale at which to restart, or None if that is unnecessary or cannot help."""
    can_help = run.scale_fell and run.plan.initial_scale != LOWEST_SCALE
    if run.is_broken or not run.began_with_a_skip or not can_help:
        return None
    return max((run.final_scale or 0.0) / SETTLING_MARGIN, LOWEST_SCALE)
