"""Runs one job in a worker that has this process's terminal, and ends as Python would."""

import pickle
import signal
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from ampcheck.drivers.processes.launcher import kill_group, start_server
from ampcheck.drivers.processes.result import WorkerResult
from ampcheck.drivers.processes.server import Setup
from ampcheck.drivers.processes.worker import JOB, RESULT, Job

_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


def run_in_the_foreground(setup: Setup, environment: Mapping[str, str], job: Job) -> WorkerResult:
    """Returns once the worker has ended. Until then, signals for this process go to the worker."""
    outcome = WorkerResult(folder=setup.folder / "run" / "0")
    outcome.folder.mkdir(parents=True)
    (outcome.folder / JOB).write_bytes(pickle.dumps(job))
    setup = replace(setup, only_job=outcome.folder, has_terminal=True)
    process, sandbox = start_server(setup, environment)

    def forward(number: int, frame: Any) -> None:
        with suppress(OSError, ValueError):  # Windows sends Ctrl-C to the worker by itself.
            process.send_signal(number)

    with ExitStack() as stack:
        for number in (getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)):
            stack.callback(signal.signal, number, signal.signal(number, forward))
        outcome.status = process.wait()
    if (outcome.folder / RESULT).exists():
        outcome.read_result()
    if sandbox is not None:
        kill_group(process.pid)
        sandbox.wait_for_clean_up()
        outcome.refusals = sandbox.take_refusals()
    return outcome
