"""`Inspector`, the base class through which diagnosis examines the ops of a run."""

from typing import Any

from torch import Tensor

from ampcheck.hooks.ops import Op, OpMode, pass_on
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import Site
from ampcheck.run.plan import Inspection, Recorded
from ampcheck.run.watch.state import RunState


class Inspector(OpMode):
    """A dispatch mode that sees every op from a given step on.

    A subclass overrides `inspect` and `result`, and a plan requests it by name:

        plan = replace(plan, inspection=MyInspector.from_step(3))

    What `result` returns ends up in `Run.inspection`, so it must be picklable.
    """

    def __init__(self, state: RunState) -> None:
        super().__init__()
        assert state.plan.inspection is not None
        self.state, self._first_step = state, state.plan.inspection.first_step

    @property
    def given(self) -> Recorded:
        """What an earlier run's inspector recorded for this rank."""
        assert self.state.plan.inspection is not None
        return self.state.plan.inspection.given[self.state.rank]

    @property
    def is_active(self) -> bool:
        return self.state.step_or_before >= self._first_step

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.inspect(op, args, kwargs) if self.is_active else pass_on(op, args, kwargs)

    def install(self, patches: Patches) -> None:
        patches.enter_context(self)

    def inspect(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs one op of an inspected step, and returns its result."""
        return op(*args, **kwargs)

    def wants_update(self, tensors: list[Tensor]) -> bool:
        """Whether to inspect the ops of torch's own Adam or SGD on these FP32 tensors."""
        return True

    def before_backward(self, roots: list[Tensor]) -> None:
        """Called with the tensors on which `backward` was called."""

    def after_backward(self) -> None:
        """Called when that `backward` has returned."""

    def before_update(self) -> None:
        """Called when an optimizer has its gradients, which the code may have made by hand."""

    def after_read(self, site: Site, tensor: Tensor) -> None:
        """Called with each value that leaves torch."""

    def after_outputs(self, outputs: dict[str, Tensor]) -> None:
        """Called with a step's outputs, if the plan runs inference."""

    @classmethod
    def from_step(cls, first_step: int, given: tuple[Recorded, ...] = ()) -> Inspection:
        """Returns the value of `Plan.inspection` that requests this inspector."""
        name = f"{cls.__module__}:{cls.__name__}"
        return Inspection(inspector=name, first_step=first_step, given=given)

    def result(self) -> Any:
        raise NotImplementedError
