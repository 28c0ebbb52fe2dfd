"""What happens in a script's own process."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch
from torch import nn

from ampcheck.cases.settings import Settings
from ampcheck.cases.source import ScriptSource
from ampcheck.drivers.loop import with_extreme
from ampcheck.drivers.processes import group
from ampcheck.drivers.processes.worker import Worker
from ampcheck.drivers.sandbox.protection import protect
from ampcheck.drivers.script.calls import Calls
from ampcheck.drivers.script.guards import Guards
from ampcheck.drivers.script.launch import become_rank, run_unattended, seed_the_unseeded
from ampcheck.drivers.script.steps import Inputs, Steps
from ampcheck.hardware.profile import Profile
from ampcheck.hooks.isolation import isolated
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.sites import Site
from ampcheck.hooks.sketch import sketch
from ampcheck.run.batches import tensors_of
from ampcheck.run.plan import Plan
from ampcheck.run.record import Moment, Run
from ampcheck.run.watch.watcher import Watcher
from ampcheck.virtual.gpu import open_device
from ampcheck.virtual.transfers import update_one_tensor_at_a_time


@dataclass(frozen=True, kw_only=True)
class Stage:
    """What any run of a script needs around it."""

    source: ScriptSource
    settings: Settings
    profile: Profile
    folder: Path
    infers: bool = False
    """Whether the script is known to only run a model."""

    def steps(self) -> Steps | Calls:
        return Calls() if self.infers else Steps()

    def start_up(self, worker: Worker) -> Patches:
        """What holds while the script builds its model. Close it at the first step."""
        patches = Patches()
        patches.callback(worker.has_built_its_model)
        return patches

    @property
    def gpus(self) -> int:
        return max(self.settings.gpus, self.settings.world_size)

    @contextmanager
    def entered(self, worker: Worker) -> Iterator[torch.device]:
        protect(
            worker.folder, [self.folder, worker.folder.parent, *map(Path, self.settings.writable)]
        )
        warnings.simplefilter("ignore")
        with (
            open_device(replace(self.profile, device_index=0), self.gpus) as device,
            isolated(self.settings.seed),
            Patches() as patches,
        ):
            torch.cuda.manual_seed_all(self.settings.seed)  # torch applies it when CUDA starts.
            seed_the_unseeded(self.settings.seed, patches)
            if self.settings.world_size > 1:
                become_rank(worker, self.settings.world_size, patches)
            yield device


class Trial(NamedTuple):
    """What a script's process sends back."""

    run: Run
    fingerprint: tuple[float, ...]
    """Of the first weights and the first batch, which every run must share."""
    has_ended: bool
    """Whether the script came to its own end."""


@dataclass(frozen=True)
class TrainingJob:
    """Carries out a plan."""

    stage: Stage
    plan: Plan
    weights: Path | None

    def __call__(self, worker: Worker) -> NoReturn:
        with self.stage.entered(worker) as device:
            _ScriptRun(self, worker, device).run()


class _ScriptRun:
    """Connects a script's step boundaries to a watcher, and ends the process when it is done."""

    def __init__(self, job: TrainingJob, worker: Worker, device: torch.device) -> None:
        self.source, self.worker = job.stage.source, worker
        self.is_real = job.stage.profile.real
        self.watcher = Watcher(
            job.plan, job.stage.settings.seed, device, job.stage.folder, job.weights
        )
        self.watcher.state.rank = worker.rank
        self.steps = job.stage.steps()
        self.steps.on_begin, self.steps.on_end = self._begin, self._end_step
        self.guards = Guards(self._end_with_refused_loss)
        self.watcher.reads.on_not_finite = self.guards.refuse
        if isinstance(self.steps, Calls):
            self.steps.on_start = self._stop_if_done
            self.watcher.reads.on_copy = partial(self._note_copy, self.steps)
        self.fingerprint: tuple[float, ...] = ()
        self.start_up = job.stage.start_up(worker)

    def run(self) -> NoReturn:
        with self.watcher.watching():
            if not self.is_real:
                update_one_tensor_at_a_time(self.watcher.state.patches)
            self.steps.install(self.watcher.state.patches)
            try:
                run_unattended(self.source)
            except Exception as error:
                self._end_with_refused_loss()
                if not group.was_left_behind(self.worker, self.watcher.state.step, error):
                    raise
            self._end_with_refused_loss()
            self.steps.end_last()
        self._report(has_ended=True)

    def _begin(self, model: nn.Module, inputs: Inputs) -> Inputs:
        self.start_up.close()
        watcher, tensors = self.watcher, tensors_of(inputs)
        self.fingerprint = _fingerprint([*model.parameters()][:4] + tensors[:4])
        watcher.run.sites[Moment.MODEL_MADE] = self.steps.model_site
        watcher.run.floating_inputs = sum(tensor.is_floating_point() for tensor in tensors)
        watcher.begin(model)
        self.guards.install(watcher.state.patches)
        self.worker.progress(0)
        extreme = watcher.state.plan.extreme
        return inputs if extreme is None else with_extreme(inputs, extreme)

    def _end_with_refused_loss(self) -> None:
        if self.guards.refused:
            self._end_step(self.guards.refused[0])

    def _end_step(self, loss: float | None = None) -> None:
        if isinstance(self.steps, Calls):
            self.watcher.end_inference(self.steps.outputs, self.steps.inputs)
        else:
            self.watcher.end_step(loss)
        # A served model's run goes on to its next call, to see what is made of these outputs.
        if not isinstance(self.steps, Calls) or self.watcher.run.not_finite:
            self._stop_if_done()
        self.worker.progress(self.watcher.state.step)

    def _note_copy(self, calls: Calls, site: Site, tensor: torch.Tensor) -> None:
        if not calls.is_inside:
            self.watcher.add_later_output(site, tensor)

    def _stop_if_done(self) -> None:
        if self.watcher.is_done:
            self.watcher.finish()
            self._report(has_ended=False)

    def _report(self, has_ended: bool) -> NoReturn:
        if self.watcher.run.crash is None:
            group.note_last_step(self.worker, self.watcher.state.step)
        self.worker.finish(Trial(self.watcher.run, self.fingerprint, has_ended))


def _fingerprint(tensors: list[torch.Tensor]) -> tuple[float, ...]:
    """A few of each tensor's values, mixed so that their order counts, as a share of its norm."""
    found = []
    with unobserved():
        for values in map(sketch, tensors):
            values = (values - values.mean()).nan_to_num(0, 0, 0).double()
            phases = torch.arange(len(values), dtype=torch.float64, device="cpu")
            size = float(values.norm()) or math.inf
            found += [float(values @ (phases * rate).sin()) / size for rate in (1.0, 2.3, 0.4)]
    return tuple(found)
