"""Makes runs ahead of time in forked processes, on the cores that a narrow model leaves idle.

A wide model fills the cores through torch's own threads. A narrow one spends its time in Python,
and its ops are too small for torch to divide, so a run on one thread gives the same numbers.
"""

import multiprocessing
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch

from ampcheck.records.run import Run

NARROW = 2**15
"""at::internal::GRAIN_SIZE: torch gives an op on no more elements than this to one thread."""
WORTH_A_FORK = 2.0
"""The seconds of a run, from which a process for it is no longer most of its cost."""


def spare_cores() -> int:
    """Of those that torch may use. Each fork must also find room for a copy of this process."""
    is_safe = sys.platform == "linux" and not torch.cuda.is_initialized()
    if not is_safe or "PYTEST_XDIST_WORKER" in os.environ:  # The other workers have the cores.
        return 0
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return min(torch.get_num_threads() - 1, os.sysconf("SC_AVPHYS_PAGES") // resident_pages)


class RunsAhead:
    """The runs that were started early. One that fails is simply made again when it is needed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._started: dict[Hashable, tuple[Any, Path]] = {}

    def start(self, key: Hashable, make: Callable[[], Run]) -> None:
        """Does nothing while every core is taken."""
        busy = sum(process.is_alive() for process, _ in self._started.values())
        if key in self._started or busy >= spare_cores():
            return
        file = self._folder / f"{uuid4()}.run"
        process = multiprocessing.get_context("fork").Process(target=_work, args=(make, file))
        # torch's idle threads hold no lock, and the child never uses them.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            process.start()
        self._started[key] = process, file

    def take(self, key: Hashable) -> Run | None:
        """Waits for that run, if it was started."""
        if key not in self._started:
            return None
        process, file = self._started[key]
        process.join()
        del self._started[key]
        return None if process.exitcode else pickle.loads(file.read_bytes())

    def wait(self) -> None:
        for process, _ in self._started.values():
            process.join()

    def close(self) -> None:
        for process, _ in self._started.values():
            process.kill()
        self.wait()
        self._started.clear()


def _work(make: Callable[[], Run], file: Path) -> None:
    torch.set_num_threads(1)
    try:
        file.write_bytes(pickle.dumps(make()))
    except BaseException:
        os._exit(1)  # The parent meets the same error, and tells of it once.
