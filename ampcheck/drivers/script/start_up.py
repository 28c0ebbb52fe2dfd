"""Runs a script's start-up once, and forks each run from where that ends.

Loading and tokenising are the same in every mode. The start-up lasts until the script first does
something that a job changes or watches: until it makes an optimizer or a scaler, enters autocast,
or calls a module or a DataLoader. There the process stops, and each job is attached to a fork.
"""

import os
import shutil
import sys
import threading
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ampcheck.drivers.processes.forking import Forker
from ampcheck.drivers.processes.launcher import CAN_FORK, Launcher, Parked
from ampcheck.drivers.processes.preload import LateImports, import_all
from ampcheck.drivers.processes.result import WorkerResult
from ampcheck.drivers.processes.snapshot import CannotFork, Snapshot
from ampcheck.drivers.processes.worker import (
    COMMANDS,
    OUTPUT,
    Worker,
    imports_of,
    report_into,
    send,
)
from ampcheck.drivers.sandbox import resources
from ampcheck.drivers.sandbox.redirection import real_files, stale_read
from ampcheck.drivers.script.confinement import refusal_behind, stopped_by
from ampcheck.drivers.script.stage import ScriptJob, Session, Stage, Started, run_to_its_end
from ampcheck.hardware.modes import BASELINE, FP32, Mode
from ampcheck.hardware.profile import Profile
from ampcheck.hooks import fast_paths, private
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.switches import set_tf32, tf32_switches
from ampcheck.hooks.widening import keep_everything_fp32
from ampcheck.run.plan import Plan
from ampcheck.run.record import Crash, Run
from ampcheck.run.watch.crash import crash_of
from ampcheck.run.watch.ops import OpRecorder
from ampcheck.run.watch.reach import Lines
from ampcheck.run.watch.state import RunState
from ampcheck.virtual.autocast import cache_keeps_gradients
from ampcheck.virtual.gpu import active_gpu
from ampcheck.virtual.state import behave_alike

_ENDS_OF_A_START_UP = (
    (Optimizer, "__init__"),
    (GradScaler, "__init__"),
    (torch.autocast, "__enter__"),
    (DataLoader, "__iter__"),
    (torch, "compile"),
    (torch.distributed, "init_process_group"),
    private.MODULE_CALL,
    private.RUN_BACKWARD,
    private.FUNC_GRAD,
)


class Report(NamedTuple):
    """How a start-up ended."""

    has_16_bits: bool
    """Whether it made a 16-bit tensor. An FP32 run then needs a start-up of its own."""
    profile_facts_read: frozenset[str]
    has_other_threads: bool
    """Whether native threads or connections were left, which a fork does not get."""
    crash: Crash | None = None


class _Shared(NamedTuple):
    process: Parked
    profile: Profile
    widens: bool
    report: Report


