"""Lets the ranks of a run find each other, and joins their results into one `Run`."""

import re
from dataclasses import replace

import torch

from ampcheck.drivers.processes.result import WorkerResult
from ampcheck.drivers.processes.worker import Worker
from ampcheck.errors import InputError
from ampcheck.hardware.profile import Profile
from ampcheck.run.plan import Plan
from ampcheck.run.record import Crash, Run
from ampcheck.run.weights import path_of_rank
from ampcheck.run.whole import whole_run

_LOST_PEER = r"Connection (closed|reset) by peer|Broken pipe|remote process exited|ncclRemoteError"
_LEAST_PATIENCE = 10.0
_PAUSES = 20


def require_ranks(profile: Profile, world_size: int) -> None:
    if not torch.distributed.is_available():
        raise InputError("`world_size` needs torch.distributed, and this build of torch lacks it.")
    if profile.real and not profile.is_cpu and torch.cuda.device_count() < world_size:
        raise InputError(
            f"world_size is {world_size}, and NCCL needs a GPU for each rank, but there are "
            f"{torch.cuda.device_count()}. Lower it, or choose a simulated profile."
        )


def meeting_place(worker: Worker) -> str:
    """Returns the ranks' `init_method`. It is a file, so that no port has to be free."""
    return (worker.folder.parent / "store").as_uri()


def note_last_step(worker: Worker, step: int) -> None:
    (worker.folder.parent / f"ended{step}").touch()


def was_left_behind(worker: Worker, step: int, error: BaseException) -> bool:
    """Whether the error only means that another rank has finished its run.

    Ranks that disagree on a skipped update may disagree on when the run is over.
    """
    has_ended = (worker.folder.parent / f"ended{step}").exists()
    return has_ended and re.search(_LOST_PEER, str(error)) is not None


def is_lost_peer(crash: Crash | None) -> bool:
    return crash is not None and re.search(_LOST_PEER, crash.message) is not None


def settles(run: Run) -> bool:
    """Whether this rank's failure decides the run.

    A lost connection does not, since it only follows from what happened to another rank. Neither
    do weights that are not finite, which another rank's gradients may have caused.
    """
    if run.crash is not None:
        return not is_lost_peer(run.crash)
    return run.not_finite is not None and run.not_finite.what not in run.weights


class AdaptiveTimeout:
    """A timeout that gets shorter after the first hang.

    The search for the simplest failing overflow meets the same hang many times.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._longest_pause = 0.0

    def learn(self, outcomes: list[WorkerResult]) -> None:
        if any(outcome.silent_for for outcome in outcomes) and self._longest_pause:
            self.timeout = min(self.timeout, max(_LEAST_PATIENCE, _PAUSES * self._longest_pause))
        elif all(outcome.is_done for outcome in outcomes):
            self._longest_pause = max(self._longest_pause, *(o.longest_pause for o in outcomes))


def joined(plan: Plan, outcomes: list[WorkerResult]) -> Run:
    """Returns rank 0's run with the others in it, or the run of the rank that failed first."""
    runs = {rank: each.result for rank, each in enumerate(outcomes) if each.is_done}
    for rank, run in sorted(runs.items(), key=lambda each: not settles(each[1])):
        if run.is_broken and not is_lost_peer(run.crash):
            return _of_rank(rank, run)
    for rank, outcome in enumerate(outcomes):
        if outcome.status is not None:
            message = f"Rank {rank} {outcome.death}.{outcome.last_words}"
            return Run(plan=plan, crash=_failure("Rank died", message, outcome))
    if silent := {rank: each for rank, each in enumerate(outcomes) if each.silent_for}:
        return Run(plan=plan, crash=_hang(silent))
    for rank, run in runs.items():
        if run.crash is not None:
            message = f"Rank {rank} waits in a collective that another rank never joins."
            return replace(
                run, crash=replace(run.crash, kind="Hang", message=message, is_hang=True)
            )
    first, *others = runs.values()
    for rank, run in enumerate(others, 1):
        if first.snapshot and run.snapshot:
            run.snapshot = run.snapshot.rename(path_of_rank(first.snapshot, rank))
    return replace(whole_run([first, *others]), other_ranks=others)


def _of_rank(rank: int, run: Run) -> Run:
    if run.crash is None or run.crash.is_bad_input:
        return run
    return replace(run, crash=replace(run.crash, kind=f"{run.crash.kind} on rank {rank}"))


def _hang(silent: dict[int, WorkerResult]) -> Crash:
    # The rank that is furthest behind is the one that the others wait for.
    late = min(silent.values(), key=lambda each: -1 if each.step is None else each.step)
    places = "; ".join(f"rank {rank} is at {each.site}" for rank, each in silent.items())
    message = f"No rank made progress for {late.silent_for:.3g} s (see `timeout`): {places}."
    return _failure("Hang", message, late)


def _failure(kind: str, message: str, outcome: WorkerResult) -> Crash:
    return Crash(step=outcome.step, kind=kind, message=message, site=outcome.site, is_hang=True)
