"""The worker process, which runs one job and sends its result to the launcher."""

import faulthandler
import gc
import multiprocessing.util
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from ampcheck.drivers.processes.import_time_queries import ImportTimeQueries
from ampcheck.drivers.processes.preload import LateImports
from ampcheck.drivers.sandbox.inside import ClosedSandbox
from ampcheck.hooks.patching import unobserved

JOB, RESULT, OUTPUT, STACK, IMPORTS = "job", "result", "output", "stack", "imports"
COMMANDS = "commands"
"""The named pipe on which a worker that stays, to fork others, gets the launcher's commands."""
STACK_SIGNAL = getattr(signal, "SIGURG", None)
"""Makes a worker write its stack. Other processes ignore it, and no training framework uses it."""
_LINGER_SECONDS = 1.0


@dataclass(frozen=True)
class Worker:
    """A job's access to its own process: its folder, and its pipe to the launcher."""

    folder: Path
    """This worker's folder, inside the one that all ranks of the run share."""
    events: int
    imports: LateImports | None = None
    import_queries: ImportTimeQueries | None = None
    sandbox: ClosedSandbox | None = None

    @property
    def rank(self) -> int:
        return int(self.folder.name)

    def has_built_its_model(self) -> None:
        """Tells the launcher if the run uses neither torchao nor bitsandbytes."""
        import_queries = self.import_queries
        if import_queries and import_queries.profile_facts_read and not import_queries.are_used():
            send(self.events, self.rank, "unused", 0)

    def progress(self, step: int) -> None:
        send(self.events, self.rank, "step", step)

    def job(self) -> Any:
        return pickle.loads((self.folder / JOB).read_bytes())

    def answer(self, result: Any) -> None:
        with unobserved():
            (self.folder / RESULT).write_bytes(pickle.dumps(result))
        if self.imports is not None:
            (self.folder / IMPORTS).write_text("\n".join(self.imports.names()), encoding="utf-8")
        send(self.events, self.rank, "done", 0)

    def finish(self, result: Any) -> NoReturn:
        """Ends without unwinding, so that no `except` or `finally` of the user's code runs."""
        _unlink_semaphores()
        self.answer(result)
        time.sleep(_LINGER_SECONDS)  # Other ranks may still be reading what this one sent.
        os._exit(0)


Job = Callable[[Worker], Any]
"""What a worker runs. Both the job and its result must be picklable."""


def _unlink_semaphores() -> None:
    """Removes spawned DataLoader workers' named semaphores, which outlive every process."""
    finalizers = vars(multiprocessing.util)["_finalizer_registry"]
    for finalizer in list(finalizers.values()):
        if getattr(finalizer._callback, "__qualname__", "") == "SemLock._cleanup":
            finalizer()


def send(events: int, rank: int, event: str, value: object) -> None:
    """Sends an event in one short write, which a pipe never mixes with another process's."""
    os.write(events, f"{rank} {event} {value}\n".encode())


def imports_of(folder: Path) -> list[str] | None:
    """The libraries' modules that the worker in this folder imported, if it noted them."""
    try:
        return (folder / IMPORTS).read_text(encoding="utf-8").split()
    except OSError:
        return None


def report_into(folder: Path) -> None:
    """Sends this process's output there, and its stack when the launcher asks for that."""
    output = os.open(folder / OUTPUT, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    if STACK_SIGNAL is not None:
        stack = os.open(folder / STACK, os.O_WRONLY | os.O_CREAT)
        faulthandler.register(STACK_SIGNAL, stack, all_threads=True)


def work(
    folder: Path,
    events: int,
    sandbox: ClosedSandbox | None,
    notes_imports: bool = False,
    import_queries: ImportTimeQueries | None = None,
) -> NoReturn:
    gc.enable()
    try:
        report_into(folder)
        imports = LateImports() if notes_imports else None
        worker = Worker(folder, events, imports, import_queries, sandbox)
        worker.finish(worker.job()(worker))
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    finally:
        os._exit(1)
