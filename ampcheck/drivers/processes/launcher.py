"""Starts servers, has them run jobs, and waits for the workers' results, deaths or silence."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread
from typing import IO, Any

from ampcheck.drivers.processes.environment import device_environment
from ampcheck.drivers.processes.result import WorkerResult
from ampcheck.drivers.processes.server import Setup
from ampcheck.drivers.processes.worker import COMMANDS, JOB, OUTPUT, STACK_SIGNAL, Job
from ampcheck.drivers.sandbox.outside import Sandbox
from ampcheck.drivers.sandbox.overlay import copy_changes
from ampcheck.hardware.profile import Profile
from ampcheck.virtual.state import behave_alike

CAN_FORK = hasattr(os, "fork")
START_SECONDS = 120.0
"""The least time that the imports get, however short the timeout."""
_POLL_SECONDS = 0.1
_ENTRY = (
    f"import gc, sys; gc.disable(); sys.path.append({str(Path(__file__).parents[3])!r}); "
    "from ampcheck.drivers.processes.server import main; main()"
)
"""Garbage collection is off in a server, where it would take a quarter of the imports' time."""
_numbers = count()
Events = SimpleQueue[list[str]]


def start_server(
    setup: Setup, environment: Mapping[str, str], **streams: Any
) -> tuple["subprocess.Popen[bytes]", Sandbox | None]:
    """Starts the process from which all of a case's workers come, in a sandbox if it needs one."""
    variables = {**os.environ, **device_environment(setup.profile, setup.gpus), **environment}
    sandbox = None
    if setup.openings is not None:
        uses_gpu = setup.profile.real and not setup.profile.is_cpu
        sandbox = Sandbox(setup.folder, setup.openings, variables, uses_gpu)
        variables = sandbox.environment
        if setup.files is not None:
            copy_changes(setup.files, Path(sandbox.policy.folder))
    file = setup.folder / f"server{next(_numbers)}"
    file.write_bytes(pickle.dumps((setup, sandbox and sandbox.policy)))
    command = [sys.executable, "-P", "-u", "-c", _ENTRY, str(file)]

    def spawn() -> "subprocess.Popen[bytes]":
        return subprocess.Popen(command, env=variables, start_new_session=True, **streams)

    return sandbox.start(spawn) if sandbox else spawn(), sandbox


class _Server:
    def __init__(self, setup: Setup, environment: Mapping[str, str], events: Events) -> None:
        self.profile, self.events = setup.profile, events
        self._facts: dict[str, set[str]] = {"consulted": set(), "import_queries": set()}
        self.counts_import_queries = True
        """Whether the latest job may have used them. The next one is expected to do the same."""
        self.is_ready = False
        self.log = setup.folder / f"server{next(_numbers)}.log"
        with self.log.open("wb") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            self.process, self.sandbox = start_server(setup, environment, stderr=log, **pipes)
        Thread(target=_forward, args=(self.process.stdout, events), daemon=True).start()
        self.close = weakref.finalize(self, _close, self.process, self.sandbox)

    @property
    def profile_facts_read(self) -> set[str]:
        import_queries = self._facts["import_queries"] if self.counts_import_queries else set()
        return self._facts["consulted"] | import_queries

    def serves(self, profile: Profile) -> bool:
        if self.process.poll() is not None:
            return False
        if profile.real or self.profile.real or profile == self.profile:
            return profile == self.profile
        is_known = self.is_ready or self._wait_for("consulted")
        return is_known and behave_alike(self.profile, profile, self.profile_facts_read)

    def start(self, folders: Sequence[Path] | None, origin: "Parked | None" = None) -> None:
        """`forking.py` describes the commands. With `origin`, that process gets them instead."""
        pipe = origin.commands if origin else self.process.stdin
        assert pipe is not None
        if folders and self.sandbox:
            self.sandbox.begin_run()
        with suppress(OSError):  # Its death is noticed by whoever waits for it.
            pipe.write(json.dumps(folders and [str(f) for f in folders]).encode() + b"\n")

    def stop_workers(self, origin: "Parked | None" = None, keeps_them: bool = False) -> None:
        self.start(None if keeps_them else [], origin)
        if not (self.is_ready and self._wait_for("stopped")):
            self.close()

    def _wait_for(self, event: str) -> bool:
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(Empty):
                if self.next_event()[1] == event:
                    return True
        return False

    def next_event(self) -> list[str]:
        """Returns an event's rank, name and value. Raises `Empty` if none comes soon."""
        _, event, value = found = self.events.get(timeout=_POLL_SECONDS)
        if event in self._facts:
            self._facts[event] |= set(filter(None, value.split(",")))
        self.is_ready |= event == "consulted"
        return found


