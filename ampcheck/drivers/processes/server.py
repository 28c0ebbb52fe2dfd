"""A process that imports once, and then forks a worker for each run.

Commands arrive on stdin, whose end means that the parent is gone. Nothing here may start a thread
pool or CUDA, since neither survives a fork.
"""

import gc
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch

from ampcheck.drivers.processes.forking import Forker, adopt_orphans
from ampcheck.drivers.processes.import_time_queries import ImportTimeQueries
from ampcheck.drivers.processes.preload import import_all, preload
from ampcheck.drivers.processes.worker import Worker, imports_of, send, work
from ampcheck.drivers.sandbox import inside
from ampcheck.drivers.sandbox.inside import ClosedSandbox
from ampcheck.drivers.sandbox.outside import Openings
from ampcheck.drivers.sandbox.seccomp import kill_own
from ampcheck.hardware.profile import Profile
from ampcheck.hooks import private
from ampcheck.hooks.patching import Patches
from ampcheck.integrations.stand_ins.packages import provide
from ampcheck.virtual.gpu import active_gpu, virtual_gpu


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a server needs in order to import ahead, on the right device."""

    file: Path
    """The user's file, whose libraries are imported ahead."""
    search_path: tuple[str, ...]
    profile: Profile
    gpus: int
    folder: Path
    openings: Openings | None = None
    """What the script's sandbox leaves open, or None if there is to be no sandbox."""
    files: Path | None = None
    """A folder from `prepare_changes`, whose files every run sees in place of the user's."""
    stand_ins: tuple[str, ...] = ()
    """The compiled libraries whose stand-ins the script needs."""
    only_job: Path | None = None
    """The folder of the one job that the server runs itself, as on systems without `fork`."""
    has_terminal: bool = False
    """Whether that job gets the parent's input and output, which then carry no commands."""


def main() -> None:
    setup: Setup
    setup, policy = pickle.loads(Path(sys.argv[1]).read_bytes())
    commands, events = os.dup(0), os.dup(1)
    if not setup.has_terminal:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
    import_all([private.COMPILER_MODULE, "ampcheck.drivers.runner"])
    # This is the one place where a script's sandbox closes. Its imports are its first lines.
    sandbox = None if policy is None else inside.close(policy)
    sys.path[:] = setup.search_path
    provide(Patches(), setup.stand_ins)
    if setup.only_job is not None and setup.has_terminal:
        _work_in_the_foreground(setup.only_job, sandbox)
        return
    if setup.only_job is not None:
        if sandbox is not None:
            sandbox.pass_files_on(setup.only_job.parent)
        threading.Thread(target=_end_with_parent, args=(commands,), daemon=True).start()
        send(events, int(setup.only_job.name), "pid", os.getpid())
        work(setup.only_job, events, sandbox)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    # Libraries remember what they learn of the GPU as they are imported.
    with nullcontext() if setup.profile.real else virtual_gpu(setup.profile, setup.gpus):
        is_on_gpu = setup.profile.real and not setup.profile.is_cpu
        server = _Server(events, is_on_gpu, sandbox)
        if server.may_import(partial(preload, setup.file)):
            with server.import_queries.set_apart():
                server.learns_imports = preload(setup.file)
        server.serve(commands, threads)


def _work_in_the_foreground(folder: Path, sandbox: ClosedSandbox | None) -> None:
    """Returns, so that Python waits for the script's threads and closes its files."""
    gc.enable()
    adopt_orphans()
    threading.Thread(target=_end_when_orphaned, args=(os.getppid(),), daemon=True).start()
    worker = Worker(folder, os.open(os.devnull, os.O_WRONLY), sandbox=sandbox)
    worker.answer(worker.job()(worker))


def leaves_cuda_usable(imports: Callable[[], object]) -> bool:
    """Tries the imports in a child process, and tells whether a fork could use CUDA after them."""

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
    _end_with_all_children()


def _end_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    _end_with_all_children()


def _end_with_all_children() -> NoReturn:
    if os.name == "posix":
        kill_own(0)
    os._exit(1)


class _Server:
    def __init__(self, events: int, is_on_gpu: bool, sandbox: ClosedSandbox | None) -> None:
        self.events, self.is_on_gpu, self.sandbox = events, is_on_gpu, sandbox
        self.import_queries = ImportTimeQueries()
        self.learns_imports = False
        """Whether to import, after the first run, what that run imported."""

    def may_import(self, imports: Callable[[], object]) -> bool:
        return not self.is_on_gpu or leaves_cuda_usable(imports)

    def serve(self, commands: int, threads: int) -> NoReturn:
        self._imports_are_done()
        if self.sandbox is not None:
            self.sandbox.keep_refusals()
        folder = Forker(commands, self.events).serve(self._learn_from, self._pass_files_on)
        torch.set_num_threads(threads)
        work(folder, self.events, self.sandbox, self.learns_imports, self.import_queries)

    def _pass_files_on(self, folder: Path) -> None:
        if self.sandbox is not None:
            self.sandbox.pass_files_on(folder.parent)

    def _learn_from(self, folder: Path) -> None:
        if self.learns_imports and (names := imports_of(folder)) is not None:
            if self.may_import(imports := partial(import_all, names)):
                with self.import_queries.set_apart():
                    imports()
            self.learns_imports = False
            self._imports_are_done()

    def _imports_are_done(self) -> None:
        gpu = active_gpu()
        self.import_queries.note_servers_modules()
        send(self.events, 0, "import_queries", ",".join(self.import_queries.profile_facts_read))
        send(self.events, 0, "consulted", ",".join(gpu.consulted if gpu else ()))
        gc.freeze()  # A worker's collections would otherwise copy every page.
