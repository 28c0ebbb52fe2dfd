"""What a run saw. Small and picklable: tensors are kept only as sketches."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from ampcheck.instrument.sites import Site
from ampcheck.instrument.sketch import Sketches, norm
from ampcheck.records.outputs import Outputs
from ampcheck.records.plan import BEFORE_TRAINING, Plan
from ampcheck.records.sharding import Sharding


class Moment(Enum):
    """Something that a finding may have to point at. A run notes where it first happened."""

    MODEL_MADE = auto()
    OPTIMIZER_MADE = auto()
    DISABLED_SCALER_MADE = auto()
    CAST_TO_16_BITS = auto()
    CAST_TO_FLOAT8 = auto()
    COMPILE = auto()
    """Compiled code ran, and its fusion was simulated."""
    SAVE_STATE = auto()
    FORWARD = auto()
    BACKWARD = auto()
    ZERO_GRAD = auto()
    SCHEDULER_AFTER_SKIP = auto()
    AVERAGE_AFTER_SKIP = auto()
    THREAD_WITHOUT_AUTOCAST = auto()
    THREAD_IN_ANOTHER_DTYPE = auto()
    RANDOM_IN_UPDATE = auto()
    EMPTY_ATTENTION_ROWS = auto()
    MISREAD_ATTENTION_MASK = auto()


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
    attempt: int = 0
    """How often that optimizer had tried already in this step."""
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
    unchanged: tuple[str, ...] = ()
    """With the plan's zero gradients: the weights and moments that stayed as they were."""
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
    in_backward: bool = False
    is_bad_input: bool = False
    is_out_of_memory: bool = False
    written_for_cuda: bool = False
    unsimulated: str | None = None
    is_hang: bool = False
    is_ours: bool = False
    """Whether ampcheck's own code raised it, and not on behalf of torch."""
    traceback: str = ""
    """From the user's first frame on."""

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
    """"loss", or the name of a weight, a buffer or an output."""
    value: float


@dataclass(kw_only=True)
class Range:
    """The magnitudes that one op's 16-bit output reached."""

    site: Site
    op: str
    smallest: float
    largest: dict[int, float]
    """By step."""


class SideValue(NamedTuple):
    """Names a number that a step computes beside its training, such as a validation loss."""

    step: int
    site: Site
    occurrence: int

    @property
    def when(self) -> str:
        return "Before training" if self.step == BEFORE_TRAINING else f"At step {self.step}"


@dataclass(frozen=True, kw_only=True)
class LostChange:
    """An op that left a lasting 16-bit tensor exactly as it was, where FP32 changes it."""

    step: int
    site: Site
    op: str
    dtype: str
    tensor: str | None
    """Its name, if it is one of the model's."""
    change: float
    """What FP32 changes, as a share of the values."""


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
    outputs: list[Outputs] = field(default_factory=list)
    """By step, where the plan infers."""
    token_checksums: list[tuple[int, ...]] = field(default_factory=list)
    """Of each such step's integer inputs, which a script may have made from earlier outputs."""
    side_values: dict[SideValue, float] = field(default_factory=dict)
    forward_passes: Counter[int] = field(default_factory=Counter)
    backward_passes: Counter[int] = field(default_factory=Counter)
    """By step."""
    overflowed_steps: list[int] = field(default_factory=list)
    """Those in which a backward pass left a gradient that is not finite."""
    lost_changes: list[LostChange] = field(default_factory=list)
    draws: list[tuple[tuple[int, int], ...]] = field(default_factory=list)
    """The sizes and strides of each random tensor of the first step."""
    was_compiled: bool = False

    sizes: dict[str, int] = field(default_factory=dict)
    """The number of elements in each weight and buffer."""
    buffers: set[str] = field(default_factory=set)
    start: Sketches = field(default_factory=dict)
    end: Sketches = field(default_factory=dict)
    peak_gradients: dict[str, float] = field(default_factory=dict)
    """The largest root mean square that each parameter's gradient had."""
    peak_elements: Sketches = field(default_factory=dict)
    """The largest magnitude of each element of small parameters' gradients, in FP32 runs."""
    moments: dict[str, float] = field(default_factory=dict)
    """The norm of each tensor of the optimizers' state at the end, as "exp_avg of head.bias"."""
    half_moments: dict[str, tuple[str, Site]] = field(default_factory=dict)
    """Of those that are stored in 16 bits: the dtype, and the line that writes them."""
    snapshot: Path | None = None

    dtypes: set[str] = field(default_factory=set)
    """The 16-bit dtypes in which the model computed."""
    regions: dict[Region, Site] = field(default_factory=dict)
    weight_dtypes: set[str] = field(default_factory=set)
    half_tensors: dict[str, str] = field(default_factory=dict)
    """The dtype of each weight and buffer that is stored in 16 bits."""
    half_batch_norms: list[str] = field(default_factory=list)
    epsilons: list[float] = field(default_factory=list)
    """The optimizers' `eps`."""
    engines: dict[str, Site] = field(default_factory=dict)
    """Libraries that scale and compute in ways of their own, and where each was first used."""
    ranges: list[Range] = field(default_factory=list)
    sites: dict[Moment, Site] = field(default_factory=dict)

    profile_facts_read: set[str] = field(default_factory=set)
    """The facts of the profile that could have shaped this run."""
    has_own_step: bool = True
    can_resume: bool = False
    floating_inputs: int = 0
    sharding: Sharding = field(default_factory=Sharding)
    other_ranks: list["Run"] = field(default_factory=list)
    inspection: Any = None

    @property
    def steps(self) -> int:
        """How many steps it completed."""
        return len(self.losses) or len(self.outputs)

    @property
    def is_broken(self) -> bool:
        return self.crash is not None or self.not_finite is not None

    @cached_property
    def movement(self) -> Sketches:
        """How far each tensor went. Buffers that hold infinities or changed size are left out."""
        return {
            name: self.end[name] - start
            for name, start in self.start.items()
            if name in self.end and self.end[name].shape == start.shape and norm(start) < inf
        }

    @property
    def skipped(self) -> list[Update]:
        return [update for update in self.updates if not update.taken]

    @property
    def uses_scaler(self) -> bool:
        return bool(self.scalers)

    @property
    def uses_autocast(self) -> bool:
        return any(region.enabled for region in self.regions)

    @property
    def skips_to_feign(self) -> tuple[tuple[int, int, int], ...]:
        """The skipped updates, as a plan's `feigned_skips` names them."""
        return tuple((update.step, update.optimizer, update.attempt) for update in self.skipped)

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
