"""What a run saw. Small and picklable: tensors are kept only as sketches."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

from ampcheck.instrument.sites import Site
from ampcheck.instrument.sketch import Sketches
from ampcheck.records.plan import Plan


class Moment(Enum):
    """Something that a finding may have to point at. A run notes where it first happened."""

    MODEL_MADE = auto()
    OPTIMIZER_MADE = auto()
    DISABLED_SCALER_MADE = auto()
    CAST_TO_16_BITS = auto()
    COMPILE = auto()
    SAVE_STATE = auto()
    FORWARD = auto()
    BACKWARD = auto()
    ZERO_GRAD = auto()
    SCHEDULER_AFTER_SKIP = auto()
    AVERAGE_AFTER_SKIP = auto()
    THREAD_WITHOUT_AUTOCAST = auto()
    THREAD_IN_ANOTHER_DTYPE = auto()


@dataclass(frozen=True, kw_only=True)
class Region:
    """An autocast region as the user wrote it."""

    device_type: str
    dtype: str
    enabled: bool
    in_thread: bool
    outermost: bool


def is_for_bf16(regions: Iterable[Region], uses_scaler: bool) -> bool:
    """Whether a step asks for bfloat16 alone, and is not ready for float16."""
    asked = {region.dtype for region in regions if region.enabled and region.outermost}
    return asked == {"bfloat16"} and not uses_scaler


@dataclass(kw_only=True)
class Update:
    """One optimizer's attempt to update its weights."""

    step: int
    optimizer: int
    site: Site
    parameters: tuple[str, ...]
    """Those that had a gradient."""
    learning_rates: tuple[float, ...] = ()
    scaler: int | None = None
    """The enabled scaler through which it went."""
    scale: float = 1.0
    planted: bool = False
    overflowed: bool = False
    taken: bool = True
    changed: tuple[str, ...] = ()
    """After an overflow: the weights and moments that did not stay as they were."""
    gradients: Sketches | None = None
    """Unscaled, and kept for each optimizer's first few updates."""
    zero_shares: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ScaleChange:
    """One call of `scaler.update`."""

    step: int
    scaler: int
    after_updates: int
    before: float
    after: float
    site: Site


@dataclass(frozen=True, kw_only=True)
class Scaler:
    """A `GradScaler` that the step used, and where it was made."""

    site: Site
    first_used: Site
    backoff_factor: float
    growth_factor: float
    is_static: bool


@dataclass(frozen=True, kw_only=True)
class Crash:
    """An exception from the user's code, or a process that died or hung."""

    step: int | None
    """None before the first step."""
    kind: str
    message: str
    site: Site
    op: str | None = None
    node: int | None = None
    """In backward: the autograd node that raised."""
    is_bad_input: bool = False
    is_out_of_memory: bool = False
    written_for_cuda: bool = False
    unsimulated: str | None = None
    is_hang: bool = False

    @property
    def headline(self) -> str:
        """The exception in one line. DataParallel and loaders put the cause after "Caught ..."."""
        lines = [line for line in self.message.splitlines() if line.strip()] or [""]
        text = lines[-1] if lines[0].startswith("Caught ") else lines[0]
        return f"{self.kind}: {text}"


@dataclass(frozen=True, kw_only=True)
class NotFinite:
    """The first loss, weight or buffer that was infinite or NaN."""

    step: int
    what: str
    """"loss", or the name of a weight or buffer."""
    value: float


@dataclass(kw_only=True)
class Range:
    """The magnitudes that one op's 16-bit output reached."""

    site: Site
    op: str
    smallest: float
    largest: dict[int, float]
    """By step."""


@dataclass(kw_only=True)
class Run:
    """Everything that one run saw. The watcher fills it, and the checks read it.

    Checks compare runs, so they know neither what drove the code nor whether the GPU was real.
    """

    plan: Plan
    losses: list[float] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    scale_changes: list[ScaleChange] = field(default_factory=list)
    scalers: list[Scaler] = field(default_factory=list)
    crash: Crash | None = None
    not_finite: NotFinite | None = None

    sizes: dict[str, int] = field(default_factory=dict)
    """The number of elements in each weight and buffer."""
    buffers: set[str] = field(default_factory=set)
    start: Sketches = field(default_factory=dict)
    end: Sketches = field(default_factory=dict)
    peak_gradients: dict[str, float] = field(default_factory=dict)
    """The largest root mean square that each parameter's gradient had."""
    peak_elements: Sketches = field(default_factory=dict)
    """The largest magnitude of each element of the gradients of small parameters."""
    snapshot: Path | None = None

    dtypes: set[str] = field(default_factory=set)
    """The 16-bit dtypes in which the model computed."""
    regions: dict[Region, Site] = field(default_factory=dict)
    half_tensors: dict[str, str] = field(default_factory=dict)
    """The dtype of each weight and buffer that is stored in 16 bits."""
    half_batch_norms: list[str] = field(default_factory=list)
    epsilons: list[float] = field(default_factory=list)
    """The optimizers' `eps`."""
    ranges: list[Range] = field(default_factory=list)
    sites: dict[Moment, Site] = field(default_factory=dict)

    profile_facts_read: set[str] = field(default_factory=set)
    """The facts of the profile that could have shaped this run."""
    has_own_step: bool = True
    can_resume: bool = False
    floating_inputs: int = 0
    other_ranks: list["Run"] = field(default_factory=list)
    inspection: Any = None

    @property
    def is_broken(self) -> bool:
        return self.crash is not None or self.not_finite is not None

    @property
    def skipped(self) -> list[Update]:
        return [update for update in self.updates if not update.taken]

    @property
    def uses_scaler(self) -> bool:
        return bool(self.scalers)

    @property
    def is_for_bf16(self) -> bool:
        return is_for_bf16(self.regions, self.uses_scaler)

    @property
    def final_scale(self) -> float | None:
        if self.scale_changes:
            return self.scale_changes[-1].after
        return next((u.scale for u in reversed(self.updates) if u.scaler is not None), None)

    @property
    def scale_fell(self) -> bool:
        scales = [update.scale for update in self.updates if update.scaler is not None]
        is_as_planned = bool(scales) and scales[0] == (self.plan.initial_scale or scales[0])
        return is_as_planned and (self.final_scale or 0.0) < scales[0]

    @property
    def first_updates(self) -> list[Update]:
        """Each optimizer's first attempt."""
        return list({update.optimizer: update for update in reversed(self.updates)}.values())[::-1]

    @property
    def began_with_a_skip(self) -> bool:
        return any(not update.taken for update in self.first_updates)
