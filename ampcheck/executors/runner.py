"""Makes each run of a case once, and shares it between checks and profiles."""

import gc
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

from ampcheck.cases.settings import Settings
from ampcheck.cases.source import LiveSource, ScriptSource, Source
from ampcheck.errors import InputError
from ampcheck.executors.ahead import NARROW, WORTH_A_FORK, RunsAhead
from ampcheck.executors.base import Executor
from ampcheck.executors.heap import freed_memory_kept, older_objects_set_aside
from ampcheck.executors.module import Module
from ampcheck.executors.ranks import Ranks
from ampcheck.executors.script.executor import Script
from ampcheck.hardware.modes import FP32
from ampcheck.hardware.profile import Profile
from ampcheck.processes.turns import turn_on
from ampcheck.records.plan import Plan
from ampcheck.records.run import Run
from ampcheck.sandbox.protection import SCRATCH_PARENT
from ampcheck.virtual.state import behave_alike

LARGE_MODEL = 10_000_000
"""The number of weights from which a run takes seconds, and its garbage is worth collecting."""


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
            self.ahead = stack.enter_context(closing(RunsAhead(Path(folder))))
            stack.enter_context(older_objects_set_aside())
            stack.enter_context(freed_memory_kept())
            self._held = stack.pop_all()
        self.functions = source.functions
        """The names of the case's functions. A script has none."""
        self._made: dict[Plan, dict[Profile, Run]] = {}
        self._gains_from_forks = False

    def run(self, profile: Profile, plan: Plan, purpose: str, like: Run | None = None) -> Run:
        """`like` is the run that this one will be compared with."""
        run = self.made(profile, plan, like) or self._make(profile, plan, purpose)
        return self._made.setdefault(plan, {}).setdefault(profile, run)

    def made(self, profile: Profile, plan: Plan, like: Run | None = None) -> Run | None:
        """That run, if it is at hand already."""
        made = self._made.get(plan, {})
        shared = (run for other, run in made.items() if _serves(run, other, profile, like))
        return made.get(profile) or next(shared, None)

    def foresee(self, profile: Profile, plan: Plan) -> None:
        """Starts a run that will be asked for, if that would save time."""
        if profile.real and not profile.is_cpu:
            return
        self.executor.prepare(profile)
        if self._gains_from_forks and self.made(profile, plan) is None:
            make = partial(self.executor.run, profile, plan, lambda step: None, None)
            self.ahead.start((profile, plan), make)

    def _make(self, profile: Profile, plan: Plan, purpose: str) -> Run:
        def on_step(step: int) -> None:
            self.executor.progress(f"{purpose}, step {step + 1} of {plan.steps}")

        origin = plan.weights and self.run(profile, plan.weights, "FP32 reference")
        snapshot, began = origin.snapshot if origin else None, monotonic()
        with turn_on(profile, alone=False):
            run = self.ahead.take((profile, plan))
            run = run or self.executor.run(profile, plan, on_step, snapshot)
        # After a whole run every batch has been drawn, so a fork needs no loader.
        if run.steps == self.executor.settings.steps and monotonic() - began > WORTH_A_FORK:
            self._gains_from_forks = type(self.executor) is Module and run.largest_tensor <= NARROW
        if origin:
            run.profile_facts_read |= origin.profile_facts_read
        if sum(run.sizes.values()) > LARGE_MODEL:
            gc.collect()  # Optimizers and hooks form cycles, which would outlive the next build.
        return run

    def close(self) -> None:
        self._made.clear()
        self._held.close()


def _executor(
    source: Source, settings: Settings, folder: Path, progress: Callable[[str], None]
) -> Executor:
    if isinstance(source, ScriptSource):
        return Script(source, settings, folder, progress)
    if settings.world_size == 1:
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
