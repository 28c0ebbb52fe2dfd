"""Starts a script's subprocesses, which see the user's files and not the overlay."""

import os
import shutil
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from ampcheck.drivers.sandbox import programs
from ampcheck.drivers.sandbox.redirection import current_overlay, real_files
from ampcheck.drivers.sandbox.refusing import Refused, Refuser
from ampcheck.hooks.patching import Patches

_CANNOT_EXECUTE = 126
"""The status with which a shell says that it was not allowed to start a program."""


class Subprocesses:
    """Gives each one a folder that exists, and each git query an index that it may refresh."""

    def __init__(self, refuser: Refuser) -> None:
        self._refuser = refuser

    def install(self, patches: Patches) -> None:
        patches.wrap(subprocess.Popen, "__init__", self._start)
        patches.wrap(os, "system", self._run_in_a_shell)

    def _start(self, original: Any, process: Any, args: Any, *others: Any, **options: Any) -> None:
        if not isinstance(args, str | bytes | os.PathLike):
            args = list(args)  # It may be an iterator.
        command = programs.as_text(args)
        if options.get("cwd") is not None:
            with real_files():
                options["cwd"] = current_overlay().for_reading(os.fsdecode(options["cwd"]))
        queries = programs.git_queries(command)
        if not queries:
            self._note_unseen_files(command, options.get("cwd"))
            original(process, args, *others, **options)
            return
        with real_files():  # The repository is around the user's folders only.
            options["cwd"] = current_overlay().nearest_real_folder(options.get("cwd") or os.curdir)
        variables = dict(os.environ if options.get("env") is None else options["env"])
        is_copied = self._use_a_copy_of_the_index(queries, options["cwd"], variables)
        with programs.index_is_a_copy(is_copied):
            original(process, args, *others, **options | {"env": variables})

    def _run_in_a_shell(self, original: Any, command: Any) -> int:
        """`os.system` reports a failure by its status, and its callers expect no exception."""
        line = os.fsdecode(command)
        try:
            if not programs.git_queries(line):
                self._note_unseen_files(line, None)
                return int(original(command))
            status = subprocess.call(line, shell=True)
        except Refused:
            status = _CANNOT_EXECUTE
        if os.name != "posix":
            return status
        return status << 8 if status >= 0 else -status

    def _note_unseen_files(self, command: str | Sequence[str], folder: str | None) -> None:
        for word in programs.arguments_in(command):
            with real_files():
                unseen = current_overlay().unseen_file(os.path.join(folder or "", word))
            if unseen:
                name = programs.name_in(command)
                self._refuser.note("unseen", f"pass its new file {unseen} to `{name}`")

    def _use_a_copy_of_the_index(
        self, queries: list[Sequence[str]], folder: str, variables: dict[str, str]
    ) -> bool:
        """Adds to `variables`, and returns whether the user's index is then out of reach."""
        starts = {_start_of(words, folder) for words in queries}
        if len(starts) > 1 or not any(map(programs.refreshes_the_index, queries)):
            return False
        if index := _index_of(queries[0][0], starts.pop(), variables):
            name = f"index-{os.getpid()}-{threading.get_ident()}"
            copy = os.path.join(self._refuser.policy.folder, name)
            with real_files():
                with suppress(FileNotFoundError):
                    os.remove(copy)
                with suppress(FileNotFoundError):  # A new repository has none.
                    shutil.copy2(index, copy)
            # Submodules keep their own index, which the second variable protects.
            variables.update(GIT_INDEX_FILE=copy, GIT_OPTIONAL_LOCKS="0")
        return True


def _start_of(words: Sequence[str], folder: str) -> str:
    """Returns the folder from which this git command looks for its repository."""
    for option, value in pairwise(words[1:]):
        if option == "-C":
            folder = os.path.join(folder, value)
        elif option in programs.GIT_READS:
            break
    return folder


def _index_of(git: str, folder: str, variables: Mapping[str, str]) -> str | None:
    """Returns the path of the index, or None outside a repository."""
    query = [git, "rev-parse", "--git-path", "index"]
    try:
        found = subprocess.check_output(query, cwd=folder, env=variables, stderr=subprocess.DEVNULL)
    except (FileNotFoundError, subprocess.CalledProcessError):
        return None
    return os.path.join(folder, os.fsdecode(found).rstrip("\r\n"))
