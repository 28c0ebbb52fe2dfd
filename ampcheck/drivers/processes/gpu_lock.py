"""A lock that keeps other processes, such as xdist's workers, off a GPU during a measurement."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from hashlib import sha256
from pathlib import Path
from tempfile import gettempdir

from filelock import ReadWriteLock

from ampcheck.drivers.processes.environment import visible_gpus
from ampcheck.hardware.profile import Profile


@contextmanager
def turn_on(profile: Profile, *, alone: bool) -> Iterator[None]:
    """Locks a real GPU. Runs share the lock, and a measurement takes it `alone`."""
    if not (gpus := visible_gpus(profile)):
        yield
        return
    # One file for each user, who could not open another's.
    name = sha256(f"{Path.home()} {gpus[0]}".encode()).hexdigest()[:16]
    lock = ReadWriteLock(Path(gettempdir(), f"ampcheck-gpu-{name}.lock"), is_singleton=False)
    with closing(lock), lock.write_lock() if alone else lock.read_lock():
        yield
