"""What a run is asked to do."""

from dataclasses import dataclass

from ampcheck.hardware.modes import Mode
from ampcheck.hooks.sites import Site

BEFORE_TRAINING = -1
"""The step of what a script computes before its first, as Lightning's sanity check does."""


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """A closer look at every op of a run, from one step on."""

    inspector: str
    """An `Inspector` class, as "module:name"."""
    first_step: int = 0


@dataclass(frozen=True, kw_only=True, order=True)
class Overflow:
    """One element of one parameter's gradient is made infinite or NaN in one step."""

    step: int
    parameter: str
    value: str = "inf"
    rank: int | None = None
    """In a distributed run, the only rank that overflows."""

    def __str__(self) -> str:
        rank = "" if self.rank is None else f" on rank {self.rank}"
        return f"{self.value} in the gradient of {self.parameter} at step {self.step}{rank}"


@dataclass(frozen=True, kw_only=True)
class Extreme:
    """Part of every floating input of the first batch is set to one value."""

    value: float
    share: float
    input: int


@dataclass(frozen=True)
class Submodule:
    """A module of the model that runs outside autocast, as `ampcheck.keep_fp32` makes it."""

    name: str


@dataclass(frozen=True)
class PolicyCast:
    """One of the things that an FSDP policy rounds beside the weights."""

    name: str


@dataclass(frozen=True)
class FixFile:
    """The modules that a file of `ampcheck fix` keeps in FP32, when that very file is applied."""

    text: str


Fp32Region = Submodule | FixFile | Site | PolicyCast
"""A part of the code that a plan can keep in FP32. A `Site` is one line or, if it has nothing but a
module, all of that module's own lines."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What one run is asked to do, as plain data. Equal plans share a run.

    `Plan(mode=FP32, steps=30)` is a reference. Each other field changes one thing about it.
    """

    mode: Mode
    steps: int
    infers: bool = False
    """Each step only computes outputs, and records them."""
    until_first_update: bool = False
    """Stop once every optimizer has updated."""
    restarts_after_skips: bool = False
    """The run that is judged: it stops early if its first updates are skipped, to start again
    at a settled scale."""
    watch_ranges: bool = False
    """Note the ranges of the 16-bit ops: float16's in every step, and bfloat16's in a few."""
    compiles: bool = False
    """Let `torch.compile` really compile, unless the plan needs to see or change single ops."""
    repeat: int = 0
    """Tells runs of one plan apart, to see the device's own noise."""

    imposes_seeds: bool = True
    imposes_dtype: bool = True
    """Both are off where a script runs as written, with its own seeds and autocast's dtype."""

    initial_scale: float | None = None
    scales: tuple[tuple[int, float], ...] = ()
    """(step, scale): imposed on the scalers that are used in that step."""
    growth_interval: int | None = None
    extra_loss_scale: float = 1.0
    """A further loss scale, applied around backward whether or not the step has a scaler."""

    perturbation: float = 0.0
    """A control's weights start off by this relative amount."""
    rounds_outputs: bool = False
    """A control also rounds what each layer returns, by as much."""
    weights: "Plan | None" = None
    """Start from the snapshot that this other plan's run takes."""
    snapshot_after: int | None = None
    in_fp32: tuple[Fp32Region, ...] = ()
    extreme: Extreme | None = None

    overflows: tuple[Overflow, ...] = ()
    feigned_skips: tuple[tuple[int, int, int], ...] = ()
    """(step, optimizer, its earlier attempts in that step): the scaler is told of an overflow
    although the gradients are finite."""
    zero_gradients_at: int | None = None
    """The step whose updates get gradients of zero, to see what they change without any."""
    omitted_steps: tuple[int, ...] = ()
    learning_rates: tuple[tuple[float, ...], ...] = ()
    """Imposed on each update in turn."""
    resume_after: int | None = None

    inspection: Inspection | None = None

    @property
    def lines_in_fp32(self) -> tuple[Site, ...]:
        return tuple(each for each in self.in_fp32 if isinstance(each, Site))

    @property
    def casts_in_fp32(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.in_fp32 if isinstance(each, PolicyCast))

    @property
    def needs_ops(self) -> bool:
        return bool(self.inspection or self.lines_in_fp32 or self.casts_in_fp32)
