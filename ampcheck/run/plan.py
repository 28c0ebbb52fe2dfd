"""`Plan`, which describes what one run should do, and its parts."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from uuid import UUID, uuid4

from ampcheck.hardware.modes import Mode
from ampcheck.hooks.sites import Site
from ampcheck.run.survey import Rates

BEFORE_TRAINING = -1
"""The step number for work that a script does before training, such as Lightning's sanity check."""


@dataclass(frozen=True)
class Recorded:
    """Values that one rank of a run recorded, for a later run to be given."""

    id: UUID = field(default_factory=uuid4)
    """Makes a plan that holds these values hashable, and equal to its pickled copy."""
    values: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)


class DrawsForAnotherRevision(Recorded):
    """Random numbers for code that has been edited, so that its line numbers mean nothing."""


@dataclass(frozen=True, kw_only=True)
class GivenWeights:
    """Weights that another revision's run has saved."""

    path: Path
    names: tuple[tuple[str, str], ...]
    """The name of each tensor to load, and its name in the file."""


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """A request to pass every op to an `Inspector`, from `first_step` on."""

    inspector: str
    """An `Inspector` class, as "module:name"."""
    first_step: int = 0
    given: tuple[Recorded, ...] = ()
    """What another inspector recorded for this one, by rank."""


@dataclass(frozen=True, kw_only=True, order=True)
class Overflow:
    """An injected overflow, which sets one element of a gradient to inf or NaN in one step."""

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
    """An extreme input: part of a floating-point input in the first batch is set to `value`."""

    value: float
    share: float
    input: int


@dataclass(frozen=True)
class Submodule:
    """A submodule to run outside autocast, as `ampcheck.keep_fp32` would."""

    name: str


@dataclass(frozen=True)
class PolicyCast:
    """One of the things that an FSDP policy rounds besides the weights, such as the reduction."""

    name: str


@dataclass(frozen=True)
class FixFile:
    """The text of a file that `ampcheck fix` wrote.

    The run applies that exact file to the model.
    """

    text: str


@dataclass(frozen=True, kw_only=True)
class SurveyRequest:
    """A request to go through the whole run, and to record a `Survey` of it."""

    budget: float
    training: float | None = None
    """The nominal seconds for which to really train. Without them, it skips from its third step."""
    ends_at: int | None = None
    """A step before which to save the state and stop."""


@dataclass(frozen=True, kw_only=True)
class Window:
    """A few late steps in a row that are really computed."""

    step: int
    state: Path | None = None
    """The file with the weights and the optimizers' state to start from."""
    scale: float | None = None
    rates: Rates = ()
    """The learning rates to impose, if it stands for later steps."""
    sees_what_follows: bool = False
    """Whether it includes what the code does after its last step, such as a final evaluation."""


@dataclass(frozen=True, kw_only=True)
class LateSteps:
    """A request to skip through the run, and to watch windows of it."""

    windows: tuple[Window, ...]
    steps: int
    """The length of each window."""
    only: int | None = None
    """The index of the one window to watch, if not all are."""
    most_calls: int
    """How often a window may call the model. That ends a long validation."""
    keeps_files: bool = False
    """Whether to keep a script's checkpoint, so that it can be resumed."""


