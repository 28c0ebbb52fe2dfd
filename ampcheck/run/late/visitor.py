"""`Visitor`, which skips to the chosen late steps of a run, and watches those."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ampcheck.hooks.patching import unobserved
from ampcheck.run.batches import tensors_of
from ampcheck.run.growing import first_shape
from ampcheck.run.late.passes import LongPass
from ampcheck.run.late.states import load_state
from ampcheck.run.plan import Plan, Window
from ampcheck.run.record import Run
from ampcheck.run.watch.inputs import observe_inputs
from ampcheck.run.watch.masters import forget_copies_of_masters
from ampcheck.run.watch.watcher import LongerRun, Watcher


class Visitor(LongPass):
    """Records a `Run` for each window of its plan, in `run.windows`.

    Only the first step and the windows are really computed, and each window starts from a state
    that the survey saved. So a mixed run and its reference come to a window in the same way, and
    their counters and running sums differ only by what their own precision has done to them.
    """

    def __init__(self, plan: Plan, seed: int, device: torch.device, folder: Path) -> None:
        super().__init__(plan, seed, device, folder)
        assert plan.late is not None
        self._late = late = plan.late
        last = len(late.windows) - 1 if late.only is None else late.only
        self._coming = list(enumerate(late.windows[: last + 1]))
        self._window: Window | None = None
        self._watching = ExitStack()
        self._calls = 0
        self.watcher: Watcher | None = None
        self.on_watch: Callable[[Watcher], None] = lambda watcher: None
        self.before_closing: Callable[[Watcher], None] = lambda watcher: None
        self.skipper.before_update = self._impose_rates

    def _is_inspected(self) -> bool:
        return self.watcher is not None and self.plan.inspection is not None

    def start_step(self) -> None:
        super().start_step()
        if self._window is not None and self._is_over():  # A served call's results were read.
            self._close()
            if self.is_done:
                self.on_done()
        if self._window is None and self._coming and self._coming[0][1].step <= self.step:
            self._open(*self._coming.pop(0))
        self.skipper.turn(on=self._window is None and self.step > 0)

    def _open(self, index: int, window: Window) -> None:
        self.skipper.turn(on=False)
        self._window, self._calls, model = window, 0, self.skipper.model
        if window.state is not None:
            load_state(model, self.optimizers, window.state, widens=not self.plan.mode.is_16_bit)
            self._engines.write_weights()
        if self._late.only not in (None, index):
            return
        plan = replace(self.plan, late=replace(self._late, only=index))
        inside = LongerRun(self._regions, self._engines)
        self.watcher = Watcher(plan, self._seed, self._device, self._folder, inside=inside)
        if plan.mode.is_16_bit:
            self.watcher.state.initial_scale = plan.initial_scale or window.scale
        self.run.windows[index] = self.watcher.run
        self.on_watch(self.watcher)
        self._draws.is_on = False  # The watcher does the same.
        self._watching.enter_context(self.watcher.watching())
        self.watcher.begin(model, self._roots)

    def _impose_rates(self, optimizer: Optimizer) -> None:
        if self._window is not None:
            rates = dict(zip(self.skipper.active, self._window.rates, strict=False))
            for group, rate in zip(optimizer.param_groups, rates.get(optimizer, ()), strict=False):
                group["lr"] = rate or group.get("lr")  # Some optimizers choose their own.

    def note_batch(self, batch: Any) -> None:
        if self.watcher is not None and not self.plan.infers:
            observe_inputs(self.watcher.state, batch)
        if self.watcher is not None:
            with unobserved():
                shapes = self.watcher.run.batch_shape, first_shape(tensors_of(batch))
            self.watcher.run.batch_shape = max(shapes, key=lambda shape: torch.Size(shape).numel())

    def _on_call(self, key: Hashable, inputs: list[Tensor], is_new: bool) -> None:
        self._calls += 1
        if self._window and not self.is_in_a_step and self._calls > self._late.most_calls:
            self._close()  # The rest of a long validation is skipped.
            if self.is_done:
                self.on_done()

    def end_step(self, result: Any = None, inputs: Any = None) -> None:
        if (watcher := self.watcher) is not None:
            if self.plan.infers:
                watcher.end_inference(result, inputs)
            else:
                watcher.end_step(result)
        super().end_step()
        is_broken = watcher is not None and watcher.run.is_broken
        if self._window is not None and (is_broken or (self._is_over() and not self._looks_on())):
            self._close()

    def _is_over(self) -> bool:
        assert self._window is not None
        is_enough = self.watcher is not None and self.watcher.is_done and not self._coming
        return is_enough or self.step >= self._window.step + self._late.steps

    def _looks_on(self) -> bool:
        """Whether the window lasts until the next step starts, to see what the code does before.

        That is to read a served call's results, or to evaluate the model once it is trained.
        """
        return self._window is not None and self._window.sees_what_follows

    def _close(self, error: BaseException | None = None) -> None:
        watcher, self.watcher, self._window = self.watcher, None, None
        if watcher is not None:
            if error is not None:
                watcher.run.crash = watcher.crash_from(error)
            self.before_closing(watcher)
            state = watcher.state
            tensors = state.tensors, state.moments() | state.variable_tensors()
            self._watching.close()
            if not self._late.keeps_files:  # A resumed run must be seen to have these weights.
                forget_copies_of_masters(watcher.run, *tensors)
        self.is_done, self._draws.is_on = not self._coming, True
        self.skipper.turn(on=True)

    def finish(self, error: BaseException | None = None, has_ended: bool = False) -> Run:
        self._close(error)
        return super().finish(error)
