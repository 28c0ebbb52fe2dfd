"""Runs a script's steps for a probe, in the script's own process and without the watcher."""

from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.amp import GradScaler

from ampcheck.drivers.processes.worker import Worker
from ampcheck.drivers.script.calls import Calls
from ampcheck.drivers.script.jobs import Stage
from ampcheck.drivers.script.launch import run_unattended
from ampcheck.drivers.script.steps import Inputs
from ampcheck.hardware.modes import Mode
from ampcheck.hooks import events, private
from ampcheck.hooks.events import Turn
from ampcheck.hooks.patching import Patches
from ampcheck.integrations.torch_compile import allow_compiling
from ampcheck.performance.probe import Probe
from ampcheck.run.batches import batch_size_of, resized
from ampcheck.run.precision import apply_tf32, precision
from ampcheck.run.record import Crash
from ampcheck.run.watch.crash import crash_of

MOST_SKIPS = 40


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
    probe: Probe[Any]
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
        self.probe, self.steps, self.patches = job.probe, job.stage.steps(), Patches()
        self.steps.on_begin, self.steps.on_end = self._begin, self._end_step
        self.steps.on_start = self._start_step
        if isinstance(self.steps, Calls):
            self.steps.repeats_first = job.repeats_first_call
        self.start_up = job.stage.start_up(worker)
        self.size: int | None = None
        self.loader_size: int | None = None

    def run(self) -> NoReturn:
        in_mode = precision(self.job.mode, self.device.type, widens=not self.probe.is_passive)
        with in_mode as regions, self.patches as patches:
            self.probe.open(self.device, regions.seen)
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
