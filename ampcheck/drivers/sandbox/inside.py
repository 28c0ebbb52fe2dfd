"""Closes the sandbox in Python, and is how a sandboxed process then deals with it.

    sandbox = close(policy)          # In the first process, before any of the user's imports.
    sandbox.begin_run(folder)        # In each process that is forked to run the script.

A forked process inherits all this, and one that `multiprocessing` spawns sets it up again.
"""

import json
import multiprocessing.spawn
import os
import re
import sys
import tempfile
import time
from collections.abc import Container
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from ampcheck.drivers.sandbox import log, resources, restarts
from ampcheck.drivers.sandbox.audit import Audit
from ampcheck.drivers.sandbox.caches import COMPILER_VARIABLES
from ampcheck.drivers.sandbox.entry_points import redirect_entry_points
from ampcheck.drivers.sandbox.network import Network
from ampcheck.drivers.sandbox.overlay import FILES, Overlay, copy_changes
from ampcheck.drivers.sandbox.policy import Policy
from ampcheck.drivers.sandbox.redirection import current_overlay, real_files, use_overlay
from ampcheck.drivers.sandbox.refusing import Refuser
from ampcheck.drivers.sandbox.subprocesses import Subprocesses
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import site_of_error
from ampcheck.integrations.trackers import trackers_off
from ampcheck.run.refusals import Refusal, causes_of

_POOLS = r"(multiprocess(ing)?|(joblib\.externals\.)?loky\.backend)"
_CANNOT_FIND = re.compile(r"no such file|(cannot|can't|could not|unable to|failed to) open", re.I)


