"""The executor for a model module."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import torch

from ampcheck.cases.settings import Settings
from ampcheck.cases.source import CaseSource, ModuleSource
from ampcheck.drivers.base import Executor, OnStep
from ampcheck.drivers.lacking import lacking_library
from ampcheck.drivers.loop import Loop
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import FP32, Mode
from ampcheck.hardware.profile import Profile
from ampcheck.hooks.patching import Patches
from ampcheck.performance.probe import Figure, Probe
from ampcheck.performance.tracing import StepFailed, Traced, Tracer, step_failures
from ampcheck.performance.workload import Stepper, Workload
from ampcheck.run.loading import STAND_INS
from ampcheck.run.plan import Fp32Region, Plan
from ampcheck.run.precision import precision
from ampcheck.run.record import Run

LARGE_MODEL = 10_000_000
"""The number of weights from which a run takes seconds, and its garbage is worth collecting."""


class Module(Executor):
    """Calls a module's functions in this process."""

    def __init__(
        self,
        source: CaseSource,
        settings: Settings,
        folder: Path,
        progress: Callable[[str], None],
    ) -> None:
        super().__init__(settings, folder, progress)
        self.source = source
        self._loop = Loop(source, settings, folder)
        self._workload = Workload(source, settings)
        self._tracers: dict[tuple[Fp32Region, ...], Tracer] = {(): Tracer(self._workload, progress)}
        self._device: torch.device | None = None
        self._steppers: dict[Mode, Stepper] = {}
        """The open device and each mode's model, inside `keeping_models`."""
        self._model_size = 0
        self._uncollected_weights = 0

    def run(self, profile: Profile, plan: Plan, on_step: OnStep, weights: Path | None) -> Run:
        run = self._loop.run(profile, plan, on_step, weights)
        self._free_old_models(run)
        if profile.real or not isinstance(self.source, ModuleSource):
            return run
        provided = STAND_INS[self.source.path]
        in_fp32 = partial(self._loop.run, profile, Plan(mode=FP32, steps=1), on_step, None)
        if not (library := lacking_library(run, provided, in_fp32)):
            return run
        provided.append(library)
        return self.run(profile, plan, on_step, weights)

    def _free_old_models(self, run: Run) -> None:
        """Collects garbage once the finished runs' models add up to a large one.

        Optimizers and hooks form cycles. Python counts objects and not bytes, so by itself it would
        let dozens of models pile up.
        """
        # A run that skips steps, or that crashes early, records no sizes.
        self._model_size = max(self._model_size, run.model_size)
        self._uncollected_weights += self._model_size
        if self._uncollected_weights > LARGE_MODEL:
            gc.collect()
            self._uncollected_weights = 0

    def trace(self, profile: Profile, mode: Mode, in_fp32: tuple[Fp32Region, ...] = ()) -> Traced:
        if in_fp32 not in self._tracers:
            workload = Workload(self.source, self.settings, in_fp32)
            self._tracers[in_fp32] = Tracer(workload, self.progress)
        try:
            if self._will_be_weighed_by_a_trace(profile, mode):
                with suppress(StepFailed):
                    return self._tracers[in_fp32].as_given(profile, mode)
            return self._tracers[in_fp32].traced(profile, mode)
        finally:
            self.is_meta, self.data_size = bool(self._tracers[()].is_meta), self._workload.data_size

    def is_on_meta(self) -> bool:
        with suppress(StepFailed):
            self.trace(find_profile("a100"), FP32)
        return self.is_meta

    def _will_be_weighed_by_a_trace(self, profile: Profile, mode: Mode) -> bool:
        """Whether `memory` will trace a real step, which can then serve the estimates too.

        FP32 is left out: it is also traced to explain why a GPU's step fails, for a model of any
        size.
        """
        return profile.is_cpu and mode != FP32 and not (self.settings.batch_size or self.is_meta)

    def trace_as_given(self, profile: Profile, mode: Mode) -> Traced:
        return self._tracers[()].as_given(profile, mode)

    def drive(self, profile: Profile, mode: Mode, probe: Probe[Figure], size: int | None) -> Figure:
        if self._device is None:
            with self.keeping_models(profile):
                return self.drive(profile, mode, probe, size)
        in_mode = precision(mode, self._device.type, widens=not probe.is_passive)
        with in_mode as regions, Patches() as patches:
            probe.open(self._device, regions.seen)
            if mode not in self._steppers:
                self._steppers[mode] = self._workload.stepper(mode, self._device, size)
            probe.begin(self._steppers[mode].model, patches)
            return self._steppers[mode].drive(probe)

    @contextmanager
    def keeping_models(self, profile: Profile) -> Iterator[bool]:
        with step_failures(), self._workload.on(profile) as self._device:
            try:
                yield True
            finally:
                self._device, self._steppers = None, {}

    def loader_ms(self, profile: Profile) -> float | None:
        with self._workload.on(profile):
            found = self._workload.loader_ms()
        return found and found * (self.size or 1) / (self.data_size or 1)

    def with_settings(self, settings: Settings) -> "Module":
        return Module(self.source, settings, self.folder, self.progress)

    def close(self) -> None:
        self._loop.close()
        self._workload.close()
