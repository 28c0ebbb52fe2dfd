"""`Policy`, which decides what a sandboxed process may change, connect to and signal."""

import os
import re
import socket
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import psutil

SHARED_MEMORY = "/dev/shm"
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
"""The flags with which opening a file can change it."""
_DEVICES = re.compile(
    r"/dev/(null|zero|full|u?random|tty|ptmx|pts/\d+"
    r"|nvidia.*|gdrdrv|dxg|kfd|dri/.*|infiniband/.*)"  # Those of GPUs, and of their interconnects.
    r"|(\\\\\.\\)?nul|/memfd:.*"
)
_LOCAL_SERVICES = re.compile(
    r"(/var)?/run/(nscd|systemd/(resolve|userdb)|nvidia-(persistenced|fabricmanager))/.*"
    r"|/var/lib/sss/pipes/nss|/tmp/nvidia-mps/.*"
)
"""The Unix sockets on which libc looks up names, and those of NVIDIA's driver."""


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What the processes of one sandbox may do. All paths have their links resolved.

    Every process has a copy, so whatever changes during a run is kept in files.
    """

    scratch: str
    """The temporary folder of the whole case, in which anything may be changed."""
    folder: str
    """This sandbox's own folder, inside `scratch`."""
    caches: tuple[str, ...] = ()
    """Folders to which files may be added. What was there before may not be changed."""
    writable: tuple[str, ...] = ()
    network: bool = False
    """`writable` and `network` are the user's settings, and are called the openings."""
    stays_writable: bool = False
    """Whether `writable` holds even once the openings are closed, as for `ampcheck run`."""
    is_confined: bool = False
    """Whether the kernel enforces this policy too, so that subprocesses may be started."""
    root: int = 0
    """The id of the sandbox's first process, from which all the others descend."""

    @property
    def closed_mark(self) -> str:
        """The file that exists while the openings are closed."""
        return os.path.join(self.folder, "closed")

    @property
    def has_openings(self) -> bool:
        return self.network or (bool(self.writable) and not self.stays_writable)

    @property
    def is_network_open(self) -> bool:
        return self.network and not os.path.exists(self.closed_mark)

    def is_named_writable(self, path: str) -> bool:
        return any(is_inside(path, folder) for folder in self.writable)

    def is_closed_to(self, path: str) -> bool:
        """Whether the path is in a `writable` folder that has been closed."""
        is_opening = self.is_named_writable(path) and not self.stays_writable
        return is_opening and os.path.exists(self.closed_mark)

    def is_writable(self, path: str) -> bool:
        """Whether the file may be changed or removed, whoever made it."""
        if is_inside(path, self.scratch) or _DEVICES.fullmatch(path):
            return True
        if process := re.match(r"/proc/(\d+)/", path):
            return self.owns(int(process[1]))
        return self.is_named_writable(path) and not self.is_closed_to(path)

    def is_addition(self, path: str) -> bool:
        """Whether the path lies in a cache, and is either unused or was added by this check."""
        for cache in self.caches:
            if is_inside(path, cache) and not self.is_named_writable(path):
                return not os.path.lexists(path) or self._was_added(path, cache)
        return False

    def allows_change(self, path: str) -> bool:
        """Whether the file may be changed now. An addition to a cache is remembered as ours."""
        if self.is_writable(path):
            return True
        if not self.is_addition(path):
            return False
        if not os.path.lexists(path):
            self.note_addition(path)
        return True

    def note_addition(self, name: str) -> None:
        self._record_of(name).touch()

    def has_added(self, name: str) -> bool:
        return self._record_of(name).exists()

    def _was_added(self, path: str, cache: str) -> bool:
        """What lies in a folder that was added counts too, since folders get renamed."""
        places = map(str, [path, *Path(path).parents])
        return any(self.has_added(each) for each in places if is_inside(each, cache))

    def _record_of(self, name: str) -> Path:
        return Path(self.scratch, "added", sha256(os.fsencode(name)).hexdigest())

    def owns(self, pid: int) -> bool:
        """Whether the process or thread belongs to the sandbox. One that is gone counts."""
        try:
            line = [pid, *(parent.pid for parent in psutil.Process(pid).parents())]
        except psutil.Error:
            return not psutil.pid_exists(pid)
        return self.root in line or os.path.exists(f"/proc/{self.root}/task/{pid}")

    def owns_group(self, group: int) -> bool:
        for pid in psutil.pids():
            with suppress(OSError):
                if os.getpgid(pid) == group and not self.owns(pid):
                    return False
        return True

    def allows_unix_socket(self, name: str) -> bool:
        """`name` is a path, or starts with a null character for an abstract socket."""
        if is_inside(name, self.scratch) or _LOCAL_SERVICES.fullmatch(name):
            return True
        if name.startswith("\0"):
            return name.replace("\0", "@") in self._own_addresses("unix")
        return not os.path.exists(name)  # The attempt then fails as it would have anyway.

    def is_own_port(self, host: str, port: int) -> bool:
        """Whether a socket of the sandbox has this IP address and port, as another rank's has."""
        if not is_this_machine(host):
            return False
        for own_host, own_port in filter(None, self._own_addresses("inet")):
            is_same = _plain(own_host) == _plain(host) or ip_address(own_host).is_unspecified
            if own_port == port and is_same:
                return True
        return False

    def _own_addresses(self, kind: str) -> list[Any]:
        found = []
        root = psutil.Process(self.root)
        for process in root, *root.children(recursive=True):
            with suppress(psutil.Error):
                found += [each.laddr for each in process.net_connections(kind)]  # type: ignore[arg-type]
        return found


def resolved(path: str, follows_links: bool) -> str:
    """Resolves the links in a path, but its last part only with `follows_links`."""
    parent, name = os.path.split(path.rstrip(os.sep) or path)
    if follows_links or name in ("", ".", ".."):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(parent), name)


def is_inside(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def is_this_machine(host: str) -> bool:
    """Whether the IP address is one of this machine's own."""
    address = ip_address(_plain(host))
    if address.is_loopback or address.is_unspecified:
        return True
    interfaces = (each for listed in psutil.net_if_addrs().values() for each in listed)
    families = socket.AF_INET, socket.AF_INET6
    return any(
        _plain(each.address) == str(address) for each in interfaces if each.family in families
    )


def _plain(host: str) -> str:
    """Drops an IPv6 address's zone, and the prefix with which it can stand for an IPv4 one."""
    return host.removeprefix("::ffff:").partition("%")[0]
