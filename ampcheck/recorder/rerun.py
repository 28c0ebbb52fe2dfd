"""The job of one replay: it starts the user's script, and ends it as soon as it has an answer."""

import json
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim.optimizer import register_optimizer_step_post_hook

from ampcheck.drivers.processes.worker import Worker
from ampcheck.drivers.script.launch import ScriptExit
from ampcheck.drivers.script.stage import ScriptJob, Session, Stage, Started
from ampcheck.hooks import events
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import site_of_error, user_site
from ampcheck.numerics.overflow_handling import LOWEST_USABLE_SCALE
from ampcheck.recorder import folder, staging
from ampcheck.recorder.draws import GivenDraws
from ampcheck.recorder.folder import Incident
from ampcheck.recorder.inspection import Look, is_finite
from ampcheck.recorder.investigation import headline
from ampcheck.recorder.models import named_modules
from ampcheck.recorder.saved import SavedCall, load_state
from ampcheck.recorder.tape import Context, Pass
from ampcheck.recorder.taping import Listener, Taper
from ampcheck.run.keep import keep_fp32
from ampcheck.verdict import Finding

_MOST_STEPS = 5
"""The faulty model of a GAN, for one, may be called only after a few updates of another."""
_MOST_KEPT_IN_FP32 = 4


@dataclass(frozen=True)
class RerunJob(ScriptJob):
    """The job that tries one incident. Its result is an `Answer`."""

    incident: Path
    """The incident's folder."""
    on_meta: bool

    def attach(self, worker: Worker, device: torch.device, started: Started) -> Session:
        job, incident = folder.read_job(self.incident.parent), folder.read_incident(self.incident)
        assert incident.scope is not None
        data = folder.read_tensors(self.incident, incident, "replay.pt")
        rerun = _KINDS[incident.scope.kind](self.stage, worker, incident, data)
        rerun.device, rerun.recorded_on = device, job.device
        patches = Patches()  # They last as long as the process.
        patches.enter_context(torch.compiler.set_stance("force_eager"))
        if job.world_size > 1:
            staging.pretend_to_be_rank_0(job, patches)
        if self.on_meta:
            staging.build_on_the_meta_device(patches)
        rerun.install(patches)
        return rerun


@dataclass(frozen=True, kw_only=True)
class Answer:
    finding: Finding | None = None
    """The fault, if it happened again."""
    obstacle: str | None = None
    """Why the incident could not be run, as a clause."""
    trace: str | None = None


class _Rerun(Listener):
    """Waits in the running script for the moment at which an incident can be tried."""

    def __init__(self, stage: Stage, worker: Worker, incident: Incident, data: Any) -> None:
        assert incident.scope is not None
        self.incident, self.scope, self.data = incident, incident.scope, data
        self.profile, self._worker = stage.profile, worker
        self.device, self.recorded_on = torch.device("cpu"), "cpu"
        self.taper = Taper(self)
        self._confinement = stage.confinement(worker, self.end)
        self._steps = 0

    def install(self, patches: Patches) -> None:
        self._confinement.install(patches)
        self.taper.install(patches)
        patches.enter_context(register_optimizer_step_post_hook(self._count_step))
        # This also tells `ampcheck.record` in the script that it is not to record.
        events.BACKWARD.subscribe(patches, events.HookOrder.WATCHER, self.around_backward)

    def around_backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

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
        self.give_up(f"running it raised {headline(error)} at {site_of_error(error)}")

    def is_the_saved_call(self, module: nn.Module) -> bool:
        is_alike = torch.is_grad_enabled() == self.scope.has_gradients
        return is_alike and self.taper.models.key_of(module) == self.scope.model

    def give_up(self, obstacle: str) -> NoReturn:
        self.finish(Answer(obstacle=obstacle))

    def finish(self, answer: Answer) -> NoReturn:
        """An exception would let the script's own handlers run, and perhaps train on."""
        self._worker.finish(answer)

    def load(self, module: nn.Module, state: dict[str, Any]) -> None:
        misfits = load_state(module, state, self.device, keeps_dtypes=not self.scope.is_sharded)
        if misfits:
            self.give_up(f"the model has changed, and has no place for the saved {misfits[0]}")

    def finding_of(self, look: Look, again: Any = None) -> Finding | None:
        if look.origin is not None:
            return look.explain(self.profile, again)
        # Detection never depends on diagnosis: a NaN that no op explains is still the fault.
        return self.incident.finding if look.has_failed else None


