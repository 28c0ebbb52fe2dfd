"""A process that imports once, and then forks a worker for each run.

Commands arrive on stdin, whose end means that the parent is gone. Nothing here may start a thread
pool or CUDA, since neither survives a fork.
"""

import ctypes
import gc
import json
import os
import pickle
import select
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch

from ampcheck.drivers.processes.import_time_queries import Bystanders
from ampcheck.drivers.processes.preload import import_all, preload
from ampcheck.drivers.processes.worker import IMPORTS, send, work
from ampcheck.drivers.sandbox.protection import caches
from ampcheck.drivers.sandbox.redirection import redirect_writes
from ampcheck.hardware.profile import Profile
from ampcheck.hooks import private
from ampcheck.virtual.gpu import active_gpu, virtual_gpu

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a server needs in order to import ahead, on the right device."""

    file: Path
    """The user's file, whose libraries are imported ahead."""
    search_path: tuple[str, ...]
    profile: Profile
    gpus: int
    folder: Path
    redirects_writes: bool
    only_job: Path | None = None
    """Where there is no fork, the server is itself the worker."""


def main() -> None:
    commands, events = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    setup: Setup = pickle.loads(Path(sys.argv[1]).read_bytes())
    sys.path[:] = setup.search_path
    if setup.only_job is not None:
        threading.Thread(target=_end_with_parent, args=(commands,), daemon=True).start()
        send(events, int(setup.only_job.name), "pid", os.getpid())
        work(setup.only_job, events)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    import_all([private.COMPILER_MODULE, "ampcheck.drivers.runner"])
    # Libraries remember what they learn of the GPU as they are imported.
    with nullcontext() if setup.profile.real else virtual_gpu(setup.profile, setup.gpus):
        is_on_gpu = setup.profile.real and not setup.profile.is_cpu
        server = _Server(commands, events, threads, is_on_gpu)
        if setup.redirects_writes:
            redirect_writes(setup.folder / "imports", [setup.folder, *caches()])
        if server.may_import(partial(preload, setup.file)):
            with server.bystanders.set_apart():
                server.learns_imports = preload(setup.file)
        server.serve()


def leaves_cuda_usable(imports: Callable[[], object]) -> bool:
    """An import may start CUDA, which no forked worker could then use. So a child tries it."""

    def rehearse() -> bool:
        imports()
        return _succeeds_in_a_child(_use_cuda)

    return _succeeds_in_a_child(rehearse)


def _succeeds_in_a_child(action: Callable[[], bool]) -> bool:
    if (pid := os.fork()) == 0:
        try:
            os._exit(0 if action() else 1)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def _use_cuda() -> bool:
    return bool(torch.ones(1, device="cuda").item())


def _end_with_parent(commands: int) -> None:
    os.read(commands, 1)
    if hasattr(os, "killpg"):
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


class _Server:
    def __init__(self, commands: int, events: int, threads: int, is_on_gpu: bool) -> None:
        self.commands, self.events, self.threads = commands, events, threads
        self.is_on_gpu = is_on_gpu
        self.parent = os.getppid()
        self.ranks: dict[int, int] = {}
        """Of the running workers, by process id."""
        self.groups: list[int] = []
        self.bystanders = Bystanders()
        self.learns_imports = False
        """Whether to import, after the first run, what that run imported."""
        if sys.platform == "linux":
            # What a script detaches from its process group then comes here, not to init.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def may_import(self, imports: Callable[[], object]) -> bool:
        return not self.is_on_gpu or leaves_cuda_usable(imports)

    def serve(self) -> NoReturn:
        """A command is a list of folders to start workers in. An empty one only stops them."""
        folders: list[Path] = []
        try:
            self._imports_are_done()
            with open(self.commands, "rb", buffering=0) as lines:
                while self._await_command() and (line := lines.readline()):
                    self._stop()
                    if self.learns_imports and folders:
                        self._learn_from(folders[0])
                    for folder in (folders := list(map(Path, json.loads(line)))):
                        self._start(folder)
                    if not folders:
                        send(self.events, 0, "stopped", 0)
        finally:
            self._stop()
            os._exit(0)

    def _learn_from(self, folder: Path) -> None:
        with suppress(OSError):
            imports = partial(import_all, (folder / IMPORTS).read_text(encoding="utf-8").split())
            if self.may_import(imports):
                with self.bystanders.set_apart():
                    imports()
            self.learns_imports = False
            self._imports_are_done()

    def _imports_are_done(self) -> None:
        gpu = active_gpu()
        send(self.events, 0, "bystanders", ",".join(self.bystanders.profile_facts_read))
        send(self.events, 0, "consulted", ",".join(gpu.consulted if gpu else ()))
        gc.freeze()  # A worker's collections would otherwise copy every page.

    def _await_command(self) -> bool:
        while not select.select([self.commands], [], [], _POLL_SECONDS if self.ranks else 1)[0]:
            if os.getppid() != self.parent:
                return False
            for pid in list(self.ranks):
                if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    status = os.waitstatus_to_exitcode(ended[1])
                    send(self.events, self.ranks.pop(pid), "exit", status)
        return True

    def _start(self, folder: Path) -> None:
        sys.stdout.flush()
        if (pid := os.fork()) == 0:
            os.setpgid(0, 0)
            os.close(self.commands)
            torch.set_num_threads(self.threads)
            work(folder, self.events, self.learns_imports, self.bystanders)
        with suppress(OSError):  # Both set it, since either may run first.
            os.setpgid(pid, pid)
        self.ranks[pid] = int(folder.name)
        self.groups.append(pid)
        send(self.events, int(folder.name), "pid", pid)

    def _stop(self) -> None:
        while self.groups:
            with suppress(OSError):
                os.killpg(self.groups.pop(), signal.SIGKILL)
        while self.ranks:
            os.waitpid(self.ranks.popitem()[0], 0)
        while orphans := _children():
            for pid in orphans:
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _children() -> list[int]:
    """On Linux. Elsewhere orphans are not handed to this process."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat") if _has_children() else ():
        with suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def _has_children() -> bool:
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True