Fp32Region = Submodule | FixFile | Site | PolicyCast
"""A part of the code that a plan can keep in FP32.

A `Site` means one line or, if it has only a module, all of that module's own lines.
"""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What one run should do, as plain data. Equal plans share one run.

    Each field beyond `mode` and `steps` changes one thing about a plain training run:

        reference = Plan(mode=FP32, steps=30)
        control = replace(reference, perturbation=FLOAT16.epsilon)
    """

    mode: Mode
    steps: int
    infers: bool = False
    """Whether each step only computes and records outputs, without training."""
    until_first_update: bool = False
    """Whether to stop as soon as every optimizer has updated."""
    restarts_after_skips: bool = False
    """Whether to stop early if the first updates are skipped, so that the run can be restarted at
    the loss scale that it settled on.

    It is set for the run that is judged.
    """
    watch_ranges: bool = False
    """Whether to record the value ranges of 16-bit ops: in every step for float16, and in a few
    steps for bfloat16.
    """
    compiles: bool = False
    """Whether `torch.compile` really compiles. It does not if the plan needs to see single ops."""
    repeat: int = 0
    """Distinguishes repeats of the same plan, which measure the device's own noise."""

    goes_on_after: int | None = None
    """A script's epoch is cut short after this many steps, so that it validates and saves. The run
    then ends with the next epoch's first update, and `steps` is only a bound."""
    resumes: "Plan | None" = None
    """Start the script on the files that this other plan's run wrote."""

    survey: SurveyRequest | None = None
    late: LateSteps | None = None
    """With it, the plan's steps are those of a window, and are counted from the window's start."""

    has_reference: bool = True
    """False when a script runs as written. It then keeps its own seeds, and no values are kept."""
    imposes_dtype: bool = True
    """False when a script runs as written, with its own autocast dtype."""
    is_watched: bool = True
    """False to run with the mode alone, which shows whether the watcher has caused an exception."""
    shows_dtypes: bool = False
    """Whether an FP32 run shows the code the 16-bit dtypes that it asked for."""
    draws: tuple[Recorded, ...] = ()
    """The random numbers to draw before the first step, by rank."""

    initial_scale: float | None = None
    scales: tuple[tuple[int, float], ...] = ()
    """(step, scale) pairs. Each scale is forced on the scalers that are used in that step."""
    growth_interval: int | None = None
    extra_loss_scale: float = 1.0
    """An additional loss scale, applied around backward whether or not the step has a scaler."""

    perturbation: float = 0.0
    """The relative size of the random error that a control adds to its initial weights."""
    rounds_outputs: bool = False
    """Whether a control also rounds each layer's output, by the same relative amount."""
    weights: "Plan | None" = None
    """Another plan, whose run's snapshot supplies the initial weights."""
    given_weights: GivenWeights | None = None
    snapshot_after: int | None = None
    in_fp32: tuple[Fp32Region, ...] = ()
    extreme: Extreme | None = None

    overflows: tuple[Overflow, ...] = ()
    forced_skips: tuple[tuple[int, int, int], ...] = ()
    """Updates at which the scaler is made to see an overflow although the gradients are finite.

    Each is (step, optimizer, number of that optimizer's earlier attempts in the step).
    """
    zero_gradients_at: int | None = None
    """A step whose gradients are zeroed, to see what its updates change without any gradient."""
    omitted_steps: tuple[int, ...] = ()
    learning_rates: tuple[tuple[float, ...], ...] = ()
    """The learning rates to force on each update in turn, one per parameter group."""
    resume_after: int | None = None

    inspection: Inspection | None = None

    @property
    def compared_steps(self) -> int:
        """The steps that it makes in any case."""
        return min(self.steps, self.goes_on_after or self.steps)

    @property
    def is_judged(self) -> bool:
        """Whether this is the mixed run itself, whose coverage and checkpoint are of use."""
        return self.restarts_after_skips and not (self.until_first_update or self.compiles)

    @property
    def lines_in_fp32(self) -> tuple[Site, ...]:
        return tuple(each for each in self.in_fp32 if isinstance(each, Site))

    @property
    def modules_in_fp32(self) -> tuple[Submodule | FixFile, ...]:
        return tuple(each for each in self.in_fp32 if isinstance(each, Submodule | FixFile))

    @property
    def casts_in_fp32(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.in_fp32 if isinstance(each, PolicyCast))

    @property
    def needs_ops(self) -> bool:
        """Whether the run must see or change individual ops, which rules out compiling."""
        return bool(self.inspection or self.lines_in_fp32 or self.casts_in_fp32)

    @property
    def really_compiles(self) -> bool:
        return self.compiles and not self.needs_ops

    @property
    def is_long(self) -> bool:
        """Whether the run goes past the first steps, by skipping."""
        return self.survey is not None or self.late is not None
