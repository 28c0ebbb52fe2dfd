"""The way in for diagnosis: a closer look at some steps of a run."""

from typing import Any

from torch import Tensor

from ampcheck.hooks.ops import Op, OpMode, pass_on
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import Site
from ampcheck.run.plan import Inspection
from ampcheck.run.watch.state import RunState


class Inspector(OpMode):
    """Sees every op of the inspected steps. What `result` returns must be picklable."""

    def __init__(self, state: RunState) -> None:
        super().__init__()
        assert state.plan.inspection is not None
        self.state, self._first_step = state, state.plan.inspection.first_step

    @property
    def is_active(self) -> bool:
        return self.state.step_or_before >= self._first_step

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.inspect(op, args, kwargs) if self.is_active else pass_on(op, args, kwargs)

    def install(self, patches: Patches) -> None:
        patches.enter_context(self)

    def inspect(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def wants_update(self, tensors: list[Tensor]) -> bool:
        """Whether to show it the ops of torch's own Adam or SGD on these FP32 tensors."""
        return True

    def before_backward(self, roots: list[Tensor]) -> None:
        """Called with the tensors on which `backward` was called."""

    def after_backward(self) -> None:
        """Called when that `backward` has returned."""

    def after_read(self, site: Site, tensor: Tensor) -> None:
        """Called with each value that leaves torch."""

    def after_outputs(self, outputs: dict[str, Tensor]) -> None:
        """Called with a step's outputs, where the plan infers."""

    @classmethod
    def from_step(cls, first_step: int) -> Inspection:
        """What a plan holds to ask for this inspector."""
        return Inspection(inspector=f"{cls.__module__}:{cls.__name__}", first_step=first_step)

    def result(self) -> Any:
        raise NotImplementedError
