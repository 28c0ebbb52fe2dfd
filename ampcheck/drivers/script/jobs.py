"""Carries out a plan inside a script's own process."""

import os
import sys
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from ampcheck.drivers.loop import with_extreme
from ampcheck.drivers.processes import group
from ampcheck.drivers.processes.worker import Worker
from ampcheck.drivers.sandbox.redirection import stale_read
from ampcheck.drivers.script.calls import Calls
from ampcheck.drivers.script.confinement import first_error, stopped_by
from ampcheck.drivers.script.custom_training import (
    CustomSteps,
    notice_updates_by_hand,
)
from ampcheck.drivers.script.full_size import grow_batches
from ampcheck.drivers.script.guards import Guards
from ampcheck.drivers.script.resuming import Checkpoints
from ampcheck.drivers.script.short_epochs import ShortEpochs
from ampcheck.drivers.script.stage import ScriptJob, Session, Started
from ampcheck.drivers.script.steps import Inputs, Steps
from ampcheck.errors import ScriptExit
from ampcheck.hooks import private
from ampcheck.hooks.sites import Site, is_machinery, site_of_error, traceback_to, user_site
from ampcheck.integrations.training_loops import is_last_update
from ampcheck.run.batches import tensors_of
from ampcheck.run.coverage import CutOff
from ampcheck.run.growing import first_shape
from ampcheck.run.plan import Plan
from ampcheck.run.record import Crash, Run, SiteKind
from ampcheck.run.watch.inputs import fingerprint, observe_inputs
from ampcheck.run.watch.masters import forget_copies_of_masters
from ampcheck.run.watch.watcher import Watcher
from ampcheck.virtual.transfers import update_one_tensor_at_a_time


class Trial(NamedTuple):
    """What a script's process sends back."""

    run: Run
    fingerprint: tuple[float, ...] = ()
    """A summary of the first weights and the first batch, which every run must share."""
    has_ended: bool = False
    """Whether the script came to its own end."""
    trains_in_its_own_way: bool = False
    """Whether the run was given up, because the script needs `CustomSteps`."""
    late_crash: Crash | None = None
    """An exception that ampcheck may have caused: by a shortened epoch, resuming or a refusal."""
    stale_read: str | None = None


@dataclass(frozen=True)
class TrainingJob(ScriptJob):
    """The job that runs a script as a plan says."""

    plan: Plan
    weights: Path | None

    def attach(self, worker: Worker, device: torch.device, started: Started) -> Session:
        if self.stage.kind == "infers":
            return _ServingRun(self, worker, device, started)
        return _TrainingRun(self, worker, device, started)


