"""What a run saw. It is small and can be pickled, since tensors are kept only as sketches."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from ampcheck.errors import full_temporary_folder, own_fault
from ampcheck.hooks.sites import Site
from ampcheck.hooks.sketch import Sketches, norm
from ampcheck.integrations.fsdp import Sharding
from ampcheck.run.observations import Key, Kind, Observation
from ampcheck.run.plan import Plan


class Moment(Enum):
    """Something that a finding may have to point at. A run notes where it first happened."""

    MODEL_MADE = auto()
    OPTIMIZER_MADE = auto()
    DISABLED_SCALER_MADE = auto()
    CAST_TO_16_BITS = auto()
    CAST_TO_FLOAT8 = auto()
    WIDE_PRODUCT = auto()
    """An op of the kind that autocast lowers, such as a matmul, ran in more than 16 bits."""
    COMPILE = auto()
    """Compiled code ran, and its fusion was simulated."""
    SAVE_STATE = auto()
    FORWARD = auto()
    BACKWARD = auto()
    ZERO_GRAD = auto()
    BACKWARD_ONTO_OVERFLOW = auto()
    """A backward pass began while the gradients of a skipped update were still there."""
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
    epsilon: float | None = None
    """The optimizer's smallest `eps`."""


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
    is_from_torch: bool = False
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

    @property
    def excuse(self) -> str | None:
        """What to tell the user, if this is no fault of their code."""
        if self.unsimulated:
            return (
                f"The virtual GPU cannot simulate {self.unsimulated} ({self.site}). Check this "
                "case on a real GPU, or switch that feature off."
            )
        full = full_temporary_folder(self.headline)
        return full or (own_fault(self.headline, self.traceback) if self.is_ours else None)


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


@dataclass(frozen=True, kw_only=True)
class Event:
    """Something that went wrong inside a step, which the code survived."""

    kind: Literal["exception", "numpy", "overflow", "guard"]
    """An overflow is a float16 op's, in a forward pass. A guard is a test that met an infinity."""
    what: str
    """The exception's class, NumPy's name for a floating-point error, or the op."""
    step: int
    site: Site
    crash: Crash | None = None
    """The exception that was caught."""


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """The op at which a tensor passes through 16 bits on its way to its own next value."""

    site: Site
    op: str
    dtype: str
    lost_decay: float = 0.0
    """If the op multiplies by a factor too near 1 to change any value: how near."""


@dataclass(kw_only=True)
class StateTensor:
    """Describes one tensor that lives from step to step. `Run.observed` has its values."""

    role: Literal["weight", "buffer", "moment", "other"]
    """A moment is an optimizer's state. Others are in the user's variables, as an EMA may be."""
    size: int
    dtype: str
    is_carried: bool = True
    """False for a variable that each step computes afresh."""
    rounding: Rounding | None = None
    peak_gradient: float | None = None
    """The largest root mean square that a weight's gradient had, if it had one."""
    peak_elements: Tensor | None = None
    """The largest magnitude of each element of a small weight's gradient, in an FP32 run."""

    @property
    def is_16_bit(self) -> bool:
        return self.dtype in ("float16", "bfloat16")

    @property
    def is_the_models(self) -> bool:
        return self.role in ("weight", "buffer")


