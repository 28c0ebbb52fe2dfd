"""Asks Linux to refuse what native code and subprocesses would do past Python's patches.

Landlock refuses writes, programs and TCP ports, and seccomp refuses sockets. Neither needs
privileges, both pass to every child process, and neither can be undone.
"""

import ctypes
import os
import platform
import socket
import struct
import sys
from collections.abc import Iterable
from errno import EPERM
from functools import cache
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_PATH_RULE, _PORT_RULE = 1, 2
_EXECUTE, _WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1, 1 << 1, 0x1FF0, 1 << 13, 1 << 14
_CONNECT_TCP = 1 << 1
_LANDLOCK_ALL_THREADS = 1 << 3
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_AND_SOCKET = {"x86_64": (317, 41), "aarch64": (277, 198)}
"""The numbers of these two system calls, for each processor."""


def landlock_version() -> int:
    """0 where it is missing. The first version refuses every move between folders: no use here."""
    version = _call(_CREATE_RULESET, None, 0, 1) if sys.platform == "linux" else 0
    return version if version >= 2 else 0


def can_refuse_the_network(has_ranks: bool) -> bool:
    if has_ranks:
        return landlock_version() >= 4
    return landlock_version() > 0 and platform.machine() in _SECCOMP_AND_SOCKET


def refuse_writes_outside(folders: Iterable[Path]) -> None:
    rights = _WRITE_FILE | _REMOVE_AND_MAKE | _REFER
    rights |= _TRUNCATE if landlock_version() >= 3 else 0
    _allow_only(dict.fromkeys([*folders, Path("/dev"), Path("/proc")], rights), rights)


def refuse_programs_but(programs: Iterable[Path]) -> None:
    # Any ruleset refuses moves between folders, unless it grants them.
    _allow_only({Path("/"): _REFER} | dict.fromkeys(programs, _EXECUTE), _EXECUTE | _REFER)


def _allow_only(rights_by_path: dict[Path, int], handled: int) -> None:
    ruleset = _checked(_CREATE_RULESET, struct.pack("=Q", handled), 8, 0)
    for path, rights in rights_by_path.items():
        if os.path.exists(path):
            descriptor = os.open(path, os.O_PATH)
            _call(_ADD_RULE, ruleset, _PATH_RULE, struct.pack("=Qi", rights, descriptor), 0)
            os.close(descriptor)
    _restrict(ruleset)


def refuse_ports_but(ports: range) -> None:
    """Applies to TCP connections that are made from now on."""
    ruleset = _checked(_CREATE_RULESET, struct.pack("=QQ", _REFER, _CONNECT_TCP), 16, 0)
    root = os.open("/", os.O_PATH)
    _call(_ADD_RULE, ruleset, _PATH_RULE, struct.pack("=Qi", _REFER, root), 0)
    os.close(root)
    for port in ports:
        _call(_ADD_RULE, ruleset, _PORT_RULE, struct.pack("=QQ", _CONNECT_TCP, port), 0)
    _restrict(ruleset)


def _restrict(ruleset: int) -> None:
    """Before version 8, threads that are already running stay as free as they were."""
    _libc().prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _checked(_RESTRICT_SELF, ruleset, _LANDLOCK_ALL_THREADS if landlock_version() >= 8 else 0)
    os.close(ruleset)


def refuse_network_sockets() -> None:
    """No thread can then make a socket other than a Unix one, which loader workers need."""
    seccomp, make_socket = _SECCOMP_AND_SOCKET[platform.machine()]
    load, jump_if_equal, answer = 0x20, 0x15, 0x06
    call_number, first_argument, fail_with, allow = 0, 16, 0x0005_0000, 0x7FFF_0000
    # Each is an instruction, how many to skip if it holds and if it does not, and its operand.
    instructions = [
        (load, 0, 0, call_number),
        (jump_if_equal, 0, 3, make_socket),
        (load, 0, 0, first_argument),
        (jump_if_equal, 1, 0, socket.AF_UNIX),
        (answer, 0, 0, fail_with | EPERM),
        (answer, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *i) for i in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    set_filter, for_all_threads = 1, 1
    _libc().prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    if _checked(seccomp, set_filter, for_all_threads, program):
        raise OSError("A thread has a seccomp filter of its own.")


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _call(*arguments: int | bytes | None) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    return int(_libc().syscall(*words))


def _checked(*arguments: int | bytes | None) -> int:
    if (result := _call(*arguments)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
