"""What a closer look at a step finds, and where in the user's code each op belongs."""

from dataclasses import dataclass, field
from typing import Literal

import torch

from ampcheck.instrument.ops import current_node, last_node_number
from ampcheck.instrument.private import node_number
from ampcheck.instrument.sites import Site
from ampcheck.watch.state import RunState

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
    """The FP32 magnitude that did not fit."""
    error: float = 0.0
    magnified_by: str | None = None
    cancels: bool = False
    """Whether the op subtracts inputs that had already lost the digits in which they differ."""


@dataclass
class Analysis:
    """What the FP32 shadows showed in the inspected steps."""

    loss: Blame | None = None
    gradients: dict[str, Blame] = field(default_factory=dict)
    tensors: dict[str, Blame] = field(default_factory=dict)
    rounded: dict[str, Blame] = field(default_factory=dict)
    """For a tensor that is written from 16-bit values, the last op that rounded them."""
    first_not_finite: Blame | None = None
    overflows: list[Blame] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)
    """Each gradient's error against FP32 arithmetic that makes the same discrete choices."""
    ranking: Blame | None = None
    """The first sort, top-k or argmax that FP32 would have decided otherwise."""
    decision: Blame | None = None
    """The rounding behind the first other integer or boolean result that differs much."""
    stale: tuple[str, Site] | None = None
    """A weight whose cached 16-bit copy was used after an update, and where."""
    raised_at: Site | None = None


class Locator:
    """An op in backward belongs to the line that ran its forward."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._forward_sites: dict[int, Site] = {}

    def note_forward(self) -> None:
        if (number := last_node_number()) not in self._forward_sites:
            self._forward_sites[number] = self._state.site()

    def site(self) -> Site:
        node = current_node()
        is_recomputing = torch.is_grad_enabled()
        if node is None or is_recomputing or is_custom(node):
            return self._state.site()
        return self._forward_sites.get(node_number(node)) or self._state.site()


def is_custom(node: object) -> bool:
    """Whether the node is a `torch.autograd.Function`, whose backward is Python code."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)
