"""Measures or estimates a case's time and memory, once for all its targets."""

from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial

import torch

from ampcheck.drivers.base import Executor
from ampcheck.drivers.processes.turns import turn_on
from ampcheck.hardware.modes import BASELINE, Mode
from ampcheck.hardware.profile import Profile
from ampcheck.performance.cost.memory import live_peak
from ampcheck.performance.estimates import Estimator
from ampcheck.performance.footprint import Footprint, MemoryGauge, release_memory
from ampcheck.performance.kernels import KernelProbe, Kernels, can_profile
from ampcheck.performance.timing import Rounds, Stopwatch, Timing, time_in_turns
from ampcheck.performance.tracing import StepFailed


class Measurements:
    """Caches what an executor measured, since most targets share a baseline and a data loader."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._loader_ms: list[float | None] = []
        self._kernels: dict[tuple[Profile, Mode], Kernels | None] = {}
        self.estimator = Estimator(executor.trace, executor.ranks_beside_trace)
        self.footprint = cache(self._footprint)

    def _footprint(self, profile: Profile, mode: Mode) -> Footprint | None:
        """Measures a step's peak memory on a real device. Returns None if it runs out of memory."""
        executor = self._executor
        if profile.is_cpu:  # The CPU allocator records no peak, so compute it from a trace.
            peak = live_peak(executor.trace_as_given(profile, mode).trace)
            return Footprint(allocated=peak, reserved=peak)
        footprint = None
        with turn_on(profile, alone=True):
            try:
                footprint = executor.drive(profile, mode, MemoryGauge(), executor.size)
            except StepFailed as failure:
                if not isinstance(failure.error, torch.OutOfMemoryError):
                    raise
            release_memory()  # Until now, the exception's traceback held the step's tensors.
        return footprint

    def time(self, profile: Profile, mode: Mode, size: int | None, rounds: Rounds) -> Timing:
        """Times the baseline and the mode in alternating rounds, on a real device."""
        drive = partial(self._executor.drive, profile, size=size)
        with turn_on(profile, alone=True), self._executor.keeping_models(profile) as keeps_models:
            return time_in_turns(drive, mode, rounds, keeps_models)

    def baseline_ms(self, profile: Profile, size: int | None) -> float:
        """Times one round of the baseline alone."""
        with turn_on(profile, alone=True):
            return self._executor.drive(profile, BASELINE, Stopwatch(1, warm_ups=1), size)[0]

    def kernels(self, profile: Profile, mode: Mode) -> Kernels | None:
        """Returns the kernels that the profiler saw, or None if no real GPU can profile the step.

        The checks then use estimates.
        """
        if (profile, mode) not in self._kernels:
            found = None
            if profile.real and not profile.is_cpu and not self._executor.is_meta and can_profile():
                # If the step fails, the `speed` or `memory` check reports why.
                with suppress(StepFailed), turn_on(profile, alone=True):
                    found = self._executor.drive(profile, mode, KernelProbe(), self._executor.size)
            self._kernels[profile, mode] = found if found and found.busy_ms else None
        return self._kernels[profile, mode]

    @cached_property
    def as_given(self) -> Executor:
        """The case without the `batch_size` setting, to find out whether resizing broke it."""
        executor = self._executor
        if not executor.settings.batch_size:
            return executor
        return executor.with_settings(replace(executor.settings, batch_size=None, batch_shape=None))

    def loader_ms(self, profile: Profile) -> float | None:
        """Returns the time to load a batch, or None if it is unknown.

        It is the same on all GPUs.
        """
        if not self._loader_ms:
            self._loader_ms.append(self._executor.loader_ms(profile))
        return self._loader_ms[0]
