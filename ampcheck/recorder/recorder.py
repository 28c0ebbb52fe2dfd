"""`ampcheck.record`: watches a real training run, cheaply enough to be left on."""

import atexit
import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ampcheck.errors import InputError, unknown
from ampcheck.hooks import events, private
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.sites import user_site
from ampcheck.recorder import folder as folders
from ampcheck.recorder.children import record_spawned
from ampcheck.recorder.incidents import Incidents, describe, tell
from ampcheck.recorder.investigation import Step, headline
from ampcheck.recorder.modes import SwitchedMode
from ampcheck.recorder.project import Project
from ampcheck.recorder.ranges import Ranges, is_unchanged_by_modes
from ampcheck.recorder.readings import largest_magnitude, read_all
from ampcheck.recorder.repeat import Repeater
from ampcheck.recorder.saved import scalars_by_name
from ampcheck.recorder.tape import Pass
from ampcheck.recorder.taping import MOST_HELD_BYTES, Listener, Taper, add_hooks, is_capturing
from ampcheck.verdict import Finding

_ON_INCIDENT = ("continue", "raise")
_MOST_PASSES = 1024
"""A loop that updates its weights by hand never ends a step, so its oldest passes are dropped."""
_running: set["Recorder"] = set()


class IncidentError(RuntimeError):
    """Raised under `on_incident="raise"`, once the incident is saved and before the update."""

    def __init__(self, message: str, finding: Finding | None = None) -> None:
        super().__init__(message)
        self.finding = finding


def record(
    folder: str | PathLike[str], on_incident: Literal["continue", "raise"] = "continue"
) -> "Recorder":
    """Records the training that follows in this thread, and explains its first NaN.

        ampcheck.record("runs/amp")
        trainer.fit(model)

    It records until the process ends, or as a context manager until the block does. The job's
    results stay bit for bit as they would be without it.
    """
    if on_incident not in _ON_INCIDENT:
        raise unknown("on_incident", str(on_incident), _ON_INCIDENT)
    if not isinstance(folder, str | PathLike) or not os.fspath(folder):
        raise InputError(f"ampcheck.record needs the path of a folder, and was given {folder!r}.")
    return start_recorder(Path(folder).expanduser().absolute(), on_incident, Project.running())


def start_recorder(folder: Path, on_incident: str, project: Project) -> "Recorder":
    recorder = Recorder(folder, on_incident, project)
    # A script that records is also run by the checks and by replay, which watch it themselves.
    if not any(
        map(events.BACKWARD.has_subscriber, (events.HookOrder.WATCHER, events.HookOrder.STEPS))
    ):
        recorder.start()
    return recorder


