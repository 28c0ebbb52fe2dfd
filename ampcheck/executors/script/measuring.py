"""Looks at a script's steady steps, without the watcher's cost: for traces, times and memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.amp import GradScaler

from ampcheck.executors.script.calls import Calls
from ampcheck.executors.script.jobs import Stage
from ampcheck.executors.script.launch import run_unattended
from ampcheck.executors.script.steps import Inputs
from ampcheck.hardware.modes import Mode
from ampcheck.instrument import events, private
from ampcheck.instrument.events import Turn
from ampcheck.instrument.patching import Patches
from ampcheck.instrument.sites import Site
from ampcheck.measure.clock import Clock
from ampcheck.measure.footprint import Footprint
from ampcheck.measure.kernels import Kernels, kernels_in, new_profiler
from ampcheck.processes.worker import Worker
from ampcheck.records.run import Crash, Region
from ampcheck.training.batches import batch_size_of, resized
from ampcheck.training.precision import apply_tf32, precision
from ampcheck.watch.compiling import allow_compiling
from ampcheck.watch.crash import crash_of

MOST_SKIPS = 40


class Probe:
    """Measures a script's steps: those that update, after the one that fills the optimizer."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.regions: Mapping[Region, Site] = {}
        """The autocast regions as the script wrote them."""
        self._is_warm = False

    def begin(self, model: nn.Module, patches: Patches) -> None:
        """Called before the first step. `patches` lasts until there is a result."""

    def start(self) -> None:
        raise NotImplementedError

    def stop(self) -> Any:
        """The result, or None where another step is wanted."""
        raise NotImplementedError

    def before_step(self) -> None:
        if self._is_warm:
            self.start()

    def after_step(self, was_skipped: bool) -> Any:
        was_warm, self._is_warm = self._is_warm, self._is_warm or not was_skipped
        return self.stop() if was_warm and not was_skipped else None


class Stopwatch(Probe):
    def __init__(self, device: torch.device, steps: int, mode: Mode) -> None:
        super().__init__(device)
        self._steps, self._mode, self._started = steps, mode, 0.0
        self._clock, self._patches = Clock(device), Patches()
        self._times: list[float] = []

    def begin(self, model: nn.Module, patches: Patches) -> None:
        patches.push(self._patches)

    def before_step(self) -> None:
        self._patches.close()
        if self._mode.is_16_bit:
            self._clock.spare_emulated_products(self._patches)
        super().before_step()

    def start(self) -> None:
        self._started = self._clock.now_ms()

    def stop(self) -> list[float] | None:
        self._times.append(self._clock.now_ms() - self._started)
        # The first is a second warm-up, for cuDNN's search and the allocator.
        return self._times[1:] if len(self._times) > self._steps else None


class MemoryGauge(Probe):
    def start(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.device)

    def stop(self) -> Footprint:
        return Footprint(
            allocated=torch.cuda.max_memory_allocated(self.device),
            reserved=torch.cuda.max_memory_reserved(self.device),
        )


class KernelProbe(Probe):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._profiler: torch.profiler.profile | None = None

    def start(self) -> None:
        torch.cuda.synchronize(self.device)
        if self._profiler:  # The step before was skipped by its scaler.
            self._profiler.stop()
        self._profiler = new_profiler()
        self._profiler.start()

    def stop(self) -> Kernels:
        assert self._profiler is not None
        torch.cuda.synchronize(self.device)
        self._profiler.stop()
        return kernels_in(self._profiler.events())


class Measurement(NamedTuple):
    value: Any = None
    """None where the script crashed, or ended too soon."""
    batch_size: int | None = None
    crash: Crash | None = None


@dataclass(frozen=True)
class Measure:
    """The job that runs a script until a probe has its figure."""

    stage: Stage
    mode: Mode
    probe: Callable[[torch.device], Probe]
    resize: tuple[int, int] | None = None
    """DataLoaders' batches of the first size are given the second."""
    compiles: bool = False
    repeats_first_call: bool = False
    """For a script that calls its model too few times to be warmed up and measured."""

    def __call__(self, worker: Worker) -> Measurement:
        with self.stage.entered(worker) as device:
            try:
                _Measuring(self, worker, device).run()
            except Exception as error:
                return Measurement(crash=crash_of(error, device))


class _Measuring:
    def __init__(self, job: Measure, worker: Worker, device: torch.device) -> None:
        self.job, self.worker, self.device = job, worker, device
        self.probe, self.steps, self.patches = job.probe(device), job.stage.steps(), Patches()
        self.steps.on_begin, self.steps.on_end = self._begin, self._end_step
        self.steps.on_start = self._start_step
        if isinstance(self.steps, Calls):
            self.steps.repeats_first = job.repeats_first_call
        self.start_up = job.stage.start_up(worker)
        self.size: int | None = None
        self.loader_size: int | None = None

    def run(self) -> NoReturn:
        with precision(self.job.mode, self.device.type) as regions, self.patches as patches:
            self.probe.regions = regions.seen
            if self.job.compiles:
                allow_compiling(patches)
            else:
                patches.enter_context(torch.compiler.set_stance("force_eager"))
            events.SCALER_MADE.subscribe(patches, Turn.WATCHER, _starting_at_one)
            patches.wrap(private.LoaderIterator, "__next__", self._load)
            self.steps.install(patches)
            run_unattended(self.job.stage.source)
            self.steps.end_last()
            self.worker.finish(Measurement(batch_size=self.size))

    def _load(self, original: Any, loader: Any) -> Any:
        batch, resize = original(loader), self.job.resize
        size = batch_size_of(batch, private.loader_batch_size(loader))
        if resize and size == resize[0]:
            batch, size = resized(batch, *resize), resize[1]
        self.loader_size = size
        return batch

    def _begin(self, model: nn.Module, inputs: Inputs) -> Inputs:
        self.start_up.close()
        self.size = batch_size_of(inputs, self.loader_size)
        self.probe.begin(model, self.patches)
        return inputs

    def _start_step(self) -> None:
        self.worker.progress(self.steps.count)
        apply_tf32(self.job.mode)
        self.probe.before_step()

    def _end_step(self) -> None:
        value = self.probe.after_step(self.steps.was_skipped)
        if value is not None or (self.steps.was_skipped and self.steps.count > MOST_SKIPS):
            self.worker.finish(Measurement(value, self.size))


def _starting_at_one(original: Any, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
    """A step costs the same at any scale, and this one spares the early skips."""
    original(scaler, *args, **kwargs)
    private.set_initial_scale(scaler, 1.0)
