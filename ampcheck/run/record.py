"""`Run`, the record of one run. It is small and picklable, because it keeps tensors as sketches."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torch import Tensor

from ampcheck.errors import full_temporary_folder, own_fault
from ampcheck.hooks.sites import Site
from ampcheck.hooks.sketch import Sketches, norm
from ampcheck.integrations.fsdp import Sharding
from ampcheck.run.coverage import Coverage
from ampcheck.run.observations import Key, Kind, Observation
from ampcheck.run.plan import Plan
from ampcheck.run.survey import Survey

DEVICE_MISMATCH = (
    r"same device|can't convert cuda|1D CPU int64 tensor|is on cpu|Input type \(torch\.\w+\)"
)
WRONG_ARGUMENTS = 2
"""The exit status of argparse and click, on any device."""


class SiteKind(Enum):
    """A kind of event that a finding may point to.

    `Run.sites` records where each first happened.
    """

    MODEL_MADE = auto()
    OPTIMIZER_MADE = auto()
    DISABLED_SCALER_MADE = auto()
    ENGINE_MADE = auto()
    """DeepSpeed took over the model. It makes its master weights from the 16-bit ones."""
    CAST_TO_16_BITS = auto()
    CAST_TO_FLOAT8 = auto()
    WIDE_PRODUCT = auto()
    """An op that autocast normally runs in 16 bits, such as a matmul, ran in a wider dtype."""
    COMPILE = auto()
    """Compiled code ran, and its fusion was simulated."""
    SAVE_STATE = auto()
    CHECKPOINT_READ = auto()
    """A script that was started again opened a file that it had written while it trained."""
    WEIGHTS_LOADED = auto()
    OPTIMIZER_LOADED = auto()
    GRADIENTS_BY_HAND = auto()
    """The updates use gradients that `backward` did not put there, as with master weights."""
    FORWARD = auto()
    BACKWARD = auto()
    ZERO_GRAD = auto()
    BACKWARD_ONTO_OVERFLOW = auto()
    """A backward pass began while the gradients of a skipped update were still there."""
    SCHEDULER_AFTER_SKIP = auto()
    AVERAGE_AFTER_SKIP = auto()
    THREAD_WITHOUT_AUTOCAST = auto()
    THREAD_IN_ANOTHER_DTYPE = auto()
    CHOICE = auto()
    """An op made a discrete choice from floating-point values, as an argmax does."""
    ON_THE_DEVICE = auto()
    """The model has a weight on the profile's device or none at all, or a matmul ran there."""
    WEIGHTS_ASSIGNED = auto()
    """A script that was started again called `load_state_dict` with `assign=True`."""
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
    """Whether a step asks only for bfloat16 and has no scaler, so it is not written for float16."""
    asked = {region.dtype for region in regions if region.enabled and region.outermost}
    return asked == {"bfloat16"} and not uses_scaler


@dataclass(kw_only=True)
class Update:
    """One optimizer's attempt to update its weights, which the scaler may have skipped."""

    step: int
    optimizer: int
    attempt: int = 0
    """How many attempts the same optimizer had already made in this step."""
    site: Site
    parameters: tuple[str, ...]
    """The names of the parameters that had a gradient."""
    learning_rates: tuple[float, ...] = ()
    scaler: int | None = None
    """The index of the enabled scaler that the update went through, if any."""
    scale: float = 1.0
    injected: bool = False
    overflowed: bool = False
    taken: bool = True
    changed: tuple[str, ...] = ()
    """After an overflow, the weights and optimizer moments that changed anyway."""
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
    """A `GradScaler` that the step used, and where it was created."""

    site: Site
    first_used: Site
    backoff_factor: float
    growth_factor: float
    is_static: bool
    hysteresis: int = 1
    """The number of overflows after which the scale falls."""
    lowest: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Crash:
    """An exception from the user's code, or a process that died or hung."""

    step: int | None
    """The step that crashed, or None if training had not begun."""
    kind: str
    message: str
    site: Site
    op: str | None = None
    in_backward: bool = False
    is_bad_input: bool = False
    is_out_of_memory: bool = False
    is_cut_off: bool = False
    """Whether the run was stopped by its `budget`, or did not get to the steps to watch."""
    written_for_cuda: bool = False
    unsimulated: str | None = None
    is_hang: bool = False
    is_death: bool = False
    """Whether a script's process ended or hung without an exception, as through a signal."""
    exit_code: int | None = None
    """The status with which a script has chosen to exit."""
    is_from_torch: bool = False
    is_ours: bool = False
    """Whether the error is a bug in ampcheck, rather than one that it raised on torch's behalf."""
    traceback: str = ""
    """The traceback, from the user's first frame on."""

    @property
    def headline(self) -> str:
        """The exception in one line.

        DataParallel and loaders re-raise as "Caught ...", with the real cause on the last line.
        """
        lines = [line for line in self.message.splitlines() if line.strip()] or [""]
        text = lines[-1] if lines[0].startswith("Caught ") else lines[0]
        return f"{self.kind}: {text}"

    @property
    def is_device_mismatch(self) -> bool:
        return re.search(DEVICE_MISMATCH, self.message) is not None

    def is_like(self, other: "Crash | None") -> bool:
        """Whether the other is the same kind of exception, from the same line."""
        return other is not None and (other.kind, other.site) == (self.kind, self.site)

    @property
    def may_be_of_a_dtype(self) -> bool:
        """Whether the code's own check of a dtype could have raised it."""
        is_a_limit = self.is_bad_input or self.is_out_of_memory or self.written_for_cuda
        is_stopped = self.is_hang or self.is_cut_off
        return not (is_a_limit or is_stopped or self.op or self.is_device_mismatch)

    @property
    def excuse(self) -> str | None:
        """A message for the user if the crash is not their code's fault, and otherwise None."""
        if self.unsimulated:
            return (
                f"The virtual GPU cannot simulate {self.unsimulated} ({self.site}). Check this "
                "case on a real GPU, or switch that feature off."
            )
        full = full_temporary_folder(self.headline)
        return full or (own_fault(self.headline, self.traceback) if self.is_ours else None)


