"""Holds a run in mixed precision against FP32, with limits calibrated on the model itself."""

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
from ampcheck.run.record import Moment, Run


class Subject(NamedTuple):
    """One thing that is compared: a tensor by its name, or what a line reads."""

    name: str
    site: Site | None = None
    rank: int = 0
    part: int = 0
    """Tells apart the values that one line reads in a step."""

    @property
    def label(self) -> str | Site:
        """What an `Analysis` files it under."""
        return self.site or self.name

    def __str__(self) -> str:
        return f"{self.name or 'a value'} from {self.site}" if self.site else self.name


Errors = Mapping[Subject, float]
"""Relative errors, by what differs."""

CONTROLS = 3
RETRIES = 2
CONTROL_MULTIPLE = 4.0
"""A control is perturbed once, and the mode rounds at every op, so it may be this much worse."""
FLOAT8_MULTIPLE = 2.0
"""A control rounds to FP8 wherever the step does, so the step may be only this much worse."""
LOWEST_SCALE = 2.0**-14
"""float16's smallest normal number. A lower loss scale would only flush gradients."""
SETTLING_MARGIN = 4.0
"""How far below a scale that worked once a run starts again, so that later batches fit too."""
REPEATABLE = 2.0**-10
"""Two FP32 runs agree this closely even on a GPU, unless a value holds a time or the loss scale."""
_FINEST = MODES["fp16"].epsilon


@dataclass(frozen=True, kw_only=True)
class Deviation:
    """The part of a comparison that came closest to its limit, or went furthest past it."""

    subject: Subject
    seen: float
    allowed: float
    errors: Errors = field(default_factory=dict)
    limits: Errors = field(default_factory=dict)
    """What was seen and what was allowed for every part."""

    def of(self, subject: Subject) -> "Deviation":
        seen, allowed = self.errors[subject], self.limits[subject]
        return replace(self, subject=subject, seen=seen, allowed=allowed)

    @property
    def failing(self) -> list["Deviation"]:
        """Every part that is past its limit, the worst first."""
        parts = [part for part in map(self.of, self.errors) if part.fails]
        return sorted(parts, key=lambda part: -part.ratio)

    @property
    def fails(self) -> bool:
        return not self.seen <= self.allowed

    @property
    def ratio(self) -> float:
        if self.allowed > 0 and self.seen == self.seen:
            return self.seen / self.allowed
        return float("inf") if self.fails else 0.0


@dataclass
class Comparison:
    """A run in the mode, its FP32 reference, and controls that show what rounding does.

    No fixed tolerance suits every model. A control is an FP32 run from weights that are off by the
    mode's epsilon, so its distance from the reference is what this model makes of rounding.
    """

    runner: Runner
    profile: Profile
    plan: Plan
    snapshot_after: int | None = None

    @cached_property
    def attempts(self) -> list[Run]:
        """The last is the run that is judged. On a real GPU, compiled code runs compiled in it."""
        first_plan = replace(self.plan, restarts_after_skips=True, compiles=False)
        *early, eager = self._until_settled(first_plan)
        is_wanted = Moment.COMPILE in eager.sites and not eager.crash and not eager.plan.needs_ops
        if is_wanted and can_compile(self.profile):
            with suppress(InputError):  # A script's steps may be hidden inside its compiled code.
                *later, compiled = self._until_settled(replace(eager.plan, compiles=True))
                if compiled.was_compiled and not compiled.crash and compiled.draws == eager.draws:
                    return [*early, *later, _with_ops_of(eager, compiled)]
        return [*early, eager]

    def _until_settled(self, plan: Plan) -> list[Run]:
        """Early skips are normal, so the run starts again until its first updates are taken."""
        attempts = [self._attempt(plan)]
        while (scale := _lower_scale(attempts[-1])) is not None:
            attempts.append(self._attempt(replace(attempts[-1].plan, initial_scale=scale)))
        return attempts

    def _attempt(self, plan: Plan) -> Run:
        return self.runner.run(self.profile, plan, plan.mode.name)

    @property
    def mixed(self) -> Run:
        return self.attempts[-1]

    @cached_property
    def reference(self) -> Run:
        """It skips the updates that the mixed run skipped."""
        mixed = self.mixed
        skips = [(u.step, u.parameters[0]) for u in mixed.skipped if u.parameters]
        reference = self._reference(skips)
        # A step with a guard of its own skips an update without asking the optimizer.
        attempted = {update.step for update in mixed.updates}
        unasked = [
            (update.step, update.parameters[0])
            for update in reference.updates
            if update.parameters and update.step not in attempted and update.step < mixed.steps
        ]
        if unasked and attempted and not (skipping := self._reference(skips + unasked)).is_broken:
            return skipping
        # The skips are made by planting an overflow, which the code may not be ready for.
        return self._reference([]) if skips and reference.is_broken else reference

    @cached_property
    def over_the_same_steps(self) -> "Comparison":
        """Cut to the steps that both runs made, for a script that stops at a target."""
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
        """FP32 runs whose weights start off by the mode's epsilon. Each is made when asked for."""
        plan = replace(
            self.reference.plan,
            steps=steps or self.reference.plan.steps,
            perturbation=self.plan.mode.epsilon,
            rounds_outputs=rounds_outputs,
            snapshot_after=None,
        )
        if Moment.CAST_TO_FLOAT8 in self.mixed.sites:
            # With FP8's digits and without its range: only a good scale matches that.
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
            # The whole control begins with the same steps, and another check may have made it.
            whole = replace(each, steps=self.reference.plan.steps)
            control = self.runner.made(self.profile, whole, like=self.mixed)
            if control is None or control.is_broken:
                control = self.runner.run(self.profile, each, "FP32 control", like=self.mixed)
            if not control.is_broken:
                yield control

    def retries(self, steps: int | None = None) -> Iterator[Run]:
        """The mixed run from a control's weights. A fault shows again, and bad luck does not.

        One ReLU or argmax that rounding flips can move a small parameter's gradient a long way.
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
        """The reference again, at the mixed run's loss scale. In FP32 that changes no update."""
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
        """Holds each error of the mixed run to its floor or a multiple of the controls' error.

        `steps` is how many steps of a control `errors` needs. With `noise`, what differs between
        two FP32 runs is left out. An error that `may_be_luck` must show in every retry.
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
    deviations = (
        Deviation(subject=each, seen=seen[each], allowed=allowed[each], errors=seen, limits=allowed)
        for each in seen
    )
    nothing = Deviation(subject=Subject(""), seen=0.0, allowed=0.0)
    return max(deviations, key=lambda deviation: deviation.ratio, default=nothing)


def _with_ops_of(eager: Run, compiled: Run) -> Run:
    """The compiled run, with what only a look at each op of the same steps could tell."""
    sites = dict(eager.sites)
    del sites[Moment.COMPILE]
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
    )


def _lower_scale(run: Run) -> float | None:
    """The scale at which to start again, or None where that is not needed or cannot help."""
    can_help = run.scale_fell and run.plan.initial_scale != LOWEST_SCALE
    if run.is_broken or not run.began_with_a_skip or not can_help:
        return None
    return max((run.final_scale or 0.0) / SETTLING_MARGIN, LOWEST_SCALE)
