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
from ampcheck.drivers.lacking import lacking_library
from ampcheck.drivers.processes import group
from ampcheck.drivers.processes.launcher import Launcher, Parked
from ampcheck.drivers.processes.result import WorkerResult
from ampcheck.drivers.sandbox.stale_reads import stale_read_message
from ampcheck.drivers.script.children import WantsRanks
from ampcheck.drivers.script.custom_training import untold_training
from ampcheck.drivers.script.jobs import TrainingJob, Trial
from ampcheck.drivers.script.late import LongJob
from ampcheck.drivers.script.stage import ScriptJob, ScriptKind, Stage
from ampcheck.drivers.script.start_up import SharedStartUps
from ampcheck.errors import CannotCheck, InputError, NotRepeatable
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import FP32, MODES, Mode
from ampcheck.hardware.profile import Profile
from ampcheck.run.coverage import Coverage, CutOff
from ampcheck.run.distances import is_same_fingerprint
from ampcheck.run.plan import BEFORE_TRAINING, Plan
from ampcheck.run.record import WRONG_ARGUMENTS, Crash, Run, SiteKind
from ampcheck.run.refusals import Refusal
from ampcheck.run.survey import Survey
from ampcheck.virtual.state import behave_alike

FEWEST_STEPS = 3
"""One to fill the optimizer's state, one to overflow in, and one to see training resume."""
_LAUNCHER_VARIABLE = (
    r"(?:KeyError: '|environment variable )((?:LOCAL_)?(?:RANK|WORLD_SIZE)|MASTER_\w+)"
)


class _Unfinished(InputError):
    """The script's process hung or died."""

    def __init__(self, outcome: WorkerResult) -> None:
        super().__init__(_why_unfinished(outcome))
        self.outcome = outcome


class _FailsToStart(Exception):
    """The script crashes before its first step, and would in any mode."""

    def __init__(self, crash: Crash, outcome: WorkerResult, facts: set[str]) -> None:
        self.crash, self.outcome, self.profile_facts_read = crash, outcome, facts


