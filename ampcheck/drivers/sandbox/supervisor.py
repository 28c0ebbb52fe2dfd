"""Decides on the system calls that `seccomp.py` pauses. It runs outside the sandbox.

Landlock alone cannot allow a file to be added and refuse to change its neighbour, protect modes and
times, tell a rank's port from a server's, or say what it refused.
"""

import ctypes
import errno
import os
import re
import shutil
import socket
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ampcheck.drivers.sandbox import log, seccomp
from ampcheck.drivers.sandbox.policy import (
    SHARED_MEMORY,
    Policy,
    is_inside,
    is_this_machine,
    resolved,
)
from ampcheck.drivers.sandbox.seccomp import PausedCall
from ampcheck.run.refusals import Refusal, Subject

READING_THREAD = b"ampcheck-reads"
"""A thread has this name while it connects for a request that Python has found to be a read."""
_GO_ON = 0
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_PATH_BYTES, _ADDRESS_BYTES = 4096, 128
_DNS_PORT = 53


class _File(NamedTuple):
    """Which of a call's arguments name a file that it changes."""

    path: int | None
    descriptor: int | None = None
    """That of the folder from which the path starts, or else of the file itself."""
    follows_links: bool = True
    flags: int | None = None


def _entry(path: int, descriptor: int | None = None) -> _File:
    """A name that is made, moved or removed, and that may itself be a link."""
    return _File(path, descriptor, follows_links=False)


_FILES_BY_NAMES = {
    "open creat truncate chmod chown utime utimes setxattr removexattr": [_File(0)],
    "openat fchmodat futimesat": [_File(1, 0)],
    "utimensat fchmodat2": [_File(1, 0, flags=3)],
    "fchownat": [_File(1, 0, flags=4)],
    "fchmod fchown fsetxattr fremovexattr": [_File(None, 0)],
    "mkdir mknod rmdir unlink lchown lsetxattr lremovexattr": [_entry(0)],
    "mkdirat mknodat unlinkat": [_entry(1, 0)],
    "symlink": [_entry(1)],
    "symlinkat": [_entry(2, 1)],
    # A write through a hard link changes its source, so that has to be ours too.
    "rename link": [_entry(0), _entry(1)],
    "renameat renameat2 linkat": [_entry(1, 0), _entry(3, 2)],
}
_FILES = {name: files for names, files in _FILES_BY_NAMES.items() for name in names.split()}