class _ModuleRerun(_Rerun):
    """At the model's first call, it calls the faulty module on the saved weights and inputs."""

    def before_model(self, module: nn.Module) -> None:
        models = self.taper.models
        if not self.is_the_saved_call(module):
            return
        faulty = dict(named_modules(models[self.scope.model])).get(self.scope.module)
        if faulty is None:
            self.give_up(f"the model no longer has a module {self.scope.module!r}")
        if faulty not in module.modules():
            return
        self.taper.stop()
        saved = SavedCall(**self.data)
        if not (weight := next(module.parameters())).is_meta:
            self.device = weight.device
        self.load(faulty, saved.state)
        context = Context.now()
        if not self.scope.follows_autocast:
            context = saved.context(self.device, self.recorded_on)
        site = replace(user_site(), module=self._shown_name(faulty))
        traces = []

        def run(look: Look) -> Look:
            look.name(models, self.scope.model)
            traces.append(saved.run(look, faulty, site, self.device, context))
            return look

        look = run(Look(self.incident.step))
        finding = self.finding_of(look, run)
        if finding and finding.code != "not-finite":
            finding = self._with_tried_fix(finding, faulty, run)
        self.finish(Answer(finding=finding, trace=traces[0]))

    def _shown_name(self, module: nn.Module) -> str:
        names = self.taper.models.names(self.scope.model)
        return next(name for name, each in names if each is module)

    def _with_tried_fix(self, finding: Finding, outermost: nn.Module, run: Any) -> Finding:
        """Keeps the faulty module in FP32, and then each one to which the fault moves on."""
        models = self.taper.models
        by_shown_name = dict(models.names(self.scope.model))
        paths = {module: name for name, module in named_modules(models[self.scope.model])}
        kept: list[nn.Module] = []
        name = finding.module or self._shown_name(outermost)
        while (module := by_shown_name[name]) not in kept and len(kept) < _MOST_KEPT_IN_FP32:
            if any(each.dtype.itemsize < 4 for each in module.parameters()):
                break  # `keep_fp32` is for FP32 weights.
            kept.append(module)
            keep_fp32(module, "")
            try:
                look = run(Look(self.incident.step))
            except RuntimeError:
                break  # Later code does not accept the module's FP32 result.
            if not look.has_failed:
                names = ", ".join(json.dumps(paths[each]) for each in kept)
                tried = f"ampcheck.keep_fp32(model, {names}) (tried: the result is then finite)"
                fix = f"{tried}. Or: {finding.fix[0].lower()}{finding.fix[1:]}"
                return replace(finding, fix=fix, tried=True)
            name = (look.origin and look.origin.site.module) or self._shown_name(outermost)
        return finding


class _StepRerun(_Rerun):
    """For a fault in the loss or in backward: the script's own first step, on the saved data.

    From the model's first call on, each tensor that the step reads from outside is overwritten with
    the next saved one of its dtype and rank, so that the labels are the incident's too.
    """

    def install(self, patches: Patches) -> None:
        super().install(patches)
        self._look = Look(self.incident.step)
        self._watching = ExitStack()
        self._unloaded, self._given = dict(self.data["models"]), list(self.data["given"])
        self._has_begun = self._is_in_backward = False
        patches.wrap(GradScaler, "scale", self._scale)

    def _scale(self, original: Any, scaler: GradScaler, loss: Any) -> Any:
        scaled = original(scaler, loss)
        return (
            scaled * (LOWEST_USABLE_SCALE / scaler.get_scale()) if scaler.is_enabled() else scaled
        )

    def before_model(self, module: nn.Module) -> None:
        models = self.taper.models
        key = models.key_of(module)
        if key not in self._unloaded or not (self._has_begun or self.is_the_saved_call(module)):
            return
        self.load(models[key], self._unloaded.pop(key))
        self._look.name(models, key)
        if not self._has_begun:
            self._has_begun = True
            self._watching.enter_context(GivenDraws(self.data["draws"]))
            self._watching.enter_context(self._look.watching())

    def before_use(self, tensor: Tensor) -> None:
        if not self._has_begun or isinstance(tensor, nn.Parameter):
            return
        for index, each in enumerate(self._given):
            if (each["tensor"].dtype, each["tensor"].dim()) == (tensor.dtype, tensor.dim()):
                tensor.data = self._given.pop(index)["tensor"].to(tensor.device)
                return

    def after_test(self, tested: Pass) -> None:
        if self._has_begun and not is_finite(tested.loss):
            self._look.judge([tested.loss])
            self._answer()

    def around_backward(self, original: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
        if self._unloaded or self._is_in_backward or not kwargs.get("accumulate_grad"):
            return original(roots, *args, **kwargs)
        self._is_in_backward = True
        self.taper.stop()
        self._look.judge(list(roots))
        if self.data["backward"] and not self._look.has_failed:
            models = self.taper.models
            weights = [each for key in self.data["models"] for each in models[key].parameters()]
            self._look.differentiate(list(roots), [each for each in weights if each.requires_grad])
        self._answer()

    def _answer(self) -> NoReturn:
        if not self._look.has_failed and any(each["is_needed"] for each in self._given):
            self.give_up("the script's first step does not read all of the saved batch")
        finding, recorded = self.finding_of(self._look), self.incident.finding
        if finding and recorded.code == "flushed-to-zero" and finding.code == "not-finite":
            finding = (
                recorded  # Only the FP32 shadows tell the two apart, which needs a second run.
            )
        self.finish(Answer(finding=finding))


class _ScaleRerun(_Rerun):
    """For a job that began with a collapsed loss scale: whether the script still does."""

    def install(self, patches: Patches) -> None:
        super().install(patches)
        patches.wrap(GradScaler, "step", self._step)

    def _step(self, original: Any, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        is_collapsed = not scaler.get_scale() >= LOWEST_USABLE_SCALE
        self.finish(Answer(finding=self.incident.finding if is_collapsed else None))


_KINDS = {"module": _ModuleRerun, "step": _StepRerun, "scale": _ScaleRerun}