class Trials:
    """Runs a script once for each job, in a process of its own."""

    def __init__(self, source: ScriptSource, settings: Settings, folder: Path) -> None:
        self.source, self.settings, self.folder = source, settings, folder
        self.refusals: list[Refusal] = []
        self.on_new_settings: Callable[[Settings], None] = lambda settings: None
        self._patience = group.AdaptiveTimeout(settings.timeout)
        self._starts: list[tuple[Profile, Plan, tuple[float, ...]]] = []
        self._kind: ScriptKind = "unknown"
        self._is_warm = self._trusts_forks = self._has_all_steps = False
        self.starts_children = self.is_made_repeatable = False
        self._stuck: InputError | None = None
        self._failed_starts: dict[Profile, _FailsToStart] = {}
        self._latest_in_16_bits: Crash | None = None
        self._has_failed_unwatched = False
        self._unusable: dict[tuple[Profile, Plan], CannotCheck] = {}
        self._stops_short: CutOff | None = None
        """Set once the script has hung or died after the compared steps."""
        self._in_fp32_too: dict[tuple[object, ...], bool] = {}
        """For each late crash, whether FP32 has it as well."""
        self.stand_ins: tuple[str, ...] = ()
        self._start_afresh()

    def _start_afresh(self) -> None:
        variables = dict(self.source.variables)
        self.launcher = Launcher(lambda profile: self._stage(profile).setup, variables)
        self._start_ups = SharedStartUps(self.launcher)

    def continue_from(self, other: "Trials") -> None:
        """Takes over how the script's steps are found, and needs no warm-up run after that."""
        self._kind, self._is_warm = other._kind, other._is_warm
        self.need_the_same_as(other)

    def need_the_same_as(self, other: "Trials") -> None:
        """Takes over what the script has turned out to need in order to run at all."""
        self.starts_children, self.stand_ins = other.starts_children, other.stand_ins
        self.is_made_repeatable = other.is_made_repeatable

    def make_repeatable(self) -> None:
        """From now on, runs get the help of `remove_races_and_entropy`."""
        self.is_made_repeatable = True
        self._starts.clear()
        self.close()
        self._start_afresh()

    def stage(self, profile: Profile) -> Stage:
        """Returns the stage for a measurement, after a run has shown how steps are found."""
        if self._kind == "unknown" and self.settings.ranks == 1:
            self._try(profile, Plan(mode=FP32, steps=1))
        stage = self._stage(profile)
        # On a real device the script may be timed, so it runs as it was written.
        return replace(stage, is_made_repeatable=False) if profile.real else stage

    def _stage(self, profile: Profile) -> Stage:
        return Stage(
            source=self.source,
            settings=self.settings,
            profile=profile,
            folder=self.folder,
            kind=self._kind,
            may_end_early=not self._has_all_steps,
            starts_children=self.starts_children,
            stand_ins=self.stand_ins,
            is_made_repeatable=self.is_made_repeatable,
        )

    @property
    def profile_facts_read(self) -> set[str]:
        return self.launcher.profile_facts_read

    def close(self) -> None:
        self._start_ups.close()
        self.launcher.close()

    def launch(
        self,
        job: ScriptJob,
        shares_in: Mode | None,
        on_step: OnStep = lambda step: None,
        settles: Callable[[Any], bool] = lambda result: False,
        files: Path | None = None,
    ) -> list[WorkerResult]:
        """Runs the job, from the start-up that is shared in the mode `shares_in` if that is given.

        A single process that hangs or dies is an error, since there is no run to judge.
        """
        profile, size, timeout = job.stage.profile, self.settings.ranks, self._patience.timeout
        if size > 1:
            group.require_ranks(profile, size)
        if self._stuck is not None:
            raise self._stuck  # Each further profile and mode would wait as long again.
        is_unwatched = isinstance(job, TrainingJob) and not job.plan.is_watched
        is_a_second_opinion = is_unwatched and not self._has_failed_unwatched
        if not is_a_second_opinion and (failure := self._known_failure(profile)):
            raise failure
        origin = self._start_ups.find(job.stage, shares_in, timeout) if shares_in else None
        if isinstance(origin, WorkerResult):
            outcomes = [origin]
            if origin.is_done and not isinstance(origin.result, WantsRanks):
                facts = self.profile_facts_read | origin.result.profile_facts_read
                self._failed_starts[profile] = _FailsToStart(origin.result.crash, origin, facts)
                raise self._failed_starts[profile]
        else:
            outcomes = self.launcher.run(
                profile,
                job,
                size,
                timeout,
                on_step,
                lambda result: isinstance(result, WantsRanks) or settles(result),
                origin,
                files,
            )
        if wanted := next((o.result for o in outcomes if isinstance(o.result, WantsRanks)), None):
            self._follow(wanted)
            job = replace(job, stage=self._stage(profile))
            return self.launch(job, None, on_step, settles, files)
        if isinstance(origin, Parked) and self._may_be_broken_by_the_fork(outcomes[0]):
            self._start_ups.close()
            return self.launch(job, None, on_step, settles)
        self._patience.learn(outcomes)
        # A short run closes `network` and `writable` early, which says nothing of the script.
        new = (each for each in outcomes[0].refusals if each not in self.refusals)
        self.refusals += [each for each in new if each.subject != "late"]
        if size == 1 and not outcomes[0].is_done:
            error = _Unfinished(outcomes[0])
            is_first = not self._starts and (outcomes[0].step or 0) < self.settings.steps
            self._stuck = error if outcomes[0].silent_for and is_first else None
            raise error
        return outcomes

    def _follow(self, wanted: WantsRanks) -> None:
        """From now on, runs as many ranks as the script would start."""
        self.starts_children = wanted.are_children
        if not wanted.are_children:
            self.source = self.source.as_if_from_torchrun()
        self.settings = replace(self.settings, world_size=wanted.world_size)
        self.on_new_settings(self.settings)

    def _may_be_broken_by_the_fork(self, outcome: WorkerResult) -> bool:
        """Whether a failure may be the fork's: native threads and downloads do not survive one."""
        if self._trusts_forks or not self._start_ups.may_spoil_runs:
            return False
        if not outcome.is_done:
            return True
        crash = outcome.result.run.crash if isinstance(outcome.result, Trial) else None
        return (
            crash is not None and re.search(r"Errno 107|not connected", crash.message) is not None
        )

    def _known_failure(self, profile: Profile) -> _FailsToStart | None:
        for other, failure in self._failed_starts.items():
            are_virtual = not (profile.real or other.real)
            is_alike = are_virtual and behave_alike(other, profile, failure.profile_facts_read)
            if is_alike or other == profile or failure.crash.exit_code == WRONG_ARGUMENTS:
                return failure
        return None

    def measure(self, job: ScriptJob, shares_in: Mode | None) -> tuple[Any, WorkerResult]:
        """The job's result, or else the `Crash` that keeps the script from starting."""
        try:
            outcome = self.launch(job, shares_in)[0]
        except _FailsToStart as failure:
            return failure.crash, failure.outcome
        return outcome.result, outcome

    def run(
        self, profile: Profile, plan: Plan, on_step: OnStep, snapshot: Path | None = None
    ) -> Run:
        """`snapshot` holds the weights that the plan starts from, or the files that it resumes."""
        if plan.is_long:
            return self._go_on(profile, plan, on_step)
        if plan.resumes is not None:
            return self._resume(profile, plan, on_step, snapshot)
        if (profile, plan) in self._unusable:
            raise self._unusable[profile, plan]
        trial, outcome = self._after_warming_up(profile, plan, on_step, snapshot)
        run = trial.run
        run.profile_facts_read |= self.profile_facts_read
        if profile.is_cpu and self._needs_cuda(profile, run, outcome):
            message = "The script is written for CUDA."
            site = run.crash.site if run.crash else outcome.site
            crash = Crash(step=None, kind="", message=message, site=site, written_for_cuda=True)
            return replace(run, crash=crash)
        if problem := _why_unusable(trial, outcome, self.settings):
            raise self._unusable.setdefault((profile, plan), CannotCheck(problem))
        if not self._has_known_start(trial):
            self._require_repeatable()
            self._starts.append((profile, plan, trial.fingerprint))
        self._has_all_steps |= run.steps >= self.settings.steps
        self._trusts_forks |= self._has_all_steps or trial.has_ended
        return run

    def _go_on(self, profile: Profile, plan: Plan, on_step: OnStep) -> Run:
        """Runs the script past its compared steps. Those have shown that it can be checked."""
        shares_in = None if self._changes_the_start_up(plan) else plan.mode
        try:
            run: Run = self.launch(LongJob(self._stage(profile), plan), shares_in, on_step)[
                0
            ].result
        except _Unfinished as error:
            how = "hung" if error.outcome.silent_for else error.outcome.death
            run = Run(plan=plan, survey=Survey(stopped_by=f"the script {how} later on"))
        for each in run, *run.windows.values():
            each.profile_facts_read |= self.profile_facts_read
        return run

    def _after_warming_up(
        self, profile: Profile, plan: Plan, on_step: OnStep, weights: Path | None
    ) -> tuple[Trial, WorkerResult]:
        """Runs the plan, the first time after a warm-up run of one step.

        A script's first run fills caches and imports late, and may draw other random numbers for
        that.
        """
        if not self._is_warm and self.settings.ranks == 1:
            warm_up = replace(plan, steps=1, weights=None, restarts_after_skips=False)
            trial, outcome = self._try(profile, warm_up)
            self._is_warm = True
            if not trial.run.sizes:  # It did not get as far as a step, and would not next time.
                trial.run.plan = replace(plan, infers=trial.run.plan.infers)
                return trial, outcome
        short = replace(plan, steps=plan.compared_steps)
        if self._stops_short is None:
            try:
                return self._try(profile, plan, on_step, weights)
            except _Unfinished as error:
                if not _is_past_compared_steps(error.outcome, plan):
                    raise
                if crash := self._death_in_16_bits(profile, plan, error.outcome, weights):
                    trial, outcome = self._try(profile, short, on_step, weights)
                    trial.run.plan, trial.run.crash = plan, crash
                    return trial, outcome
                self._stops_short = _cut_off_by(error.outcome, "After the compared steps")
        trial, outcome = self._try(profile, short, on_step, weights)
        trial.run.coverage.cut_off = self._stops_short
        return trial, outcome

    def _death_in_16_bits(
        self, profile: Profile, plan: Plan, outcome: WorkerResult, snapshot: Path | None
    ) -> Crash | None:
        """Returns a crash for a process that died or hung late, unless FP32's does too."""
        if not plan.mode.is_16_bit or outcome.refusals:
            return None
        try:
            self._try(profile, _in_fp32(plan), snapshot=snapshot if plan.resumes else None)
        except _Unfinished:
            return None
        message = _cut_off_by(outcome, "Unlike in FP32").message
        return Crash(
            step=outcome.step, kind="Exit", message=message, site=outcome.site, is_death=True
        )

    def _resume(self, profile: Profile, plan: Plan, on_step: OnStep, files: Path | None) -> Run:
        """Runs the script on an earlier run's files.

        It is no error if the script does not get going again, since its first run was checked.
        """
        if files is None:
            return Run(plan=plan)
        try:
            trial, _ = self._try(profile, plan, on_step, files)
        except _Unfinished as error:
            if crash := self._death_in_16_bits(profile, plan, error.outcome, files):
                return Run(plan=plan, crash=crash)
            cut_off = _cut_off_by(error.outcome, "When it was started again")
            coverage = Coverage(cut_off=cut_off, refusals=error.outcome.refusals)
            return Run(plan=plan, coverage=coverage)
        run = trial.run
        run.profile_facts_read |= self.profile_facts_read
        if (site := run.sites.get(SiteKind.CHECKPOINT_READ)) and not (run.steps or run.is_broken):
            message = "Resuming was not checked: the script loads this and has no step left to do."
            run.coverage.cut_off = run.coverage.cut_off or CutOff(message, site)
        return run

    def _try(
        self,
        profile: Profile,
        plan: Plan,
        on_step: OnStep = lambda step: None,
        snapshot: Path | None = None,
    ) -> tuple[Trial, WorkerResult]:
        """Runs the plan, and runs it again with a stand-in for each library that it lacks."""
        trial, outcome = self._try_once(profile, plan, on_step, snapshot)
        if self._starts or profile.real:
            return trial, outcome

        def in_fp32() -> Run:
            return self._try_once(profile, Plan(mode=FP32, steps=1), on_step, None)[0].run

        if not (library := lacking_library(trial.run, self.stand_ins, in_fp32)):
            return trial, outcome
        self.stand_ins += (library,)
        self._failed_starts.clear()
        self.close()
        self._start_afresh()
        return self._try(profile, plan, on_step, snapshot)

    def _try_once(
        self, profile: Profile, plan: Plan, on_step: OnStep, snapshot: Path | None
    ) -> tuple[Trial, WorkerResult]:
        if self._kind == "infers":
            plan = replace(plan, infers=True, steps=plan.compared_steps, goes_on_after=None)
        else:
            plan = replace(plan, infers=False)
        files, weights = (snapshot, None) if plan.resumes else (None, snapshot)
        is_shared = not (plan.resumes or self._changes_the_start_up(plan))
        try:
            outcomes = self.launch(
                TrainingJob(self._stage(profile), plan, weights),
                plan.mode if is_shared else None,
                on_step,
                lambda trial: trial.trains_in_its_own_way or group.settles(trial.run),
                files,
            )
        except _FailsToStart as failure:
            run = Run(plan=plan, crash=failure.crash)
            run.profile_facts_read |= failure.profile_facts_read
            run.coverage.refusals = failure.outcome.refusals
            return Trial(run), failure.outcome
        trial = self._joined(profile, plan, outcomes, snapshot)
        trial.run.coverage.refusals = outcomes[0].refusals
        if self._kind == "unknown" and (kind := _kind_of(trial)) != "unknown":
            self._kind = kind
            if kind != "optimizer":
                return self._try(profile, plan, on_step, snapshot)
        crash = trial.run.crash
        if crash and plan.mode.is_16_bit:
            self._latest_in_16_bits = crash
        is_of_a_dtype = crash and crash.may_be_of_a_dtype and not plan.shows_dtypes
        is_in_fp32 = (
            plan.mode == FP32
            and crash
            and (not is_of_a_dtype or crash.is_like(self._latest_in_16_bits))
        )
        self._has_failed_unwatched |= bool(crash) and not plan.is_watched
        is_in_any_mode = is_in_fp32 or (crash and crash.exit_code == WRONG_ARGUMENTS)
        if crash and crash.step is None and is_in_any_mode and not self._starts:
            facts = self.profile_facts_read | trial.run.profile_facts_read
            self._failed_starts[profile] = _FailsToStart(crash, outcomes[0], facts)
        return trial, outcomes[0]

    def _changes_the_start_up(self, plan: Plan) -> bool:
        is_inspected = plan.inspection and plan.inspection.first_step <= BEFORE_TRAINING
        keeps_lines = plan.lines_in_fp32 and self._start_ups.has_16_bits
        is_special = plan.draws or plan.shows_dtypes or not plan.is_watched
        return bool(is_inspected or keeps_lines or is_special)

    def _joined(
        self, profile: Profile, plan: Plan, outcomes: list[WorkerResult], snapshot: Path | None
    ) -> Trial:
        """The trial of rank 0, with the other ranks' runs in its own."""
        trials: list[Trial] = [each.result for each in outcomes if each.is_done]
        for each in trials:
            each.run.coverage.refusals = outcomes[0].refusals
            if each.trains_in_its_own_way or each.stale_read:
                return each
            if each.late_crash:
                self._judge_late_crash(profile, each.run, each.late_crash, snapshot)
        trial = outcomes[0].result or Trial(Run(plan=plan))
        if len(outcomes) == 1:
            return trial
        unfinished = [each for each in outcomes if each.status is not None or each.silent_for]
        if unfinished and (plan.resumes or _is_past_compared_steps(unfinished[0], plan)):
            raise _Unfinished(unfinished[0])
        ranks = [replace(each, result=each.result and each.result.run) for each in outcomes]
        return trial._replace(run=group.joined(plan, ranks))

    def _judge_late_crash(
        self, profile: Profile, run: Run, crash: Crash, snapshot: Path | None
    ) -> None:
        """It is the run's own crash if FP32 gets past it. Otherwise the short epoch is to blame."""
        if group.is_lost_peer(crash):
            return  # The rank that stopped first says why.
        plan, key = run.plan, (run.plan.resumes is None, crash.kind, crash.site.plain)
        is_a_limit = crash.unsimulated or crash.is_bad_input or crash.is_out_of_memory
        if plan.mode.is_16_bit and not is_a_limit and key not in self._in_fp32_too:
            self._try(profile, _in_fp32(plan), snapshot=snapshot if plan.resumes else None)
        self._in_fp32_too[key] = self._in_fp32_too.get(key, False) or not plan.mode.is_16_bit
        is_of_the_mode = not (is_a_limit or self._in_fp32_too[key])
        if is_of_the_mode or crash.is_ours or crash.is_device_mismatch:
            run.crash = crash
            return
        when = "When it was started again" if plan.resumes else "With its epoch cut short"
        also = "" if is_a_limit else ", in FP32 too"
        if run.coverage.refusals and not is_a_limit:
            when, also = "After a refusal", ""
        message = f"{when}, the script ended here{also}: {crash.headline.rstrip(': ')}"
        run.coverage.cut_off = CutOff(message, crash.site)

    def _needs_cuda(self, profile: Profile, run: Run, outcome: WorkerResult) -> bool:
        """Whether the script needs a GPU to start, or switches its AMP off without one."""
        if run.crash is not None and run.crash.written_for_cuda:
            return False
        if not run.sizes:
            on_a_gpu = self._on_a_gpu.crash
            if run.crash and on_a_gpu and run.crash.headline == on_a_gpu.headline:
                self._failed_starts[profile] = _FailsToStart(run.crash, outcome, set())
            return bool(self._on_a_gpu.sizes)
        if run.uses_autocast:
            return False
        return self._on_a_gpu.uses_autocast or self._casts_only_on_a_gpu

    @cached_property
    def _casts_only_on_a_gpu(self) -> bool:
        """Whether the script casts its model only on a GPU, which an FP32 run would not show."""

        def casts(profile: str) -> bool:
            plan = Plan(mode=MODES["bf16"], steps=1)
            return bool(self._try(find_profile(profile), plan)[0].run.dtypes)

        return casts("a100") and not casts("cpu")

    @cached_property
    def _on_a_gpu(self) -> Run:
        return self._try(find_profile("a100"), Plan(mode=FP32, steps=1))[0].run

    def _has_known_start(self, trial: Trial) -> bool:
        starts = (fingerprint for _, _, fingerprint in self._starts)
        return not trial.fingerprint or any(
            is_same_fingerprint(trial.fingerprint, s) for s in starts
        )

    def _require_repeatable(self) -> None:
        """Repeats the first plan, which must start as it did. Another mode or device need not."""
        for profile, plan, fingerprint in self._starts[:1]:
            again, _ = self._try(profile, replace(plan, steps=1, weights=None))
            if not is_same_fingerprint(fingerprint, again.fingerprint):
                raise NotRepeatable(
                    "Two runs of the script start from different weights or data, so they cannot "
                    "be compared. If it takes a seed from the clock or the operating system, give "
                    "it a fixed seed. If its own workers deliver their batches in the order in "
                    "which they finish, use one worker or none."
                )