class _ScriptRun:
    """Connects a script's step boundaries to a watcher, and ends the process when it is done."""

    def __init__(
        self,
        job: TrainingJob,
        worker: Worker,
        device: torch.device,
        started: Started,
        steps: Steps | Calls,
    ) -> None:
        self.stage, self.worker, self.plan = job.stage, worker, job.plan
        self.watcher = Watcher(
            job.plan, job.stage.settings.seed, device, job.stage.folder, job.weights
        )
        self.state, self.run = self.watcher.state, self.watcher.run
        self.state.rank = worker.rank
        self.run.sites |= started.sites
        self.trial = Trial(self.run)
        self.guards = Guards(self._end_with_refused_loss)
        self.watcher.reads.on_not_finite = self.guards.refuse
        self.watcher.reach.lines = started.lines(if_wanted=job.plan.is_judged)
        self._watching = ExitStack()
        self._watching.enter_context(self.watcher.watching())
        if not job.stage.profile.real:
            update_one_tensor_at_a_time(self.state.patches)
        settings = job.stage.settings
        if settings.is_at_full_size and (shape := settings.production_shape):
            grow_batches(self.state.patches, shape, partial(setattr, self.run, "is_resized", True))
        self.confinement = job.stage.confinement(worker, self.end)
        self.confinement.install(self.state.patches)
        steps.on_begin, steps.on_end = self._begin, self._end_step
        steps.install(self.state.patches)
        self.steps, self._place = steps, (os.getpid(), threading.get_ident())
        self.state.patches.wrap(os, "_exit", self._exit)

    def _exit(self, original: Any, status: int) -> Any:
        """Reports the run first if the script leaves at once, since its last values tell why."""
        caller = sys._getframe(2)
        is_in_the_loop = (
            self.state.has_begun and (os.getpid(), threading.get_ident()) == self._place
        )
        if not is_in_the_loop or is_machinery(caller.f_code.co_filename):
            return original(status)
        error = ScriptExit(status).with_traceback(traceback_to(caller))
        self.end(error if status else None)

    def end(self, error: Exception | None) -> NoReturn:
        with self._watching:
            self._end_with_refused_loss()
            if error is not None:
                self._meet(first_error(error) if self.state.has_begun else error)
            self.steps.end_last()
            self._before_finishing()
        self.trial = self.trial._replace(has_ended=True)
        self.run.is_whole = self._is_whole()
        self._report()

    def _meet(self, error: BaseException) -> None:
        """Raises the script's error for the watcher to record, unless ampcheck may be its cause."""
        if group.was_left_behind(self.worker, self.state.step, error):
            return
        if refusal := self.confinement.refusal_behind(error):
            if not self._has_lost_no_step(error):
                raise stopped_by(refusal, error)
            lead = "Resuming was not checked" if self.plan.resumes else "The script ended here"
            site = site_of_error(error)
            self.run.coverage.cut_off = CutOff(f"{lead}: {refusal.message}", site, refusal)
        elif self._is_disturbed() or self._may_follow_from_a_late_refusal(error):
            self.trial = self.trial._replace(late_crash=self.watcher.crash_from(error))
        else:
            raise error

    def _is_late(self, error: BaseException) -> bool:
        return (self.state.has_begun or bool(self.plan.resumes)) and self.confinement.is_late(error)

    def _may_follow_from_a_late_refusal(self, error: BaseException) -> bool:
        """A run with fewer steps than are compared has to show the error that the whole run has."""
        refusals = self.confinement.refusals()
        is_cut_short = self.plan.compared_steps < self.stage.settings.steps
        if is_cut_short and not any(refusal.subject == "late" for refusal in refusals):
            return bool(refusals) and self.confinement.last_lines.have_raised(error)
        return bool(refusals) and self._is_late(error)

    def _has_lost_no_step(self, error: BaseException) -> bool:
        """A script that has made no optimizer may only infer, and is then run again as such."""
        may_infer = self.stage.kind == "unknown" and SiteKind.OPTIMIZER_MADE not in self.run.sites
        return self._is_late(error) or (may_infer and not self.state.has_begun)

    def _is_whole(self) -> bool:
        """Whether a script that has ended has made all its steps."""
        return True

    def _is_disturbed(self) -> bool:
        """Whether ampcheck has taken the script off its usual path."""
        return False

    def _begin(self, model: nn.Module, inputs: Inputs) -> Inputs:
        self.worker.has_built_its_model()
        tensors = tensors_of(inputs)
        if self.plan.is_watched:
            start = fingerprint([*model.parameters()][:4] + tensors[:4])
            self.trial = self.trial._replace(fingerprint=start)
        self.run.sites[SiteKind.MODEL_MADE] = self.steps.model_site
        self.run.floating_inputs = sum(tensor.is_floating_point() for tensor in tensors)
        self.run.batch_shape = first_shape(inputs)
        self.watcher.begin(model)
        if self.stage.settings.is_at_full_size:
            self.watcher.limit_to(self.stage.settings.budget)
        self.guards.install(self.state.patches)
        self.worker.progress(0)
        return inputs if self.plan.extreme is None else with_extreme(inputs, self.plan.extreme)

    def _end_with_refused_loss(self) -> None:
        if self.guards.refused:
            self._end_step(self.guards.refused[0])

    def _end_step(self, loss: float | None = None) -> None:
        raise NotImplementedError

    def _before_finishing(self) -> None:
        """Called while the watcher still holds the model."""

    def _stop(self) -> NoReturn:
        self._before_finishing()
        self.watcher.finish()
        self._report()

    def _report(self) -> NoReturn:
        if self.run.crash is None:
            group.note_last_step(self.worker, self.state.step)
        self.worker.finish(self.trial._replace(stale_read=stale_read()))


class _ServingRun(_ScriptRun):
    """A run of a script that only calls its model."""

    steps: Calls

    def __init__(
        self, job: TrainingJob, worker: Worker, device: torch.device, started: Started
    ) -> None:
        super().__init__(job, worker, device, started, Calls(started.modules))
        self.steps.on_start = self._start_call
        self.watcher.reads.on_copy = self._note_copy
        self.state.patches.wrap(*private.FUNC_GRAD, self._note_gradients)

    def _note_gradients(self, original: Any, *args: Any) -> Any:
        self.state.note(SiteKind.BACKWARD)  # The script trains after all, in a way not found.
        return original(*args)

    def _end_step(self, loss: float | None = None) -> None:
        self.watcher.end_inference(self.steps.outputs, self.steps.inputs)
        # Otherwise the run goes on to the next call, to see what is made of these outputs.
        if self.run.not_finite:
            self._stop()
        if self.watcher.is_done:
            self.confinement.pass_compared_steps()
        self.worker.progress(self.state.step)

    def _note_copy(self, site: Site, tensor: torch.Tensor) -> None:
        if not self.steps.is_inside:
            self.watcher.add_later_output(site, tensor)

    def _start_call(self) -> None:
        if self.watcher.is_done:
            self._stop()
        self.confinement.note_step()


