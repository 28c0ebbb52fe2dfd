"""Runs a saved incident against the current code, and decides whether it has been fixed."""

import shlex
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from ampcheck.cases.locate import locate_script
from ampcheck.cases.settings import Settings
from ampcheck.cases.source import ScriptSource
from ampcheck.drivers.processes.launcher import Launcher
from ampcheck.drivers.sandbox.kernel import SCRATCH_PARENT
from ampcheck.drivers.script.stage import Stage
from ampcheck.errors import InputError
from ampcheck.hardware.catalog import all_profiles, find_profile
from ampcheck.hooks.sites import is_users
from ampcheck.recorder import folder, project
from ampcheck.recorder.curing import FixRequest, FoundFix
from ampcheck.recorder.folder import Incident, Job, Recording
from ampcheck.recorder.investigation import after_replay
from ampcheck.recorder.rerun import Answer, RerunJob
from ampcheck.run.refusals import Refusal
from ampcheck.verdict import Finding

Outcome = Literal["reproduced", "not fixed", "fixed", "unknown", "not precision"]
_UNCHANGED = "the project's code has not changed since it was recorded"
_LARGEST_BUILT_BYTES = 4 * 2**30
"""A script that cannot build its model on the meta device builds it for real, up to this size."""


@dataclass(frozen=True, kw_only=True)
class Replayed:
    """What came of one incident."""

    incident: Incident
    rank: int
    outcome: Outcome
    reason: str
    """One or more full sentences."""
    finding: Finding
    """As the current code gives it if it reproduced, and else as it was recorded."""
    fix: FoundFix | None = None
    is_in_weights: bool = False
    """Whether the weights were not finite before its step."""

    @property
    def is_still_there(self) -> bool:
        return self.outcome in ("reproduced", "not fixed")


@dataclass(frozen=True, kw_only=True)
class Replayer:
    """Replays incidents in the project that lies in the current folder."""

    profile: str | None = None
    """The default is the device on which the job ran."""
    command: str | None = None
    """The default is the job's own script and arguments."""
    timeout: float = 600.0
    network: bool = False
    fix: FixRequest | None = None
    """Asks for the modules that cure each incident."""
    refusals: list[Refusal] = field(default_factory=list)
    """What the sandbox has kept the script from doing so far."""

    def replay_all(self, recordings: list[Recording]) -> list[Replayed]:
        """Leaves out the incidents that only follow from another, or repeat another rank's."""
        found = [(r.job, *each) for r in recordings for each in r.incidents.items()]
        replayed = [self.replay(*each) for each in found]
        causes = [each for each in replayed if not _is_an_effect(each)]
        has_a_fault = any(each.incident.finding.severity == "error" for each in causes)
        kept = causes if has_a_fault else replayed
        return [each for each in kept if not any(_stands_for(other, each) for other in kept)]

    def replay(self, job: Job, path: Path, incident: Incident) -> Replayed:
        for name in incident.files:
            folder.read_tensors(path, incident, name)
        unknown = Replayed(
            incident=incident,
            rank=job.rank,
            outcome="unknown",
            reason=f"It cannot be replayed, because {incident.obstacle}.",
            finding=after_replay(incident.finding),
            is_in_weights=incident.is_in_weights,
        )
        if (scope := incident.scope) is None:
            return unknown
        profile = self.profile or _nearest_profile(job)
        name = find_profile(profile).name
        where = "on the CPU (measured)" if name == "cpu" else f"on a virtual {name} (simulated)"
        if scope.is_partial:
            where += f", in module `{scope.module}` alone"
        with self._hosting(job, profile) as (stage, launcher):
            answer = self._ask(launcher, RerunJob(stage, path, scope.is_partial, self.fix))
            if answer.obstacle and scope.is_partial and scope.model_bytes <= _LARGEST_BUILT_BYTES:
                answer = self._ask(launcher, RerunJob(stage, path, False, self.fix))
        has_changed = project.has_changed(incident.sources, answer.imported, Path.cwd())
        outcome, reason = _outcome(answer, where, has_changed)
        return replace(
            unknown,
            outcome=outcome,
            reason=reason,
            finding=after_replay(answer.finding or incident.finding),
            fix=answer.fix,
            is_in_weights=answer.is_in_weights,
        )

    def script_of(self, job: Job) -> ScriptSource:
        return _script_of_project(self.command or _recorded_command(job))

    @contextmanager
    def _hosting(self, job: Job, profile: str) -> Iterator[tuple[Stage, Launcher]]:
        """The script runs as it does for a check: in a process of its own, inside a sandbox."""
        source = self.script_of(job)
        with tempfile.TemporaryDirectory(prefix="ampcheck-", dir=SCRATCH_PARENT) as scratch:
            stage = Stage(
                source=source,
                settings=Settings(gpus=job.local_world_size, network=self.network),
                profile=find_profile(profile),
                folder=Path(scratch),
            )
            with closing(Launcher(lambda profile: stage.setup, {})) as launcher:
                yield stage, launcher

    def _ask(self, launcher: Launcher, job: RerunJob) -> Answer:
        (outcome,) = launcher.run(job.stage.profile, job, 1, self.timeout, lambda step: None)
        self.refusals.extend(outcome.refusals)
        if outcome.silent_for is not None:
            return Answer(obstacle=f"it took more than {self.timeout:g} s (see --timeout)")
        if not outcome.is_done:
            last_line = outcome.output.rpartition("\n")[2]
            return Answer(obstacle=f"its process {outcome.death} ({last_line})")
        answer: Answer = outcome.result
        return answer


