"""Makes each run of a case once, and shares it between checks and profiles."""

import gc
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

from ampcheck.cases.settings import Settings
from ampcheck.cases.source import ScriptSource, Source
from ampcheck.executors.loop import Loop, OnStep
from ampcheck.executors.ranks import Ranks
from ampcheck.executors.script.executor import Script
from ampcheck.hardware.modes import FP32
from ampcheck.hardware.profile import Profile
from ampcheck.records.plan import Plan
from ampcheck.records.run import Run
from ampcheck.virtual.state import behave_alike

LARGE_MODEL = 10_000_000


class Executor(Protocol):
    def execute(self, profile: Profile, plan: Plan, on_step: OnStep) -> Run: ...
    def close(self) -> None: ...


class Runner:
    def __init__(self, source: Source, settings: Settings, progress: Callable[[str], None]) -> None:
        self.source, self.settings, self.progress = source, settings, progress
        self._folder = TemporaryDirectory(prefix="ampcheck-")
        self.executor = _executor(source, settings, Path(self._folder.name))
        self._made: dict[Plan, list[tuple[Profile, Run]]] = {}

    def run(self, profile: Profile, plan: Plan, purpose: str, like: Run | None = None) -> Run:
        """`like` is the run that this one will be compared with."""
        made = self._made.setdefault(plan, [])
        for other, run in made:
            if _serves(run, other, profile, like):
                return run

        def on_step(step: int) -> None:
            self.progress(f"{purpose}, step {step + 1} of {plan.steps}")

        run = self.executor.execute(profile, plan, on_step)
        if sum(run.sizes.values()) > LARGE_MODEL:
            gc.collect()  # Optimizers and hooks form cycles, which would outlive the next build.
        made.append((profile, run))
        return run

    def close(self) -> None:
        self.executor.close()
        self._made.clear()
        self._folder.cleanup()


def _executor(source: Source, settings: Settings, folder: Path) -> Executor:
    if isinstance(source, ScriptSource):
        return Script(source, settings, folder)
    return (Ranks if settings.world_size > 1 else Loop)(source, settings, folder)


def _serves(run: Run, made_on: Profile, wanted: Profile, like: Run | None) -> bool:
    if made_on == wanted:
        return True
    if not made_on.real and not wanted.real:
        return behave_alike(made_on, wanted, run.consulted)
    # The CPU and a virtual GPU do the same FP32 arithmetic, if the code does not tell them apart.
    return (
        all(profile.is_cpu or not profile.real for profile in (made_on, wanted))
        and run.plan.mode == FP32
        and not (run.has_own_step or run.is_broken or run.consulted or run.plan.inspection)
        and like is not None
        and like.sizes == run.sizes
    )
