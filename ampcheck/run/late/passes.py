"""`LongPass`, the base of the runs that go through a whole training loop."""

from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from ampcheck.hooks import events, private
from ampcheck.hooks.events import HookOrder
from ampcheck.hooks.isolation import derived_seed, seed_everything
from ampcheck.hooks.patching import Patches
from ampcheck.run.keep import keep_regions
from ampcheck.run.late.skipping import Skipper
from ampcheck.run.plan import Plan
from ampcheck.run.precision import apply_tf32
from ampcheck.run.record import Run
from ampcheck.run.watch import plain_updates
from ampcheck.run.watch.crash import crash_of, is_ours
from ampcheck.run.watch.engines import Engines
from ampcheck.run.watch.imposing import impose_mode
from ampcheck.run.watch.randomness import SameDraws
from ampcheck.run.watch.state import RunState
from ampcheck.virtual.gpu import active_gpu


class LongPass:
    """Follows a driver's steps, and decides for each whether it is computed or skipped.

        long_pass.install(patches)
        long_pass.begin(model)
        while not long_pass.is_done:
            long_pass.start_step()
            long_pass.end_step(train_one_step())
        run = long_pass.finish()

    A `Surveyor` learns what the run does, and a `Visitor` watches the steps that were chosen.
    """

    def __init__(self, plan: Plan, seed: int, device: torch.device, folder: Path) -> None:
        self.plan, self.run = plan, Run(plan=plan)
        self.step = 0
        self.is_done = False
        self.is_in_a_step = False
        self.on_done: Callable[[], None] = lambda: None
        """Called if the pass becomes done at a call of the model, with no step's end in sight."""
        self.skipper = Skipper()
        self.skipper.on_call, self.skipper.on_result = self._on_call, self._on_result
        self.skipper.on_backward = self._on_backward
        self._seed, self._device, self._folder = seed, device, folder
        self._roots: list[Any] = []
        self._seedings = 0
        self._draws = SameDraws()
        self._engines = Engines(RunState(self.run, device))
        self._engines.is_skipping = lambda: self.skipper.is_on

    def install(self, patches: Patches) -> None:
        self._regions = impose_mode(self.plan, self._device, patches)
        plain_updates.install(patches, lambda tensors: self._is_inspected())
        self.skipper.install(patches)
        self._engines.state.patches = patches
        self._engines.install(patches)
        patches.enter_context(self._draws)
        events.SCALER_MADE.subscribe(patches, HookOrder.WATCHER, self._create_scaler)

    def _is_inspected(self) -> bool:
        return False

    def _create_scaler(self, original: Any, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        if self.plan.initial_scale is not None:
            private.set_initial_scale(scaler, self.plan.initial_scale)

    @property
    def optimizers(self) -> list[Optimizer]:
        return self.skipper.optimizers

    def begin(self, model: nn.Module, roots: Iterable[Any] = ()) -> None:
        """Call it before the first step. `roots` are searched for the user's state."""
        self.skipper.model = keep_regions(model, self.plan.in_fp32)
        self._engines.read_weights()
        self._roots = list(roots)
        self._reseed()

    def start_step(self) -> None:
        self.is_in_a_step = True

    def note_batch(self, batch: Any) -> None:
        """Call it after `start_step`, with what the step gives its model."""

    def end_step(self, result: Any = None, inputs: Any = None) -> None:
        """`result` is the step's loss if it is known, or its outputs if it only infers."""
        self.step, self._seedings, self.is_in_a_step = self.step + 1, 0, False
        self._reseed()
        apply_tf32(self.plan.mode)

    def _reseed(self) -> None:
        """Makes the data the same in every pass, although a skipped call draws no dropout mask."""
        seed_everything(derived_seed(self._seed, f"late step {self.step}", self._seedings))
        self._seedings += 1

    def _on_call(self, key: Hashable, inputs: list[Tensor], is_new: bool) -> None:
        """See `Skipper.on_call`."""

    def _on_result(self, key: Hashable, result: Any) -> None:
        """See `Skipper.on_result`."""

    def _on_backward(self, roots: list[Tensor]) -> None:
        self._reseed()

    def finish(self, error: BaseException | None = None, has_ended: bool = False) -> Run:
        """Returns the record. Call it while the device is open, with what the code raised."""
        if error is not None and is_ours(error):
            self.run.crash = crash_of(error, self._device, self.step)
        if gpu := active_gpu():
            for run in self.run, *self.run.windows.values():
                run.profile_facts_read = set(gpu.consulted)
        return self.run