class _TrainingRun(_ScriptRun):
    """A run of a script that trains.

    If the plan goes on after the last compared update, the epoch is cut short there, and the run
    ends with the next epoch's first update.
    """

    steps: Steps

    def __init__(
        self, job: TrainingJob, worker: Worker, device: torch.device, started: Started
    ) -> None:
        stage, settings = job.stage, job.stage.settings
        kind = CustomSteps if stage.kind == "custom" else Steps
        super().__init__(job, worker, device, started, kind(started.modules))
        self.steps.on_start, self.steps.on_update = self._start_step, self._after_update
        if self.plan.is_watched:
            self.steps.on_inputs = partial(observe_inputs, self.state)
        if stage.kind == "unknown":
            self.steps.on_custom_training = self._give_up
            notice_updates_by_hand(self.state.patches, self.steps, self._give_up)
        self.epochs, self.checkpoints = ShortEpochs(), Checkpoints(self.state)
        self.epochs.install(self.state.patches)
        self._is_past_compared_steps = self._is_shortened = False
        self._with_masters: tuple[dict[str, torch.Tensor], ...] = ({}, {})
        self._has_made_its_last_update = False
        self.confinement.loader_workers = lambda: self.epochs.worker_processes
        self._guards_an_early_end = stage.may_end_early and settings.whole_script
        self._follows_lines = False
        self._has_a_use_for_files = self.plan.is_judged and self.plan.goes_on_after is not None
        if settings.network and settings.whole_script:
            message = (
                "With `network` set, a run ends with its compared steps. So the script did not go "
                "on to validate and save, and was not resumed."
            )
            self.run.coverage.cut_off = CutOff(message, Site())
        if self.plan.resumes is not None:
            self.checkpoints.watch_loading()
            if reason := self.confinement.pass_compared_steps():
                self.run.coverage.cut_off = CutOff(f"Resuming was not checked: {reason}.", Site())
                self._stop()

    def _give_up(self) -> NoReturn:
        self.worker.finish(Trial(Run(plan=self.plan), trains_in_its_own_way=True))

    def _begin(self, model: nn.Module, inputs: Inputs) -> Inputs:
        if self.plan.resumes is not None and SiteKind.CHECKPOINT_READ not in self.run.sites:
            self._stop()  # It starts afresh, so these steps have been checked already.
        inputs = super()._begin(model, inputs)
        self.checkpoints.begin()
        return inputs

    def _start_step(self) -> None:
        self.confinement.note_step()
        last_lines = self.confinement.last_lines
        if self._guards_an_early_end and not self._follows_lines and last_lines.follow_the_loop:
            self._follows_lines = True
            last_lines.call_first(self.state.patches, self._after_the_loop)
        self._sample_moments()

    def _sample_moments(self) -> None:
        if self._has_a_use_for_files or self.plan.resumes is not None:
            self.checkpoints.sample_moments(self.steps.optimizers)

    def _after_the_loop(self) -> None:
        """The script has fewer steps than are compared, and its last lines are about to run."""
        if self.steps.has_updated and not self._is_past_compared_steps:
            self.watcher.observe_last_state()

    def _after_update(self) -> None:
        self.epochs.note_update()
        self._has_made_its_last_update = is_last_update() and not self._is_shortened
        if self.state.step + 1 >= self.plan.compared_steps:
            self._pass_compared_steps()
            if self.plan.goes_on_after is not None:
                self.watcher.observe_last_state()
        elif is_last_update():
            self.confinement.pass_last_update()
            if self._guards_an_early_end:
                self._after_the_loop()

    def _pass_compared_steps(self) -> None:
        if self._is_past_compared_steps:
            return
        self._is_past_compared_steps = True
        reason = self.confinement.pass_compared_steps()
        if self.plan.steps == self.plan.compared_steps:
            return
        if reason is None:
            self.epochs.start()
            self._is_shortened = self.epochs.is_under_way
            self.worker.progress(self.plan.compared_steps)
        elif self.epochs.has_a_loader:
            message = f"The script was stopped before the end of its epoch, because {reason}."
            self.run.coverage.cut_off = CutOff(message, user_site())

    def _end_step(self, loss: float | None = None) -> None:
        if self.steps.has_own_gradients:
            self.state.note(SiteKind.GRADIENTS_BY_HAND)
        self.watcher.end_step(self.steps.loss if loss is None else loss)
        if self.state.step >= self.plan.compared_steps:
            self._pass_compared_steps()  # The script may have left out that step's update.
            if not self.epochs.is_under_way:
                self._stop()
        if self.watcher.is_done:
            self._stop()
        self.worker.progress(self.state.step)

    def _is_disturbed(self) -> bool:
        return self._is_shortened or self.plan.resumes is not None

    def _before_finishing(self) -> None:
        if self.state.has_begun:
            self._sample_moments()
        if self.stage.kind == "custom" and self.state.has_begun:
            self._with_masters = self.state.tensors, self.state.variable_tensors()

    def _report(self) -> NoReturn:
        if not self.run.is_broken:
            forget_copies_of_masters(self.run, *self._with_masters)
            if self._has_a_use_for_files and self.worker.rank == 0 and self.run.steps:
                self.run.snapshot = self.checkpoints.keep(self.stage.folder)
        self.run.is_updated_by_hand = self.steps.is_updated_by_hand
        super()._report()

    def _is_whole(self) -> bool:
        return self._has_made_its_last_update or not self._is_shortened
