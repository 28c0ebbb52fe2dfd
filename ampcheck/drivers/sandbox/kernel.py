"""Finds out what this system's kernel can enforce, and says what it cannot. It needs no torch."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from ampcheck.drivers.sandbox import landlock, seccomp

SCRATCH_PARENT = "/tmp" if sys.platform == "darwin" else None
"""A script's TMPDIR lies inside its scratch folder. Below macOS's own, the path of torch's
shared-memory socket would pass the 104 bytes that a socket's path may have."""


@cache
def can_supervise() -> bool:
    """Whether this process can answer for its children's system calls, found by trying it."""
    if sys.platform != "linux" or not seccomp.knows_this_processor():
        return False
    waiting = [sys.executable, "-I", "-S", "-c", "import os; os.read(0, 1)"]
    try:
        with ThreadPoolExecutor(1) as thread:  # The filter stays with the thread.
            os.close(thread.submit(seccomp.install_filter).result())
        with subprocess.Popen(waiting, stdin=subprocess.PIPE) as child:
            os.close(os.open(f"/proc/{child.pid}/mem", os.O_RDONLY))
    except OSError:
        return False
    return True


def can_confine() -> bool:
    """Whether the kernel can hold native code and subprocesses to the whole policy."""
    return landlock.version() > 0 and can_supervise()


def gaps() -> str | None:
    """Returns a warning if this machine cannot enforce the whole policy."""
    if can_confine():
        return None
    limit = "Most subprocesses are therefore refused"
    if can_supervise():
        return f"This kernel has Landlock switched off, or was built without it. {limit}."
    if landlock.version():
        return (
            "This system does not let ampcheck use seccomp's user notification. "
            f"{limit}, and native code can use the network, send signals, change the modes and "
            "times of files, and change what is in the caches and /dev."
        )
    return (
        "This system has neither Landlock nor seccomp's user notification, which need Linux 5.19, "
        f"so only what passes through Python is held back. {limit}, and native code that ampcheck "
        "does not redirect can change your files and use the network."
    )
