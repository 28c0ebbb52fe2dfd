"""The checks, one to a file, and their registry.

To add one, write a function from an `Experiment` to its verdicts, list it here, and name it in
findings.py.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from ampcheck.checks._costing import cost_verdicts
from ampcheck.checks._shared import without_training
from ampcheck.checks.gradients import gradients
from ampcheck.checks.memory import memory
from ampcheck.checks.outputs import outputs, without_outputs
from ampcheck.checks.parity import parity
from ampcheck.checks.scaler import scaler, without_scaler
from ampcheck.checks.speed import speed
from ampcheck.checks.tensor_cores import tensor_cores
from ampcheck.checks.trains import trains
from ampcheck.numerics.experiment import Experiment
from ampcheck.verdict import Verdict


@dataclass(frozen=True)
class Check:
    """One question about a case."""

    name: str
    verdicts: Callable[[Experiment], Iterable[Verdict]]
    """Yields a failed verdict for each fault, and last the verdict for when no fault stands.

    It is read only as far as needed: past a fault only if the user has accepted that one. It ends
    without the last verdict where a fault keeps it from looking further.
    """
    needs: str | None = None
    """The check that must pass before this one can look."""
    why_not: Callable[[Experiment], str | None] = lambda experiment: None
    """The reason why it does not apply, if there is one."""
    is_numeric: bool = True
    """Whether it judges values. The others judge costs, which a virtual GPU only estimates."""


REGISTRY = {
    check.name: check
    for check in (
        Check("runs", trains),
        Check("parity", parity, needs="runs", why_not=without_training),
        Check("gradients", gradients, needs="runs", why_not=without_training),
        Check("scaler", scaler, needs="runs", why_not=without_scaler),
        Check("outputs", outputs, needs="runs", why_not=without_outputs),
        Check("memory", partial(cost_verdicts, memory), is_numeric=False),
        Check("speed", partial(cost_verdicts, speed), is_numeric=False),
        Check("tensor_cores", partial(cost_verdicts, tensor_cores), is_numeric=False),
    )
}
