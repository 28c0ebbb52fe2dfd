"""Lets a process in the middle of a script be forked many times, each time from the same state.

A fork copies memory and nothing else. So each child gets its own files, file positions and
semaphores, and a process that holds anything else of that kind is not forked at all.
"""

import ctypes
import mmap
import os
import shutil
import threading
from contextlib import suppress
from pathlib import Path

from ampcheck.drivers.sandbox import resources
from ampcheck.drivers.sandbox.redirection import current_overlay, real_files
from ampcheck.hooks.isolation import save_random_state

_SEMAPHORE = "/dev/shm/sem."
_SCRIPTS_FILES = ("files", "files.removed", "tmp")
_GRACE_SECONDS = 0.2
_MAP_FIXED, _OMP_PAUSE_HARD = 0x10, 2


class CannotFork(Exception):
    """The process holds something that its children could not each have for themselves."""


class Snapshot:
    """Make it before the first fork, and call `restore` in each child, one child at a time."""

    def __init__(self, scratch: Path) -> None:
        """`scratch` is the folder that `begin_run` was given."""
        _require_one_thread()
        if resources.subprocesses():
            raise CannotFork("It has subprocesses.")
        shared = [each for each in resources.mappings() if each.is_shared_and_written]
        if not all(each.path.startswith(_SEMAPHORE) for each in shared):
            raise CannotFork("It has shared memory.")
        self._semaphores = {each: ctypes.string_at(each.start, each.size) for each in shared}
        self._scratch, self._kept = scratch, scratch / "snapshot"
        with real_files():
            self._files, self._folder = resources.open_files(), os.getcwd()
            if any(file.is_written and not os.path.exists(file.path) for file in self._files):
                raise CannotFork("It writes to a temporary file that has no name.")
            try:
                self._kept.mkdir()
                _copy_files(scratch, self._kept)
            except OSError as error:
                raise CannotFork(f"Its files cannot be copied: {error}") from None
        self._restore_random_state = save_random_state()  # A fork reseeds Python's generator.

    def restore(self) -> None:
        with real_files():
            _copy_files(self._kept, self._scratch)
            os.chdir(self._folder)
            for file in self._files:
                file.reopen(file.path if file.is_written else f"/proc/self/fd/{file.descriptor}")
            current_overlay().reload()
        for connection in resources.connections():
            connection.cut()  # A pool of connections notices that, and makes new ones.
        for semaphore, contents in self._semaphores.items():
            _remap(semaphore, contents)  # A child that is killed may be holding tqdm's lock.
        self._restore_random_state()


def _require_one_thread() -> None:
    """tqdm's monitor only redraws progress bars, so no child will miss it."""
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and type(thread).__name__ != "TMonitor":
            with suppress(RuntimeError, AssertionError):  # Python did not start it.
                thread.join(_GRACE_SECONDS)
            if thread.is_alive():
                raise CannotFork("It has other threads.")
    # A child would wait for ever for the threads of GNU's OpenMP, so those are ended here.
    for path in {each.path for each in resources.mappings() if "libgomp" in each.path}:
        if not hasattr(library := ctypes.CDLL(path), "omp_pause_resource_all"):
            raise CannotFork("Its OpenMP threads cannot be ended.")
        library.omp_pause_resource_all(_OMP_PAUSE_HARD)


def _copy_files(source: Path, target: Path) -> None:
    for name in _SCRIPTS_FILES:
        shutil.rmtree(target / name, ignore_errors=True)
        (target / name).unlink(missing_ok=True)
        if (source / name).is_dir():
            shutil.copytree(source / name, target / name, symlinks=True)
        elif (source / name).exists():
            shutil.copy2(source / name, target / name)


def _remap(mapping: resources.Mapping, contents: bytes) -> None:
    """Puts new shared memory at the same address."""
    rights = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS | _MAP_FIXED
    address, size = ctypes.c_void_p(mapping.start), ctypes.c_size_t(mapping.size)
    ctypes.CDLL(None).mmap(address, size, rights, flags, -1, ctypes.c_long(0))
    ctypes.memmove(mapping.start, contents, mapping.size)