def _in_fp32(plan: Plan) -> Plan:
    return Plan(mode=FP32, steps=plan.steps, goes_on_after=plan.goes_on_after, resumes=plan.resumes)


def _kind_of(trial: Trial) -> ScriptKind:
    """Tells how steps are found. Only a script's end shows that it never trains."""
    run = trial.run
    if trial.trains_in_its_own_way:
        return "custom"
    if run.updates:
        return "optimizer"
    may_train = run.sizes or SiteKind.OPTIMIZER_MADE in run.sites
    return "infers" if trial.has_ended and run.crash is None and not may_train else "unknown"


def _is_past_compared_steps(outcome: WorkerResult, plan: Plan) -> bool:
    return plan.steps > plan.compared_steps and (outcome.step or 0) >= plan.compared_steps


def _cut_off_by(outcome: WorkerResult, when: str) -> CutOff:
    if outcome.silent_for is None:
        return CutOff(f"{when}, the script {outcome.death}.", outcome.site)
    return CutOff(
        f"{when}, the script was stuck here for {outcome.silent_for:.3g} s.", outcome.site
    )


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


def _why_unusable(trial: Trial, outcome: WorkerResult, settings: Settings) -> str | None:
    run, steps = trial.run, trial.run.steps
    if trial.stale_read:
        return stale_read_message(trial.stale_read, settings.against if settings.files else None)
    if run.crash is not None and settings.files and not run.crash.is_bad_input:
        return None  # That another revision fails is a result.
    if run.crash is not None:
        return why_it_gave_up(run.crash, outcome)
    if not run.plan.is_watched:
        return None
    if run.plan.infers and SiteKind.BACKWARD in run.sites:
        return str(untold_training())
    if (steps if run.plan.infers else not trial.has_ended) or run.not_finite is not None:
        return None
    if not run.updates:
        return (
            "The script ended without updating any weight. If it trains in processes of its own, "
            f"start those with mp.spawn or torchrun.{outcome.last_words}"
        )
    needs_several = run.plan.restarts_after_skips and not run.plan.until_first_update
    if needs_several and steps < min(FEWEST_STEPS, run.plan.compared_steps):
        return (
            f"The script ended after {steps} update{'s' * (steps != 1)}, and the checks need "
            f"{FEWEST_STEPS} or more. Give it arguments for a longer run, which ampcheck stops."
            f"{outcome.last_words if outcome.refusals else ''}"
        )
    return None


def why_it_gave_up(crash: Crash, outcome: WorkerResult) -> str | None:
    """Explains the crashes that have nothing to do with training."""
    if crash.exit_code is not None and crash.step is None:
        return f"{crash.message[:-1]} before it trains ({crash.site}).{outcome.last_words}"
    if crash.step is None and (missing := re.search(_LAUNCHER_VARIABLE, crash.headline)):
        return (
            f"The script needs {missing[1]}, which torchrun sets ({crash.site}). Give ampcheck the "
            'command that you use, such as "torchrun --nproc-per-node 2 train.py", or set '
            "`world_size`."
        )
    if crash.is_bad_input:
        return crash.message
    return None
