"""What every job does around a script: it gives it fresh files, its device and its seeds."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NoReturn, Protocol

import torch

from ampcheck.cases.settings import Settings
from ampcheck.cases.source import ScriptSource
from ampcheck.drivers.processes.server import Setup
from ampcheck.drivers.processes.worker import Worker
from ampcheck.drivers.sandbox.outside import Openings
from ampcheck.drivers.script.children import Children
from ampcheck.drivers.script.confinement import Confinement
from ampcheck.drivers.script.full_size import limit_memory
from ampcheck.drivers.script.launch import (
    meet_in_a_file,
    remove_races_and_entropy,
    run_unattended,
    search_path,
    seed_the_unseeded,
    set_rank,
)
from ampcheck.drivers.script.model import Modules
from ampcheck.hardware.profile import Profile
from ampcheck.hooks.isolation import derived_seed, isolated
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import Site
from ampcheck.run.record import SiteKind
from ampcheck.run.watch.reach import Lines
from ampcheck.virtual.gpu import open_device

ScriptKind = Literal["unknown", "optimizer", "custom", "infers"]
"""How a script's steps are found: by `Steps`, by `CustomSteps` or by `Calls`."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    """The script, and the surroundings in which a job runs it."""

    source: ScriptSource
    settings: Settings
    profile: Profile
    folder: Path
    kind: ScriptKind = "unknown"
    may_end_early: bool = True
    """False once a run has shown that the script has at least the steps that are compared."""
    starts_children: bool = False
    """Whether a run has shown that the script leaves the training to processes that it starts."""
    stand_ins: tuple[str, ...] = ()
    """The compiled libraries without which a run has failed on a virtual GPU."""
    is_made_repeatable: bool = False
    """Whether runs have got different batches, as from workers that race each other."""
    is_as_written: bool = False
    """Whether the script runs once, with its own seeds and warnings, for `ampcheck run`."""

    @property
    def gpus(self) -> int:
        return max(self.settings.gpus, self.settings.ranks)

    @property
    def has_ranks(self) -> bool:
        return self.settings.ranks > 1 or self.source.is_from_torchrun or self.starts_children

    @property
    def setup(self) -> Setup:
        """Describes the server that hosts the script, and its sandbox."""
        return Setup(
            file=self.source.path,
            search_path=search_path(self.source),
            profile=self.profile,
            gpus=self.gpus,
            folder=self.folder,
            files=self.settings.files,
            stand_ins=() if self.profile.real else self.stand_ins,
            openings=Openings(
                writable=self.settings.writable,
                network=self.settings.network,
                stays_writable=self.is_as_written,
            ),
        )

    @contextmanager
    def entered(self, worker: Worker) -> Iterator[torch.device]:
        if worker.sandbox is not None:
            worker.sandbox.begin_run(worker.folder.parent)
        os.environ.update(self.source.variables)
        # CUDA reserves far more addresses than memory, and it limits itself.
        if self.settings.is_at_full_size and (self.profile.is_cpu or not self.profile.real):
            limit_memory()
        with Patches() as patches:
            profile = replace(self.profile, device_index=0)
            device = patches.enter_context(open_device(profile, self.gpus))
            if not self.is_as_written:
                warnings.simplefilter("ignore")
                patches.enter_context(isolated(self.settings.seed))
                torch.cuda.manual_seed_all(self.settings.seed)  # torch applies it when CUDA starts.
                seed_the_unseeded(self.settings.seed, patches)
            if self.is_made_repeatable:
                remove_races_and_entropy(
                    derived_seed(self.settings.seed, "rank", worker.rank), patches
                )
            if self.has_ranks and not self.starts_children:
                set_rank(worker, self.settings.ranks)
                meet_in_a_file(worker, self.settings.ranks, patches)
            if not self.is_as_written:
                Children(worker, self.settings.ranks, self.starts_children).install(patches)
            yield device

    def confinement(self, worker: Worker, end: Callable[[Any], object]) -> Confinement:
        """`end` ends the job's run at once, as if the script had ended or raised that error."""
        assert worker.sandbox is not None
        return Confinement(worker.sandbox, end, infers=self.kind == "infers")


@dataclass
class Started:
    """What a shared start-up saw, for the job that joins the script afterwards."""

    modules: Modules = field(default_factory=Modules)
    sites: dict[SiteKind, Site] = field(default_factory=dict)
    traced: Lines | None = None

    def lines(self, if_wanted: bool) -> Lines | None:
        """Hands over the tracing of lines, or else ends it."""
        if self.traced is not None and not if_wanted:
            self.traced.stop()
        return self.traced if if_wanted else None


class Session(Protocol):
    """A job that is attached to a running script. It ends the process when it has its result."""

    def end(self, error: Exception | None) -> NoReturn:
        """Called if the script ends first, with what it raised."""


@dataclass(frozen=True)
class ScriptJob(ABC):
    """Something to find out by running a script, from its first line or from a shared start-up."""

    stage: Stage

    @abstractmethod
    def attach(self, worker: Worker, device: torch.device, started: Started) -> Session:
        """Installs whatever the job needs to watch the script."""

    def __call__(self, worker: Worker) -> NoReturn:
        with self.stage.entered(worker) as device:
            session = self.attach(worker, device, Started())
            run_to_its_end(self.stage.source, session.end)


def run_to_its_end(source: ScriptSource, end: Callable[[Exception | None], NoReturn]) -> NoReturn:
    try:
        run_unattended(source)
    except Exception as error:
        end(error)
    end(None)
