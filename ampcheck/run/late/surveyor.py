"""`Surveyor`, which goes through a whole run once to learn what it does."""

import math
from collections.abc import Hashable
from pathlib import Path
from time import monotonic, process_time
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor
from torch.optim import Optimizer

from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.sketch import total
from ampcheck.run.batches import tensors_of
from ampcheck.run.late.forecast import forecast, rates_of
from ampcheck.run.late.passes import LongPass
from ampcheck.run.late.states import frozen_checksums, save_state
from ampcheck.run.plan import Plan
from ampcheck.run.record import Run
from ampcheck.run.survey import Rates, SavedState, Survey
from ampcheck.run.watch.crash import crash_of
from ampcheck.run.work import WorkMeter, nominal_seconds

_WHOLE_PASS = 0.9
"""The share of the budget that the nominal time may reach."""
_WITHOUT_HOPE = 0.05
"""The share to spend on skipping towards an end that is known to be out of reach."""
_WAITING = 5
"""How many budgets a pass may last by the clock, as when it sleeps or waits for its loader."""
_FEWEST_TRAINED = 3
_STATES_APART = 1.25
_FAR_LONGER, _FAR_LARGER = 2, 4
"""How many times an unusual input exceeds all earlier ones, in its size or in its values."""
_OPS_OF_A_LOOP = 3
"""What a step's Python is taken to cost, so that a loop without any op comes to an end too."""
_SECONDS_A_BYTE = 1 / 50e6
"""What writing is taken to cost. It also keeps a script's checkpoints from filling the disk."""
_COLLAPSED = 2.0**-14


