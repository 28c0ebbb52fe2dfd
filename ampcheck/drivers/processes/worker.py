"""The process of one run: what it is given, and how it answers."""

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

from ampcheck.drivers.processes.import_time_queries import Bystanders
from ampcheck.drivers.processes.preload import LateImports
from ampcheck.hooks.patching import unobserved

JOB, RESULT, OUTPUT, STACK, IMPORTS = "job", "result", "output", "stack", "imports"
STACK_SIGNAL = getattr(signal, "SIGURG", None)
"""Harmless to a process that does not expect it, and no training framework claims it."""
_LINGER_SECONDS = 1.0


@dataclass(frozen=True)
class Worker:
    """A job's handle on its own process: its folder, and the line back to the launcher."""

    folder: Path
    """Its own, inside the folder that all ranks of the run share."""
    events: int
    imports: LateImports | None = None
    bystanders: Bystanders | None = None

    @property
    def rank(self) -> int:
        return int(self.folder.name)

    def has_built_its_model(self) -> None:
        """Without this call, the run counts as one that uses the bystanders."""
        bystanders = self.bystanders
        if bystanders and bystanders.profile_facts_read and not bystanders.are_used():
            send(self.events, self.rank, "unused", 0)

    def progress(self, step: int) -> None:
        send(self.events, self.rank, "step", step)

    def finish(self, result: Any) -> NoReturn:
        """Ends without unwinding, so that no `except` or `finally` of the user's code runs."""
        with unobserved():
            (self.folder / RESULT).write_bytes(pickle.dumps(result))
        if self.imports is not None:
            (self.folder / IMPORTS).write_text("\n".join(self.imports.names()), encoding="utf-8")
        _unlink_semaphores()
        send(self.events, self.rank, "done", 0)
        time.sleep(_LINGER_SECONDS)  # Other ranks may still be reading what this one sent.
        os._exit(0)


Job = Callable[[Worker], Any]
"""It must be picklable, and so must its result."""


def _unlink_semaphores() -> None:
    """Those of spawned DataLoader workers have names, and would outlast every process."""
    finalizers = vars(multiprocessing.util)["_finalizer_registry"]
    for finalizer in list(finalizers.values()):
        if getattr(finalizer._callback, "__qualname__", "") == "SemLock._cleanup":
            finalizer()


def send(events: int, rank: int, event: str, value: object) -> None:
    """One short write, which a pipe never mixes with another process's."""
    os.write(events, f"{rank} {event} {value}\n".encode())


def work(
    folder: Path, events: int, notes_imports: bool = False, bystanders: Bystanders | None = None
) -> NoReturn:
    gc.enable()
    try:
        output = os.open(folder / OUTPUT, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        if STACK_SIGNAL is not None:
            stack = os.open(folder / STACK, os.O_WRONLY | os.O_CREAT)
            faulthandler.register(STACK_SIGNAL, stack, all_threads=True)
        worker = Worker(folder, events, LateImports() if notes_imports else None, bystanders)
        job: Job = pickle.loads((folder / JOB).read_bytes())
        worker.finish(job(worker))
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    finally:
        os._exit(1)