@dataclass(frozen=True, kw_only=True)
class NotFinite:
    """The first loss, weight, buffer or output that was infinite or NaN."""

    step: int
    what: str
    """Either "loss" or the name of a weight, a buffer or an output."""
    value: float


@dataclass(kw_only=True)
class Range:
    """The magnitudes that one op's 16-bit output reached."""

    site: Site
    op: str
    smallest: float
    largest: dict[int, float]
    """The largest magnitude in each step."""


class Total(NamedTuple):
    """A float16 sum or count that grows with the size of the batch."""

    op: str
    value: float


@dataclass(frozen=True, kw_only=True)
class Event:
    """Something that went wrong inside a step without ending the run."""

    kind: Literal["exception", "numpy", "overflow", "guard"]
    """An "overflow" is a float16 op's in a forward pass.

    A "guard" is a check such as `isinf` or `nan_to_num` that met an infinity.
    """
    what: str
    """The exception's class, NumPy's name for the floating-point error, or the op's name."""
    step: int
    site: Site
    crash: Crash | None = None
    """The exception that was caught."""


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """The op that rounds a state tensor to 16 bits while it is updated from its own value."""

    site: Site
    op: str
    dtype: str
    lost_decay: float = 0.0
    """If the op multiplies by a factor too close to 1 to change any value, its distance from 1."""


@dataclass(kw_only=True)
class StateTensor:
    """Describes one tensor that persists across steps. Its values are in `Run.observed`."""

    role: Literal["weight", "buffer", "moment", "other"]
    """A "moment" is optimizer state. "other" is held in the user's own variables, like an EMA."""
    size: int
    dtype: str
    shape: tuple[int, ...] = ()
    key: str = ""
    weight: str = ""
    """For a moment, its key in the optimizer's state, such as "exp_avg", and its weight's name."""
    is_trained: bool = False
    """Whether it requires a gradient, as a variable does that the code updates by hand."""
    is_carried: bool = True
    """Whether its value derives from earlier steps. It is False if each step recomputes it."""
    rounding: Rounding | None = None
    averages: str | None = None
    """For a variable, the weight of its own size that has been mixed into it."""
    peak_gradient: float | None = None
    """For a weight, the largest root mean square of its gradient, or None if it never had one."""
    peak_elements: Tensor | None = None
    """For a small weight in an FP32 run, the largest magnitude of each element of its gradient."""

    @property
    def is_16_bit(self) -> bool:
        return self.dtype in ("float16", "bfloat16")

    @property
    def is_the_models(self) -> bool:
        return self.role in ("weight", "buffer")


