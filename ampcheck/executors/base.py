"""What the checks need of anything that drives the user's code."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from ampcheck.cases.settings import Settings
from ampcheck.cost.memory import live_peak
from ampcheck.cost.ranks import Ranks
from ampcheck.cost.trace import Trace
from ampcheck.hardware.modes import Mode
from ampcheck.hardware.profile import Profile
from ampcheck.measure.footprint import Footprint
from ampcheck.measure.kernels import Kernels
from ampcheck.measure.timing import Rounds, Timing
from ampcheck.measure.tracing import Traced
from ampcheck.records.plan import Plan
from ampcheck.records.run import Run

OnStep = Callable[[int], None]


class Executor(ABC):
    """Runs, traces, times and weighs a case. A check cannot tell a module from a script by it.

    `Module` drives a model module, `Ranks` a distributed one, and `Script` a script. The methods
    that measure raise `StepFailed` for whatever the user's code raises.
    """

    can_cast_model = True
    can_omit_steps = True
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
    def trace(self, profile: Profile, mode: Mode, keep_fp32: tuple[str, ...] = ()) -> Traced:
        """The ops of a steady step at `size`."""

    @abstractmethod
    def time(self, profile: Profile, mode: Mode, size: int | None, rounds: Rounds) -> Timing:
        """Rounds of the mode and of the baseline in turn, on a real device."""

    @abstractmethod
    def footprint(self, profile: Profile, mode: Mode) -> Footprint | None:
        """A step's peak on a real device: a GPU at `size`, the CPU at `data_size`.

        None if it runs out of memory.
        """

    @abstractmethod
    def kernels(self, profile: Profile, mode: Mode) -> Kernels:
        """What a step at `size` runs on a real GPU."""

    @abstractmethod
    def loader_ms(self, profile: Profile) -> float | None:
        """The time to load a batch of `size`, where that can be told."""

    @abstractmethod
    def with_settings(self, settings: Settings) -> "Executor":
        """The same case under other settings. Closing this executor closes that one too."""

    @abstractmethod
    def close(self) -> None: ...


def footprint_of_trace(trace: Trace) -> Footprint:
    """The CPU's allocator keeps no peak, so there it is read off a trace of a real step."""
    peak = live_peak(trace)
    return Footprint(allocated=peak, reserved=peak)
