"""Notices when native code opens a file that the script has since rewritten or deleted.

Such code bypasses the redirection, so it gets the user's file and not the script's version.
Linux's inotify tells of every such `open`, whichever library or subprocess makes it.
"""

import ctypes
import os
import struct
import sys
from contextlib import suppress

_IN_OPEN, _IN_ONESHOT = 0x20, 0x8000_0000
_EVENT = struct.Struct("iIII")


class StaleReads:
    """Watches the user's files that an overlay hides. It finds nothing on other systems."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._paths: dict[int, str] = {}

    def watch(self, path: str) -> None:
        if sys.platform != "linux" or not os.path.isfile(path):
            return
        libc = ctypes.CDLL(None)
        if self._descriptor is None:
            self._descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        mask = ctypes.c_uint32(_IN_OPEN | _IN_ONESHOT)
        self._paths[libc.inotify_add_watch(self._descriptor, os.fsencode(path), mask)] = path

    def opened(self) -> list[str]:
        """The watched files that have been opened."""
        events = b""
        if self._descriptor is not None:
            with suppress(OSError):
                events = os.read(self._descriptor, 256 * _EVENT.size)
        opened = (watch for watch, mask, _, _ in _EVENT.iter_unpack(events) if mask & _IN_OPEN)
        return [self._paths[watch] for watch in opened]


def stale_read_message(path: str, against: str | None = None) -> str:
    """`against` names the revision, if the run's files were those of another one."""
    if against is not None:
        return (
            f"{path} differs at {against}, and native code or another process opened the working "
            "tree's version while that revision ran. ampcheck can give a revision's files only to "
            "Python and a few libraries. Read it with Python's open(), or if another program such "
            "as an editor opened it, run the check again."
        )
    return (
        f"The script changed {path}, and native code or a subprocess then opened that file. It "
        "got your old version, because ampcheck redirects only what Python and a few libraries "
        "read. Name the file's folder in the `writable` setting, or read it with Python's open()."
    )