class ClosedSandbox:
    """The sandbox that this process is in."""

    def __init__(self, policy: Policy, files: Path) -> None:
        self.policy, self.refuser = policy, Refuser(policy)
        self._inherited: list[Refusal] = []
        patches, network = Patches(), Network(self.refuser)  # They are never undone.
        self._audit = Audit(self.refuser, network)
        sys.dont_write_bytecode = True
        redirect_entry_points()
        use_overlay(Overlay(files, policy))
        network.install(patches)
        self._audit.install(patches)
        Subprocesses(self.refuser).install(patches)
        patches.wrap(time, "sleep", self.refuser.sleep)
        patches.wrap(type(os.environ), "__setitem__", self._set_variable)
        if sys.platform == "win32":
            patches.wrap(multiprocessing.spawn, "get_command_line", self._command_line)
        else:
            patches.wrap(import_module("_posixsubprocess"), "fork_exec", self._fork_and_execute)
            restarts.install(patches)

    def begin_run(self, folder: Path) -> None:
        """Gives this process a fresh view of the user's files, with its changes in `folder`.

        The ranks of a run share that folder, and so see each other's files.
        """
        temporary = folder / "tmp"
        with real_files():
            temporary.mkdir(exist_ok=True)
            use_overlay(Overlay(folder / FILES, self.policy))
        tempfile.tempdir = os.environ["TMPDIR"] = str(temporary)
        os.environ.update(trackers_off(temporary))
        for name in os.environ.keys() & COMPILER_VARIABLES:
            os.environ[name] = os.environ[name]
        self.inherit_refusals()

    def pass_files_on(self, folder: Path) -> None:
        """Starts a run's files as a copy of this process's, which libraries made at import."""
        with real_files():
            copy_changes(Path(current_overlay().root).parent, folder)

    def keep_refusals(self) -> None:
        """Keeps the refusals so far for each run that will be forked from this process."""
        with real_files():
            self._inherited = list(dict.fromkeys([*self._inherited, *log.take(self.policy)]))

    def inherit_refusals(self) -> None:
        """Call it in a run that has just been forked."""
        with real_files():
            for refusal in self._inherited:
                log.note(self.policy, refusal)
            self._audit.spare_ancestors()

    def refusals(self) -> list[Refusal]:
        """Returns what this run has been refused so far, in any of its processes."""
        with real_files():
            return log.noted(self.policy)

    def note_unseen_file(self, error: BaseException) -> Refusal | None:
        """Notes it as a refusal if the error says that a file is missing which the script sees."""
        messages = filter(_CANNOT_FIND.search, map(str, causes_of(error)))
        for word in re.findall(r"[^\s'\"`<>()\[\],;]+", " ".join(messages)):
            with real_files():
                unseen = current_overlay().unseen_file(word.rstrip(":."))
            if unseen:
                action = f"pass its new file {unseen} to native code"
                return self.refuser.note("unseen", action, site_of_error(error))
        return None

    def close_openings(self, loader_workers: Container[int] = ()) -> str | None:
        """Closes `network` and `writable`, also for the connections and files that are open.

        If something could still use them, it returns a clause that says what. `loader_workers` are
        the ids of the processes that only load data.
        """
        if not self.policy.has_openings:
            return None
        with real_files():
            Path(self.policy.closed_mark).touch()
            if sys.platform != "win32":
                self._cut_connections()
                self._redirect_open_files()
            if not self.policy.is_confined:
                return "this system cannot close `network` and `writable` for native code"
            for pid, name in resources.subprocesses().items():
                if pid not in loader_workers:
                    return f"a process that it started ({name}) could go on writing or sending"
            for mapping in resources.mappings():
                if mapping.is_shared_and_written and self.policy.is_closed_to(mapping.path):
                    return f"it has mapped {mapping.path} into memory for writing"
        return None

    def reopen(self) -> None:
        """Opens `network` and `writable` again, for new connections and files."""
        with real_files():
            Path(self.policy.closed_mark).unlink(missing_ok=True)

    def _cut_connections(self) -> None:
        """Ranks and loader workers keep theirs."""
        for connection in resources.connections() if self.policy.network else ():
            if isinstance(connection.peer, str):
                is_own = self.policy.allows_unix_socket(connection.peer)
            else:
                is_own = connection.peer is None or self.policy.is_own_port(*connection.peer)
            if not is_own:
                connection.cut()

    def _redirect_open_files(self) -> None:
        overlay = current_overlay()
        for file in resources.open_files():
            is_open = file.is_written and self.policy.is_closed_to(file.path)
            if is_open and os.path.exists(file.path) and overlay.protected(file.path):
                file.reopen(overlay.for_writing(file.path, keep=True))

    def _set_variable(self, original: Any, variables: Any, name: str, value: str) -> None:
        """Moves a compiler's cache to the scratch folder if it is set to a protected folder."""
        if name in COMPILER_VARIABLES and value:
            with real_files():
                folder = os.path.realpath(os.path.expanduser(value))
                if name == "TRITON_HOME":
                    folder = os.path.join(folder, ".triton", "cache")
                new = os.path.join(folder, "a new kernel")
                if not (self.policy.is_writable(new) or self.policy.is_addition(new)):
                    value = os.path.join(self.policy.folder, name)
                    os.makedirs(value, exist_ok=True)
        original(variables, name, value)

    def _fork_and_execute(self, original: Any, command: Any, *args: Any) -> Any:
        """`multiprocessing` and joblib start processes with this function, and raise no event."""
        words = [os.fsdecode(word) for word in command]
        if not any(re.match(rf"(from )?{_POOLS}\.", word) for word in words):
            self._audit.check_start(words)
        return original(self._closing_first(words), *args)

    def _command_line(self, original: Any, **kwargs: Any) -> list[str]:
        return self._closing_first(original(**kwargs))

    def _closing_first(self, words: list[str]) -> list[str]:
        """Makes a pool's worker join the sandbox before it imports the script."""
        state = json.dumps([asdict(self.policy), current_overlay().root])
        joining = (
            f"import sys; sys.path.append({str(Path(__file__).parents[3])!r}); "
            f"from {__name__} import join; join({state!r}); "
        )
        if words[1:2] == ["-m"] and re.fullmatch(rf"{_POOLS}\.popen_loky_posix", words[2]):
            running = f"import runpy; runpy.run_module({words[2]!r}, None, '__main__', True)"
            return [words[0], "-c", joining + running, *words[3:]]
        is_worker = re.compile(rf"from {_POOLS}\.(spawn|forkserver) ").match
        return [joining + word if is_worker(word) else word for word in words]


def close(policy: Policy) -> ClosedSandbox:
    """Closes the sandbox for the rest of this process's life. It must be the sandbox's first."""
    return ClosedSandbox(replace(policy, root=os.getpid()), Path(policy.folder, FILES))


def join(state: str) -> None:
    """Closes the sandbox in a process that a script has spawned, with that script's files."""
    fields, files = json.loads(state)
    ClosedSandbox(Policy(**fields), Path(files))
