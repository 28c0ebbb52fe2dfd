"""What this process holds outside its own memory: open files, connections and other processes.

Mappings and subprocesses are read from /proc, and so are known on Linux only.
"""

import os
import socket
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_HELPERS = (b"torch_shm_manager", b"resource_tracker", b"forkserver", b"compile_worker")
"""The processes that torch and multiprocessing start for their own housekeeping."""


class OpenFile(NamedTuple):
    """A descriptor of a regular file, as it was when it was listed."""

    descriptor: int
    path: str
    flags: int
    position: int

    @property
    def is_written(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_RDONLY

    def reopen(self, path: str) -> None:
        """Points the descriptor at `path`, with a position that no other process shares."""
        kept = os.O_ACCMODE | os.O_APPEND
        new = sys.modules["posix"].open(path, self.flags & kept)  # os.open may be redirected.
        os.lseek(new, self.position, os.SEEK_SET)
        os.dup2(new, self.descriptor, os.get_inheritable(self.descriptor))
        os.close(new)


def _descriptors() -> Iterator[tuple[int, int]]:
    """Each with its file's mode. The standard streams are left out."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # That of the listing itself is closed by now.
            if descriptor > 2:
                yield descriptor, os.fstat(descriptor).st_mode


def path_of(descriptor: int) -> str:
    """Returns the path of an open file or folder."""
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}")


def is_only_read(descriptor: int) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY


def open_files() -> list[OpenFile]:
    import fcntl

    found = []
    for descriptor, mode in _descriptors():
        with suppress(OSError):
            if stat.S_ISREG(mode):
                path = path_of(descriptor)
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
                found.append(OpenFile(descriptor, path, flags, os.lseek(descriptor, 0, 1)))
    return found


class Connection(NamedTuple):
    """A socket that can reach another program."""

    descriptor: int
    peer: tuple[str, int] | str | None
    """None for a socket that only listens, or that names the peer with each message."""

    def cut(self) -> None:
        """Every later use of the descriptor fails, as if it had never been connected."""
        with socket.socket(socket.AF_UNIX) as unconnected:
            unconnected.setblocking(False)
            os.dup2(unconnected.fileno(), self.descriptor, inheritable=False)


def connections() -> list[Connection]:
    """Unix sockets count only if their peer has a name, since the others are pipes of our own."""
    found = []
    for descriptor, mode in _descriptors():
        if not stat.S_ISSOCK(mode):
            continue
        with socket.socket(fileno=os.dup(descriptor)) as copy:
            try:
                peer = copy.getpeername()
            except OSError:
                peer = None
            if copy.family in (socket.AF_INET, socket.AF_INET6):
                found.append(Connection(descriptor, peer and peer[:2]))
            elif copy.family == socket.AF_UNIX and peer:
                found.append(Connection(descriptor, os.fsdecode(peer)))
    return found


class Mapping(NamedTuple):
    """A range of this process's memory that shows a file."""

    start: int
    size: int
    path: str
    is_shared_and_written: bool


def mappings() -> list[Mapping]:
    found = []
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        addresses, rights, _, _, _, *path = line.split(maxsplit=5)
        start, end = (int(each, 16) for each in addresses.split("-"))
        if path:
            found.append(Mapping(start, end - start, path[0], rights[1::2] == "ws"))
    return found


def subprocesses() -> dict[int, str]:
    """The name of each running process that this one has started, directly or through a shell."""
    own, found = os.getpid(), {}
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        with suppress(OSError):
            start, _, rest = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")
            state, parent, group = rest.split()[:3]
            if pid != own and own in (int(parent), int(group)) and state != b"Z":
                command = Path(f"/proc/{pid}/cmdline").read_bytes()
                if not any(helper in command for helper in _HELPERS):
                    found[pid] = start.partition(b"(")[2].decode(errors="replace")
    return found
