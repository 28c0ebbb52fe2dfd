"""Has Linux pause the system calls that reach outside a process, and ask whether they may go on.

This is seccomp's user notification, which seccomp_unotify(2) describes. It needs no privileges.
A filter picks the calls, and `supervisor.py` answers for them.
"""

import ctypes
import errno
import os
import platform
import select
import signal
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ampcheck.drivers.sandbox.policy import WRITING
from ampcheck.drivers.sandbox.system_calls import give_up_privileges, system_call

_PROCESSORS = {"x86_64": (0, 0xC000_003E), "aarch64": (1, 0xC000_00B7)}
"""For each processor, its column in the tables below and the kernel's code for it."""
_SECCOMP = (317, 277)
_PAUSED = {
    "open": (2, None),
    "creat": (85, None),
    "openat": (257, 56),
    "truncate": (76, 45),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "rmdir": (84, None),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "link": (86, None),
    "linkat": (265, 37),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "connect": (42, 203),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
    "kill": (62, 129),
    "tkill": (200, 130),
    "tgkill": (234, 131),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "pidfd_send_signal": (424, 424),
}
_ONLY_IF = {"open": (1, WRITING), "openat": (2, WRITING), "sendto": (5, 0xFFFF_FFFF)}
"""The calls that are paused only if this argument has one of these bits: a write, or an address."""
_ABSENT = {
    "io_uring_setup": (425, 425),
    "openat2": (437, 437),
    "ptrace": (101, 117),
    "mount": (165, 40),
    "umount2": (166, 39),
    "reboot": (169, 142),
}
"""These fail as on a kernel that lacks them. Programs fall back from the first two."""
_NEWEST_KNOWN = 462
"""Later calls fail in that way too, since some of them are new ways to change a file."""

_OURS = 0x616D_7063
"""A `kill` with this third argument, which the kernel ignores, comes from `kill_own`."""

_LOAD, _IF_EQUAL, _IF_GREATER, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
_NUMBER, _PROCESSOR, _ARGUMENTS = 0, 4, 16
_ALLOW, _PAUSE, _FAIL = 0x7FFF_0000, 0x7FC0_0000, 0x0005_0000 | errno.ENOSYS
_SET_FILTER = 1
_KEEP_SPECULATING, _NEW_LISTENER, _WAIT_UNINTERRUPTED = 1 << 2, 1 << 3, 1 << 5
_RECEIVE, _SEND, _GO_ON = 0xC050_2100, 0xC018_2101, 1
_NOTIFICATION, _RESPONSE = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")


class PausedCall(NamedTuple):
    """A system call that waits for its answer."""

    id: int
    thread: int
    name: str
    arguments: tuple[int, ...]


def knows_this_processor() -> bool:
    return platform.machine() in _PROCESSORS and struct.calcsize("P") == 8


def kill_own(pid: int) -> None:
    """Kills a process that ampcheck has started, or with a negative id its group.

    It asks no supervisor, since workers have to be ended also when the supervisor has been killed.
    """
    if sys.platform == "linux" and knows_this_processor():
        column, _ = _PROCESSORS[platform.machine()]
        system_call(_PAUSED["kill"][column] or 0, pid, signal.SIGKILL, _OURS)
    else:
        os.kill(pid, signal.SIGKILL)


def install_filter() -> int:
    """Filters this thread and every process that it starts, and returns the listener.

    It raises `OSError` before Linux 5.19, and under another program's listener.
    """
    column, _ = _PROCESSORS[platform.machine()]
    instructions = [struct.pack("=HBBI", *each) for each in _instructions()]
    code = ctypes.create_string_buffer(b"".join(instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    give_up_privileges()
    flags = _KEEP_SPECULATING | _NEW_LISTENER | _WAIT_UNINTERRUPTED
    return system_call(_SECCOMP[column], _SET_FILTER, flags, program)


def _instructions() -> Iterator[tuple[int, int, int, int]]:
    """Yields each opcode, how many to skip if it holds and if it does not, and its operand."""
    column, processor = _PROCESSORS[platform.machine()]
    yield from [(_LOAD, 0, 0, _PROCESSOR), (_IF_EQUAL, 1, 0, processor), (_RETURN, 0, 0, _FAIL)]
    yield from [(_LOAD, 0, 0, _NUMBER), (_IF_GREATER, 0, 1, _NEWEST_KNOWN), (_RETURN, 0, 0, _FAIL)]
    for name, numbers in (_PAUSED | _ABSENT).items():
        if (number := numbers[column]) is None:
            continue
        if name == "kill":
            yield from [(_IF_EQUAL, 0, 4, number), (_LOAD, 0, 0, _ARGUMENTS + 8 * 2)]
            yield from [(_IF_EQUAL, 1, 0, _OURS), (_RETURN, 0, 0, _PAUSE), (_RETURN, 0, 0, _ALLOW)]
        elif name in _ONLY_IF:
            argument, bits = _ONLY_IF[name]
            yield from [(_IF_EQUAL, 0, 4, number), (_LOAD, 0, 0, _ARGUMENTS + 8 * argument)]
            yield from [(_IF_ANY_BIT, 0, 1, bits), (_RETURN, 0, 0, _PAUSE), (_RETURN, 0, 0, _ALLOW)]
        else:
            yield _IF_EQUAL, 0, 1, number
            yield _RETURN, 0, 0, _PAUSE if name in _PAUSED else _FAIL
    yield _RETURN, 0, 0, _ALLOW


def paused_calls(listener: int) -> Iterator[PausedCall]:
    """Yields the calls as they come, until no filtered process is left."""
    import fcntl

    column, _ = _PROCESSORS[platform.machine()]
    names = {numbers[column]: name for name, numbers in _PAUSED.items()}
    waiting = select.poll()
    waiting.register(listener, select.POLLIN)
    while not waiting.poll()[0][1] & select.POLLHUP:
        notification = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(listener, _RECEIVE, notification)
        except OSError:
            continue  # The caller has been interrupted or killed meanwhile.
        call_id, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
        yield PausedCall(call_id, thread, names[number], tuple(arguments))


def answer(listener: int, call: PausedCall, error: int) -> None:
    """Makes the call fail with this error number, or lets it go on if that is 0."""
    import fcntl

    with suppress(OSError):  # The caller has been killed meanwhile.
        fcntl.ioctl(listener, _SEND, _RESPONSE.pack(call.id, 0, -error, 0 if error else _GO_ON))
