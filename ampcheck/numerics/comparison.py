"""`Comparison`, which makes a mixed-precision run, its FP32 reference and the runs around them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from ampcheck.drivers.runner import Runner
from ampcheck.errors import InputError, NotRepeatable
from ampcheck.hardware.modes import FP32, MODES, SCALED_FP32
from ampcheck.hardware.profile import Profile
from ampcheck.integrations.torch_compile import can_compile
from ampcheck.judge.compare import CONTROL_MULTIPLE
from ampcheck.numerics.near_ties import GivenChoices, RecordChoices
from ampcheck.numerics.rounding import CoarseFp32, RoundedActivations
from ampcheck.run.distances import first_other_batch, starts_alike
from ampcheck.run.observations import Kind
from ampcheck.run.plan import BEFORE_TRAINING, Inspection, Overflow, Plan, Recorded
from ampcheck.run.record import Run, SiteKind
from ampcheck.run.watch.draws import RecordDraws

CONTROLS = 3
RETRIES = 2
FLOAT8_MULTIPLE = 2.0
"""The same multiple for FP8. It is lower because the control rounds wherever the step does."""
LOWEST_SCALE = 2.0**-14
"""The lowest loss scale that is tried, which is float16's smallest normal number.

A lower one would only flush gradients to zero.
"""
SETTLING_MARGIN = 4.0
"""A run restarts this many times below the scale that first worked, so that later batches fit."""
_FINEST = MODES["fp16"].epsilon


@dataclass
class Comparison:
    """A mixed-precision run, its FP32 reference, and the controls that set the limits.

    No fixed tolerance suits every model. A control is an FP32 run whose initial weights are
    perturbed by the mode's epsilon. Its distance from the reference shows how much this model
    magnifies rounding errors. Each run is made when it is first needed.

        comparison.mixed        # the steps in the mode
        comparison.reference    # the same steps in FP32
        comparison.controls()   # the FP32 runs from perturbed weights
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
        if is_wanted and not self.plan.late and can_compile(self.profile):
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
            draws=self.plan.draws,
            snapshot_after=None if self.mixed.plan.infers else self.snapshot_after,
        )
        if self.plan.late:  # A window is given its weights, and its check looks at its batches.
            return self._run_in_fp32(plan)
        reference = self._from_the_same_start(plan)
        if first_other_batch(self.mixed, reference) is not None and not reference.is_broken:
            # A script may rightly feed its model its own outputs, but then it does so every time.
            again = self._run_in_fp32(replace(reference.plan, repeat=1, snapshot_after=None))
            if (step := first_other_batch(again, reference)) is not None:
                raise NotRepeatable(
                    f"From step {step} on, the script gives its model other batches in each run, "
                    "so runs cannot be compared. Seed its data loading. If its own workers deliver "
                    "their batches in the order in which they finish, use one worker or none."
                )
        return reference

    def _run_in_fp32(self, plan: Plan, purpose: str = "FP32 reference") -> Run:
        return self.runner.run(self.profile, plan, purpose, like=self.mixed)

    def _from_the_same_start(self, plan: Plan) -> Run:
        """Runs the reference, if necessary with the mixed run's random numbers or weights."""
        mixed, reference = self.mixed, self._run_in_fp32(plan)
        if reference.is_broken:
            return reference
        if starts_alike(mixed, reference) and first_other_batch(mixed, reference) != 0:
            return reference
        recording = replace(self._again(1), inspection=RecordDraws.from_step(BEFORE_TRAINING))
        start = self.runner.run(self.profile, replace(recording, snapshot_after=0), "set-up again")
        if not start.is_broken and starts_alike(start, mixed):
            plan = replace(plan, draws=tuple(rank.inspection for rank in start.ranks))
            for attempt in plan, replace(plan, weights=start.plan):
                reference = self._run_in_fp32(attempt)
                if reference.is_broken or starts_alike(mixed, reference):
                    return reference
        raise InputError(
            "The model starts with different weights in each run, so runs cannot be compared. "
            "Build a new model each time, and draw its weights from the random generators of "
            "torch, NumPy or random."
        )

    def _again(self, steps: int | None) -> Plan:
        """Returns the plan for another run in the mode."""
        plan = self.mixed.plan
        return replace(
            plan, steps=steps or plan.steps, restarts_after_skips=False, watch_ranges=False
        )

    def _inspected_reference(self, steps: int | None, inspection: Inspection, purpose: str) -> Run:
        plan = self.reference.plan
        plan = replace(plan, steps=steps or plan.steps, inspection=inspection, snapshot_after=None)
        return self._run_in_fp32(plan, purpose)

    def with_choices(self, steps: int | None = None) -> tuple[Run, Run] | None:
        """Returns the mixed run again, and a reference that adopts its choices at near ties.

        The result is None if the code makes no such choices.
        """
        if not any(SiteKind.CHOICE in rank.sites for rank in self.mixed.ranks):
            return None
        first_step = self._first_inspected_step
        plan = replace(self._again(steps), inspection=RecordChoices.from_step(first_step))
        run = self.runner.run(self.profile, plan, f"{plan.mode.name} again")
        recorded = tuple(rank.inspection for rank in run.ranks)
        if run.is_broken or not any(rank.values for rank in recorded):
            return None
        given = GivenChoices.from_step(first_step, recorded)
        return run, self._inspected_reference(steps, given, "FP32 with the same choices")

    def coarse(self, steps: int | None = None) -> Run:
        """Reruns the reference with a little more of FP32's own rounding error."""
        inspection = CoarseFp32.from_step(self._first_inspected_step)
        return self._inspected_reference(steps, inspection, "repeat, to measure noise")

    def with_rounded_activations(self, at_once: bool) -> Run:
        """Reruns the reference with tanh, sigmoid and softmax rounded as in the mode.

        Without `at_once`, only their derivatives see the rounded results.
        """
        given = Recorded(values={"dtype": self.plan.mode.dtype, "at_once": at_once})
        inspection = RoundedActivations.from_step(0, (given,))
        return self._inspected_reference(None, inspection, "FP32 control")

    @property
    def _first_inspected_step(self) -> int:
        """A script's start-up is slow to repeat, so it is inspected only if it validates."""
        reads = self.mixed.of_kind(Kind.READ)
        return BEFORE_TRAINING if any(key.step == BEFORE_TRAINING for key in reads) else 0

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
                layer_format=self.plan.mode.layer_format,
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
        plan = replace(self._again(steps), perturbation=self.plan.mode.epsilon)
        for repeat in range(RETRIES):
            yield self.runner.run(
                self.profile, replace(plan, repeat=repeat), f"{plan.mode.name} again"
            )

    def repeat(self) -> Run:
        """Reruns the reference at the mixed run's loss scale, which changes no update in FP32."""
        plan = replace(self.reference.plan, repeat=1, snapshot_after=None)
        if self.mixed.uses_scaler:
            plan = replace(plan, mode=SCALED_FP32, initial_scale=self.mixed.plan.initial_scale)
        return self.runner.run(self.profile, plan, "repeat, to measure noise", like=self.mixed)


def _with_ops_of(eager: Run, compiled: Run) -> Run:
    """Returns the compiled run, plus the per-op observations that only the eager run could make."""
    sites = dict(eager.sites)
    del sites[SiteKind.COMPILE]
    per_op = eager.reads | eager.of_kind(Kind.CONSTANT) | eager.of_kind(Kind.SCORES)
    return replace(
        compiled,
        observed=compiled.observed | ({} if eager.is_broken else per_op),
        state=compiled.state if eager.is_broken else compiled.state | eager.state,
        events=[] if eager.is_broken else eager.events,
        passes=eager.passes,
        sites=sites,
        dtypes=eager.dtypes,
        regions=eager.regions,
        engines=eager.engines,
        stand_ins=eager.stand_ins,
        ranges=eager.ranges,
        totals=eager.totals,
        coverage=eager.coverage,
    )


def _lower_scale(run: Run) -> float | None:
    """Returns the loss scale at which to restart, or None if that is unnecessary or cannot help."""
    can_help = run.scale_fell and run.plan.initial_scale != LOWEST_SCALE
    if run.is_broken or not run.began_with_a_skip or not can_help:
        return None
    return max((run.final_scale or 0.0) / SETTLING_MARGIN, LOWEST_SCALE)