def _outcome(answer: Answer, where: str, has_code_changed: bool) -> tuple[Outcome, str]:
    if answer.obstacle:
        return "unknown", f"It could not be replayed, because {answer.obstacle}."
    if answer.in_fp32_too:
        return "not precision", f"FP32 has the spike too, {where}. {answer.in_fp32_too}"
    if answer.finding and not (answer.doubt and has_code_changed):
        if answer.is_hidden:
            return "not fixed", (
                f"The current code hides the fault: from the saved values its result is finite, "
                f"but not right, {where}."
            )
        return "reproduced", f"It happens again {where}."
    if answer.finding:
        return "unknown", (
            f"The job's own loss has it again {where}. Replay cannot tell whether the current "
            f"code's has, because {answer.doubt}."
        )
    if answer.doubt or not has_code_changed:
        doubt = answer.doubt if has_code_changed else _UNCHANGED
        return "unknown", f"It does not happen again {where}, but {doubt}. So it may not be fixed."
    return (
        "fixed",
        f"It is fixed: the current code gives the right result from its values, {where}.",
    )


def _is_an_effect(replayed: Replayed) -> bool:
    """Whether an earlier fault would explain it: by ruining the weights, or by endless skips."""
    incident = replayed.incident
    return replayed.is_in_weights or (
        replayed.finding.code == "scale-collapse" and incident.step > 0
    )


def _stands_for(one: Replayed, other: Replayed) -> bool:
    """Whether `one` says all that the other rank's incident of the same step does, or more."""
    if one.rank == other.rank or one.incident.step != other.incident.step:
        return False
    if other.outcome == "unknown" and one.outcome != "unknown":
        return True  # That rank got the NaN from this one, or did not get all of the weights.
    is_alike = (one.outcome, one.finding.line) == (other.outcome, other.finding.line)
    return is_alike and one.rank < other.rank


def _nearest_profile(job: Job) -> str:
    """The job's own, or for a card that has none the newest that is no newer than it."""
    profiles = all_profiles()
    if any(each.name == job.profile for each in profiles):
        return job.profile
    older = [each for each in profiles[1:] if list(each.capability) <= job.capability]
    return (older[-1] if older else profiles[1]).name


def _recorded_command(job: Job) -> str:
    if not job.command:
        raise InputError(
            "The job was not started as a script of this project, so replay does not know how to "
            'build its model. Name a script that does, as in --script "train.py --lr 3e-4".'
        )
    return shlex.join(job.command)


def _script_of_project(command: str) -> ScriptSource:
    """A folder may come from anywhere, so it must not be able to start just any program."""
    root = Path.cwd().resolve()
    try:
        source = locate_script(command, root)
    except InputError as error:
        raise InputError(f"{error} Run replay from the folder in which the job ran.") from None
    if source.command:
        raise InputError(
            "Replay starts the script by itself, with no launcher. Give --script only the script "
            "and its arguments, and set any variables before `ampcheck replay`."
        )
    path = source.path.resolve()
    if not path.is_relative_to(root) or not is_users(str(path)):
        raise InputError(
            f"Replay starts only a script of the project in the current folder, and {path} is not "
            "one. Run it from that script's project, or name another script with --script."
        )
    return source


def blind_spots(recordings: list[Recording]) -> list[str]:
    """Says which parts of the jobs the recorder did not see."""
    found = []
    for each in recordings:
        recorder = f"{_on_rank(each)} recorder"
        if stop := next((row for row in each.rows if row.stopped), None):
            found.append(f"{recorder} stopped at step {stop.step}, because {stop.stopped}.")
        elif each.is_cut_short:
            found.append(f"{recorder} switched itself off, and could not write down why.")
        if blind := next((row for row in each.rows if row.blind), None):
            found.append(f"{recorder} was blind from step {blind.step} on, because {blind.blind}.")
        if cleared := [row.step for row in each.rows if row.cleared]:
            found.append(f"{recorder} found its folder cleared at step {cleared[-1]}.")
    return found


def doubts(recordings: list[Recording]) -> list[str]:
    """Says why a folder that holds no fault may still not be of a healthy run."""
    found = []
    for each in recordings:
        # Where the scale itself can overflow the loss, a skipped step with such a loss is routine.
        is_routine = any(row.cured for row in each.rows)
        faulty = (row for row in each.rows if row.non_finite and not (row.skipped and is_routine))
        if row := next(faulty, None):
            found.append(f"{_on_rank(each)} loss or a gradient was not finite at step {row.step}.")
        if each.is_open and not each.is_cut_short:
            steps = [row.step for row in each.rows] + [row.last_step for row in each.curves]
            found.append(
                f"{_on_rank(each)} recording has not been closed: the job is still running, or it "
                f"was killed. Nothing is known of the steps after step {max(steps, default=0)}."
            )
    if not any(each.rows for each in recordings):
        found.append("The recorder saw no training step.")
    return found


def _on_rank(recording: Recording) -> str:
    return f"On rank {recording.job.rank}, the" if recording.job.world_size > 1 else "The"