@dataclass(frozen=True)
class Parked:
    """A worker that has stopped part of the way, and forks the workers that go on from there."""

    server: _Server
    commands: IO[bytes]
    folder: Path

    def close(self) -> None:
        self.commands.close()
        shutil.rmtree(self.folder, ignore_errors=True)


def _forward(pipe: IO[bytes], events: Events) -> None:
    with pipe:
        for line in pipe:
            events.put(line.decode().rstrip("\n").split(" "))


def _close(process: "subprocess.Popen[bytes]", sandbox: Sandbox | None) -> None:
    assert process.stdin is not None
    process.stdin.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(1)
    kill_group(process.pid)
    process.wait()
    if sandbox is not None:
        sandbox.wait_for_clean_up()


def kill_group(pid: int) -> None:
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/T", "/F", "/PID", str(pid)], capture_output=True)
        return
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)


class Launcher:
    """Runs jobs in worker processes, one for each rank, and waits for them.

    Workers are forked from a server that has done the imports. Each kind of device gets its own.
    """

    def __init__(self, setup: Callable[[Profile], Setup], environment: Mapping[str, str]) -> None:
        self._setup, self._environment = setup, environment
        self._servers: list[_Server] = []
        self.profile_facts_read: set[str] = set()
        """The facts of a profile that the latest job's libraries read as they were imported."""

    def prepare(self, profile: Profile) -> None:
        """Starts the first server for the CPU or a GPU, so that it imports in the background."""
        if CAN_FORK and all(each.profile.is_cpu != profile.is_cpu for each in self._servers):
            self._servers.append(_Server(self._setup(profile), self._environment, Events()))

    def run(
        self,
        profile: Profile,
        job: Job,
        ranks: int,
        timeout: float,
        on_step: Callable[[int], None],
        settles: Callable[[Any], bool] = lambda result: False,
        origin: Parked | None = None,
        files: Path | None = None,
    ) -> list[WorkerResult]:
        """Runs the job, and returns one result for each rank.

        It stops waiting once a result `settles` the run. With `origin`, the worker is forked from
        that process and not from a server. The folder that the ranks share starts as a copy of
        `files`.
        """
        outcomes = self._lay_out(profile, job, ranks, files)
        servers = self._start(profile, outcomes, origin)
        try:
            _Wait(servers, outcomes, on_step, settles).until_settled(timeout)
        finally:
            _stop(servers, outcomes, origin)
        self._read_traces(servers, outcomes)
        shutil.rmtree(outcomes[0].folder.parent, ignore_errors=True)
        if not behave_alike(servers[0].profile, profile, self.profile_facts_read):
            # It used libraries that were imported on another GPU. Now it gets a server of its own.
            return self.run(profile, job, ranks, timeout, on_step, settles, files=files)
        return outcomes

    def park(
        self, profile: Profile, job: Job, timeout: float
    ) -> tuple[WorkerResult, Parked | None]:
        """Runs a job that may stay alive after it has answered, to fork other workers.

        The second value is None if the job did not open its pipe for commands.
        """
        (outcome,) = outcomes = self._lay_out(profile, job, ranks=1)
        os.mkfifo(pipe := outcome.folder / COMMANDS)
        (server,) = servers = self._start(profile, outcomes)
        parked = None
        try:
            _Wait(servers, outcomes, lambda step: None, lambda result: True).until_settled(timeout)
            with suppress(OSError):  # Nobody reads the pipe.
                commands = os.fdopen(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0)
                parked = Parked(server, commands, outcome.folder.parent)
        finally:
            server.stop_workers(keeps_them=parked is not None)
        if parked is None:
            self._read_traces(servers, outcomes)
            shutil.rmtree(outcome.folder.parent, ignore_errors=True)
        return outcome, parked

    def _lay_out(
        self, profile: Profile, job: Job, ranks: int, files: Path | None = None
    ) -> list[WorkerResult]:
        shared = self._setup(profile).folder / str(next(_numbers))
        if files is not None:
            shutil.copytree(files, shared, symlinks=True)
        outcomes = [WorkerResult(folder=shared / str(rank)) for rank in range(ranks)]
        for outcome in outcomes:
            outcome.folder.mkdir(parents=True)
            (outcome.folder / JOB).write_bytes(pickle.dumps(job))
        return outcomes

    def _read_traces(self, servers: list[_Server], outcomes: list[WorkerResult]) -> None:
        servers[0].counts_import_queries = any(
            outcome.may_use_querying_libraries for outcome in outcomes
        )
        self.profile_facts_read = servers[0].profile_facts_read
        sandboxes = dict.fromkeys(server.sandbox for server in servers if server.sandbox)
        refusals = [refusal for sandbox in sandboxes for refusal in sandbox.take_refusals()]
        for outcome, server in zip(outcomes, servers, strict=True):
            outcome.refusals = refusals
            outcome.read_traces(outcome.folder / OUTPUT if outcome.pid else server.log)

    def _start(
        self, profile: Profile, outcomes: list[WorkerResult], origin: Parked | None = None
    ) -> list[_Server]:
        """Starts the workers, and returns the server of each rank."""
        setup, folders = self._setup(profile), [outcome.folder for outcome in outcomes]
        if not CAN_FORK:
            events = Events()
            return [_Server(replace(setup, only_job=f), self._environment, events) for f in folders]
        usable = (each for each in self._servers if each.serves(profile))
        server = origin.server if origin else next(usable, None)
        if server is None:
            self._servers.append(server := _Server(setup, self._environment, Events()))
        server.start(folders, origin)
        return [server] * len(folders)

    def close(self) -> None:
        while self._servers:
            self._servers.pop().close()


