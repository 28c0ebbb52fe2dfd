"""The judge's input, `Runs`, and its output, a table of `Row`s."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from ampcheck.hooks.sites import Site
from ampcheck.run.distances import WHOLE
from ampcheck.run.observations import Kind
from ampcheck.run.plan import BEFORE_TRAINING
from ampcheck.run.record import Run
from ampcheck.text import percent

_METRICS = {
    Kind.LOSS: "loss_error",
    Kind.GRADIENT: "gradient_error",
    Kind.STATE: "update_error",
    Kind.OUTPUT: "output_error",
}


class Subject(NamedTuple):
    """One thing that is compared: a named tensor, or the values that one line reads from torch."""

    name: str
    site: Site | None = None
    rank: int = 0
    part: int = 0
    """An index that distinguishes several values with the same name and line."""

    @property
    def label(self) -> str | Site:
        """The key under which an `Analysis` stores this subject."""
        return self.site or self.name

    def __str__(self) -> str:
        return f"{self.name or 'a value'} from {self.site}" if self.site else self.name


class Test(Enum):
    """The ways in which a value can differ from the reference's."""

    ERROR = auto()
    """The distance between the two, as a share of the value's size."""
    BIAS = auto()
    """How much too large or too small the value is, beyond chance."""
    SPREAD = auto()
    """The distance as a share of how much the values vary. It is large under a large offset."""
    STALL = auto()
    """How much less the value has changed."""
    UNDERFLOW = auto()
    """The error of a gradient that has partly become zero."""
    NON_FINITE = auto()
    EVENT = auto()
    """Something happened, such as an exception."""

    @property
    def is_yes_or_no(self) -> bool:
        """Whether the error is 1 if it happened. A run in which it did not has no such row."""
        return self in (Test.NON_FINITE, Test.EVENT)


class Status(Enum):
    OK = auto()
    DIFFERS = auto()
    INCONCLUSIVE = auto()
    """Not compared, because the controls allow so much that a wrong value would pass too."""
    NOT_COMPARED = auto()


RowKey = tuple[Kind, Test, Subject]


@dataclass(frozen=True, kw_only=True)
class Row:
    """One test of one value.

    A measure fills in the first group of fields, from one run and its reference. `compare` adds the
    second group, from all the runs.
    """

    kind: Kind
    subject: Subject
    test: Test = Test.ERROR
    error: float = 0.0
    floor: float = 0.0
    step: int = 0
    """The step in which to look for the cause."""
    seen: str = ""
    """What was seen, as a sentence without its full stop."""
    why_not: str = ""
    """The reason why the value is not compared, which can follow "because"."""
    is_at_equal_weights: bool = False
    """Whether no update came before, so that the error comes from a single pass's arithmetic."""
    is_final: bool = False
    """Whether no further run could excuse a difference, as for a loss that is NaN."""
    is_detail: bool = False
    """Whether other rows cover the same value, so that a doubt about this one is only a note."""

    status: Status = Status.OK
    limit: float = 0.0
    is_near_tie: bool = False
    """Whether the value is right only given the choices that the mode made at near ties."""
    cured_by: tuple[Site, ...] = ()
    """The lines whose computation in FP32 removes the error, if a run has shown that."""
    error_when_cured: float = 0.0

    @property
    def key(self) -> RowKey:
        """Identifies the row, which is the same in the table of every run."""
        return self.kind, self.test, self.subject

    @property
    def changes_training(self) -> bool:
        """Whether any update depends on the value, as far as is known."""
        return self.kind in (Kind.LOSS, Kind.GRADIENT, Kind.STATE, Kind.DECAY)

    @property
    def ratio(self) -> float:
        """The error as a multiple of its limit."""
        if self.limit > 0 and self.error == self.error:
            return self.error / self.limit
        return 0.0 if self.error == 0 else float("inf")

    @property
    def reason(self) -> str:
        """What was seen and what is allowed, in a sentence for the user."""
        lead = f"On rank {self.subject.rank}: " if self.subject.rank else ""
        seen = f"{lead}{self.seen}"
        if self.cured_by:
            lines = " and ".join(dict.fromkeys(line.in_full for line in self.cured_by))
            left = percent(self.error_when_cured)
            return f"{seen}. With {lines} in float32, the error falls to {left}."
        if self.test.is_yes_or_no:
            return seen if self.is_final and self.test is Test.EVENT else f"{seen}."
        return f"{seen}, and {percent(self.limit)} is allowed."


Table = list[Row]
Measure = Callable[[Run, Run, Run], Iterable[Row]]
"""Called as `measure(run, reference, mixed)`, to get a row for each value of one kind in `run`.

`run` is the mixed run itself, or a run that stands in its place, such as a control. The mixed run
decides which values there are.
"""


@dataclass(frozen=True, kw_only=True)
class Runs:
    """The recorded runs on which a verdict rests. Only the first two are always needed."""

    mixed: Run
    reference: Run
    """What the mixed run should match, which is usually the same steps in FP32."""
    controls: tuple[Run, ...] = ()
    """FP32 runs from weights that are off by the mode's epsilon. They set the limits."""
    own_controls: tuple[Run, ...] = ()
    """If `mixed` is other code in FP32, its own controls. Their distance from it counts too."""
    with_choices: tuple[Run, Run] | None = None
    """The mixed run again, and a reference that was given its choices at near ties."""
    repeat: Run | None = None
    """The reference again, at the mixed run's loss scale."""
    coarse: Run | None = None
    """The reference again, with the last few bits cut off every result."""
    saturated: Run | None = None
    """For a function, the reference again with its activations' results rounded as in the mode."""
    retries: tuple[Run, ...] = ()
    """The mixed run again, from the weights of the controls."""
    trials: Mapping[RowKey, Run] = field(default_factory=dict)
    """For a row, the mixed run again with a few suspected lines in FP32."""
    loss_tolerance: float | None = None
    gradient_tolerance: float | None = None
    """The user's own limits, which replace the floors and the controls."""


def largest_errors(table: Table) -> dict[str, float]:
    """Returns the metrics of a table, such as `loss_error`: the largest error of each kind.

    Where one row covers the whole model, that row's error is given.
    """
    found = {}
    for kind, name in _METRICS.items():
        rows = [r for r in table if r.kind is kind and r.test is Test.ERROR and not r.why_not]
        if rows := [row for row in rows if row.subject.name == WHOLE] or rows:
            found[name] = max(row.error for row in rows)
    return found


def when(step: int | None) -> str:
    """Returns the opening words of a sentence about this step."""
    if step is None:
        return "In a thread"
    return "Before training" if step == BEFORE_TRAINING else f"At step {step}"