class SharedStartUps:
    """Keeps the processes that have run a script's start-up, for the virtual GPUs on Linux."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._shared: list[_Shared] = []
        self._is_possible = CAN_FORK and sys.platform == "linux" and fast_paths.are_on()
        self.has_16_bits = False

    def find(self, stage: Stage, mode: Mode, timeout: float) -> Parked | WorkerResult | None:
        """The process to fork a run in this mode from, or None if the run must start afresh.

        If the script crashed, hung or died before any mode could matter, that result comes back.
        """
        profile = stage.profile
        is_plain = not (mode.layer_format or mode.float8_rounding)
        if not (self._is_possible and is_plain) or profile.real or stage.has_ranks:
            return None
        widens = self.has_16_bits and not mode.is_16_bit and mode != BASELINE
        for each in self._shared:
            is_alike = behave_alike(each.profile, profile, each.report.profile_facts_read)
            if is_alike and each.widens == widens and each.process.server.serves(profile):
                return each.process
        outcome, process = self._launcher.park(profile, _StartUp(stage, widens), timeout)
        report = outcome.result
        if not isinstance(report, Report) or (report.crash and not (report.has_16_bits or widens)):
            return outcome
        if process is None:
            self.close()
            return None
        if report.has_16_bits and not self.has_16_bits:
            # FP32's start-up will find the caches filled, and may then draw other random numbers.
            self.has_16_bits = True
            process.close()
            return self.find(stage, mode, timeout)
        self._shared.append(_Shared(process, profile, widens, report))
        return process

    @property
    def may_spoil_runs(self) -> bool:
        return any(each.report.has_other_threads for each in self._shared)

    def close(self) -> None:
        """From now on, every run starts afresh."""
        self._is_possible = False
        while self._shared:
            self._shared.pop().process.close()


@dataclass(frozen=True)
class _StartUp:
    """The job that runs the start-up, and then stays to fork the runs."""

    stage: Stage
    widens: bool

    def __call__(self, worker: Worker) -> NoReturn:
        with self.stage.entered(worker) as device:
            process = _StartingProcess(self, worker, device)
            run_to_its_end(self.stage.source, process.end)


class _StartingProcess:
    def __init__(self, job: _StartUp, worker: Worker, device: torch.device) -> None:
        assert worker.sandbox is not None
        self._worker, self._device, self._sandbox = worker, device, worker.sandbox
        self._place = os.getpid(), threading.get_ident()
        self._session: Session | None = None
        self._has_ended = False
        self._tf32 = tf32_switches()
        cache_keeps_gradients()  # Its first call enters autocast.
        # The recorder draws 16-bit random numbers as every run does, and notes the first cast.
        state = RunState(Run(plan=Plan(mode=FP32, steps=0)), device)
        self._started = Started(sites=state.run.sites, traced=Lines())
        lasting, self._until_the_end = Patches(), Patches()
        self._started.modules.install(lasting)
        for owner, name in _ENDS_OF_A_START_UP:
            if hasattr(owner, name):
                lasting.wrap(owner, name, partial(self._reach_the_end, owner, name))
        self._until_the_end.enter_context(self._importing())
        job.stage.confinement(worker, self.end).follow_lines(self._until_the_end)
        if job.widens:
            keep_everything_fp32(self._until_the_end)
        self._until_the_end.enter_context(OpRecorder(state))
        self._until_the_end.in_new_threads(partial(OpRecorder, state))
        self._modes = _count_modes()

    def _importing(self) -> Any:
        import_queries = self._worker.import_queries
        return import_queries.set_apart() if import_queries else nullcontext()

    def _reach_the_end(self, owner: Any, name: str, original: Any, /, *args: Any, **kw: Any) -> Any:
        if self._has_ended or os.getpid() != self._place[0]:
            return original(*args, **kw)
        self._has_ended = True
        # A job's dispatch modes must lie directly on ours, and in the main thread.
        if threading.get_ident() != self._place[1] or _count_modes() != self._modes:
            self._worker.finish(self._report())
        self._until_the_end.close()
        self._attach(self._fork_workers())
        return getattr(owner, name)(*args, **kw)  # Again, now through the job's own patches.

    def _report(self, crash: Crash | None = None) -> Report:
        gpu, import_queries = active_gpu(), self._worker.import_queries
        if import_queries:
            send(
                self._worker.events,
                0,
                "import_queries",
                ",".join(import_queries.profile_facts_read),
            )
        facts = frozenset(gpu.consulted if gpu else ())
        has_others = len(os.listdir("/proc/self/task")) > 1 or bool(resources.connections())
        return Report(bool(self._started.sites), facts, has_others, crash)

    def _fork_workers(self) -> Worker:
        """Returns in each worker, and never in this process."""
        own = self._worker
        try:
            if stale_read():
                raise CannotFork("A run of its own has to report this.")
            snapshot = Snapshot(own.folder.parent)
        except CannotFork as reason:
            print(f"ampcheck does not share this start-up. {reason}", file=sys.stderr)
            own.finish(self._report())
        self._sandbox.keep_refusals()
        commands = os.open(own.folder / COMMANDS, os.O_RDONLY | os.O_NONBLOCK)
        os.set_blocking(commands, True)
        own.answer(self._report())
        folder = Forker(commands, own.events).serve(self._learn_imports)
        snapshot.restore()
        self._sandbox.inherit_refusals()
        with real_files():
            shutil.copyfile(own.folder / OUTPUT, folder / OUTPUT)
        report_into(folder)
        return replace(own, folder=folder, imports=LateImports())

    def _learn_imports(self, folder: Path) -> None:
        """What one run imports as it goes, the later ones find imported."""
        if names := imports_of(folder):
            with self._importing():
                import_all(names)
            self._report()

    def _attach(self, worker: Worker) -> None:
        job: ScriptJob = worker.job()
        gpu = active_gpu()
        assert gpu is not None
        gpu.profile = replace(job.stage.profile, device_index=0)
        chosen, allows_math = tf32_switches(), torch.backends.cuda.math_sdp_enabled()
        self._session = job.attach(worker, self._device, self._started)
        # A mode's switches are set before a script's first line, so the script's own prevail.
        if chosen != self._tf32:
            set_tf32(*chosen)
        torch.backends.cuda.enable_math_sdp(allows_math)

    def end(self, error: Exception | None) -> NoReturn:
        if self._session is not None:
            self._session.end(error)
        self._worker.has_built_its_model()
        if error is not None and (refusal := refusal_behind(error, self._sandbox)):
            error = stopped_by(refusal, error)
        self._worker.finish(self._report(crash_of(error, self._device) if error else None))


def _count_modes() -> tuple[int, int]:
    return private.count_dispatch_modes(), private.count_function_modes()