@dataclass(kw_only=True, eq=False)
class Run:
    """The record of one run on one rank. The watcher fills it in, and the checks read it.

        run.losses[0]  # The loss at step 0.
        run.skipped  # The updates that were skipped.
        run.sites.get(SiteKind.BACKWARD)  # Where backward was first called.

    The cached properties are derived from the fields, so read them only after the run is over.
    """

    plan: Plan
    title: str = "FP32"
    """What a message calls this run when it is the reference."""
    steps: int = 0
    """The number of completed steps."""
    observed: dict[Key, Observation] = field(default_factory=dict)
    """Every value that is compared with the FP32 reference."""
    state: dict[str, StateTensor] = field(default_factory=dict)
    read_state: dict[Site, str] = field(default_factory=dict)
    """For a line that reads state which is updated in 16 bits, the name of that state."""
    unkept_reads: set[Site] = field(default_factory=set)
    unkept_variables: int = 0
    """The lines whose reads, and the number of variables, that were too many to observe."""
    events: list[Event] = field(default_factory=list)
    crash: Crash | None = None
    not_finite: NotFinite | None = None

    updates: list[Update] = field(default_factory=list)
    scale_changes: list[ScaleChange] = field(default_factory=list)
    scalers: list[Scaler] = field(default_factory=list)
    unscaled_in_vain: Site | None = None
    """A call of `unscale_` after which a new loss was scaled, with no `update` between."""
    overflowed_steps: list[int] = field(default_factory=list)
    """The steps in which a backward pass produced a gradient that is not finite."""
    passes: Counter[tuple[Literal["forward", "backward"], int]] = field(default_factory=Counter)
    """The number of forward and backward passes in each step."""
    draws: list[tuple[tuple[int, int], ...]] = field(default_factory=list)
    """The sizes and strides of each random tensor drawn in the first step."""
    was_compiled: bool = False
    snapshot: Path | None = None
    """The weights that the plan asked for, or the files of a script that wrote a checkpoint."""
    coverage: Coverage = field(default_factory=Coverage)

    dtypes: set[str] = field(default_factory=set)
    """The 16-bit dtypes in which the model computed on the profile's device."""
    regions: dict[Region, Site] = field(default_factory=dict)
    engines: dict[str, Site] = field(default_factory=dict)
    """The libraries that do their own scaling and casting, and where each was first used."""
    stand_ins: set[str] = field(default_factory=set)
    """The compiled libraries in whose place ampcheck's own code has computed."""
    ranges: list[Range] = field(default_factory=list)
    totals: dict[Site, Total] = field(default_factory=dict)
    sites: dict[SiteKind, Site] = field(default_factory=dict)

    profile_facts_read: set[str] = field(default_factory=set)
    """The profile's properties that the run read, and which could therefore have affected it."""
    has_own_step: bool = True
    is_call: bool = False
    """Whether it is one call of a function, which has no steps and no model to speak of."""
    floating_inputs: int = 0
    batch_shape: tuple[int, ...] = ()
    """The shape of the first tensor in the first batch."""
    is_resized: bool = False
    """Whether ampcheck has brought the batches to the production shape."""
    sharding: Sharding = field(default_factory=Sharding)
    other_ranks: list["Run"] = field(default_factory=list)
    inspection: Any = None
    is_whole: bool = False
    """Whether a script came to its own end, and no epoch was cut short on the way."""
    is_updated_by_hand: bool = False
    survey: Survey | None = None
    windows: dict[int, "Run"] = field(default_factory=dict)
    """For a pass through late steps, the run of each window that it watched."""

    @property
    def ranks(self) -> list["Run"]:
        return [self, *self.other_ranks]

    def of_kind(self, kind: Kind) -> dict[Key, Observation]:
        return {key: each for key, each in self.observed.items() if key.kind == kind}

    @property
    def reads(self) -> dict[Key, Observation]:
        """Every value that left torch."""
        return self.of_kind(Kind.READ) | self.of_kind(Kind.COUNT)

    @cached_property
    def losses(self) -> list[float]:
        return [float(each.values) for each in self.of_kind(Kind.LOSS).values()]

    def gradients(self, update: Update) -> Sketches:
        """Returns the sketches of an update's unscaled gradients.

        They are kept only for each optimizer's first few updates that did not overflow.
        """
        keys = (Key(Kind.GRADIENT, name, update.step, update.attempt) for name in update.parameters)
        return {key.name: self.observed[key].values for key in keys if key in self.observed}

    @cached_property
    def first_update(self) -> Update | None:
        """The first update that was applied.

        It is the only one at the same weights in every run.
        """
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
        """The sketch of each state tensor as it was first seen."""
        return {key.name: each.values for key, each in reversed(self.of_kind(Kind.STATE).items())}

    @cached_property
    def end(self) -> Sketches:
        """The sketch of each state tensor after the last step."""
        state = self.of_kind(Kind.STATE).items()
        return {key.name: each.values for key, each in state if key.step == self.steps}

    @cached_property
    def movement(self) -> Sketches:
        """The change in each state tensor, omitting any that held infinities or changed size."""
        return {
            name: self.end[name] - start
            for name, start in self.start.items()
            if name in self.end and self.end[name].shape == start.shape and norm(start) < inf
        }

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The number of elements in each weight and buffer."""
        return {name: each.size for name, each in self.state.items() if each.is_the_models}

    @property
    def model_size(self) -> int:
        """The number of elements in all the weights and buffers."""
        return sum(self.sizes.values())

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
    def casts_by_hand(self) -> bool:
        """Whether the code is known not to use autocast, so that no advice should mention it."""
        return self.plan.mode.casts_model or (self.plan.is_watched and not self.uses_autocast)

    @property
    def skips_to_force(self) -> tuple[tuple[int, int, int], ...]:
        """The skipped updates, in the form that `Plan.forced_skips` takes."""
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
        """Whether the loss scale started as planned and ended lower."""
        scales = [update.scale for update in self.updates if update.scaler is not None]
        is_as_planned = bool(scales) and scales[0] == (self.plan.initial_scale or scales[0])
        return is_as_planned and (self.final_scale or 0.0) < scales[0]

    @property
    def first_updates(self) -> list[Update]:
        """Each optimizer's first attempt to update."""
        return list({update.optimizer: update for update in reversed(self.updates)}.values())[::-1]

    @property
    def began_with_a_skip(self) -> bool:
        return any(not update.taken for update in self.first_updates)
