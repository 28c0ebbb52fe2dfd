"""How a step's matmul and convolution work divides between the Tensor Cores and the rest."""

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
    op: str
    place: Site
    product: Product
    obstacle: Obstacle | None
    flops: float
    fallback: Attention | None
    """The call of attention that it is a part of, where no fused kernel took that."""


@dataclass(frozen=True)
class Shares:
    parts: list[Part]
    """In the order in which they first ran."""

    @property
    def flops(self) -> float:
        return sum(part.flops for part in self.parts)

    def of(self, *obstacles: Obstacle | None) -> float:
        """The share of the work with one of these obstacles; None stands for having none."""
        return sum(p.flops for p in self.parts if p.obstacle in obstacles) / (self.flops or 1)


def shares(trace: Trace, profile: Profile, mode: Mode) -> Shares:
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
