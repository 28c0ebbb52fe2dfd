"""Trains a model module as a plan says."""

import io
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ampcheck.cases.case import Case
from ampcheck.cases.settings import Settings
from ampcheck.cases.source import CaseSource
from ampcheck.drivers.base import OnStep
from ampcheck.drivers.long_loop import go_through
from ampcheck.hardware.profile import Profile
from ampcheck.hooks import events
from ampcheck.hooks.events import HookOrder
from ampcheck.hooks.isolation import isolated, seed_everything
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import call_user, site_of_function
from ampcheck.run.batches import Batches, map_batch, tensors_of
from ampcheck.run.growing import first_shape, grown_batches
from ampcheck.run.keep import with_regions
from ampcheck.run.late.surveyor import Surveyor
from ampcheck.run.late.visitor import Visitor
from ampcheck.run.loading import load_case
from ampcheck.run.plan import Extreme, FixFile, Plan
from ampcheck.run.record import Run, SiteKind
from ampcheck.run.trainer import Trainer
from ampcheck.run.watch.watcher import Watcher
from ampcheck.virtual.gpu import open_device
from ampcheck.virtual.transfers import update_one_tensor_at_a_time


class Loop:
    """Builds a module's model afresh for each plan, and feeds it the same batches."""

    def __init__(self, source: CaseSource, settings: Settings, folder: Path) -> None:
        self.source, self.settings, self.folder = source, settings, folder
        # `make_data` runs lazily, and may hold a generator that works on only one kind of GPU.
        shape = settings.production_shape if settings.is_at_full_size else None
        source_of_batches = (
            partial(grown_batches, shape=shape, seed=settings.seed) if shape else None
        )
        self._for_real_gpu, self._for_others = (
            Batches(settings.seed, folder, source_of_batches) for _ in range(2)
        )
        self.batches = self._for_others

    def run(self, profile: Profile, plan: Plan, on_step: OnStep, weights: Path | None) -> Run:
        seed = self.settings.seed
        is_real_gpu = profile.real and not profile.is_cpu
        self.batches = self._for_real_gpu if is_real_gpu else self._for_others
        with (
            # A case is run many times, and a project's `-W error` is not meant for all of them.
            warnings.catch_warnings(action="ignore"),
            open_device(profile, self.settings.gpus) as device,
            isolated(seed),
        ):
            if plan.is_long:
                return self._go_on(plan, device, profile, on_step)
            watcher = Watcher(plan, seed, device, self.folder, weights)
            with watcher.watching():
                if not profile.real:
                    update_one_tensor_at_a_time(watcher.state.patches)
                self._train(watcher, on_step)
        return watcher.run

    def _go_on(self, plan: Plan, device: torch.device, profile: Profile, on_step: OnStep) -> Run:
        long_pass = (Surveyor if plan.survey else Visitor)(
            plan, self.settings.seed, device, self.folder
        )

        def build() -> Trainer:
            trainer = self._trainer(long_pass.run, device)
            if any(nn.parameter.is_lazy(parameter) for parameter in trainer.model.parameters()):
                _materialise(trainer, self.batch(0))
            return trainer

        with Patches() as patches:
            long_pass.install(patches)
            if not profile.real:
                update_one_tensor_at_a_time(patches)
            return go_through(long_pass, build, self.settings, on_step)

    def wrap(self, model: nn.Module) -> nn.Module:
        return model

    def unwrap(self, model: nn.Module) -> nn.Module:
        return model

    def batch(self, step: int) -> Any:
        return self.batches.get(step)

    def close(self) -> None:
        self._for_real_gpu.close()
        self._for_others.close()

    def _train(self, watcher: Watcher, on_step: OnStep) -> None:
        trainer = self._build(watcher)
        if not trainer.case.trains:
            watcher.run.plan = replace(watcher.run.plan, infers=True)
        if any(nn.parameter.is_lazy(parameter) for parameter in trainer.model.parameters()):
            _materialise(trainer, self.batch(0))
        made = SimpleNamespace(optimizer=trainer.optimizer)  # It may hold an average too.
        watcher.begin(self.unwrap(trainer.model), [made, *vars(trainer.case).values()])
        if self.settings.is_at_full_size:
            watcher.run.is_resized = True
            watcher.limit_to(self.settings.budget)
        while not watcher.is_done:
            on_step(watcher.state.step)
            with watcher.reach.paused():
                batch = self.batch(watcher.state.step)
            if watcher.state.step == 0:
                watcher.run.batch_shape = first_shape(batch)
                watcher.run.floating_inputs = sum(t.is_floating_point() for t in tensors_of(batch))
                if watcher.state.plan.extreme is not None:
                    batch = with_extreme(batch, watcher.state.plan.extreme)
            if watcher.run.plan.infers:
                watcher.end_inference(trainer.infer(batch))
                if self.batches.repeats(watcher.state.step * self.settings.ranks):
                    return  # The weights do not change, so the same batch shows nothing new.
                continue
            is_omitted = watcher.state.step in watcher.state.plan.omitted_steps
            watcher.end_step(0.0 if is_omitted else trainer.step(batch))
            if watcher.state.step == watcher.state.plan.resume_after:
                trainer = self._resumed(trainer, watcher)

    def _build(self, watcher: Watcher) -> Trainer:
        return self._trainer(watcher.run, watcher.state.device)

    def _trainer(self, run: Run, device: torch.device) -> Trainer:
        seed_everything(self.settings.seed)
        case = load_case(self.source)
        _describe(case, run)
        self.batches.prepare(case)
        seed_everything(self.settings.seed)
        # A fix must come before the model is cast, or its weights would be rounded already.
        case = with_regions(case, tuple(r for r in run.plan.in_fp32 if isinstance(r, FixFile)))
        return Trainer(case, run.plan.mode, device, self.settings.loss_scale, self.wrap)

    def _resumed(self, old: Trainer, watcher: Watcher) -> Trainer:
        """Saves the state and loads it into a new model, as a restarted job would."""
        file = io.BytesIO()
        torch.save(call_user(old.case.save_state, old.model, old.optimizer, old.scaler), file)
        file.seek(0)
        with watcher.paused():
            new = self._build(watcher)
            state = torch.load(file, weights_only=False)
            call_user(new.case.load_state, state, new.model, new.optimizer, new.scaler)
        watcher.follow(self.unwrap(new.model))
        return new


def _materialise(trainer: Trainer, batch: Any) -> None:
    """Runs a step up to its backward pass, so that lazy layers create their weights."""

    class ReachedBackward(BaseException):
        pass

    def stop(*args: Any, **kwargs: Any) -> None:
        raise ReachedBackward

    with Patches() as patches, suppress(ReachedBackward):
        events.BACKWARD.subscribe(patches, HookOrder.STEPS, stop)
        trainer.step(batch)


def _describe(case: Case, run: Run) -> None:
    run.has_own_step = case.train_step is not None
    run.sites[SiteKind.MODEL_MADE] = site_of_function(case.make_model)
    if case.save_state is not None:
        run.sites[SiteKind.SAVE_STATE] = site_of_function(case.save_state)


def with_extreme(batch: Any, extreme: Extreme) -> Any:
    numbers = count()

    def change(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or next(numbers) != extreme.input:
            return tensor
        flat = tensor.detach().flatten().clone()
        flat[: max(1, round(extreme.share * len(flat)))] = extreme.value
        return flat.view(tensor.shape)

    return map_batch(change, batch)
