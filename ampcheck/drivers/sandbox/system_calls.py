"""Makes the Linux system calls for which Python has no function."""

import ctypes
import os
from functools import cache

_PR_SET_NO_NEW_PRIVS = 38


@cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def system_call(number: int, *arguments: int | bytes | None) -> int:
    """Returns the call's result, or raises `OSError`."""
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if (result := int(libc().syscall(ctypes.c_long(number), *words))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def give_up_privileges() -> None:
    """Keeps this thread's children from gaining rights, as through sudo.

    Landlock and seccomp both demand that of an ordinary user.
    """
    libc().prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
