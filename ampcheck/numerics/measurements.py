"""A case's time and memory, measured or estimated once for all its targets."""

from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial

import torch

from ampcheck.drivers.base import Executor
from ampcheck.drivers.processes.gpu_lock import turn_on
from ampcheck.hardware.modes import BASELINE, Mode
from ampcheck.hardware.profile import Profile
from ampcheck.performance.cost.memory import live_peak
from ampcheck.performance.estimates import Estimator
from ampcheck.performance.footprint import Footprint, MemoryGauge, release_memory
from ampcheck.performance.kernels import KernelProbe, Kernels, can_profile
from ampcheck.performance.timing import Rounds, Stopwatch, Timing, time_in_turns
from ampcheck.performance.tracing import StepFailed


class Measurements:
    """Remembers what an executor measured, since most targets share a baseline and a loader."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._loader_ms: list[float | None] = []
        self._kernels: dict[tuple[Profile, Mode], Kernels | None] = {}
        self.estimator = Estimator(executor.trace, executor.ranks_beside_trace)
        self.footprint = cache(self._footprint)

    def _footprint(self, profile: Profile, mode: Mode) -> Footprint | None:
        """A step's peak on a real device. None if it runs out of memory."""
        executor = self._executor
        if profile.is_cpu:  # Its allocator keeps no peak, so the peak is read off a trace.
            peak = live_peak(executor.trace_as_given(profile, mode).trace)
            return Footprint(allocated=peak, reserved=peak)
        footprint = None
        with turn_on(profile, alone=True):
            try:
                footprint = executor.drive(profile, mode, MemoryGauge(), executor.size)
            except StepFailed as failure:
                if not isinstance(failure.error, torch.OutOfMemoryError):
                    raise
            release_memory()  # Only now: the exception's traceback held the step's tensors.
        return footprint

    def time(self, profile: Profile, mode: Mode, size: int | None, rounds: Rounds) -> Timing:
        """Rounds of the baseline and of the mode in turn, on a real device."""
        drive = partial(self._executor.drive, profile, size=size)
        with turn_on(profile, alone=True), self._executor.keeping_models(profile) as keeps_models:
            return time_in_turns(drive, mode, rounds, keeps_models)

    def baseline_ms(self, profile: Profile, size: int | None) -> float:
        """One round of the baseline alone."""
        with turn_on(profile, alone=True):
            return self._executor.drive(profile, BASELINE, Stopwatch(1, warm_ups=1), size)[0]

    def kernels(self, profile: Profile, mode: Mode) -> Kernels | None:
        """None where no real GPU can run the step under the profiler. Estimates serve then."""
        if (profile, mode) not in self._kernels:
            found = None
            if profile.real and not profile.is_cpu and not self._executor.is_meta and can_profile():
                # Timing or weighing the step reports why it fails.
                with suppress(StepFailed), turn_on(profile, alone=True):
                    found = self._executor.drive(profile, mode, KernelProbe(), self._executor.size)
            self._kernels[profile, mode] = found if found and found.busy_ms else None
        return self._kernels[profile, mode]

    @cached_property
    def as_given(self) -> Executor:
        """The case without the `batch_size` setting, to tell whether resizing broke it."""
        executor = self._executor
        if not executor.settings.batch_size:
            return executor
        return executor.with_settings(replace(executor.settings, batch_size=None))

    def loader_ms(self, profile: Profile) -> float | None:
        """The time to load a batch, which no profile changes. None where it cannot be told."""
        if not self._loader_ms:
            self._loader_ms.append(self._executor.loader_ms(profile))
        return self._loader_ms[0]
