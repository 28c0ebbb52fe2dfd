"""Locks with which processes, such as xdist's workers, take turns on a GPU or on a project."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from hashlib import sha256
from pathlib import Path
from tempfile import gettempdir

from filelock import ReadWriteLock

from ampcheck.drivers.processes.environment import visible_gpus
from ampcheck.hardware.profile import Profile


def turn_on(profile: Profile, *, alone: bool) -> AbstractContextManager[None]:
    """Locks a real GPU. Runs share the lock, and a measurement takes it `alone`."""
    gpus = visible_gpus(profile)
    return _turn("gpu", gpus[0], alone) if gpus else nullcontext()


def turn_in(project: Path, *, alone: bool) -> AbstractContextManager[None]:
    """Locks a project's files. A test that runs another revision takes the lock `alone`.

    It has to notice when its native code opens a changed file, and Linux reports an `open` without
    saying by which process.
    """
    return _turn("project", project, alone)


@contextmanager
def _turn(kind: str, subject: object, alone: bool) -> Iterator[None]:
    # One file for each user, who could not open another's.
    name = sha256(os.fsencode(f"{Path.home()} {subject}")).hexdigest()[:16]
    lock = ReadWriteLock(Path(gettempdir(), f"ampcheck-{kind}-{name}.lock"), is_singleton=False)
    with closing(lock), lock.write_lock() if alone else lock.read_lock():
        yield
