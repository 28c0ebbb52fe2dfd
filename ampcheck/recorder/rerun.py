"""The job of one replay: it starts the user's script, and ends it as soon as it has an answer."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim.optimizer import register_optimizer_step_post_hook

from ampcheck.drivers.processes.worker import Worker
from ampcheck.drivers.script.launch import ScriptExit
from ampcheck.drivers.script.stage import ScriptJob, Session, Started
from ampcheck.hooks import events
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import site_of_error
from ampcheck.numerics.overflow_handling import LOWEST_USABLE_SCALE
from ampcheck.recorder import folder, staging
from ampcheck.recorder.curing import FixRequest, FoundFix, search_fix, with_tried_fix
from ampcheck.recorder.folder import Incident, Job
from ampcheck.recorder.inspection import is_finite
from ampcheck.recorder.investigation import headline
from ampcheck.recorder.own_step import OwnStep
from ampcheck.recorder.project import imported_sources
from ampcheck.recorder.restoring import SavedStep
from ampcheck.recorder.tape import CannotRepeat, Context, Pass
from ampcheck.recorder.taping import Listener, Taper
from ampcheck.recorder.trial import Seen, Trial
from ampcheck.verdict import Finding

_MOST_STEPS = 5
"""The faulty model of a GAN, for one, may be called only after a few updates of another."""


@dataclass(frozen=True, kw_only=True)
class Answer:
    """What a replay found. With no field set, the fault is gone, and the code has changed."""

    finding: Finding | None = None
    """The fault, if it happened again."""
    is_hidden: bool = False
    """Whether the finding is that the recorded symptom is gone, and the result is still wrong."""
    obstacle: str | None = None
    """Why the incident could not be run, as a clause."""
    doubt: str | None = None
    """Why it may not be fixed although it did not happen again, as a clause."""
    in_fp32_too: str | None = None
    """For a spike that FP32 has too, sentences that say so."""
    is_in_weights: bool = False
    """Whether the saved weights were already not finite."""
    fix: FoundFix | None = None
    imported: tuple[str, ...] = ()
    """The project's files that the script had imported by then."""


@dataclass(frozen=True)
class RerunJob(ScriptJob):
    """The job that tries one incident. Its result is an `Answer`."""

    incident: Path
    """The incident's folder."""
    on_meta: bool
    fix: FixRequest | None = None

    def attach(self, worker: Worker, device: torch.device, started: Started) -> Session:
        job, incident = folder.read_job(self.incident.parent), folder.read_incident(self.incident)
        assert incident.scope is not None
        kind = _ScaleRerun if incident.scope.kind == "scale" else _StepRerun
        rerun = kind(self, worker, device, job, incident)
        patches = Patches()  # They last as long as the process.
        patches.enter_context(torch.compiler.set_stance("force_eager"))
        if job.world_size > 1 or incident.scope.is_sharded:
            staging.pretend_to_be_rank_0(job, patches)
        if self.on_meta:
            staging.build_on_the_meta_device(patches)
        if self.on_meta or incident.scope.is_sharded:
            staging.leave_unwrapped(patches)
        rerun.install(patches)
        return rerun


class _Rerun(Listener):
    """Waits in the running script for the moment at which an incident can be tried."""

    def __init__(
        self, request: RerunJob, worker: Worker, device: torch.device, job: Job, incident: Incident
    ) -> None:
        self.request, self.device, self.job, self.incident = request, device, job, incident
        self.taper = Taper(self)
        self.taper.models.needs_self = bool(incident.scope and incident.scope.kind != "passes")
        self._worker, self._steps, self._root = worker, 0, Path.cwd()
        self._confinement = request.stage.confinement(worker, self.end)

    def install(self, patches: Patches) -> None:
        self._confinement.install(patches)
        self.taper.install(patches)
        patches.enter_context(register_optimizer_step_post_hook(self._count_step))
        # This also tells `ampcheck.record` in the script that it is not to record.
        events.BACKWARD.subscribe(patches, events.HookOrder.WATCHER, _pass_on)

    def _count_step(self, *_: Any) -> None:
        self._confinement.note_step()
        self._steps += 1
        if self._steps == _MOST_STEPS:
            self.give_up(f"the script's first {_MOST_STEPS} steps do not reach the faulty code")

    def end(self, error: BaseException | None) -> NoReturn:
        if error is not None and (refusal := self._confinement.refusal_behind(error)):
            self.give_up(f"the script stopped at a refusal. {refusal} {refusal.remedy[:-1]}")
        if isinstance(error, ScriptExit):
            self.give_up(f"the script exits with {error.status} before it reaches the faulty code")
        if error is not None:
            self.give_up(f"the script raised {headline(error)} at {site_of_error(error)}")
        self.give_up("the script ends before it reaches the faulty code")

    def after_error(self, error: Exception) -> None:
        if isinstance(error, CannotRepeat):
            self.give_up(str(error))
        self.give_up(f"running it raised {headline(error)} at {site_of_error(error)}")

    def give_up(self, obstacle: str) -> NoReturn:
        self.finish(Answer(obstacle=obstacle))

    def finish(self, answer: Answer) -> NoReturn:
        """An exception would let the script's own handlers run, and perhaps train on."""
        self._worker.finish(replace(answer, imported=tuple(imported_sources(self._root))))


