"""Finds how much of a step's matmul and convolution work runs on Tensor Cores."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ampcheck.hardware.attention import Attention
from ampcheck.hardware.modes import Mode
from ampcheck.hardware.profile import Profile
from ampcheck.hooks.sites import Site
from ampcheck.performance.cost.rules import work_of
from ampcheck.performance.cost.trace import Trace
from ampcheck.performance.cost.units import Obstacle, obstacle
from ampcheck.performance.cost.work import Product


class Part(NamedTuple):
    """One matrix product at one site, with its FLOPs summed over all the times that it ran."""

    op: str
    place: Site
    product: Product
    obstacle: Obstacle | None
    flops: float
    fallback: Attention | None
    """The attention call that this product belongs to, if that call fell back to the math backend.
    """


@dataclass(frozen=True)
class Shares:
    """A step's matrix products, each with what keeps it off the Tensor Cores, if anything."""

    parts: list[Part]
    """The products, in the order in which they first ran."""

    @property
    def flops(self) -> float:
        return sum(part.flops for part in self.parts)

    def of(self, *obstacles: Obstacle | None) -> float:
        """Returns the fraction of FLOPs with one of these obstacles.

        `of(None)` is the Tensor Core share.
        """
        return sum(p.flops for p in self.parts if p.obstacle in obstacles) / (self.flops or 1)


def shares(trace: Trace, profile: Profile, mode: Mode) -> Shares:
    """Collects the trace's matrix products after the warm-up, and classifies them for this GPU."""
    counts = Counter(zip(trace.steady_ops, trace.steady_places, strict=True))
    return Shares(
        [
            Part(
                op=call.name,
                place=place,
                product=kernel,
                obstacle=obstacle(kernel, profile, mode),
                flops=kernel.flops * count,
                fallback=call.option("fallback"),
            )
            for (number, place), count in counts.items()
            for call in [trace.calls[number]]
            for kernel in work_of(call).kernels
            if isinstance(kernel, Product) and kernel.flops
        ]
    )
