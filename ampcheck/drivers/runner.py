"""Makes each run of a case once, and shares it between checks and profiles."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ampcheck.cases.settings import Settings
from ampcheck.cases.source import LiveSource, ScriptSource, Source
from ampcheck.drivers.base import Executor
from ampcheck.drivers.module import Module
from ampcheck.drivers.processes.turns import turn_on
from ampcheck.drivers.ranks import Ranks
from ampcheck.drivers.sandbox.kernel import SCRATCH_PARENT
from ampcheck.drivers.script.executor import Script
from ampcheck.errors import InputError, NotTheCasesFault
from ampcheck.hardware.modes import FP32
from ampcheck.hardware.profile import Profile
from ampcheck.hooks.sites import Site
from ampcheck.run.growing import Shape
from ampcheck.run.plan import GivenWeights, LateSteps, Plan, Recorded
from ampcheck.run.record import Crash, Run, SiteKind
from ampcheck.virtual.state import behave_alike

_OF_THE_SET_UP = (SiteKind.MODEL_MADE, SiteKind.OPTIMIZER_MADE, SiteKind.CAST_TO_16_BITS)


class Runner:
    """Turns plans into runs.

    A plan is run once for all the profiles that the code cannot tell apart: a model that never
    asks which GPU it is on trains alike on a T4 and on an A100. Nothing is kept between
    invocations, because a stale pass would be the worst result.
    """

    def __init__(self, source: Source, settings: Settings, progress: Callable[[str], None]) -> None:
        with ExitStack() as stack:
            folder = stack.enter_context(TemporaryDirectory(prefix="ampcheck-", dir=SCRATCH_PARENT))
            self.executor = _executor(source, settings, Path(folder), progress)
            stack.callback(self.executor.close)
            self._held = stack.pop_all()
        self.source = source
        self.functions = source.functions
        """The names of the case's functions. A script has none."""
        self._made: dict[Plan, dict[Profile, Run]] = {}
        self._in_any_dtype: list[Crash] = []
        self._at_full_size: dict[Shape | None, Runner] = {}
        self.revisions: Any = None
        """The case's runners at two revisions, once `revisions_of` has made them."""

    def at_full_size(self, shape: Shape | None) -> "Runner":
        """Returns the runner of the same case with its `full_size_args`, and batches of `shape`."""
        if shape not in self._at_full_size:
            source, settings = self.source, self.executor.settings
            if isinstance(source, ScriptSource):
                source = source.with_arguments(settings.full_size_args)
            size = shape[0] if shape else None
            settings = replace(settings, batch_shape=shape, batch_size=size)
            settings = replace(settings, is_at_full_size=True, whole_script=False)
            runner = self._at_full_size[shape] = Runner(source, settings, self.executor.progress)
            runner.executor.continue_from(self.executor)
            self._held.callback(runner.close)
        return self._at_full_size[shape]

    @cached_property
    def on_one_rank(self) -> "Runner":
        """The runner of the same case with a `world_size` of 1."""
        source = self.source
        if isinstance(source, ScriptSource):
            source = source.as_if_from_torchrun()
        return self.with_settings(replace(self.executor.settings, world_size=1), source)

    def with_settings(self, settings: Settings, source: Source | None = None) -> "Runner":
        """Returns another runner of the case, which is closed together with this one."""
        runner = Runner(source or self.source, settings, self.executor.progress)
        if isinstance(self.executor, Script) and isinstance(runner.executor, Script):
            runner.executor.trials.need_the_same_as(self.executor.trials)
        self._held.callback(runner.close)
        return runner

    def given(self, weights: GivenWeights, draws: tuple[Recorded, ...]) -> "Runner":
        """Returns a runner whose every run has another revision's weights and random numbers."""
        return _GivenRunner(self, weights, draws)

    def at(self, late: LateSteps, mixed: Run, reference: Run) -> "Runner":
        """Returns a runner that carries out every plan in one window of late steps.

        `mixed` and `reference` are the runs of the first steps.
        """
        return _WindowRunner(self, late, mixed, reference)

    def run(self, profile: Profile, plan: Plan, purpose: str, like: Run | None = None) -> Run:
        """Returns the plan's run, making it if needed.

        `like` is the run that this one will be compared with.
        """
        run = self._run(profile, plan, purpose, like)
        return self._with_asked_dtypes(profile, run, purpose, like)

    def _with_asked_dtypes(self, profile: Profile, run: Run, purpose: str, like: Run | None) -> Run:
        """Returns the run, or a second attempt if it raised only because its tensors are FP32."""
        crash, plan = run.crash, run.plan
        is_first_attempt = plan.is_watched and not (plan.mode.is_16_bit or plan.shows_dtypes)
        if crash is None or not (is_first_attempt and crash.may_be_of_a_dtype):
            return run
        if crash.is_like(like.crash if like else None) or any(
            map(crash.is_like, self._in_any_dtype)
        ):
            return run
        again = self._run(profile, replace(plan, shows_dtypes=True), purpose, like)
        if crash.is_like(again.crash):
            self._in_any_dtype.append(crash)
            return run
        return again

    def _run(self, profile: Profile, plan: Plan, purpose: str, like: Run | None) -> Run:
        run = self.made(profile, plan, like) or self._make(profile, plan, purpose)
        self._made.setdefault(plan, {}).setdefault(profile, run)
        # Here, so that no caller can take such a run for one that the user's code broke.
        for rank in run.ranks:
            caught = (event.crash for event in rank.events if event.crash and event.crash.is_ours)
            if (crash := next(caught, rank.crash)) and crash.excuse:
                raise NotTheCasesFault(crash.excuse)
        return run

    def made(self, profile: Profile, plan: Plan, like: Run | None = None) -> Run | None:
        """Returns the plan's run if it has been made already, and otherwise None."""
        made = self._made.get(plan, {})
        shared = (run for other, run in made.items() if _serves(run, other, profile, like))
        return made.get(profile) or next(shared, None)

    def _make(self, profile: Profile, plan: Plan, purpose: str) -> Run:
        def on_step(step: int) -> None:
            if plan.is_long:
                return self.executor.progress(f"{purpose}, step {step:,}")
            where = f"step {step + 1} of {plan.compared_steps}"
            is_past = step >= plan.compared_steps
            self.executor.progress(f"{purpose}, {'end of the epoch' if is_past else where}")

        earlier = plan.weights or plan.resumes
        origin = earlier and self.run(profile, earlier, "run to start from")
        snapshot = origin.snapshot if origin else None
        with turn_on(profile, alone=False):
            run = self.executor.run(profile, plan, on_step, snapshot)
        if origin:
            run.profile_facts_read |= origin.profile_facts_read
        return run

    def forget_runs(self) -> None:
        self._made.clear()
        self.revisions = None

    def close(self) -> None:
        self._made.clear()
        self._held.close()


