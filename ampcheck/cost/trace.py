"""A training step as plain data: the ops that it ran, and the life of each tensor's storage."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from ampcheck.hardware.profile import Profile
from ampcheck.hardware.support import attention_backend
from ampcheck.instrument.sites import Site

HALF = ("float16", "bfloat16")


class Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    itemsize: int
    inner: int = -1
    """The dimension whose elements are neighbours in memory; -1 for the last."""
    dense: bool = True
    """Whether it fills its memory without gaps or repeats, in any order."""
    broadcast: tuple[int, ...] = ()
    on_host: bool = False

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def bytes(self) -> int:
        sizes = (size for dim, size in enumerate(self.shape) if dim not in self.broadcast)
        return prod(sizes) * self.itemsize

    @property
    def channels_last(self) -> bool:
        return len(self.shape) >= 4 and self.inner == 1


class Attention(NamedTuple):
    """What decides the backend of one call of `scaled_dot_product_attention`."""

    dtype: str
    head_size: int
    has_mask: bool
    enabled: frozenset[str]
    has_four_dimensions: bool = True

    def backend(self, profile: Profile) -> str:
        found = attention_backend(profile, self.dtype, self.head_size, self.has_mask, self.enabled)
        return found if found and self.has_four_dimensions else "math"

    def is_fused(self, profile: Profile) -> bool:
        return self.backend(profile) != "math"


class Call(NamedTuple):
    """All that decides an op's cost. Equal calls are priced once."""

    name: str
    inputs: tuple[Operand, ...] = ()
    outputs: tuple[Operand, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()

    def option(self, name: str, default: Any = None) -> Any:
        return dict(self.options).get(name, default)


class Block(NamedTuple):
    """One allocation. It keeps a shape, so that it can be scaled to another batch size."""

    shape: tuple[int, ...]
    itemsize: int
    op: int
    """The op that made it; -1 for what was there before."""
    slot: int
    """Which of that op's results it is."""

    @property
    def bytes(self) -> int:
        return prod(self.shape) * self.itemsize


@dataclass(frozen=True, kw_only=True, eq=False)
class Trace:
    calls: tuple[Call, ...]
    """Each distinct call, once."""
    ops: tuple[int, ...]
    """The calls in the order in which they ran."""
    places: tuple[Site, ...]
    """Where each op came from. A backward op has the place of its forward op."""
    blocks: tuple[Block, ...]
    events: tuple[int, ...]
    """`n` allocates block n, and `~n` frees it."""
    steady_op: int = 0
    steady_event: int = 0
    """Where the warm-up, which creates the optimizer's state, ends."""
    steps: int = 1
    """How many steps follow the warm-up: more than one where gradients accumulate."""

    @property
    def steady_ops(self) -> tuple[int, ...]:
        return self.ops[self.steady_op :]

    @property
    def steady_places(self) -> tuple[Site, ...]:
        return self.places[self.steady_op :]
