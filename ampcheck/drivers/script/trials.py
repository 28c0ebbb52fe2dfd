"""Makes a script's runs, and says clearly when the script cannot be checked."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ampcheck.cases.settings import Settings
from ampcheck.cases.source import ScriptSource
from ampcheck.drivers.base import OnStep
from ampcheck.drivers.processes import group
from ampcheck.drivers.processes.launcher import Launcher
from ampcheck.drivers.processes.result import WorkerResult
from ampcheck.drivers.processes.server import Setup
from ampcheck.drivers.processes.worker import Job
from ampcheck.drivers.script.jobs import Stage, TrainingJob, Trial
from ampcheck.drivers.script.launch import search_path
from ampcheck.errors import InputError
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import FP32, MODES
from ampcheck.hardware.profile import Profile
from ampcheck.integrations.trackers import trackers_off
from ampcheck.run.plan import Plan
from ampcheck.run.record import Crash, Moment, Run

FEWEST_STEPS = 3
"""One to fill the optimizer's state, one to overflow in, and one to see training resume."""
_SAME_START = 0.02
_LAUNCHER_VARIABLE = (
    r"(?:KeyError: '|environment variable )((?:LOCAL_)?(?:RANK|WORLD_SIZE)|MASTER_\w+)"
)


class Trials:
    """Starts a script, once for each job, in a process of its own."""

    def __init__(self, source: ScriptSource, settings: Settings, folder: Path) -> None:
        self.source, self.settings, self.folder = source, settings, folder
        self.launcher = Launcher(self._setup, trackers_off(folder))
        self._patience = group.Patience(settings.timeout)
        self._starts: list[tuple[Profile, Plan, tuple[float, ...]]] = []
        self._is_warm = False
        self._infers: bool | None = None
        """Whether the script only runs a model. None until a run has shown it."""
        self._stuck: InputError | None = None

    def _setup(self, profile: Profile) -> Setup:
        return Setup(
            file=self.source.path,
            search_path=search_path(self.source),
            profile=profile,
            gpus=self._stage(profile).gpus,
            folder=self.folder,
            redirects_writes=True,
        )

    def stage(self, profile: Profile) -> Stage:
        """For a job that measures, which must know whether the script trains."""
        if self._infers is None and self.settings.world_size == 1:
            self._try(profile, Plan(mode=FP32, steps=1))
        return self._stage(profile)

    def _stage(self, profile: Profile) -> Stage:
        return Stage(
            source=self.source,
            settings=self.settings,
            profile=profile,
            folder=self.folder,
            infers=bool(self._infers),
        )

    @property
    def profile_facts_read(self) -> set[str]:
        return self.launcher.profile_facts_read

    def close(self) -> None:
        self.launcher.close()

    def launch(
        self,
        profile: Profile,
        job: Job,
        on_step: OnStep,
        settles: Callable[[Any], bool] = lambda result: False,
    ) -> list[WorkerResult]:
        """A single process that hangs or dies is an error, since there is no run to judge."""
        size = self.settings.world_size
        if size > 1:
            group.require_ranks(profile, size)
        if self._stuck is not None:
            raise self._stuck  # Each further profile and mode would wait as long again.
        outcomes = self.launcher.run(profile, job, size, self._patience.timeout, on_step, settles)
        self._patience.learn(outcomes)
        if size == 1 and not outcomes[0].is_done:
            error = InputError(_why_unfinished(outcomes[0]))
            self._stuck = error if outcomes[0].silent_for and not self._starts else None
            raise error
        return outcomes

    def run(
        self, profile: Profile, plan: Plan, on_step: OnStep, weights: Path | None = None
    ) -> Run:
        if not self._is_warm and self.settings.world_size == 1:
            # A first run fills caches and imports late, and may draw other random numbers for it.
            self._try(profile, replace(plan, steps=1, weights=None))
            self._is_warm = True
        trial, outcome = self._try(profile, plan, on_step, weights)
        run = trial.run
        run.profile_facts_read |= self.profile_facts_read
        if profile.is_cpu and self._needs_cuda(run):
            message = "The script is written for CUDA."
            site = run.crash.site if run.crash else outcome.site
            crash = Crash(step=None, kind="", message=message, site=site, written_for_cuda=True)
            return replace(run, crash=crash)
        if problem := _why_unusable(trial, outcome):
            raise InputError(problem)
        if not self._has_known_start(trial):
            self._require_repeatable()
            self._starts.append((profile, plan, trial.fingerprint))
        return run

    def _try(
        self,
        profile: Profile,
        plan: Plan,
        on_step: OnStep = lambda step: None,
        weights: Path | None = None,
    ) -> tuple[Trial, WorkerResult]:
        job = TrainingJob(self._stage(profile), replace(plan, infers=bool(self._infers)), weights)
        outcomes = self.launch(profile, job, on_step, lambda trial: group.settles(trial.run))
        trial = outcomes[0].result or Trial(Run(plan=plan), (), has_ended=False)
        if len(outcomes) > 1:
            ranks = [replace(each, result=each.result and each.result.run) for each in outcomes]
            trial = trial._replace(run=group.joined(plan, ranks))
        if self._infers is None:
            self._infers = _only_infers(trial)
            if self._infers:
                return self._try(profile, plan, on_step, weights)
        return trial, outcomes[0]

    def _needs_cuda(self, run: Run) -> bool:
        """Without a GPU, many scripts refuse to start, and others switch their AMP off."""
        if run.crash is not None and run.crash.written_for_cuda:
            return False
        if not run.sizes:
            return bool(self._on_a_gpu.sizes)
        if run.uses_autocast:
            return False
        return self._on_a_gpu.uses_autocast or self._casts_only_on_a_gpu

    @cached_property
    def _casts_only_on_a_gpu(self) -> bool:
        """As with `torch.float16 if cuda else torch.float32`. An FP32 run would undo the cast."""

        def casts(profile: str) -> bool:
            plan = Plan(mode=MODES["bf16"], steps=1)
            return bool(self._try(find_profile(profile), plan)[0].run.dtypes)

        return casts("a100") and not casts("cpu")

    @cached_property
    def _on_a_gpu(self) -> Run:
        return self._try(find_profile("a100"), Plan(mode=FP32, steps=1))[0].run

    def _has_known_start(self, trial: Trial) -> bool:
        starts = (fingerprint for _, _, fingerprint in self._starts)
        return not trial.fingerprint or any(_is_close(trial.fingerprint, s) for s in starts)

    def _require_repeatable(self) -> None:
        """Another mode or device may rightly start differently. The same plan may not."""
        for profile, plan, fingerprint in self._starts[:1]:
            again, _ = self._try(profile, replace(plan, steps=1, weights=None))
            if not _is_close(fingerprint, again.fingerprint):
                raise InputError(
                    "Two runs of the script start from different weights or data, so they cannot "
                    "be compared. If it takes a seed from the clock or the operating system, give "
                    "it a fixed seed."
                )


