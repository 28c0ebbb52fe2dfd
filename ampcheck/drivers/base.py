"""The interface through which the checks run the user's code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from ampcheck.cases.settings import Settings
from ampcheck.hardware.modes import Mode
from ampcheck.hardware.profile import Profile
from ampcheck.performance.cost.ranks import Ranks
from ampcheck.performance.probe import Figure, Probe
from ampcheck.performance.tracing import Traced
from ampcheck.run.plan import Fp32Region, Plan
from ampcheck.run.record import Run
from ampcheck.run.refusals import Refusal

OnStep = Callable[[int], None]


class Executor(ABC):
    """Runs a case for a plan or for a probe. Its attributes say what it can do.

    `Module` drives a model module, `Ranks` a distributed one, and `Script` a script. The methods
    that measure raise `StepFailed` for whatever the user's code raises.
    """

    can_cast_model = True
    can_omit_steps = True
    can_go_on = False
    """Whether there is more to run after the compared steps, as a script's validation."""
    is_slow_to_start = False
    measures_on_real_ranks = False
    """Whether a step is traced and weighed with its other ranks running, and not alone."""
    is_meta = False
    """Whether the model is built on the meta device. It is known after the first trace."""
    data_size: int | None = None
    """The batch size of the data as given. It is known after the first trace, if at all."""
    refusals: Sequence[Refusal] = ()
    """What the sandbox has kept a script from doing, in all its runs so far."""

    def __init__(self, settings: Settings, folder: Path, progress: Callable[[str], None]) -> None:
        self.settings, self.folder, self.progress = settings, folder, progress

    @property
    def size(self) -> int | None:
        """The batch size at which time and memory are estimated or measured."""
        return self.settings.batch_size or self.data_size

    @property
    def is_resized(self) -> bool:
        """Whether time and memory are for other batches than those of the data."""
        return self.size != self.data_size or len(self.settings.batch_shape or ()) > 1

    def is_on_meta(self) -> bool:
        """Whether the model is built on the meta device. It may build the model to find out."""
        return False

    @property
    def ranks_beside_trace(self) -> Ranks:
        """Describes what a trace leaves out: FSDP's other shards, or DDP's buckets."""
        sharded = self.settings.sharding == "fsdp" and not self.measures_on_real_ranks
        return Ranks(count=self.settings.world_size, sharded=sharded)

    def continue_from(self, other: Self) -> None:  # noqa: B027  (A module has learnt nothing.)
        """Takes over what an executor of the same code has learnt, which saves a run."""

    def try_to_repeat(self) -> bool:
        """Does what it can to give all further runs the same data. Returns False if nothing."""
        return False

    def prepare(self, profile: Profile) -> None:  # noqa: B027  (A module has nothing to start.)
        """Starts any process that runs on this profile will need, without waiting for it."""

    @abstractmethod
    def run(self, profile: Profile, plan: Plan, on_step: OnStep, weights: Path | None) -> Run:
        """Carries out a plan. `weights` is the snapshot that it starts from, if it asks for one."""

    @abstractmethod
    def trace(self, profile: Profile, mode: Mode, in_fp32: tuple[Fp32Region, ...] = ()) -> Traced:
        """Returns the ops of one step after the warm-up, at the batch size `size`."""

    def trace_as_given(self, profile: Profile, mode: Mode) -> Traced:
        """Returns the ops of a step that really runs, on tensors that have values."""
        return self.trace(profile, mode)

    @abstractmethod
    def drive(self, profile: Profile, mode: Mode, probe: Probe[Figure], size: int | None) -> Figure:
        """Builds the model, and runs steps on batches of `size` until the probe has its figure."""

    @contextmanager
    def keeping_models(self, profile: Profile) -> Iterator[bool]:
        """Keeps each mode's model between calls of `drive`. Yields False if it cannot."""
        yield False

    @abstractmethod
    def loader_ms(self, profile: Profile) -> float | None:
        """Returns the time to load a batch of `size`, or None if that is unknown."""

    @abstractmethod
    def with_settings(self, settings: Settings) -> "Executor":
        """Returns an executor for the same case with other settings.

        Closing this executor closes that one too.
        """

    @abstractmethod
    def close(self) -> None: ...