class _GivenRunner(Runner):
    def __init__(self, runner: Runner, weights: GivenWeights, draws: tuple[Recorded, ...]) -> None:
        vars(self).update(vars(runner))
        self._made, self._weights, self._draws = {}, weights, draws

    def _make(self, profile: Profile, plan: Plan, purpose: str) -> Run:
        given = replace(plan, given_weights=self._weights, draws=plan.draws or self._draws)
        return super()._make(profile, given, purpose)


class _WindowRunner(Runner):
    """Skips to the window in each run. The mixed run and the reference serve all the windows."""

    def __init__(self, runner: Runner, late: LateSteps, mixed: Run, reference: Run) -> None:
        vars(self).update(vars(runner))
        self._late, self._mixed, self._reference = late, mixed, reference

    def _in_the_window(self, plan: Plan) -> Plan:
        shows_dtypes = plan.shows_dtypes or (
            self._reference.plan.shows_dtypes and not plan.mode.is_16_bit
        )
        return replace(plan, late=None if plan.resumes else self._late, shows_dtypes=shows_dtypes)

    def made(self, profile: Profile, plan: Plan, like: Run | None = None) -> Run | None:
        return super().made(profile, self._in_the_window(plan), like)

    def _run(self, profile: Profile, plan: Plan, purpose: str, like: Run | None) -> Run:
        return super()._run(profile, self._in_the_window(plan), purpose, like)

    def _make(self, profile: Profile, plan: Plan, purpose: str) -> Run:
        if plan.late is None:
            return super()._make(profile, plan, purpose)
        is_reference = plan == self._in_the_window(
            Plan(mode=FP32, steps=plan.late.steps, infers=plan.infers)
        )
        is_for_all = is_reference or (plan.is_judged and plan.initial_scale is None)
        late = replace(plan.late, only=None) if is_for_all else plan.late
        whole = super()._make(profile, replace(plan, late=late), f"{purpose} late in the run")
        if whole.crash is not None:  # It is ampcheck's own.
            return whole
        first = self._mixed if plan.mode.is_16_bit else self._reference
        for run in whole.windows.values():
            run.sites = {k: s for k, s in first.sites.items() if k in _OF_THE_SET_UP} | run.sites
            run.has_own_step = first.has_own_step
            self._made.setdefault(run.plan, {}).setdefault(profile, run)
        not_reached = Crash(step=None, kind="", message="", site=Site(), is_cut_off=True)
        assert plan.late.only is not None
        return whole.windows.get(plan.late.only) or Run(plan=plan, crash=not_reached)


def _executor(
    source: Source, settings: Settings, folder: Path, progress: Callable[[str], None]
) -> Executor:
    if isinstance(source, ScriptSource):
        return Script(source, settings, folder, progress)
    if settings.world_size == 1 and settings.files is None:
        return Module(source, settings, folder, progress)
    if isinstance(source, LiveSource):
        raise InputError(
            "With world_size, each rank is a process that loads the case for itself. Put the case "
            "in a file, and give ampcheck.check its path."
        )
    return Ranks(source, settings, folder, progress)


def _serves(run: Run, made_on: Profile, wanted: Profile, like: Run | None) -> bool:
    if not made_on.real and not wanted.real:
        return behave_alike(made_on, wanted, run.profile_facts_read)
    # The CPU and a virtual GPU do the same FP32 arithmetic, if the code does not tell them apart.
    return (
        all(profile.is_cpu or not profile.real for profile in (made_on, wanted))
        and run.plan.mode == FP32
        and not (run.has_own_step or run.is_broken or run.profile_facts_read or run.plan.inspection)
        and like is not None
        and like.sizes == run.sizes
    )
