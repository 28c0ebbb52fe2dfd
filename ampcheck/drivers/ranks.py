"""Trains a model module in other processes: under DDP or FSDP2, or from another revision."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ampcheck.cases.settings import Settings
from ampcheck.cases.source import ModuleSource
from ampcheck.drivers.base import OnStep
from ampcheck.drivers.loop import Loop
from ampcheck.drivers.module import Module
from ampcheck.drivers.processes import group
from ampcheck.drivers.processes.launcher import Launcher
from ampcheck.drivers.processes.server import Setup
from ampcheck.drivers.processes.worker import Worker
from ampcheck.drivers.sandbox.outside import Openings
from ampcheck.drivers.sandbox.redirection import stale_read
from ampcheck.drivers.sandbox.stale_reads import stale_read_message
from ampcheck.drivers.strategies import replicated, sharded
from ampcheck.errors import InputError
from ampcheck.hardware.profile import Profile
from ampcheck.hooks.sites import Site
from ampcheck.integrations.fsdp import is_sharded
from ampcheck.run.loading import STAND_INS
from ampcheck.run.plan import Plan
from ampcheck.run.record import Crash, Run
from ampcheck.run.trainer import Trainer
from ampcheck.run.watch.watcher import Watcher

_STALE_READ = "StaleRead"


class Ranks(Module):
    """Trains on real `torch.distributed` ranks. Costs are measured on one rank alone."""

    is_slow_to_start = True

    def __init__(
        self,
        source: ModuleSource,
        settings: Settings,
        folder: Path,
        progress: Callable[[str], None],
    ) -> None:
        super().__init__(source, settings, folder, progress)
        self.source: ModuleSource = source
        self._launcher = Launcher(self._setup, {})
        self._patience = group.AdaptiveTimeout(settings.timeout)

    def _setup(self, profile: Profile) -> Setup:
        is_one_each = profile.real and self.settings.ranks > 1
        openings = Openings(writable=self.settings.writable, network=self.settings.network)
        return Setup(
            file=self.source.path,
            search_path=(str(self.source.path.parent), *sys.path),
            profile=profile,
            gpus=self.settings.ranks if is_one_each else self.settings.gpus,
            folder=self.folder,
            files=self.settings.files,
            openings=openings if self.settings.files else None,
        )

    def prepare(self, profile: Profile) -> None:
        self._launcher.prepare(profile)

    def run(self, profile: Profile, plan: Plan, on_step: OnStep, weights: Path | None) -> Run:
        size, timeout = self.settings.ranks, self._patience.timeout
        if size > 1:
            group.require_ranks(profile, size)
        stand_ins = tuple(STAND_INS[self.source.path])
        job = _Job(self.source, self.settings, self.folder, profile, plan, weights, stand_ins)
        outcomes = self._launcher.run(profile, job, size, timeout, on_step, group.settles)
        self._patience.learn(outcomes)
        for crash in (each.result.crash for each in outcomes if each.is_done):
            if crash and crash.kind == _STALE_READ:  # A run that merely broke could be left out.
                raise InputError(crash.message)
        run = group.joined(plan, outcomes)
        run.coverage.refusals = outcomes[0].refusals
        run.profile_facts_read |= self._launcher.profile_facts_read
        return run

    def close(self) -> None:
        self._launcher.close()
        super().close()


@dataclass(frozen=True)
class _Job:
    source: ModuleSource
    settings: Settings
    folder: Path
    profile: Profile
    plan: Plan
    weights: Path | None
    stand_ins: tuple[str, ...]

    def __call__(self, worker: Worker) -> Run:
        if worker.sandbox is not None:
            worker.sandbox.begin_run(worker.folder.parent)
        STAND_INS[self.source.path] = list(self.stand_ins)
        loop, profile = _InWorker(self, worker), replace(self.profile, device_index=0)
        if self.settings.ranks > 1:
            torch.set_num_threads(max(1, torch.get_num_threads() // self.settings.ranks))
            loop = _Rank(self, worker)
            profile = replace(profile, device_index=worker.rank if profile.real else 0)
        run = loop.run(profile, self.plan, worker.progress, self.weights)
        if worker.sandbox is not None and (path := stale_read()):
            message = stale_read_message(path, self.settings.against)
            run.crash = Crash(step=None, kind=_STALE_READ, message=message, site=Site())
        return run


class _InWorker(Loop):
    def __init__(self, job: _Job, worker: Worker) -> None:
        super().__init__(job.source, job.settings, worker.folder)
        self.folder = job.folder  # A snapshot outlives the worker, and its batches do not.
        self.worker = worker


class _Rank(_InWorker):
    def wrap(self, model: nn.Module) -> nn.Module:
        self._plain = model
        if is_sharded(model):
            return model  # make_model() has done it, with a policy of its own.
        if self.settings.sharding == "fsdp":
            return sharded(model, self._state.plan.mode, self._state.device)
        return replicated(model)

    def unwrap(self, model: nn.Module) -> nn.Module:
        return self._plain

    def batch(self, step: int) -> Any:
        return super().batch(step * self.settings.ranks + self.worker.rank)

    def _build(self, watcher: Watcher) -> Trainer:
        self._state = watcher.state
        trainer = super()._build(watcher)
        trainer.opens_autocast &= watcher.run.sharding.policy is None
        return trainer

    def _train(self, watcher: Watcher, on_step: OnStep) -> None:
        watcher.state.rank = self.worker.rank
        torch.distributed.init_process_group(
            "nccl"
            if watcher.state.device.type == "cuda"
            else "gloo",  # Virtual GPUs answer with gloo.
            init_method=group.meeting_place(self.worker),
            rank=self.worker.rank,
            world_size=self.settings.ranks,
        )
        try:
            super()._train(watcher, on_step)
        except RuntimeError as error:
            if not group.was_left_behind(self.worker, watcher.state.step, error):
                raise
        group.note_last_step(self.worker, watcher.state.step)
