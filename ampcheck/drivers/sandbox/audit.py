"""Refuses, in Python, whatever the policy forbids and the redirection has not dealt with.

It uses Python's audit events, which come from the C functions themselves. So it does not matter
by which name a script reaches them, or when it imported them.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import psutil

from ampcheck.drivers.sandbox import programs, sqlite
from ampcheck.drivers.sandbox.network import Network
from ampcheck.drivers.sandbox.policy import SHARED_MEMORY, WRITING, resolved
from ampcheck.drivers.sandbox.redirection import real_files, sees_real_files
from ampcheck.drivers.sandbox.refusing import Refuser
from ampcheck.drivers.sandbox.resources import is_only_read, path_of
from ampcheck.hooks.patching import Patches
from ampcheck.run.refusals import Subject

_OWN_STREAMS = ("/dev/stdout", "/dev/stderr", "/dev/fd/1", "/dev/fd/2")


class Audit:
    """Checks each of this process's audit events against the policy."""

    def __init__(self, refuser: Refuser, network: Network) -> None:
        self._refuser, self._policy, self._network = refuser, refuser.policy, network
        self._ancestors: set[int] = set()

    def install(self, patches: Patches) -> None:
        checks = self._checks()

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in checks:
                checks[event](*arguments)

        sys.addaudithook(hook)
        with suppress(ImportError):  # `multiprocessing.shared_memory` raises no audit event.
            patches.wrap(import_module("_posixshmem"), "shm_open", self._open_shared_memory)

    def spare_ancestors(self) -> None:
        """From now on, this process's parents may not be signalled, though they are sandboxed."""
        self._ancestors = {parent.pid for parent in psutil.Process().parents()}

    def _checks(self) -> dict[str, Callable[..., None]]:
        file, entry = self._check_file, partial(self._check_file, follows_links=False)

        def metadata(path: Any, folder: int = -1) -> None:
            # These events leave out `follow_symlinks`. A rule has followed the links if it is set.
            file(path, folder, follows_links=not sees_real_files())

        def both(source: Any, target: Any, source_folder: int, target_folder: int) -> None:
            entry(source, source_folder)
            entry(target, target_folder)

        return {
            "open": self._check_opening,
            "os.chmod": lambda path, mode, folder: metadata(path, folder),
            "os.chown": lambda path, user, group, folder: metadata(path, folder),
            "os.utime": lambda path, times, nanoseconds, folder: metadata(path, folder),
            "os.chflags": lambda path, *_: metadata(path),
            "os.setxattr": lambda path, *_: metadata(path),
            "os.removexattr": lambda path, *_: metadata(path),
            "os.truncate": lambda path, length: file(path),
            "os.mkdir": self._check_new_folder,
            "os.symlink": lambda source, path, folder: entry(path, folder),
            "os.remove": entry,
            "os.rmdir": entry,
            "os.link": both,
            "os.rename": both,
            "sqlite3.connect": self._check_database,
            "socket.connect": self._network.check_address,
            "socket.sendto": self._network.check_address,
            "socket.sendmsg": self._network.check_address,
            "os.kill": self._check_signal,
            "os.killpg": self._check_group_signal,
            "subprocess.Popen": lambda _, words, folder, variables: self.check_start(words, folder),
            "os.posix_spawn": lambda _, words, variables: self.check_start(words),
            "os.spawn": lambda mode, _, words, variables: self.check_start(words),
            "os.exec": lambda _, words, variables: self.check_start(words),
            "os.system": self.check_start,
            "os.startfile": lambda path, *_: self.check_start([path]),
        }

    def _check_opening(self, path: Any, mode: str | None, flags: int) -> None:
        if flags & WRITING and not isinstance(path, int) and os.fsdecode(path) not in _OWN_STREAMS:
            self._check_file(path)

    def _check_database(self, name: Any) -> None:
        if name == sqlite.UNKNOWN:
            self._refuser.refuse("file", "attach a database whose name SQLite computes")
        if file := sqlite.written_file(os.fsdecode(name)):
            self._check_file(file)

    def _check_new_folder(self, path: Any, mode: int, folder: int) -> None:
        with real_files():
            is_new = not os.path.lexists(_resolved(path, folder, follows_links=False))
        if is_new:
            self._check_file(path, folder, follows_links=False)

    def _check_file(self, path: Any, folder: int = -1, follows_links: bool = True) -> None:
        if isinstance(path, int) and not is_only_read(path):
            return  # It was checked when it was opened.
        with real_files():
            real = _resolved(path, folder, follows_links)
            if self._policy.allows_change(real):
                return
        subject: Subject = "late" if self._policy.is_named_writable(real) else "file"
        self._refuser.refuse(subject, f"change {real}")

    def _open_shared_memory(self, original: Any, path: str, flags: int, *a: Any, **kw: Any) -> int:
        """Whoever opens a block can write to it, and Python removes it when that process ends."""
        file = f"{SHARED_MEMORY}/{path.lstrip('/')}"
        with real_files():
            is_ours = self._policy.is_writable(file) or self._policy.has_added(file)
            if flags & os.O_EXCL or is_ours:
                descriptor: int = original(path, flags, *a, **kw)
                self._policy.note_addition(file)
                return descriptor
        os.close(original(path, os.O_RDONLY))  # It raises if there is no such block.
        self._refuser.refuse("file", f"change {file}")

    def _check_signal(self, pid: int, number: int) -> None:
        # On Windows, signal 0 is Ctrl-C.
        if number == 0 and os.name == "posix":
            return
        if pid <= 0 and pid != -1 and os.name == "posix":
            self._check_group_signal(-pid, number)
            return
        with real_files():
            is_own = pid > 0 and pid not in self._ancestors and self._policy.owns(pid)
        if not is_own:
            self._refuser.refuse("signal", f"signal process {pid}")

    def _check_group_signal(self, group: int, number: int) -> None:
        with real_files():
            is_own = group not in self._ancestors and self._policy.owns_group(group or os.getpgrp())
        if number and not is_own:
            self._refuser.refuse("signal", f"signal the process group {group}")

    def check_start(self, command: Any, folder: Any = None) -> None:
        """Refuses a subprocess that neither the kernel nor the user's settings answer for."""
        policy = self._policy
        if policy.is_confined or (policy.writable and policy.is_network_open):
            return
        command = programs.as_text(command)
        with real_files():
            if programs.is_safe(command, os.fsdecode(folder or os.getcwd()), policy):
                return
        subject: Subject = "late" if policy.writable and policy.network else "program"
        self._refuser.refuse(subject, f"start `{programs.name_in(command)}`")


def _resolved(path: Any, folder: int, follows_links: bool) -> str:
    if isinstance(path, int):
        return path_of(path)
    start = path_of(folder) if folder >= 0 else ""
    return resolved(os.path.join(start, os.fsdecode(path)), follows_links)
