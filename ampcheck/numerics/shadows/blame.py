"""What a closer look at a step finds, and where in the user's code each op belongs."""

from dataclasses import dataclass, field
from typing import Literal

import torch

from ampcheck.hooks.ops import current_node, last_node_number
from ampcheck.hooks.private import node_number
from ampcheck.hooks.sites import Site
from ampcheck.numerics.shadows.names import CallNames
from ampcheck.run.watch.state import RunState

Kind = Literal["overflow", "underflow", "flush", "rounding"]
MASKED = 1e3
"""The error of a -inf that stands for a large negative number, as in an attention mask.

Other values that are not finite have more, and all finite ones less.
"""


@dataclass(frozen=True, kw_only=True)
class Blame:
    """One op that is held responsible for an error, and what it did."""

    kind: Kind
    op: str
    site: Site
    dtype: str
    in_backward: bool
    value: float = 0.0
    """The FP32 magnitude that did not fit, or 0 if the op could not be run in FP32."""
    error: float = 0.0
    magnified_by: str | None = None
    cancelled_at: Site | None = None
    """Where a subtraction leaves only the digits that this op had rounded away."""


@dataclass
class Analysis:
    """What the FP32 shadows showed in the inspected steps."""

    loss: Blame | None = None
    gradients: dict[str, Blame] = field(default_factory=dict)
    values: dict[str | Site, Blame] = field(default_factory=dict)
    """Of state and outputs by their names, and of reads by their lines."""
    largest_roundings: dict[str | Site, Blame] = field(default_factory=dict)
    """For each output and read, the op that made most of its error, however small that is."""
    first_not_finite: Blame | None = None
    overflows: list[Blame] = field(default_factory=list)
    errors: dict[str | Site, float] = field(default_factory=dict)
    """The error of each gradient, output and read against FP32 that makes the same choices."""
    choices: dict[Site, Blame] = field(default_factory=dict)
    """For a read that counts or follows choices, and none that rounding has ruined: one of them."""
    ranking: Blame | None = None
    """The first choice between near ties, as by argmax, that FP32 would have made otherwise."""
    decision: Blame | None = None
    """The rounding behind the first integer or boolean result that differs for a worse reason."""
    stale: tuple[str, Site] | None = None
    """A weight whose cached 16-bit copy was used after an update, and where."""
    raised_at: Site | None = None
    opaque: list[Blame] = field(default_factory=list)
    """The custom ops that were given 16-bit tensors. No shadow can follow them."""


class Locator:
    """Gives each op its line and its name. An op in backward has those of its forward."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self.names = CallNames()
        self._forward: dict[int, tuple[Site, str]] = {}

    def note_forward(self, op: str) -> None:
        if (number := last_node_number()) not in self._forward:
            self._forward[number] = self._state.site(), self.names.name_of(op)

    def site(self) -> Site:
        return forward[0] if (forward := self._of_running_node()) else self._state.site()

    def name(self, op: str) -> str:
        return forward[1] if (forward := self._of_running_node()) else self.names.name_of(op)

    def _of_running_node(self) -> tuple[Site, str] | None:
        node = current_node()
        is_recomputing = torch.is_grad_enabled()
        if node is None or is_recomputing or is_custom(node):
            return None
        return self._forward.get(node_number(node))


def is_custom(node: object) -> bool:
    """Whether the node is a `torch.autograd.Function`, whose backward is Python code."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)
