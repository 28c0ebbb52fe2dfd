"""`Sandbox`, which starts a sandbox's first process and supervises it from outside."""

import gc
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp
from threading import Thread

from ampcheck.drivers.sandbox import kernel, landlock, log, seccomp
from ampcheck.drivers.sandbox.caches import cache_folders, cache_variables
from ampcheck.drivers.sandbox.policy import Policy
from ampcheck.drivers.sandbox.supervisor import Supervisor
from ampcheck.integrations.trackers import trackers_off
from ampcheck.run.refusals import Refusal

_VARIABLES = {
    # These Hub clients are native code, whose requests cannot be told from uploads.
    "HF_HUB_DISABLE_XET": "1",
    "HF_HUB_ENABLE_HF_TRANSFER": "0",
    # The rest would try to write or send something that the script never asked for.
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "GIT_OPTIONAL_LOCKS": "0",
}
_CLEAN_UP_SECONDS = 2


@dataclass(frozen=True, kw_only=True)
class Openings:
    """What the user's settings allow a script, beyond reading."""

    writable: tuple[str, ...] = ()
    network: bool = False
    stays_writable: bool = False
    """Whether `writable` holds to the script's end, and not only for the compared steps."""


class Sandbox:
    """One sandbox, as the process that owns it sees it.

        sandbox = Sandbox(scratch, Openings(), os.environ, uses_gpu=False)
        process = sandbox.start(lambda: Popen(command, env=sandbox.environment))

    The kernel confines that process from its start. Before it runs any of the user's code, it must
    also call `inside.close(sandbox.policy)`.
    """

    def __init__(
        self, scratch: Path, openings: Openings, environment: Mapping[str, str], uses_gpu: bool
    ) -> None:
        scratch = scratch.resolve()
        folder = Path(mkdtemp(prefix="", dir=scratch))
        for needed in scratch / "added", *map(Path, openings.writable):
            with suppress(OSError):  # Landlock takes only folders that exist.
                needed.mkdir(parents=True, exist_ok=True)
        self.policy = Policy(
            scratch=str(scratch),
            folder=str(folder),
            caches=cache_folders(environment),
            writable=tuple(map(os.path.realpath, openings.writable)),
            network=openings.network,
            stays_writable=openings.stays_writable,
            is_confined=kernel.can_confine(),
        )
        self.environment = {
            **environment,
            **cache_variables(environment, folder, uses_gpu),
            **trackers_off(folder),
            **_VARIABLES,
            "TMPDIR": str(folder),
        }
        self._supervising: Thread | None = None

    def start(self, spawn: Callable[[], "subprocess.Popen[bytes]"]) -> "subprocess.Popen[bytes]":
        """Calls `spawn` in a confined thread, whose limits its child inherits.

        `spawn` must not open a file for writing, since nothing answers for its calls yet.
        """
        policy, is_supervised = self.policy, kernel.can_supervise()

        def confine_and_spawn() -> tuple[int | None, "subprocess.Popen[bytes]"]:
            if landlock.version():
                folders = [policy.scratch, *policy.writable, *policy.caches, "/dev", "/proc"]
                landlock.refuse_writes_outside(folders)
            return seccomp.install_filter() if is_supervised else None, spawn()

        with _no_finalizers(), ThreadPoolExecutor(1) as thread:
            listener, process = thread.submit(confine_and_spawn).result()
        if listener is not None:
            supervisor = Supervisor(replace(policy, root=process.pid))
            self._supervising = Thread(target=supervisor.serve, args=(listener,), daemon=True)
            self._supervising.start()
        return process

    def begin_run(self) -> None:
        """Opens the openings again, which the last run may have closed."""
        Path(self.policy.closed_mark).unlink(missing_ok=True)

    def take_refusals(self) -> list[Refusal]:
        """Returns what the run that has just ended was refused."""
        return log.take(self.policy)

    def wait_for_clean_up(self) -> None:
        """Call it once the sandbox's processes have been ended."""
        if self._supervising is not None:
            self._supervising.join(_CLEAN_UP_SECONDS)


@contextmanager
def _no_finalizers() -> Iterator[None]:
    """Pauses garbage collection, which could remove a temporary file from the confined thread."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
