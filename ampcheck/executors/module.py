"""The executor for a model module."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ampcheck.cases.settings import Settings
from ampcheck.cases.source import CaseSource
from ampcheck.executors.base import Executor, OnStep, footprint_of_trace
from ampcheck.executors.loop import Loop
from ampcheck.hardware.modes import FP32, Mode
from ampcheck.hardware.profile import Profile
from ampcheck.measure.footprint import Footprint, measure_footprint
from ampcheck.measure.kernels import Kernels, profile_step
from ampcheck.measure.timing import Rounds, Timing, time_steps
from ampcheck.measure.tracing import StepFailed, Traced, Tracer, step_failures
from ampcheck.measure.workload import Workload
from ampcheck.records.plan import Plan
from ampcheck.records.run import Run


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
        self._workload = Workload(source, settings, folder)
        self._tracers: dict[tuple[str, ...], Tracer] = {(): Tracer(self._workload, progress)}

    def run(self, profile: Profile, plan: Plan, on_step: OnStep, weights: Path | None) -> Run:
        return self._loop.run(profile, plan, on_step, weights)

    def trace(self, profile: Profile, mode: Mode, keep_fp32: tuple[str, ...] = ()) -> Traced:
        if keep_fp32 not in self._tracers:
            workload = Workload(self.source, self.settings, self.folder, keep_fp32)
            self._tracers[keep_fp32] = Tracer(workload, self.progress)
        try:
            if self._will_be_weighed_by_a_trace(profile, mode):
                with suppress(StepFailed):
                    return self._tracers[keep_fp32].as_given(profile, mode)
            return self._tracers[keep_fp32].traced(profile, mode)
        finally:
            self.is_meta, self.data_size = bool(self._tracers[()].is_meta), self._workload.data_size

    def _will_be_weighed_by_a_trace(self, profile: Profile, mode: Mode) -> bool:
        """Then that trace serves for the estimates too, and a hollow one would add nothing.

        FP32 is also traced only to tell why a GPU's step fails, for a model of any size.
        """
        return profile.is_cpu and mode != FP32 and not (self.settings.batch_size or self.is_meta)

    def time(self, profile: Profile, mode: Mode, size: int | None, rounds: Rounds) -> Timing:
        with step_failures():
            return time_steps(self._workload, profile, mode, size, rounds)

    def footprint(self, profile: Profile, mode: Mode) -> Footprint | None:
        with step_failures():
            if profile.is_cpu:
                return footprint_of_trace(self._tracers[()].as_given(profile, mode).trace)
            return measure_footprint(self._workload, profile, mode)

    def kernels(self, profile: Profile, mode: Mode) -> Kernels:
        with step_failures():
            return profile_step(self._workload, profile, mode)

    def loader_ms(self, profile: Profile) -> float | None:
        with self._workload.on(profile):
            found = self._workload.loader_ms()
        return found and found * (self.size or 1) / (self.data_size or 1)

    def with_settings(self, settings: Settings) -> "Module":
        return Module(self.source, settings, self.folder, self.progress)

    def close(self) -> None:
        """There is no process to end."""
