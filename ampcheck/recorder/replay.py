"""Runs a saved incident against the current code, and decides whether it has been fixed."""

import shlex
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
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
from ampcheck.recorder.folder import Incident, Job, Recording
from ampcheck.recorder.rerun import Answer, RerunJob
from ampcheck.run.refusals import Refusal
from ampcheck.verdict import Finding

_LARGEST_BUILT_BYTES = 4 * 2**30
"""A script that cannot build its model on the meta device builds it for real, up to this size."""


@dataclass(frozen=True, kw_only=True)
class Replayed:
    """What came of one incident."""

    incident: Incident
    rank: int
    outcome: Literal["reproduced", "fixed", "unknown"]
    reason: str
    """One or more full sentences."""
    finding: Finding
    """As the current code gives it if it reproduced, and else as it was recorded."""


@dataclass(frozen=True, kw_only=True)
class Replayer:
    """Replays incidents in the project that lies in the current folder."""

    profile: str | None = None
    """The default is the device on which the job ran."""
    command: str | None = None
    """The default is the job's own script and arguments."""
    timeout: float = 600.0
    network: bool = False
    refusals: list[Refusal] = field(default_factory=list)
    """What the sandbox has kept the script from doing so far."""

    def replay_all(self, recordings: list[Recording]) -> list[Replayed]:
        """A scale that collapsed after another fault is its consequence, and is left out."""
        found = [(r.job, *each) for r in recordings for each in r.incidents.items()]
        if any(each.finding.code != "scale-collapse" for _, _, each in found):
            found = [e for e in found if e[2].finding.code != "scale-collapse" or e[2].scope]
        return [self.replay(*each) for each in found]

    def replay(self, job: Job, path: Path, incident: Incident) -> Replayed:
        for name in incident.files:
            folder.read_tensors(path, incident, name)

        def replayed(outcome: str, reason: str, finding: Finding | None = None) -> Replayed:
            return Replayed(
                incident=incident,
                rank=job.rank,
                outcome=outcome,  # type: ignore[arg-type]
                reason=reason,
                finding=finding or incident.finding,
            )

        if (scope := incident.scope) is None:
            return replayed("unknown", f"It cannot be replayed, because {incident.obstacle}.")
        profile = self.profile or _nearest_profile(job)
        name = find_profile(profile).name
        where = "on the CPU (measured)" if name == "cpu" else f"on a virtual {name} (simulated)"
        if scope.is_partial:
            where += f", in module `{scope.module}` alone"
        with self._hosting(job, profile) as (stage, launcher):
            answer = self._ask(launcher, RerunJob(stage, path, on_meta=scope.is_partial))
            if answer.obstacle and scope.is_partial and scope.model_bytes <= _LARGEST_BUILT_BYTES:
                answer = self._ask(launcher, RerunJob(stage, path, on_meta=False))
        if answer.obstacle:
            return replayed("unknown", f"It could not be replayed, because {answer.obstacle}.")
        if answer.finding:
            return replayed("reproduced", f"It happens again {where}.", answer.finding)
        if doubt := _why_not_fixed(incident, answer, path / f"not-reproduced-on-{name}.json"):
            reason = f"It does not happen again {where}, but {doubt}. So it may not be fixed."
            return replayed("unknown", reason)
        return replayed("fixed", f"It is fixed: the current code gives a finite result {where}.")

    @contextmanager
    def _hosting(self, job: Job, profile: str) -> Iterator[tuple[Stage, Launcher]]:
        """The script runs as it does for a check: in a process of its own, inside a sandbox."""
        source = _script_of_project(self.command or _recorded_command(job))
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


def _why_not_fixed(incident: Incident, answer: Answer, note: Path) -> str | None:
    """A replay that could never show the fault says nothing of a fix, now or after later edits."""
    assert incident.scope is not None
    if incident.scope.kind == "scale":
        return None  # The scale is the whole fault, and it may come from a checkpoint.
    if not project.has_changed(incident.sources, Path.cwd()):
        with suppress(OSError):  # The folder may be read-only.
            folder.write_json(note, {})
        return "the project's code has not changed since it was recorded"
    if note.exists():
        return "it did not either before the code was changed"
    if answer.trace is not None and answer.trace == incident.scope.trace:
        return "the faulty module runs the same ops in the same dtypes as it did then"
    return None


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


def doubts(recordings: list[Recording]) -> list[str]:
    """Why a folder that holds no incident may still not be of a healthy run."""
    found = []
    for each in recordings:
        rank = f"On rank {each.job.rank}, the" if each.job.world_size > 1 else "The"
        # Where the scale itself can overflow the loss, a skipped step with such a loss is routine.
        is_routine = any(row.cured for row in each.rows)
        faulty = (row for row in each.rows if row.non_finite and not (row.skipped and is_routine))
        if stop := next((row for row in each.rows if row.stopped), None):
            found.append(f"{rank} recorder stopped at step {stop.step}, because {stop.stopped}.")
        elif non_finite := next(faulty, None):
            found.append(f"{rank} loss or a gradient was not finite at step {non_finite.step}.")
    if not any(each.rows for each in recordings):
        found.append("The recorder saw no training step.")
    return found