@dataclass(kw_only=True)
class Run:
    """Everything that one rank of one run saw. The watcher fills it, and the checks read it.

    The cached properties are views of the fields, for use once the run is over.
    """

    plan: Plan
    steps: int = 0
    """How many steps it completed."""
    observed: dict[Key, Observation] = field(default_factory=dict)
    """Every value that is compared with FP32's."""
    state: dict[str, StateTensor] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    crash: Crash | None = None
    not_finite: NotFinite | None = None

    updates: list[Update] = field(default_factory=list)
    scale_changes: list[ScaleChange] = field(default_factory=list)
    scalers: list[Scaler] = field(default_factory=list)
    overflowed_steps: list[int] = field(default_factory=list)
    """Those in which a backward pass left a gradient that is not finite."""
    passes: Counter[tuple[Literal["forward", "backward"], int]] = field(default_factory=Counter)
    """By direction and step."""
    draws: list[tuple[tuple[int, int], ...]] = field(default_factory=list)
    """The sizes and strides of each random tensor of the first step."""
    was_compiled: bool = False
    snapshot: Path | None = None

    dtypes: set[str] = field(default_factory=set)
    """The 16-bit dtypes in which the model computed."""
    regions: dict[Region, Site] = field(default_factory=dict)
    engines: dict[str, Site] = field(default_factory=dict)
    """Libraries that scale and compute in ways of their own, and where each was first used."""
    ranges: list[Range] = field(default_factory=list)
    sites: dict[Moment, Site] = field(default_factory=dict)

    profile_facts_read: set[str] = field(default_factory=set)
    """The facts of the profile that could have shaped this run."""
    has_own_step: bool = True
    floating_inputs: int = 0
    sharding: Sharding = field(default_factory=Sharding)
    other_ranks: list["Run"] = field(default_factory=list)
    inspection: Any = None

    @property
    def ranks(self) -> list["Run"]:
        return [self, *self.other_ranks]

    def of_kind(self, kind: Kind) -> dict[Key, Observation]:
        return {key: each for key, each in self.observed.items() if key.kind == kind}

    @cached_property
    def losses(self) -> list[float]:
        return [float(each.values) for each in self.of_kind(Kind.LOSS).values()]

    def gradients(self, update: Update) -> Sketches:
        """Unscaled. They are kept for each optimizer's first few updates that did not overflow."""
        keys = (Key(Kind.GRADIENT, name, update.step, update.attempt) for name in update.parameters)
        return {key.name: self.observed[key].values for key in keys if key in self.observed}

    @cached_property
    def first_update(self) -> Update | None:
        """The first that was taken. It alone is made at the same weights in every run."""
        return next((each for each in self.updates if each.taken and self.gradients(each)), None)

    @cached_property
    def first_gradients(self) -> Sketches:
        """Each optimizer's gradients in the step of the first update."""
        first = self.first_update
        found: Sketches = {}
        for update in reversed(self.updates):
            if first and update.step == first.step:
                found |= self.gradients(update)
        return found

    @cached_property
    def start(self) -> Sketches:
        """Each tensor of the state as it was first seen."""
        return {key.name: each.values for key, each in reversed(self.of_kind(Kind.STATE).items())}

    @cached_property
    def end(self) -> Sketches:
        state = self.of_kind(Kind.STATE).items()
        return {key.name: each.values for key, each in state if key.step == self.steps}

    @cached_property
    def movement(self) -> Sketches:
        """How far each tensor went. Those that hold infinities or changed size are left out."""
        return {
            name: self.end[name] - start
            for name, start in self.start.items()
            if name in self.end and self.end[name].shape == start.shape and norm(start) < inf
        }

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The number of elements in each weight and buffer."""
        return {name: each.size for name, each in self.state.items() if each.is_the_models}

    @cached_property
    def weights(self) -> list[str]:
        return [name for name, each in self.state.items() if each.role == "weight"]

    @cached_property
    def buffers(self) -> set[str]:
        return {name for name, each in self.state.items() if each.role == "buffer"}

    @cached_property
    def half_tensors(self) -> dict[str, str]:
        """The dtype of each weight and buffer that is stored in 16 bits."""
        return {name: self.state[name].dtype for name in self.sizes if self.state[name].is_16_bit}

    @property
    def half_batch_norms(self) -> list[str]:
        """The layers whose running statistics are stored in 16 bits."""
        names = (name.rpartition(".") for name in self.half_tensors)
        return [layer for layer, _, buffer in names if buffer == "running_var"]

    @cached_property
    def peak_gradients(self) -> dict[str, float]:
        peaks = {name: each.peak_gradient for name, each in self.state.items()}
        return {name: peak for name, peak in peaks.items() if peak is not None}

    @property
    def overflows(self) -> list[Event]:
        return [event for event in self.events if event.kind == "overflow"]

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