class Supervisor:
    """Answers a sandbox's paused calls by its policy, and notes each refusal in its log."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._shared_memory: set[str] = set()
        """The entries of /dev/shm that the sandbox has made."""

    def serve(self, listener: int) -> None:
        """Returns when the sandbox's last process has ended. If it fails, so do their calls."""
        try:
            for call in seccomp.paused_calls(listener):
                try:
                    error = self._decide(call)
                except Exception:  # A bad pointer, or a caller that has been killed meanwhile.
                    error = errno.EFAULT
                seccomp.answer(listener, call, error)
        finally:
            os.close(listener)
        for path in self._shared_memory:  # Killed processes leave theirs behind.
            shutil.rmtree(path, ignore_errors=True)
            with suppress(OSError):
                os.unlink(path)

    def _decide(self, call: PausedCall) -> int:
        """Returns the number of the error with which the call fails, or `_GO_ON`."""
        if call.name in _FILES:
            errors = (self._change(call, _path(call, file)) for file in _FILES[call.name])
            return next(filter(None, errors), _GO_ON)
        if call.name == "connect" or call.name.startswith("send"):
            return self._send(call, _address(call))
        return self._signal(call)

    def _change(self, call: PausedCall, path: str) -> int:
        if self._policy.allows_change(path) or self._is_own_shared_memory(path):
            if call.name.startswith("unlink"):
                self._shared_memory.discard(path)
            return _GO_ON
        if call.name.startswith("mkdir") and os.path.lexists(path):
            return errno.EEXIST  # As `mkdir -p` expects of each parent.
        subject: Subject = "late" if self._policy.is_named_writable(path) else "file"
        return self._refuse(call, subject, f"change {path}", errno.EACCES)

    def _is_own_shared_memory(self, path: str) -> bool:
        """Loader workers, semaphores and NCCL make files there, beside those of other jobs."""
        if not is_inside(os.path.dirname(path), SHARED_MEMORY):
            return False
        entry = os.path.join(SHARED_MEMORY, Path(path).relative_to(SHARED_MEMORY).parts[0])
        if not os.path.lexists(entry):
            self._shared_memory.add(entry)
        return entry in self._shared_memory

    def _send(self, call: PausedCall, address: bytes) -> int:
        family = int.from_bytes(address[:2], "little")
        if family in (socket.AF_UNSPEC, socket.AF_NETLINK) or self._policy.is_network_open:
            return _GO_ON  # The socket's peer has been checked already, or it is the kernel.
        subject: Subject = "late" if self._policy.network else "network"
        if family == socket.AF_UNIX:
            name = os.fsdecode(address[2:])
            if not name.startswith("\0"):
                name = _resolved(call.thread, "cwd", name.partition("\0")[0], follows_links=True)
            if self._policy.allows_unix_socket(name):
                return _GO_ON
            return self._refuse(call, subject, f"connect to {name.replace(chr(0), '@')}")
        if family not in (socket.AF_INET, socket.AF_INET6):
            return self._refuse(call, subject, f"use a socket of family {family}")
        host = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:24])
        port = int.from_bytes(address[2:4], "big")
        if port in (0, _DNS_PORT) or _name_of(call.thread) == READING_THREAD:
            return _GO_ON  # Nothing listens on port 0. libc connects there to find a route.
        if self._policy.is_own_port(host, port):
            return _GO_ON
        # A rank that is early tries again after this error, until the other one listens.
        error = errno.ECONNREFUSED if is_this_machine(host) else errno.EPERM
        return self._refuse(call, subject, f"connect to {host}:{port}", error)

    def _signal(self, call: PausedCall) -> int:
        target = _as_int(call.arguments[0])
        number = call.arguments[2 if call.name in ("tgkill", "rt_tgsigqueueinfo") else 1]
        if call.name == "pidfd_send_signal":
            details = Path(f"/proc/{call.thread}/fdinfo/{target}").read_text()
            target = int(re.findall(r"^Pid:\s*(\S+)", details, flags=re.M)[0])
            is_own = target < 0 or self._policy.owns(target)  # It is -1 once the process is gone.
        elif target > 0:
            is_own = self._policy.owns(target)
        else:  # 0 means the caller's group, and -1 every process.
            is_own = target != -1 and self._policy.owns_group(-target or os.getpgid(call.thread))
        if is_own or number == 0:
            return _GO_ON
        return self._refuse(call, "signal", f"signal process {target}")

    def _refuse(
        self, call: PausedCall, subject: Subject, action: str, error: int = errno.EPERM
    ) -> int:
        command = Path(f"/proc/{call.thread}/cmdline").read_bytes().partition(b"\0")[0]
        program = os.path.basename(os.fsdecode(command))
        log.note(self._policy, Refusal(subject, action, program=program))
        return error


def _path(call: PausedCall, file: _File) -> str:
    start = "cwd"
    if file.descriptor is not None:
        descriptor = _as_int(call.arguments[file.descriptor])
        start = "cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}"
    pointer = 0 if file.path is None else call.arguments[file.path]
    name = _read(call.thread, pointer, _PATH_BYTES).partition(b"\0")[0] if pointer else b""
    follows_links = file.follows_links
    if file.flags is not None and call.arguments[file.flags] & _AT_SYMLINK_NOFOLLOW:
        follows_links = False
    return _resolved(call.thread, start, os.fsdecode(name), follows_links)


def _resolved(thread: int, start: str, name: str, follows_links: bool) -> str:
    """Resolves a path as the thread would. `start` is an entry of its folder in /proc."""
    own = f"/proc/{thread}"
    for alias, entry in ("stdout", "fd/1"), ("stderr", "fd/2"), ("fd/", "fd/"):
        name = re.sub(f"^/dev/{alias}", f"{own}/{entry}", name)
    name = re.sub(r"^/proc/(self|thread-self)/", f"{own}/", name)
    path = os.path.join(own, start, name)
    # A descriptor's entry stands for its file, so it is always followed.
    return resolved(path, follows_links or os.path.dirname(path.rstrip("/")) == f"{own}/fd")


def _address(call: PausedCall) -> bytes:
    """Returns the `sockaddr` that the call names, which is empty if it names none."""
    if call.name in ("sendmsg", "sendmmsg"):
        pointer, size = struct.unpack("=QI", _read(call.thread, call.arguments[1], 12))
    else:
        pointer, size = call.arguments[1:3] if call.name == "connect" else call.arguments[4:6]
    return _read(call.thread, pointer, min(size, _ADDRESS_BYTES)) if pointer else b""


def _read(thread: int, pointer: int, size: int) -> bytes:
    """Reads another process's memory. It returns less where that memory ends sooner."""
    memory = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        return os.pread(memory, size, pointer)
    finally:
        os.close(memory)


def _name_of(thread: int) -> bytes:
    return Path(f"/proc/{thread}/comm").read_bytes().rstrip(b"\n")


def _as_int(argument: int) -> int:
    return ctypes.c_int(argument).value