def _pass_on(original: Any, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


class _ScaleRerun(_Rerun):
    """For a job that began with a collapsed loss scale: whether the script still does."""

    def install(self, patches: Patches) -> None:
        super().install(patches)
        patches.wrap(GradScaler, "step", self._step)

    def _step(self, original: Any, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        is_collapsed = not scaler.get_scale() >= LOWEST_USABLE_SCALE
        self.finish(Answer(finding=self.incident.finding if is_collapsed else None))


class _StepRerun(_Rerun):
    """Plays the saved passes, as soon as the script has called each of their models.

    A fault in a model's forward pass is then decided. Any other may have been mended in the loss,
    so the script goes on to compute its own loss on the saved values, and that pass is played too.
    """

    def install(self, patches: Patches) -> None:
        super().install(patches)
        self._saved = SavedStep(self.request.incident, self.incident, self.job, self.device)
        self._awaited = set(self._saved.keys)
        self._recorded: Answer | None = None
        """What came of the job's own calls, while the script's are awaited."""
        self._own_step: OwnStep | None = None
        staging.stop_at_deepspeed(patches, self._before_deepspeed)

    def before_model(self, module: nn.Module) -> None:
        key, tape = self.taper.models.key_of(module), self.taper.tape
        if key in self._awaited:
            self._saved.note_model(self.taper.models, key)
            # A model with no weights of its own here cannot run on to a backward pass.
            is_stand_in = self.request.on_meta or self._saved.is_sharded
            context = Context.now()
            self._note_call(key, context, is_training=is_stand_in and bool(context.autocast))
        if self._recorded is not None and tape is not None and not tape.calls:
            self._saved.restore(self.taper.models)
            self._own_step = OwnStep(self._saved.data["passes"][0])

    def _note_call(self, key: str, context: Context, is_training: bool) -> None:
        if key in self._awaited and self._saved.accepts_call(key, context, is_training):
            self._awaited.remove(key)
            if not self._awaited:
                self._play_the_jobs_calls()

    def _before_deepspeed(self, model: nn.Module) -> NoReturn:
        """DeepSpeed needs its other ranks, so the model is played without it."""
        try:
            self._saved.note_model(self.taper.models, self.taper.models.key_of(model))
            self._play_the_jobs_calls()
        except Exception as error:
            self.after_error(error)
        self.give_up("DeepSpeed's own step cannot run in one process")

    def _play_the_jobs_calls(self) -> None:
        saved, self.taper.is_paused = self._saved, True
        saved.prepare(self.taper.models)
        try:
            trial = saved.trial(self.taper.models, self.request.stage.profile)
            seen = trial.run()
        except CannotRepeat as error:
            if not saved.can_use_own_step:
                raise
            self._recorded = Answer(obstacle=str(error))
        else:
            self._recorded = self._answer(trial, seen, saved.why_not_fixed())
            if seen.finding is not None:
                saved.keep_the_faulty_pass(trial)
            # A module with no weights may be a loss, which the script no longer calls in that way.
            calls = (call for each in trial.passes for call in each.tape.calls)
            is_decided = seen.is_in_forward and not any(call.is_weightless for call in calls)
            if seen.finding is None or is_decided or not saved.can_use_own_step:
                self.finish(self._recorded)
        self.taper.is_paused = False

    def _answer(self, trial: Trial, seen: Seen, doubt: str | None) -> Answer:
        if obstacle := self._saved.why_not_trusted(seen):
            return Answer(obstacle=obstacle)
        if seen.finding is None:
            doubt = None if seen.in_fp32_too else seen.doubt or doubt
            return Answer(in_fp32_too=seen.in_fp32_too, doubt=doubt)
        answer = Answer(
            finding=seen.finding,
            is_hidden=seen.is_hidden,
            is_in_weights=self._saved.has_bad_weights,
        )
        if self.request.fix is not None:
            return replace(answer, fix=search_fix(trial, seen, self.request.fix))
        return replace(answer, finding=with_tried_fix(trial, seen.finding, seen.is_hidden))

    def before_use(self, tensor: Tensor, use: str) -> None:
        if self._own_step is not None:
            self._own_step.fill(tensor, use)

    def after_test(self, tested: Pass) -> None:
        if not is_finite(tested.loss):  # The script's guard is about to keep it from backward.
            self.before_backward(tested)

    def before_backward(self, ended: Pass) -> None:
        saved, own_step, self._own_step = self._saved, self._own_step, None
        for call in ended.tape.leading_to(ended.slot):
            if call.is_of_a_model:
                key = self.taper.models.key_of(call.function())
                self._note_call(key, call.context, is_training=True)
        if own_step is None or not saved.is_like(ended, self.taper.models):
            return
        self.taper.stop()
        doubt = saved.why_not_own_step() or own_step.doubt(ended, saved.data["unusual_ops"])
        saved.restore(self.taper.models)
        trial = saved.trial(self.taper.models, self.request.stage.profile, own=ended)
        seen = trial.run()
        if not (doubt or saved.differs_from(ended)):
            doubt = "the loss runs the same ops as it did then"
        answer = self._answer(trial, seen, doubt)
        if answer.doubt and self._recorded and self._recorded.finding:
            answer = replace(answer, finding=self._recorded.finding)
        self.finish(answer)

    def give_up(self, obstacle: str) -> NoReturn:
        recorded = self._recorded
        if recorded is not None and recorded.finding is not None:
            self.finish(replace(recorded, doubt=obstacle))
        super().give_up(obstacle)