def _only_infers(trial: Trial) -> bool | None:
    """Only a script's end shows that it never trains: it may evaluate for long before it does."""
    if trial.run.sizes or Moment.OPTIMIZER_MADE in trial.run.sites:
        return False
    return True if trial.has_ended and trial.run.crash is None else None


def _is_close(one: tuple[float, ...], other: tuple[float, ...]) -> bool:
    pairs = zip(one, other, strict=False)
    return len(one) == len(other) and all(abs(a - b) <= _SAME_START for a, b in pairs)


def _why_unfinished(outcome: WorkerResult) -> str:
    when = "before it trained" if outcome.step is None else f"in step {outcome.step}"
    if outcome.silent_for is None:
        return f"The script {outcome.death} {when}.{outcome.last_words}"
    what = "did not step an optimizer" if not outcome.step else f"did not end step {outcome.step}"
    return (
        f"The script {what} within {outcome.silent_for:.3g} s, and was stopped at {outcome.site}. "
        "If it is only slow, raise `timeout` (-o ampcheck_timeout=SECONDS), or give it arguments "
        f"for a smaller model or batch.{outcome.last_words}"
    )


def _why_unusable(trial: Trial, outcome: WorkerResult) -> str | None:
    run, steps = trial.run, trial.run.steps
    if run.crash is not None:
        return why_it_gave_up(run.crash, outcome)
    is_served = run.plan.infers and steps and not run.passes["backward", 0]
    if is_served or (not run.plan.infers and not trial.has_ended) or run.not_finite is not None:
        return None
    if not run.updates:
        return f"The script ended without stepping a torch.optim optimizer.{outcome.last_words}"
    if run.plan.restarts_after_skips and steps < min(FEWEST_STEPS, run.plan.steps):
        return (
            f"The script ended after {steps} update{'s' * (steps != 1)}, and the checks need "
            f"{FEWEST_STEPS} or more. Give it arguments for a longer run, which ampcheck stops."
        )
    return None


def why_it_gave_up(crash: Crash, outcome: WorkerResult) -> str | None:
    """For the crashes that have nothing to do with training."""
    if crash.kind.startswith("ScriptExit") and crash.step is None:
        return f"{crash.message[:-1]} before it trains ({crash.site}).{outcome.last_words}"
    if crash.step is None and (missing := re.search(_LAUNCHER_VARIABLE, crash.headline)):
        return (
            f"The script needs {missing[1]}, which torchrun sets ({crash.site}). Set `world_size` "
            "(-o ampcheck_world_size=2), and ampcheck starts the ranks as torchrun would."
        )
    if "Permission denied" in crash.message:
        return (
            f"The script was refused a file at {crash.site}: {crash.message}\nampcheck lets native "
            "code and subprocesses write only where the `writable` setting says."
        )
    return None