def _stop(servers: list[_Server], outcomes: list[WorkerResult], origin: Parked | None) -> None:
    if CAN_FORK:
        servers[0].stop_workers(origin)
    for outcome, server in zip(outcomes, servers, strict=True):
        if not CAN_FORK:
            server.close()
        elif outcome.pid and server.process.poll() is not None:
            kill_group(outcome.pid)  # A server that died could not.


class _Wait:
    def __init__(
        self,
        servers: list[_Server],
        outcomes: list[WorkerResult],
        on_step: Callable[[int], None],
        settles: Callable[[Any], bool],
    ) -> None:
        self.servers, self.outcomes = servers, outcomes
        self.on_step, self.settles = on_step, settles

    def until_settled(self, timeout: float) -> None:
        latest = time.monotonic()
        while not self._is_settled():
            has_started = all(outcome.pid for outcome in self.outcomes)
            try:
                rank, event, value = self.servers[0].next_event()
            except Empty:
                self._note_dead_servers()
                limit = timeout if has_started else max(timeout, START_SECONDS)
                if time.monotonic() - latest > limit:
                    return self._give_up(limit)
            else:
                outcome = self.outcomes[int(rank)]
                if has_started:
                    outcome.longest_pause = max(outcome.longest_pause, time.monotonic() - latest)
                latest = time.monotonic()
                self._note(outcome, event, value)

    def _is_settled(self) -> bool:
        ended = [each for each in self.outcomes if each.is_done or each.status is not None]
        is_decided = any(not each.is_done or self.settles(each.result) for each in ended)
        return is_decided or len(ended) == len(self.outcomes)

    def _note(self, outcome: WorkerResult, event: str, value: str) -> None:
        if event == "pid":
            outcome.pid = int(value)
        elif event == "step":
            outcome.step = int(value)
            self.on_step(outcome.step)
        elif event == "unused":
            outcome.may_use_querying_libraries = False
        elif event == "done":
            outcome.read_result()
        elif event == "exit" and not outcome.is_done:
            outcome.status = int(value)

    def _note_dead_servers(self) -> None:
        for outcome, server in zip(self.outcomes, self.servers, strict=True):
            if not outcome.is_done and server.process.poll() is not None:
                outcome.status = server.process.returncode

    def _give_up(self, limit: float) -> None:
        for outcome in self.outcomes:
            if not outcome.is_done:
                outcome.silent_for = limit
                if outcome.pid and STACK_SIGNAL is not None:
                    with suppress(OSError):
                        os.kill(outcome.pid, STACK_SIGNAL)
        time.sleep(3 * _POLL_SECONDS)  # For them to write where they are.
