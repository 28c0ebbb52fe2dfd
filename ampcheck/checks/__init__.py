"""The checks, one in each file, and their registry.

To add a check, write a function that takes an `Experiment` and yields its verdicts. Then list it in
`REGISTRY`, and add its name to `CHECKS` in findings.py.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from ampcheck.checks._costing import cost_verdicts, without_costs
from ampcheck.checks._endings import without_training
from ampcheck.checks.equivalence import equivalence, without_equivalence
from ampcheck.checks.full_size import full_size, without_full_size
from ampcheck.checks.gradients import gradients
from ampcheck.checks.long_run import long_run, without_long_run
from ampcheck.checks.memory import memory
from ampcheck.checks.outputs import outputs, without_outputs
from ampcheck.checks.parity import parity
from ampcheck.checks.runs import runs
from ampcheck.checks.scaler import scaler, without_scaler
from ampcheck.checks.speed import speed
from ampcheck.checks.tensor_cores import tensor_cores
from ampcheck.numerics.experiment import Experiment
from ampcheck.verdict import Verdict


@dataclass(frozen=True)
class Check:
    """One question about a case, such as whether its gradients match FP32's."""

    name: str
    verdicts: Callable[[Experiment], Iterable[Verdict]]
    """Yields a failed verdict for each fault, and finally the verdict to use if no fault counts.

    The caller reads past a failure only if the user has accepted that fault. If a fault stops the
    check from going further, the final verdict is not yielded.
    """
    needs: str | None = None
    """The name of the check that must pass before this one can run."""
    why_not: Callable[[Experiment], str | None] = lambda experiment: None
    """Returns the reason why the check does not apply to the experiment, or None if it does."""
    is_numeric: bool = True
    """Whether the check compares values.

    The others check time and memory, which are only estimated on a virtual GPU.
    """
    has_fixes: bool = True
    """Whether keeping a part of the code in FP32 may remove its faults."""


def _cost_check(name: str, judge: Callable[[Experiment], Verdict]) -> Check:
    verdicts = partial(cost_verdicts, judge)
    return Check(name, verdicts, why_not=without_costs, is_numeric=False, has_fixes=False)


REGISTRY = {
    check.name: check
    for check in (
        Check("runs", runs),
        Check("parity", parity, needs="runs", why_not=without_training),
        Check("gradients", gradients, needs="runs", why_not=without_training),
        Check("scaler", scaler, needs="runs", why_not=without_scaler),
        Check("outputs", outputs, needs="runs", why_not=without_outputs),
        Check("full_size", full_size, needs="runs", why_not=without_full_size),
        Check("long_run", long_run, needs="runs", why_not=without_long_run),
        Check("equivalence", equivalence, why_not=without_equivalence, has_fixes=False),
        _cost_check("memory", memory),
        _cost_check("speed", speed),
        _cost_check("tensor_cores", tensor_cores),
    )
}
