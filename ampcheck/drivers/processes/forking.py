"""Forks a worker for each run from this process, on the launcher's commands.

A command is a line of JSON. A list names the folders to start workers in, after the earlier workers
have been ended, so an empty list only ends them. `null` lets the running worker live on, since it
now forks workers of its own. The end of the commands means that the launcher is gone.
"""

import ctypes
import json
import os
import select
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ampcheck.drivers.processes.worker import send
from ampcheck.drivers.sandbox.seccomp import kill_own

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.05


class Forker:
    """Starts the workers, reports how they exit, and ends them with all that they started."""

    def __init__(self, commands: int, events: int) -> None:
        self._commands, self._events = commands, events
        self._parent = os.getppid()
        self._ranks: dict[int, int] = {}
        """Of the running workers, by process id."""
        self._groups: list[int] = []
        self._kept: set[int] = set()
        adopt_orphans()

    def serve(
        self,
        after_run: Callable[[Path], None],
        before_run: Callable[[Path], None] = lambda folder: None,
    ) -> Path:
        """Returns only in a worker, with its folder. The two functions get a worker's folder."""
        folders: list[Path] = []
        try:
            with open(self._commands, "rb", buffering=0) as lines:
                while self._await_command() and (line := lines.readline()):
                    if (command := json.loads(line)) is None:
                        self._kept.update(self._ranks)
                        self._ranks, self._groups, folders = {}, [], []
                    self._stop()
                    if folders:
                        after_run(folders[0])
                    for folder in (folders := list(map(Path, command or ()))):
                        before_run(folder)
                        if self._fork(folder):
                            return folder
                    if not folders:
                        send(self._events, 0, "stopped", 0)
        except BaseException:
            traceback.print_exc()
        self._kept.clear()
        self._stop()
        os._exit(0)

    def _await_command(self) -> bool:
        while not select.select([self._commands], [], [], _POLL_SECONDS if self._ranks else 1)[0]:
            if os.getppid() != self._parent:
                return False
            for pid in list(self._ranks):
                if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    status = os.waitstatus_to_exitcode(ended[1])
                    send(self._events, self._ranks.pop(pid), "exit", status)
        return True

    def _fork(self, folder: Path) -> bool:
        """True in the worker."""
        sys.stdout.flush()
        if (pid := os.fork()) == 0:
            os.setpgid(0, 0)
            return True
        with suppress(OSError):  # Both set it, since either may run first.
            os.setpgid(pid, pid)
        self._ranks[pid] = int(folder.name)
        self._groups.append(pid)
        send(self._events, int(folder.name), "pid", pid)
        return False

    def _stop(self) -> None:
        while self._groups:
            with suppress(OSError):
                kill_own(-self._groups.pop())
        while self._ranks:
            os.waitpid(self._ranks.popitem()[0], 0)
        while orphans := set(_children()) - self._kept:
            for pid in orphans:
                with suppress(OSError):
                    kill_own(pid)
                os.waitpid(pid, 0)


def adopt_orphans() -> None:
    """On Linux, what a script detaches from its process group then comes here, not to init."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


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
