"""Takes a script past its compared steps, in its own process."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ampcheck.drivers.processes.worker import Worker
from ampcheck.drivers.sandbox.redirection import current_overlay, real_files
from ampcheck.drivers.script.calls import Calls
from ampcheck.drivers.script.confinement import first_error
from ampcheck.drivers.script.custom_training import CustomSteps
from ampcheck.drivers.script.guards import Guards
from ampcheck.drivers.script.resuming import Checkpoints
from ampcheck.drivers.script.stage import ScriptJob, Session, Started
from ampcheck.drivers.script.steps import Inputs, Steps
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import Site
from ampcheck.integrations.training_loops import planned_steps
from ampcheck.run.late.surveyor import Surveyor
from ampcheck.run.late.visitor import Visitor
from ampcheck.run.plan import Plan
from ampcheck.run.record import SiteKind
from ampcheck.run.watch.watcher import Watcher
from ampcheck.virtual.transfers import update_one_tensor_at_a_time

_SKIPS_BETWEEN_REPORTS = 64


@dataclass(frozen=True)
class LongJob(ScriptJob):
    """The job that surveys a script's whole run, or watches late steps of it."""

    plan: Plan

    def attach(self, worker: Worker, device: torch.device, started: Started) -> Session:
        kind = _Surveying if self.plan.survey else _Visiting
        return kind(self, worker, device, started)


class _LongRun:
    """Connects a script's step boundaries to a pass, and ends the process when that is done."""

    def __init__(
        self, job: LongJob, worker: Worker, started: Started, long_pass: Surveyor | Visitor
    ) -> None:
        self.stage, self.worker, self.long_pass = job.stage, worker, long_pass
        self.patches = Patches()
        started.lines(if_wanted=False)
        long_pass.install(self.patches)
        long_pass.on_done = self._report
        if not job.stage.profile.real:
            update_one_tensor_at_a_time(self.patches)
        self.confinement = job.stage.confinement(worker, self.end)
        self.confinement.install(self.patches)
        self.steps = self._steps(started)
        self.steps.on_begin, self.steps.on_start = self._begin, self._start_step
        self.steps.on_end = self._end_step
        self.steps.install(self.patches)

    def _steps(self, started: Started) -> Steps | Calls:
        if self.stage.kind == "infers":
            return Calls(started.modules)
        steps = (CustomSteps if self.stage.kind == "custom" else Steps)(started.modules)
        skipper = self.long_pass.skipper
        steps.on_inputs, steps.is_skipping = self.long_pass.note_batch, lambda: skipper.is_on
        skipper.on_skipped_update = steps.note_update
        return steps

    def _begin(self, model: nn.Module, inputs: Inputs) -> Inputs:
        self.worker.has_built_its_model()
        # What a script writes after skipped steps is worthless, so no real folder may get it.
        if reason := self.confinement.pass_compared_steps():
            self._report(RuntimeError(f"ampcheck cannot close the sandbox: {reason}"))
        self.long_pass.begin(model)
        return inputs

    def _start_step(self) -> None:
        self.confinement.note_step()
        self.long_pass.start_step()
        if self.long_pass.is_done:
            self._report()

    def _end_step(self) -> None:
        steps, long_pass = self.steps, self.long_pass
        if isinstance(steps, Calls):
            long_pass.note_batch(steps.inputs)
            long_pass.end_step(steps.outputs, steps.inputs)
        else:
            long_pass.end_step(steps.loss)
        if long_pass.is_done:
            self._report()
        if not long_pass.skipper.is_on or long_pass.step % _SKIPS_BETWEEN_REPORTS == 0:
            self.worker.progress(long_pass.step)

    def end(self, error: Exception | None) -> NoReturn:
        cause = first_error(error) if error else None
        if cause and self.confinement.refusal_behind(cause):
            # An upload in the last lines is refused in any precision, and no step is lost by it.
            is_at_the_end = self.confinement.last_lines.have_raised(cause)
            cause = None if is_at_the_end else cause
        if cause is None:
            self._has_ended = True
            self.steps.end_last()
        self._report(cause)

    _has_ended = False

    def _report(self, error: BaseException | None = None) -> NoReturn:
        self.worker.finish(self.long_pass.finish(error, self._has_ended))


class _Surveying(_LongRun):
    long_pass: Surveyor

    def __init__(self, job: LongJob, worker: Worker, device: torch.device, started: Started):
        stage = job.stage
        surveyor = Surveyor(job.plan, stage.settings.seed, device, stage.folder)
        super().__init__(job, worker, started, surveyor)
        self._opened: set[str] = set()
        self._sizes: dict[str, int] = {}
        self._has_read_its_state = False
        current_overlay().on_write = self._opened.add
        for owner in nn.Module, Optimizer:
            self.patches.wrap(owner, "state_dict", self._read_state)

    def _read_state(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._has_read_its_state = True
        return original(*args, **kwargs)

    def _begin(self, model: nn.Module, inputs: Inputs) -> Inputs:
        self.long_pass.total_steps = planned_steps()
        return super()._begin(model, inputs)

    def _start_step(self) -> None:
        if self._opened:
            self.long_pass.note_written(self._newly_written(), self._has_read_its_state)
        self._has_read_its_state = False
        super()._start_step()

    def _newly_written(self) -> int:
        """Returns by how much the files have grown. One that is overwritten takes no more room."""
        grown = 0
        with real_files():
            while self._opened:
                with suppress(OSError):
                    size = os.path.getsize(path := self._opened.pop())
                    grown += max(size - self._sizes.get(path, 0), 0)
                    self._sizes[path] = size
        return grown


class _Visiting(_LongRun):
    long_pass: Visitor

    def __init__(self, job: LongJob, worker: Worker, device: torch.device, started: Started):
        stage = job.stage
        visitor = Visitor(job.plan, stage.settings.seed, device, stage.folder)
        super().__init__(job, worker, started, visitor)
        visitor.on_watch, visitor.before_closing = self._watch, self._before_closing
        assert job.plan.late is not None
        self._keeps_files = job.plan.late.keeps_files and job.plan.is_judged
        self._checkpoints: Checkpoints | None = None
        self._guards = Guards(self._end_with_refused_loss)
        self._guards.install(self.patches)

    def _watch(self, watcher: Watcher) -> None:
        watcher.run.sites[SiteKind.MODEL_MADE] = self.steps.model_site
        watcher.reads.on_not_finite = self._guards.refuse
        if isinstance(steps := self.steps, Calls):

            def note_copy(site: Site, tensor: Tensor) -> None:
                if not steps.is_inside:
                    watcher.add_later_output(site, tensor)

            watcher.reads.on_copy = note_copy
        elif self._keeps_files:
            self._checkpoints = Checkpoints(watcher.state)
            self._checkpoints.begin()

    def _start_step(self) -> None:
        super()._start_step()
        if self._checkpoints is not None:
            self._checkpoints.sample_moments(self.long_pass.optimizers)

    def _end_with_refused_loss(self) -> None:
        if self._guards.refused and self.long_pass.watcher is not None:
            self.long_pass.end_step(self._guards.refused[0])
            self._report()

    def end(self, error: Exception | None) -> NoReturn:
        self._end_with_refused_loss()
        super().end(error)

    def _before_closing(self, watcher: Watcher) -> None:
        if isinstance(self.steps, Steps) and self.steps.has_own_gradients:
            watcher.state.note(SiteKind.GRADIENTS_BY_HAND)
        if self._checkpoints is not None and not watcher.run.is_broken:
            self._checkpoints.sample_moments(self.long_pass.optimizers)
            watcher.run.snapshot = self._checkpoints.keep(self.stage.folder)
