"""Tells whether the processes that a test's code noted down are gone."""

import time

import psutil


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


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
