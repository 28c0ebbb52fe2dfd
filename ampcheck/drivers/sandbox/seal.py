"""Cuts a trial off from the world, before it reaches the lines that upload and submit jobs.

A sealed process cannot use the network, cannot start a process other than a loader's workers, and
writes nothing to the `writable` folders. Python's own functions raise `Refused`, and the kernel
refuses whatever gets past them.
"""

import errno
import gc
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Container, Iterable
from functools import partial
from ipaddress import ip_address
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader

from ampcheck.drivers.sandbox import kernel, resources
from ampcheck.drivers.sandbox.protection import caches
from ampcheck.drivers.sandbox.redirection import current_overlay, real_files
from ampcheck.hooks.patching import Patches

_MOST_REFUSALS = 1000
"""Code that has been refused this often is retrying for ever."""
_LONGEST_PAUSE = 0.01


class Refused(PermissionError):
    """The script tried something that a sealed trial may not do."""


def refusal_behind(error: BaseException | None) -> PermissionError | None:
    """Libraries raise errors of their own for a refusal, so this looks at their causes too."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, PermissionError):
            return error
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None


class Seal:
    """Seals this process for the rest of its life, once `close` is called."""

    def __init__(self, folder: Path, writable: Iterable[str], has_ranks: bool) -> None:
        """`folder` is the scratch folder, in which the process may go on writing."""
        self._folder, self._has_ranks = folder.resolve(), has_ranks
        self._writable = [Path(each).resolve() for each in writable]
        self.is_closed = False
        self.on_stuck: Callable[[Refused], None] = lambda error: None
        """Called from the main thread if the script retries without end."""
        self._refusals = 0
        self._failure: str | None = None
        self._starts_a_loader = threading.local()

    def close(self, loader_workers: Container[int] = ()) -> str | None:
        """Closes all that it can. If something stays open, it returns a clause that says what.

        `loader_workers` are the ids of the processes that only load data.
        """
        if not kernel.can_refuse_the_network(self._has_ranks):
            return "only Linux with Landlock can keep a trial from uploading"
        if not self.is_closed:
            self.is_closed = True
            Patches().wrap(time, "sleep", self._sleep)
            try:
                self._close_files()
                self._close_network()
                self._close_processes()
            except OSError as error:
                self._failure = f"the system did not let ampcheck protect it ({error})"
        for pid, name in resources.subprocesses().items():
            if pid not in loader_workers:
                return f"a process that it started ({name}) could upload its files"
        for mapping in resources.mappings():
            if mapping.is_shared_and_written and self._is_writable(mapping.path):
                return f"it has mapped {mapping.path} into memory for writing"
        return self._failure

    def _is_writable(self, path: str | Path) -> bool:
        return any(Path(path).is_relative_to(folder) for folder in self._writable)

    def _close_files(self) -> None:
        if not self._writable:
            return
        still_writable = [self._folder]
        for cache in caches():
            holds_one = any(folder.is_relative_to(cache) for folder in self._writable)
            if not (holds_one or self._is_writable(cache)):
                still_writable.append(cache)
        overlay = current_overlay()
        with real_files():
            overlay.allow_writing_in(still_writable)
            for file in resources.open_files():
                if file.is_written and os.path.exists(file.path) and overlay.protected(file.path):
                    file.reopen(overlay.for_writing(file.path, keep=True))
            kernel.refuse_writes_outside(still_writable)

    def _close_network(self) -> None:
        """Ranks talk through native sockets, on ports that the system picks. Those stay open."""
        ports, of_python = range(0), set()
        if self._has_ranks:
            low, high = Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()
            ports = range(int(low), int(high) + 1)
            sockets = (each for each in gc.get_objects() if socket.socket in type(each).__mro__)
            of_python = {each.fileno() for each in sockets}
            kernel.refuse_ports_but(ports)
        else:
            kernel.refuse_network_sockets()
        for connection in resources.connections():
            peer = connection.peer
            if connection.is_unix:
                is_kept = self._is_own(peer)
            elif not self._has_ranks or connection.descriptor in of_python:
                is_kept = False
            else:
                is_kept = peer is None or (_is_loopback(peer[0]) and peer[1] in ports)
            if not is_kept:
                connection.cut()
        patches = Patches()
        for name in "connect", "connect_ex", "sendto":
            patches.wrap(socket.socket, name, self._reach)
        patches.wrap(socket, "getaddrinfo", partial(self._refuse, "use the network"))

    def _is_own(self, address: Any) -> bool:
        """Loader workers hand over their batches through Unix sockets in the scratch folder."""
        if isinstance(address, tuple):
            return False
        path = os.fsdecode(address)
        return path.startswith("\0") or Path(path).resolve().is_relative_to(self._folder)

    def _reach(self, original: Any, own_end: socket.socket, *args: Any) -> Any:
        if not self._is_own(args[-1]):
            self._refuse("use the network")
        return original(own_end, *args)

    def _close_processes(self) -> None:
        """Python itself may still be started, since a spawned loader worker is a new Python."""
        linkers = (Path(each.path) for each in resources.mappings() if "/ld-" in each.path)
        shared_memory_manager = Path(torch.__file__).parent / "bin" / "torch_shm_manager"
        kernel.refuse_programs_but([Path(sys.executable), shared_memory_manager, *linkers])
        patches = Patches()
        patches.wrap(DataLoader, "__iter__", self._start_loader)
        patches.wrap(subprocess.Popen, "__init__", self._start_process)
        patches.wrap(BaseProcess, "start", self._start_process)
        for name in "system", "fork", "forkpty", "execv", "execve", "posix_spawn", "posix_spawnp":
            patches.wrap(os, name, self._start_process)

    def _start_loader(self, original: Any, loader: DataLoader[Any]) -> Any:
        self._starts_a_loader.value = True
        try:
            return original(loader)
        finally:
            self._starts_a_loader.value = False

    def _start_process(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(self._starts_a_loader, "value", False):
            self._refuse("start a process")
        return original(*args, **kwargs)

    def _refuse(self, action: str, *args: Any, **kwargs: Any) -> NoReturn:
        error = Refused(errno.EPERM, f"for safety, this part of a trial may not {action}")
        if threading.current_thread() is threading.main_thread():
            self._refusals += 1
            if self._refusals > _MOST_REFUSALS:
                self.on_stuck(error)
        raise error

    def _sleep(self, original: Any, seconds: float) -> None:
        """Clients wait for minutes between their retries, none of which can succeed."""
        is_retrying = self._refusals and threading.current_thread() is threading.main_thread()
        original(min(seconds, _LONGEST_PAUSE) if is_retrying else seconds)


def _is_loopback(host: str) -> bool:
    return ip_address(host.removeprefix("::ffff:")).is_loopback
