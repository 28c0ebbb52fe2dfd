"""The results of a shadow analysis, and the mapping from each op to a line of the user's code."""

from dataclasses import dataclass, field
from typing import Literal

import torch

from ampcheck.hooks.op_names import CallNames
from ampcheck.hooks.ops import current_node, last_node_number
from ampcheck.hooks.private import node_number
from ampcheck.hooks.sites import Site
from ampcheck.run.watch.state import RunState

Kind = Literal["overflow", "underflow", "flush", "rounding"]
TF32 = "TF32"
"""The dtype in the blame of a matmul that rounded its FP32 factors."""
MASKED = 1e3
"""The error given to a -inf that stands for a large negative number, as in an attention mask.

Other non-finite values get a larger error, and all finite values a smaller one.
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
    """The FP32 magnitude that did not fit the dtype, or 0 if the op could not be run in FP32."""
    error: float = 0.0
    magnified_by: str | None = None
    cancelled_at: Site | None = None
    """The site of a subtraction that cancels all but the digits which this op rounded away."""
    is_modes_cast: bool = False
    """Whether the op is the cast of the whole model or batch. `site` is then its first use."""


@dataclass
class Analysis:
    """What the FP32 shadows showed in the inspected steps."""

    loss: Blame | None = None
    gradients: dict[str, Blame] = field(default_factory=dict)
    values: dict[str | Site, Blame] = field(default_factory=dict)
    """The blame for each state tensor and output by name, and for each read by line."""
    largest_roundings: dict[str | Site, Blame] = field(default_factory=dict)
    """For each output and read, the op that caused most of its error, however small that is."""
    first_not_finite: Blame | None = None
    overflows: list[Blame] = field(default_factory=list)
    errors: dict[str | Site, float] = field(default_factory=dict)
    """The error of each gradient, output and read against its shadow."""
    decision: Blame | None = None
    """The rounding behind the first integer or boolean result that differs beyond near ties."""
    stale: tuple[str, Site] | None = None
    """A weight whose cached 16-bit copy was used after an update, and where."""
    raised_at: Site | None = None
    opaque: list[Blame] = field(default_factory=list)
    """The custom ops that were given 16-bit tensors. Shadows cannot follow them."""


class Locator:
    """Finds each op's line and name. An op in backward gets those of its forward op."""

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
