"""Tells whether the processes that a test's code noted down are gone."""

import subprocess
import time


def is_running(pid):
    listed = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return bool(listed.stdout.strip()) and not listed.stdout.strip().startswith("Z")


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def assert_all_ended(folder, pattern="*.pid"):
    """Each file is named after a process's id."""
    files = list(folder.glob(pattern))
    assert files, "no process noted its id"
    assert wait_for(lambda: not any(is_running(file.stem) for file in files), 20)
    for file in files:
        file.unlink()
