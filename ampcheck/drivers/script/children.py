"""Checks the training that a script leaves to child processes.

A script may call `mp.spawn`, or start torchrun. Its first run ends there and reports how many
ranks it wants. In every later run each of ampcheck's ranks runs the script up to that point, and
then goes on as its own child, in the same process. So the child is watched like any script.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.multiprocessing import ProcessContext

from ampcheck.cases.launchers import AS_A_RANK
from ampcheck.cases.locate import locate_script, split_command, starts_ranks
from ampcheck.drivers.processes.worker import Worker
from ampcheck.drivers.script.launch import meet_in_a_file, run_script, search_path, set_rank
from ampcheck.hooks.imports import after_import
from ampcheck.hooks.patching import Patches


class WantsRanks(NamedTuple):
    """The result of a run that has ended where the script would start other processes."""

    world_size: int
    are_children: bool
    """False if the script is the first rank itself, and starts copies of itself for the others."""


@dataclass
class Children:
    """Takes over the calls by which a script starts the processes that train."""

    worker: Worker
    world_size: int
    are_expected: bool
    """Whether an earlier run has reported them, so that this process is one of enough ranks."""

    def install(self, patches: Patches) -> None:
        self._patches, self._process = patches, os.getpid()
        for owner in torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]:
            patches.wrap(owner, "start_processes", self._start_processes)
        patches.wrap(subprocess.Popen, "__init__", self._open_process)
        for name in "execv", "execvp", "execve", "execvpe":
            patches.wrap(os, name, self._replace_process)
        patches.wrap(os, "system", self._run_in_a_shell)
        after_import(
            patches,
            "torch.distributed.run",
            lambda module: patches.wrap(module, "main", self._call_torchrun),
        )

    def _call_torchrun(self, original: Any, args: list[str] | None = None) -> Any:
        self._run_if_it_trains(["torchrun", *(sys.argv[1:] if args is None else args)])
        return original(args)

    def _become_a_child(self, count: int) -> None:
        if not self.are_expected:
            self.worker.finish(WantsRanks(count, are_children=True))
        meet_in_a_file(self.worker, self.world_size, self._patches)

    def _start_processes(
        self,
        original: Any,
        fn: Callable[..., Any],
        args: tuple[Any, ...] = (),
        nprocs: int = 1,
        join: bool = True,
        *others: Any,
        **options: Any,
    ) -> ProcessContext | None:
        if os.getpid() != self._process:
            return original(fn, args, nprocs, join, *others, **options)  # type: ignore[no-any-return]
        self._become_a_child(nprocs)
        fn(self.worker.rank, *args)
        return None if join else ProcessContext([], [])

    def _open_process(self, original: Any, process: Any, args: Any, *more: Any, **kw: Any) -> None:
        self._run_if_it_trains(args, kw.get("env"), kw.get("cwd"))
        original(process, args, *more, **kw)

    def _replace_process(self, original: Any, file: Any, args: Any, env: Any = None) -> Any:
        self._run_if_it_trains([file, *args[1:]], env)
        return original(file, args) if env is None else original(file, args, env)

    def _run_in_a_shell(self, original: Any, command: Any) -> Any:
        self._run_if_it_trains(command)
        return original(command)

    def _run_if_it_trains(
        self, command: Any, variables: Mapping[str, str] | None = None, folder: Any = None
    ) -> None:
        """Runs a launcher's script in this process, and then ends as that script does."""
        if os.getpid() != self._process:
            return
        if count := _ranks_of_a_copy(variables or {}):
            self.worker.finish(WantsRanks(count, are_children=False))
        words = _words_of(command)
        if not starts_ranks(words):
            return
        os.chdir(folder or ".")
        os.environ.update(variables or {})
        child = locate_script(words, Path.cwd())
        self._become_a_child(child.ranks or torch.cuda.device_count() or 1)
        os.environ.update(child.variables)
        set_rank(self.worker, self.world_size)
        sys.path[:] = search_path(child)
        run_script(child)
        sys.exit()


def _ranks_of_a_copy(variables: Mapping[str, str]) -> int | None:
    """Returns the world size if these are the variables of a second rank, as Lightning starts."""
    is_second = variables.get("LOCAL_RANK") == "1" and os.environ.get("LOCAL_RANK", "0") == "0"
    size = variables.get("WORLD_SIZE", "")
    is_first_report = os.environ.keys().isdisjoint(AS_A_RANK)
    return int(size) if is_second and is_first_report and size.isdigit() else None


def _words_of(command: Any) -> list[str]:
    if not isinstance(command, str | bytes | os.PathLike):
        return [os.fsdecode(word) for word in command]
    try:
        return split_command(os.fsdecode(command))
    except Exception:
        return []  # The shell may still understand it.
