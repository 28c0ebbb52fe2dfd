"""`ampcheck.record`: watches a real training run, cheaply enough to be left on."""

import atexit
import math
import os
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

from torch import Tensor, nn

from ampcheck.errors import InputError, unknown
from ampcheck.hooks import events
from ampcheck.hooks.ops import is_capturing
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.sites import user_site
from ampcheck.recorder import folder as folders
from ampcheck.recorder.blocks import BlockWatch
from ampcheck.recorder.children import record_spawned
from ampcheck.recorder.curves import Curves
from ampcheck.recorder.incidents import Incidents, describe, tell
from ampcheck.recorder.investigation import Step, headline, is_the_devices
from ampcheck.recorder.modes import SwitchedMode
from ampcheck.recorder.project import Project
from ampcheck.recorder.ranges import Ranges, is_unchanged_by_modes
from ampcheck.recorder.readings import are_finite, read_all, squared_norms
from ampcheck.recorder.spikes import SpikeWatch
from ampcheck.recorder.tape import Pass, Tape
from ampcheck.recorder.taping import MOST_HELD_BYTES, Listener, Taper
from ampcheck.recorder.updates import Attempt, Updates
from ampcheck.verdict import Finding

_ON_INCIDENT = ("continue", "raise")
_MOST_PASSES = 1024
"""A loop that updates its weights by hand never ends a step, so its oldest passes are dropped."""
_MOST_SERIES = 4
"""The updates of one step that get curves of their own, as a GAN's two do."""
_UPDATES_WITHOUT_A_PASS = 3
"""An optimizer that wraps or extends another may be called twice for one backward pass."""
_IN_A_GRAPH = "the step is captured in a CUDA graph, whose replays run no Python"
_running: set["Recorder"] = set()


class IncidentError(RuntimeError):
    """Raised under `on_incident="raise"`, once the incident is saved and before the update."""

    def __init__(self, message: str, finding: Finding | None = None) -> None:
        super().__init__(message)
        self.finding = finding


