"""`Survey`, the record of one pass through a whole run, from which late steps are chosen."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

Rates = tuple[tuple[float, ...], ...]
"""The learning rate of each parameter group of each optimizer."""


def largest(rates: Rates) -> float:
    return max((rate for groups in rates for rate in groups), default=0.0)


class SavedState(NamedTuple):
    """The weights and the optimizers' state before a step that was really trained."""

    step: int
    path: Path
    scale: float | None
    rates: Rates


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """The rates of the steps that a survey did not reach, as its schedulers give them."""

    stride: int
    """The number of steps from one entry to the next."""
    rates: list[Rates]


@dataclass(kw_only=True)
class Survey:
    """What a run does after its first steps. For a script that only infers, a step is a call."""

    steps: int = 0
    trained: int = 0
    """The number of steps, from the first on, that were really computed. The rest were skipped."""
    has_ended: bool = False
    """Whether the run came to its own end."""
    stopped_by: str = ""
    """Why the real run's end was not reached, in words that can follow "because"."""
    real_end: int | None = None
    """The run's length if it was really trained to its end. Skipping may end it elsewhere."""
    broke_at: int | None = None
    """A real step that raised, or gave a value that is not finite."""
    raised_at: int | None = None
    """A skipped step that raised. Only really computing it can tell whose fault that is."""
    has_other_models: bool = False
    """Whether the run goes on with a new model, as for another fold, where this one ends."""
    largest_batch: int = 0
    """The step with the largest input."""
    rates: list[Rates] = field(default_factory=list)
    """The learning rates of each step's updates."""
    forecast: Forecast | None = None
    states: list[SavedState] = field(default_factory=list)
    new_calls: list[int] = field(default_factory=list)
    """The steps in or after which a model is first called from some line, as for a validation."""
    unusual_batches: list[int] = field(default_factory=list)
    """The steps whose input is far larger than all before, in its size or in its values."""
    first_save: int | None = None
    """The step after which a checkpoint is first written."""
    step_seconds: float = 0.0
    calls_a_step: int = 1
    """The nominal time and the number of model calls of one real step."""
