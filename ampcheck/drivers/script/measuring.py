"""Runs a script's steps for a probe, in the script's own process and without the watcher."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.amp import GradScaler

from ampcheck.drivers.processes.worker import Worker
from ampcheck.drivers.script.calls import Calls
from ampcheck.drivers.script.confinement import stopped_by
from ampcheck.drivers.script.custom_training import CustomSteps
from ampcheck.drivers.script.stage import ScriptJob, Session, Started
from ampcheck.drivers.script.steps import Inputs, Steps
from ampcheck.hardware.modes import Mode
from ampcheck.hooks import events, private
from ampcheck.hooks.events import HookOrder
from ampcheck.hooks.imports import after_import
from ampcheck.hooks.patching import Patches
from ampcheck.integrations import deepspeed
from ampcheck.integrations.torch_compile import allow_compiling
from ampcheck.integrations.training_loops import is_last_update
from ampcheck.performance.probe import Probe
from ampcheck.run.batches import batch_size_of, resized
from ampcheck.run.growing import grown
from ampcheck.run.precision import apply_tf32, precision
from ampcheck.run.record import Crash
from ampcheck.run.watch.crash import crash_of

MOST_SKIPS = 40


class Measurement(NamedTuple):
    value: Any = None
    """The probe's figure, or None if the script crashed or ended too soon."""
    batch_size: int | None = None
    crash: Crash | None = None
    engine: str | None = None
    """The library that runs the steps, if that is why there is no figure."""


@dataclass(frozen=True)
class Measure(ScriptJob):
    """The job that runs a script until a probe has its figure."""

    mode: Mode
    probe: Probe[Any]
    resize: tuple[int, int] | None = None
    """(old, new): a DataLoader's batches of the old size are resized to the new one."""
    compiles: bool = False
    repeats_first_call: bool = False
    """For a script that calls its model too few times to be warmed up and measured."""

    def attach(self, worker: Worker, device: torch.device, started: Started) -> Session:
        return _Measuring(self, worker, device, started)


class _Measuring:
    def __init__(
        self, job: Measure, worker: Worker, device: torch.device, started: Started
    ) -> None:
        self.job, self.worker, self.device = job, worker, device
        self.probe, self.patches = job.probe, Patches()
        self.size: int | None = None
        self.loader_size: int | None = None
        self.steps = self._steps(started)
        self.steps.on_begin, self.steps.on_end = self._begin, self._end_step
        self.steps.on_start = self._start_step
        self.confinement = job.stage.confinement(worker, self.end)
        if isinstance(self.steps, Steps) and (
            job.stage.settings.network or job.stage.settings.writable
        ):
            self.steps.on_update = self._after_update
        started.lines(if_wanted=False)
        self._install(self.patches)

    def _steps(self, started: Started) -> Steps | Calls:
        if self.job.stage.kind == "infers":
            calls = Calls(started.modules)
            calls.repeats_first = self.job.repeats_first_call
            return calls
        if self.job.stage.kind == "custom":
            return CustomSteps(started.modules, keeps_gradients=False)
        return Steps(started.modules)

    def _install(self, patches: Patches) -> None:
        in_mode = precision(self.job.mode, self.device.type, widens=not self.probe.is_passive)
        self.probe.open(self.device, patches.enter_context(in_mode).seen)
        if self.job.compiles:
            allow_compiling(patches)
        else:
            patches.enter_context(torch.compiler.set_stance("force_eager"))
        events.SCALER_MADE.subscribe(patches, HookOrder.WATCHER, _starting_at_one)
        patches.wrap(private.LoaderIterator, "__next__", self._load)
        after_import(patches, deepspeed.ENGINE_MODULE, self._end_at_an_engine)
        self.confinement.install(patches)
        self.steps.install(patches)

    def _end_at_an_engine(self, module: ModuleType) -> None:
        ending = Measurement(engine=deepspeed.NAME)
        self.patches.set(
            module.DeepSpeedEngine, "__init__", lambda *a, **k: self.worker.finish(ending)
        )

    def end(self, error: Exception | None) -> NoReturn:
        refusal = error and self.confinement.refusal_behind(error)
        if error is not None and not (refusal and self.confinement.is_late(error)):
            error = stopped_by(refusal, error) if refusal else error
            self.worker.finish(Measurement(crash=crash_of(error, self.device)))
        self.steps.end_last()
        self.worker.finish(Measurement(batch_size=self.size))

    def _load(self, original: Any, loader: Any) -> Any:
        batch, resize = original(loader), self.job.resize
        size = batch_size_of(batch, private.loader_batch_size(loader))
        if size and len(shape := self.job.stage.settings.batch_shape or ()) > 1:
            batch = grown(batch, iter(()), (size, *shape[1:]), size)
        if resize and size == resize[0]:
            batch, size = resized(batch, *resize), resize[1]
        self.loader_size = size
        return batch

    def _begin(self, model: nn.Module, inputs: Inputs) -> Inputs:
        self.worker.has_built_its_model()
        self.size = batch_size_of(inputs, self.loader_size)
        self.probe.begin(model, self.patches)
        return inputs

    def _start_step(self) -> None:
        self.worker.progress(self.steps.count)
        if self.steps.count >= self.job.stage.settings.steps:
            self.confinement.pass_compared_steps()
        self.confinement.note_step()
        apply_tf32(self.job.mode)
        self.probe.before_step()

    def _after_update(self) -> None:
        if self.steps.count + 1 >= self.job.stage.settings.steps:
            self.confinement.pass_compared_steps()
        elif is_last_update():
            self.confinement.pass_last_update()

    def _end_step(self) -> None:
        value = self.probe.after_step(self.steps.was_skipped)
        if value is not None or (self.steps.was_skipped and self.steps.count > MOST_SKIPS):
            self.worker.finish(Measurement(value, self.size))


def _starting_at_one(original: Any, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
    """Starts the loss scale at 1, which avoids early skips and costs the same."""
    original(scaler, *args, **kwargs)
    private.set_initial_scale(scaler, 1.0)