def record(
    folder: str | PathLike[str], on_incident: Literal["continue", "raise"] = "continue"
) -> "Recorder":
    """Records the training that follows in this thread, and explains its NaNs and loss spikes.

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
    device reads the losses and the gradient norm. Only an incident leads to any more work.
    """

    def __init__(self, folder: Path, on_incident: str, project: Project) -> None:
        self.folder = folder
        self._in_child = partial(start_recorder, folder, on_incident, project)
        self._is_handed_on = False
        """Whether another recorder has taken over, in this process or in those that it started."""
        self._taper, self._ranges, self._patches = Taper(self), Ranges(), Patches()
        self._incidents = Incidents(folder, self._taper, project)
        self._incidents.stops_the_job = on_incident == "raise"
        self._updates = Updates(self._before_update, self._note_loss)
        self._spikes = weakref.WeakKeyDictionary[Any, SpikeWatch]()
        """By optimizer, since a new one begins a new training, as for the next fold."""
        self._thread = threading.get_ident()
        self._is_on = self._has_warned = self._is_blind = False
        self._passes: list[Pass] = []
        self._refused: tuple[Pass, list[Any]] | None = None
        """A loss that the job has tested and not yet passed to backward, with its modules."""
        self._step = 0
        self._updated: set[int] = set()
        """The optimizers that have had their turn in this step."""
        self._checked = Counter[int]()
        """How often each optimizer has had its turn since the last backward pass."""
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
            self._updates.install(self._patches)
            self._patches.wrap(warnings, "formatwarning", _at_the_users_line)
            record_spawned(self._patches, self._in_child, self.hand_on)

    @cached_property
    def _curves(self) -> Curves:
        return Curves(self._incidents.writer)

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
            with suppress(OSError):
                self._incidents.close()
            self._is_on, self._passes, self._refused = False, [], None
            self._patches.close()

    def _close_at_exit(self) -> None:
        self._incidents.stops_the_job = False
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._incidents.stops_the_job &= exception[0] is None
        self.close()

    def _finish(self) -> None:
        """A job may end between its backward pass and its update, as when it raises on a NaN."""
        self._examine_refused()
        if self._passes and not self._checked:
            self._examine_without_update(self._passes)
        self._incidents.serve_other_ranks()
        if self._updated:
            self._curves.flush()
            self._incidents.writer.note({"step": self._step}, is_essential=True)
        elif not self._incidents.found and not (self._is_handed_on or self._is_blind):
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
        if is_the_devices(error):
            raise error  # It comes from one of the job's own kernels, and would now be lost.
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
            self._incidents.writer.stop_watching()
            row = {"step": self._step, "stopped": reason}
            self._incidents.writer.note(row, is_essential=True)

    def _say_blind(self, reason: str) -> None:
        if not self._is_blind:
            self._is_blind = True
            tell(
                f"From step {self._step} on, the recorder is blind, because {reason}. It cannot "
                "see the loss, or save an incident."
            )
            self._incidents.writer.note({"step": self._step, "blind": reason}, is_essential=True)

    # Forward and backward passes

    @property
    def _coming_step(self) -> int:
        return self._step + bool(self._updated)

    def before_model(self, module: nn.Module) -> SwitchedMode | None:
        if self._refused:
            with self._guarded():
                self._examine_refused()
        if self._checked and self._passes:
            self._passes = []
            self._taper.block_watch = BlockWatch(MOST_HELD_BYTES)
        models = self._taper.models
        blocks = self._incidents.capture.note_model(key := models.key_of(module))
        self._taper.blocks.update({block: (key, name) for block, name in blocks.items()})
        if self._incidents.device.type == "cpu":
            self._incidents.device = next(module.parameters()).device
        is_due = self._coming_step >= self._ranges.next_step and not self._passes
        if is_due and self._ranges.uses_float16 and is_unchanged_by_modes(module):
            self._ranges.learn_names(models.names(key))
            return self._ranges
        return None

    def tapes(self) -> list[Tape]:
        return [each.tape for each in self._passes]

    def on_capture(self) -> None:
        self._say_blind(_IN_A_GRAPH)

    def _note_loss(self, loss: Tensor) -> None:
        self._taper.next_loss = loss

    def after_test(self, tested: Pass) -> None:
        self._refused = tested, [call.function() for call in tested.tape.calls]

    def before_backward(self, ended: Pass) -> None:
        if self._checked:
            self._passes, self._checked = [], Counter()
        self._refused = None
        self._updates.begin_pass()
        self._incidents.capture.note_pass(ended)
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

    def _before_update(self, attempt: Attempt) -> None:
        if not self._is_on or threading.get_ident() != self._thread:
            return
        with self._guarded():
            key = id(attempt.optimizer)
            self._checked[key] += 1
            if is_capturing():
                self._say_blind(_IN_A_GRAPH)
            elif self._checked[key] >= _UPDATES_WITHOUT_A_PASS and _gradients_of(attempt.optimizer):
                self._passes = []
                self._check(attempt)
                self._say_blind("the optimizer steps with no backward pass that Python can see")
            elif self._passes and self._checked[key] == 1:
                self._check(attempt)

    def _check(self, attempt: Attempt) -> None:
        self._taper.drop_tape()
        if id(attempt.optimizer) in self._updated:
            self._step, self._updated = self._step + 1, set()
        series = min(len(self._updated), _MOST_SERIES - 1)
        self._updated.add(id(attempt.optimizer))
        is_sampled = self._step >= self._ranges.next_step
        factors = [each.factors() for each in self._passes]
        numbers = [number for of_pass in factors for number, _ in of_pass]
        values = read_all(self._readings(attempt, is_sampled) | {"factors": numbers})
        step, norm = self._step_from(attempt, values)
        ranges = self._ranges.end_sample(step.number, values["ranges"]) if is_sampled else None
        if ranges and not self._has_warned and not self._incidents.faults:
            self._warn_of_growth()
        self._note(step, ranges)
        rate = max(values["rates"], default=None)
        curves = {"loss": step.loss, "gradient_norm": norm, "learning_rate": rate}
        self._curves.add(step.number, series, curves)
        self._follow_up(step)
        if step.passes and not (step.is_faulty or step.is_skipped):
            self._look_for_spikes(step, norm, _total_weight(factors, values["factors"]))

    def _readings(self, attempt: Attempt, is_sampled: bool) -> dict[str, Any]:
        """Returns the scalars to read. A norm that the job has computed saves reading again."""
        optimizer = attempt.optimizer
        needs_no_look = attempt.is_norm_whole or None not in (attempt.norm, attempt.overflows)
        with unobserved():
            return {
                "losses": [each.loss for each in self._passes],
                "scale": [] if attempt.scale is None else [attempt.scale],
                "overflows": attempt.overflows or [],
                "norm": [] if attempt.norm is None else [attempt.norm],
                "squares": [] if needs_no_look else squared_norms(_gradients_of(optimizer)),
                "rates": [
                    group["lr"] for group in optimizer.param_groups if group.get("lr") is not None
                ],
                "weights": squared_norms(_weights_of(optimizer)) if is_sampled else [],
                "ranges": self._ranges.unread if is_sampled else [],
            }

    def _step_from(self, attempt: Attempt, values: dict[str, list[float]]) -> tuple[Step, float]:
        """Returns the step and its gradient norm."""
        optimizer, scale = attempt.optimizer, next(iter(values["scale"]), None)
        own_norm = math.sqrt(sum(values["squares"]))
        # A fused optimizer gets the gradients still scaled, and the scale with them.
        if vars(optimizer).get("grad_scale") is not None and scale:
            own_norm /= scale
        norm, is_skipped = next(iter(values["norm"]), own_norm), any(values["overflows"])
        has_bad_gradients = is_skipped or (attempt.is_norm_whole and not 0 <= norm < math.inf)
        if attempt.overflows is None and not math.isfinite(own_norm):
            has_bad_gradients = not are_finite(_gradients_of(optimizer))
        divisor = (scale or 1.0) if attempt.are_losses_scaled else 1.0
        step = Step(
            number=self._step,
            passes=self._passes,
            losses=[loss / divisor for loss in values["losses"]],
            site=user_site(),
            optimizer=optimizer,
            scale=scale,
            lowest_scale=attempt.lowest_scale,
            are_losses_scaled=attempt.are_losses_scaled,
            loss_weight=attempt.loss_weight,
            is_skipped=is_skipped,
            has_bad_gradients=has_bad_gradients,
            has_bad_weights=not math.isfinite(sum(values["weights"])),
        )
        return step, math.nan if is_skipped else norm

    def _look_for_spikes(self, step: Step, norm: float, weight: float) -> None:
        if step.optimizer not in self._spikes:
            self._spikes[step.optimizer] = SpikeWatch()
        if spike := self._spikes[step.optimizer].add(step.loss, norm, weight):
            self._incidents.note_spike(step, spike)
            self._curves.flush()

    def _warn_of_growth(self) -> None:
        if warning := self._ranges.warning():
            self._has_warned = True
            self._incidents.warn(warning, self._step)

    def _follow_up(self, step: Step) -> None:
        if (incident := self._incidents.follow_up(step)) is None:
            return
        self._curves.flush()
        if self._incidents.stops_the_job:
            message = describe(incident.finding, incident.step, Path.cwd())
            raise IncidentError(message, incident.finding)

    def _note(self, step: Step, ranges: dict[str, float] | None) -> None:
        is_non_finite = step.is_faulty
        is_eventful = step.is_skipped or is_non_finite or step.scale != self._noted_scale
        if is_eventful or ranges is not None:
            self._noted_scale = step.scale
            row = {
                "step": step.number,
                "loss": step.loss,
                "scale": step.scale,
                "skipped": step.is_skipped,
                "non_finite": is_non_finite,
                "ranges": ranges or {},
            }
            self._incidents.writer.note(row)


def _at_the_users_line(
    original: Any, message: Any, category: Any, filename: str, lineno: int, line: str | None = None
) -> Any:
    """Formats a warning. torch blames its caller, which may be one of the recorder's wrappers."""
    if Path(filename).parent == Path(__file__).parent and (site := user_site()).file:
        return original(message, category, site.file, site.line, None)
    return original(message, category, filename, lineno, line)


def _total_weight(factors: list[list[tuple[Any, int]]], values: list[float]) -> float:
    """Adds up the product of each pass's factors. `values` holds all of them as they were read."""
    unused, total = iter(values), 0.0
    for of_pass in factors:
        product = 1.0
        for _, power in of_pass:
            value = abs(next(unused)) or 1.0
            product = product * value if power == 1 else product / value
        total += product
    return total


def _weights_of(optimizer: Any) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _gradients_of(optimizer: Any) -> list[Tensor]:
    with unobserved():
        return [each.grad for each in _weights_of(optimizer) if each.grad is not None]