class Surveyor(LongPass):
    """Fills in a `Survey`, either by skipping through the run or by really training.

    It plans by the nominal time of the ops, so it goes equally far on any machine that is fast
    enough.
    """

    def __init__(self, plan: Plan, seed: int, device: torch.device, folder: Path) -> None:
        super().__init__(plan, seed, device, folder)
        assert plan.survey is not None
        self._request, self.survey = plan.survey, Survey()
        self.run.survey = self.survey
        self.total_steps: int | None = None
        """The run's length, if the driver knows it."""
        self.may_train = True
        """The driver clears it once more training would say nothing about the real run."""
        self._meter = WorkMeter()
        self._began = process_time(), monotonic()
        self._at_step = 0.0
        self._calls = 0
        self._rates: Rates = ()
        self.skipper.before_update = self._note_rate
        self._largest_size = 0
        self._updated: list[Optimizer] = []
        self._has_a_batch = self._first_had_a_batch = False
        self._frozen: dict[str, int] = {}
        self._largest: dict[Hashable, tuple[int, float]] = {}
        self._was_finite: dict[Hashable, bool] = {}

    def install(self, patches: Patches) -> None:
        super().install(patches)
        patches.enter_context(self._meter)

    def begin(self, *args: Any, **kwargs: Any) -> None:
        super().begin(*args, **kwargs)
        self._frozen = {} if self.plan.infers else frozen_checksums(self.skipper.model)
        self._meter.seconds, self._began = 0.0, (process_time(), monotonic())

    def start_step(self) -> None:
        super().start_step()
        survey = self.survey
        if not self.skipper.is_on:
            latest = survey.states[-1].step if survey.states else 0
            if self._has_trained_enough():
                self._stop_training()
            elif self.step >= max(_STATES_APART * latest, self.plan.steps):
                self._save_state()
        self._at_step, self._calls = self._meter.seconds, 0

    def _has_trained_enough(self) -> bool:
        allowed = self._request.training
        if allowed is None:
            return self.step >= (1 if self.plan.infers else _FEWEST_TRAINED)
        is_spent = self._meter.seconds > allowed
        return is_spent or not self.may_train or self.step == self._request.ends_at

    def _stop_training(self) -> None:
        self._save_state()
        if self._request.training is not None:
            self._stop(f"the `budget` of {self._request.budget:g} s does not go further")
        self.skipper.turn(on=True)
        # The first real steps were needed whatever they cost.
        self._meter.seconds, self._began = 0.0, (process_time(), monotonic())

    def _save_state(self) -> None:
        if not self.plan.infers:
            model, path = self.skipper.model, self._folder / f"{uuid4()}.pt"
            save_state(model, self.optimizers, path, unchanged=self._frozen)
            rates = rates_of(self.skipper.active)
            self.survey.states.append(SavedState(self.step, path, self._scale(), rates))
            self.note_written(path.stat().st_size // 10)

    def _scale(self) -> float | None:
        with unobserved():
            return next((s.get_scale() for s in self.skipper.scalers if s.is_enabled()), None)

    def note_written(self, size: int, is_checkpoint: bool = False) -> None:
        """Call it with the bytes that were written since the latest step ended."""
        self._meter.seconds += size * _SECONDS_A_BYTE
        if is_checkpoint and self.survey.first_save is None and self.step:
            self.survey.first_save = self.step - 1

    def _note_rate(self, optimizer: Optimizer) -> None:
        self._updated.append(optimizer)
        active = self.skipper.active
        pairs = zip(active, rates_of(active), strict=True)
        rates = tuple(own if each in self._updated else () for each, own in pairs)
        self._rates = self._rates if rates == self._rates else rates  # Equal ones share memory.

    def note_batch(self, batch: Any) -> None:
        self._has_a_batch = True

    def _on_call(self, key: Hashable, inputs: list[Tensor], is_new: bool) -> None:
        self._calls += 1
        step = self._current_step
        if is_new:
            self.survey.new_calls.append(step)
        if self.is_in_a_step and self._is_unusual(key, inputs):
            self.survey.unusual_batches.append(step)
        self._meter.seconds += nominal_seconds(1)
        is_validating = not (self.is_in_a_step or self.skipper.is_on)
        allowed = self._request.training or _WITHOUT_HOPE * self._request.budget
        if (
            is_validating
            and self._meter.seconds - self._at_step > allowed + self.survey.step_seconds
        ):
            self._stop_training()
        self._stop_if_over_budget()
        if self.is_done:
            self.on_done()

    def _is_unusual(self, key: Hashable, inputs: list[Tensor]) -> bool:
        with unobserved():
            dense = [t for t in inputs if type(t) is Tensor and t.layout == torch.strided]
            size = max((tensor.numel() for tensor in dense), default=0)
            first = next((t for t in dense if t.is_floating_point() and t.numel()), None)
            value = 0.0 if first is None else float(first.abs().max())
        if size > self._largest_size:
            self._largest_size, self.survey.largest_batch = size, self.step
        most, highest = self._largest.setdefault(key, (size, value))
        is_unusual = size > _FAR_LONGER * most or value > _FAR_LARGER * highest
        # Lengths that creep up would never stand out, so only the steps to compare raise the bar.
        if is_unusual or self.step < self.plan.steps:
            self._largest[key] = max(most, size), max(highest, value)
        return is_unusual

    def _on_result(self, key: Hashable, result: Any) -> None:
        if not self.skipper.is_on:
            with unobserved():
                dense = (t for t in tensors_of(result) if t.layout == torch.strided and t.numel())
                first = next((t for t in dense if t.is_floating_point()), None)
                is_finite = first is None or float(first.max()) < math.inf
            if self._was_finite.setdefault(key, is_finite) and not is_finite:
                self._break()

    def _on_backward(self, roots: list[Tensor]) -> None:
        super()._on_backward(roots)
        if not self.skipper.is_on and not math.isfinite(sum(map(total, roots))):
            self._break()

    def _break(self) -> None:
        if self.survey.broke_at is None:
            self.survey.broke_at = self._current_step
        self._stop("a value was not finite")

    @property
    def _current_step(self) -> int:
        """What comes between two steps, such as a validation, counts for the one before."""
        return self.step if self.is_in_a_step else max(self.step - 1, 0)

    def end_step(self, result: Any = None, inputs: Any = None) -> None:
        survey = self.survey
        self._first_had_a_batch |= self._has_a_batch and self.step == 0
        if self._first_had_a_batch and not self._has_a_batch:
            survey.has_other_models = True
            return self._stop("the code goes on with another model")
        self._has_a_batch, self._updated = False, []
        if not self.skipper.is_on:
            survey.trained = self.step + 1
            if self.step < _FEWEST_TRAINED:  # The first step also makes the optimizer's state.
                survey.step_seconds = self._meter.seconds - self._at_step
                survey.calls_a_step = max(self._calls, 1)
            if (scale := self._scale()) is not None and scale < _COLLAPSED:
                self._break()
        self._meter.seconds += nominal_seconds(_OPS_OF_A_LOOP)
        super().end_step()
        if not self.plan.infers:
            survey.rates.append(self._rates)
        survey.steps = self.step
        self._stop_if_over_budget()

    def _stop_if_over_budget(self) -> None:
        budget, seconds = self._request.budget, self._meter.seconds
        is_spent = seconds > _WHOLE_PASS * budget or self._is_hopeless()
        is_planned_end = is_spent and self.skipper.is_on
        is_late = process_time() - self._began[0] > budget
        if is_planned_end or is_late or monotonic() - self._began[1] > _WAITING * budget:
            self._stop(f"the `budget` of {budget:g} s does not go further")

    def _is_hopeless(self) -> bool:
        """Whether skipping cannot reach the run's known end. It had better save the time then."""
        spent, budget = self._meter.seconds, self._request.budget
        if self.total_steps is None or not self.skipper.is_on or spent < _WITHOUT_HOPE * budget:
            return False
        needed = spent / max(self.step - self.survey.trained, 1) * (self.total_steps - self.step)
        return spent + needed > _WHOLE_PASS * budget

    def _stop(self, reason: str) -> None:
        self.is_done = True
        self.survey.stopped_by = self.survey.stopped_by or reason

    def finish(self, error: BaseException | None = None, has_ended: bool = False) -> Run:
        survey = self.survey
        if error is not None:
            crash = crash_of(error, self._device, self.step)
            cause = "after skipped steps " if self.skipper.is_on else ""
            self._stop(f"{cause}the code raised {crash.headline.rstrip('.: ')} ({crash.site})")
            if self.skipper.is_on:
                survey.raised_at = self._current_step
            else:
                self._break()
        survey.has_ended = has_ended and not survey.stopped_by
        if not (survey.states or self.skipper.is_on or survey.broke_at is not None):
            self._save_state()
        if survey.has_ended and self.total_steps and survey.steps < 0.9 * self.total_steps:
            self._stop("the code stops early when its steps are skipped")
        is_cut_short = survey.stopped_by and not survey.has_other_models
        if is_cut_short and survey.broke_at is None and self._request.training is None:
            survey.forecast = forecast(self.skipper.active, survey.steps, self.total_steps)
        return super().finish(error)