class Recorder(Listener):
    """What `ampcheck.record` returns.

    A step is all passes up to an optimizer's update. Just before the update, one wait for the
    device reads whether the losses and gradients are finite. Only if not does any real work begin.
    """

    def __init__(self, folder: Path, on_incident: str, project: Project) -> None:
        self.folder, self._raises = folder, on_incident == "raise"
        self._in_child = partial(start_recorder, folder, on_incident, project)
        self._is_handed_on = False
        """Whether another recorder has taken over, in this process or in those that it started."""
        self._taper, self._ranges, self._patches = Taper(self), Ranges(), Patches()
        self._incidents = Incidents(folder, self._taper.models, project)
        self._thread = threading.get_ident()
        self._is_on = self._has_warned = False
        self._passes: list[Pass] = []
        self._refused: tuple[Pass, list[Any]] | None = None
        """A loss that the job has tested and not yet passed to backward, with its modules."""
        self._scaling: tuple[GradScaler, Any] | None = None
        """The scaler whose `step` is running, and the optimizer that it was given."""
        self._step = 0
        self._updated: set[int] = set()
        """The optimizers that have had their turn in this step."""
        self._checked: set[int] = set()
        """The optimizers that have had their turn since the last backward pass."""
        self._noted_scale: float | None = None

    @property
    def findings(self) -> list[Finding]:
        """One for each incident so far."""
        return [incident.finding for incident in self._incidents.found]

    def start(self) -> None:
        for other in list(_running):  # Such as that of a notebook's cell that is run again.
            other.hand_on()
            other.close()
        _running.add(self)
        self._is_on = True
        atexit.register(self._close_at_exit)
        with self._guarded():
            folders.create(self.folder)
            self._taper.install(self._patches)
            add_hooks(self._patches, GradScaler, "step", self._enter_scaler, self._leave_scaler)
            record_spawned(self._patches, self._in_child, self.hand_on)
            hook = torch.compiler.disable(self._before_optimizer)
            self._patches.enter_context(register_optimizer_step_pre_hook(hook))

    def hand_on(self) -> None:
        self._is_handed_on = True

    def close(self) -> None:
        """Stops recording, and undoes the changes to torch."""
        atexit.unregister(self._close_at_exit)
        _running.discard(self)
        try:
            if self._is_on:
                with self._guarded():
                    self._finish()
        finally:
            self._is_on, self._passes, self._refused = False, [], None
            self._patches.close()

    def _close_at_exit(self) -> None:
        self._raises = False
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._raises = self._raises and exception[0] is None
        self.close()

    def _finish(self) -> None:
        """A job may end between its backward pass and its update, as when it raises on a NaN."""
        self._examine_refused()
        if self._passes and not self._checked:
            self._examine_without_update(self._passes)
        if self._updated:
            self._incidents.writer.note({"step": self._step}, is_essential=True)
        elif not self._incidents.found and not self._is_handed_on:
            tell(
                "The recorder saw no step of a torch.optim optimizer in this process and thread, "
                "so it checked nothing."
            )

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """The recorder's own work is not taped, and its errors do not reach the job."""
        self._taper.is_paused = True
        try:
            yield
        except Exception as error:
            self.after_error(error)
        finally:
            self._taper.is_paused = not self._is_on

    def after_error(self, error: Exception) -> None:
        if isinstance(error, IncidentError):
            raise error
        if not self._is_on:
            return
        self._is_on, self._passes, self._refused = False, [], None
        self._taper.stop()
        # After a write has failed, torch.save raises an error of its own as it closes the file.
        if cause := next((e for e in (error, error.__context__) if isinstance(e, OSError)), None):
            reason = f"it cannot write to {self.folder} ({cause.strerror or cause})"
        else:
            reason = f"of an error in its own code ({headline(error)})"
        tell(f"The recorder has switched itself off, because {reason}. The job goes on.")
        with suppress(Exception):
            row = {"step": self._step, "stopped": reason}
            self._incidents.writer.note(row, is_essential=True)

    # Forward and backward passes

    @property
    def _coming_step(self) -> int:
        return self._step + bool(self._updated)

    def before_model(self, module: nn.Module) -> SwitchedMode | None:
        if self._refused:
            with self._guarded():
                self._examine_refused()
        if self._checked:
            self._passes = []
        models, known = self._taper.models, self._incidents.first_scalars
        if (key := models.key_of(module)) not in known:
            known[key] = scalars_by_name(models[key])
        if self._incidents.device.type == "cpu":
            self._incidents.device = next(module.parameters()).device
        is_due = self._coming_step >= self._ranges.next_step and not self._passes
        if is_due and self._ranges.uses_float16 and is_unchanged_by_modes(module):
            self._ranges.learn_names(models, key)
            return self._ranges
        return None

    def after_test(self, tested: Pass) -> None:
        self._refused = tested, [call.function() for call in tested.tape.calls]

    def before_backward(self, ended: Pass) -> None:
        if self._checked:
            self._passes, self._checked = [], set()
        self._refused = self._scaling = None
        if not ended.loss.is_cpu:  # Offloaded weights lie on the CPU although the step does not.
            self._incidents.device = ended.loss.device
        self._passes = [*self._passes[1 - _MOST_PASSES :], ended]
        tapes = list(dict.fromkeys(each.tape for each in self._passes))
        held = sum(tape.held_bytes for tape in tapes)
        for tape in tapes[:-1]:
            if held > MOST_HELD_BYTES and tape.held_bytes:
                held -= tape.held_bytes
                tape.give_up("the step's batches take more than the 512 MiB that are kept")

    def _examine_refused(self) -> None:
        if refused := self._refused:
            self._refused = None
            self._examine_without_update([refused[0]])

    def _examine_without_update(self, passes: list[Pass]) -> None:
        losses = read_all({"losses": [each.loss for each in passes]})["losses"]
        step = Step(number=self._coming_step, passes=passes, losses=losses, site=passes[-1].site)
        if step.bad_passes:
            self._note(step, None)
            self._follow_up(step)

    # Updates

    def _enter_scaler(self, scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        self._scaling = (scaler, optimizer) if scaler.is_enabled() else None

    def _leave_scaler(self) -> None:
        """A skipped update never reaches the optimizer's hook, and has changed no weight."""
        if self._scaling is not None:
            try:
                self._before_update(self._scaling[1])
            finally:
                self._scaling = None

    def _before_optimizer(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        closure = args[1] if args[1:] else kwargs.get("closure")
        if not callable(closure):
            self._before_update(self._scaling[1] if self._scaling else optimizer)
            return None
        # Lightning runs the forward and the backward pass inside the optimizer's step.
        checked = _followed_by(closure, torch.compiler.disable(self._before_update), optimizer)
        if args[1:]:
            return (args[0], checked, *args[2:]), kwargs
        return args, {**kwargs, "closure": checked}

    def _before_update(self, optimizer: Any) -> None:
        is_ours = self._is_on and threading.get_ident() == self._thread and not is_capturing()
        if is_ours and self._passes and id(optimizer) not in self._checked:
            with self._guarded():
                self._taper.drop_tape()
                self._checked.add(id(optimizer))
                if id(optimizer) in self._updated:
                    self._step, self._updated = self._step + 1, set()
                self._updated.add(id(optimizer))
                self._check(optimizer, self._scaling[0] if self._scaling else None)

    def _check(self, optimizer: Any, scaler: GradScaler | None) -> None:
        is_sampled = self._step >= self._ranges.next_step
        scale = private.current_scale(scaler) if scaler else None
        if is_sampled and scaler:
            self._sample_compiled()
        weights = [each for group in optimizer.param_groups for each in group["params"]]
        with unobserved():
            gradients = [each.grad for each in weights if each.grad is not None and not scaler]
            tensors: dict[str, list[Tensor]] = {
                "losses": [each.loss for each in self._passes],
                "scale": [] if scale is None else [scale],
                "overflows": private.overflow_flags(scaler, optimizer) if scaler else [],
                "gradients": largest_magnitude(gradients),
                "weights": largest_magnitude(weights) if is_sampled else [],
                "ranges": self._ranges.unread if is_sampled else [],
            }
        values = read_all(tensors)
        step = Step(
            number=self._step,
            passes=self._passes,
            losses=values["losses"],
            site=user_site(),
            optimizer=optimizer,
            scale=next(iter(values["scale"]), None),
            scale_tensor=scale,
            has_bad_gradients=any(values["overflows"]) or not _are_finite(values["gradients"]),
            has_bad_weights=not _are_finite(values["weights"]),
        )
        ranges = self._ranges.end_sample(step.number, values["ranges"]) if is_sampled else None
        if ranges and not self._has_warned and not self.findings:
            self._warn_of_growth()
        self._note(step, ranges)
        self._follow_up(step)

    def _warn_of_growth(self) -> None:
        if warning := self._ranges.warning():
            self._has_warned = True
            self._incidents.warn(warning, self._step)

    def _sample_compiled(self) -> None:
        """No mode can look into compiled code, so one forward pass is repeated eagerly."""
        taped = self._passes[0]
        if taped.tape.is_compiled and self._ranges.uses_float16:
            models = self._taper.models
            repeater = Repeater(models=models, on_model=partial(self._ranges.learn_names, models))
            with suppress(Exception):  # Such as a sharded model, which then gives no ranges.
                repeater.run(taped, None, self._ranges, has_gradients=False)

    def _follow_up(self, step: Step) -> None:
        if (incident := self._incidents.follow_up(step)) and self._raises:
            message = describe(incident.finding, incident.step, Path.cwd())
            raise IncidentError(message, incident.finding)

    def _note(self, step: Step, ranges: dict[str, float] | None) -> None:
        is_non_finite = bool(step.bad_passes or step.has_bad_gradients) and not step.may_be_routine
        is_eventful = step.is_skipped or is_non_finite or step.scale != self._noted_scale
        if is_eventful or ranges is not None:
            self._noted_scale = step.scale
            row = {
                "step": step.number,
                "loss": sum(step.losses) / (step.scale or 1.0),
                "scale": step.scale,
                "skipped": step.is_skipped,
                "non_finite": is_non_finite,
                "ranges": ranges or {},
            }
            self._incidents.writer.note(row)


def _are_finite(values: list[float]) -> bool:
    return all(map(math.isfinite, values))


def _followed_by(
    closure: Callable[[], Any], check: Callable[[Any], None], optimizer: Any
) -> Callable[[], Any]:
    def checked_closure() -> Any:
        loss = closure()
        check(optimizer)
        return loss

    private.never_compile_frames_of(checked_closure)
    return checked_closure
