"""What the checks need of anything that drives the user's code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ampcheck.cases.settings import Settings
from ampcheck.hardware.modes import Mode
from ampcheck.hardware.profile import Profile
from ampcheck.performance.cost.ranks import Ranks
from ampcheck.performance.probe import Figure, Probe
from ampcheck.performance.tracing import Traced
from ampcheck.run.plan import Fp32Region, Plan
from ampcheck.run.record import Run

OnStep = Callable[[int], None]


class Executor(ABC):
    """Runs a case for a plan or for a probe. A check cannot tell a module from a script by it.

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

    def __init__(self, settings: Settings, folder: Path, progress: Callable[[str], None]) -> None:
        self.settings, self.folder, self.progress = settings, folder, progress

    @property
    def size(self) -> int | None:
        """The batch size to estimate or measure at."""
        return self.settings.batch_size or self.data_size

    @property
    def ranks_beside_trace(self) -> Ranks:
        """What a trace does not show: the shards of a step that ran alone, or DDP's buckets."""
        sharded = self.settings.sharding == "fsdp" and not self.measures_on_real_ranks
        return Ranks(count=self.settings.world_size, sharded=sharded)

    def prepare(self, profile: Profile) -> None:  # noqa: B027  (A module has nothing to start.)
        """Starts what runs on this profile will need, without waiting for it."""

    @abstractmethod
    def run(self, profile: Profile, plan: Plan, on_step: OnStep, weights: Path | None) -> Run:
        """Carries out a plan. `weights` is the snapshot that it starts from, if it asks for one."""

    @abstractmethod
    def trace(self, profile: Profile, mode: Mode, in_fp32: tuple[Fp32Region, ...] = ()) -> Traced:
        """The ops of a steady step at `size`."""

    def trace_as_given(self, profile: Profile, mode: Mode) -> Traced:
        """The ops of a step that really runs, on tensors with values."""
        return self.trace(profile, mode)

    @abstractmethod
    def drive(self, profile: Profile, mode: Mode, probe: Probe[Figure], size: int | None) -> Figure:
        """Builds the model, and runs steps on batches of `size` until the probe has its figure."""

    @contextmanager
    def keeping_models(self, profile: Profile) -> Iterator[bool]:
        """Inside, `drive` goes on with each mode's model where it stopped, if this yields True."""
        yield False

    @abstractmethod
    def loader_ms(self, profile: Profile) -> float | None:
        """The time to load a batch of `size`, where that can be told."""

    @abstractmethod
    def with_settings(self, settings: Settings) -> "Executor":
        """The same case under other settings. Closing this executor closes that one too."""

    @abstractmethod
    def close(self) -> None: ...
