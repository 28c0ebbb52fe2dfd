"""A training step as plain data: the ops that it ran, and the life of each tensor's storage."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

from ampcheck.hooks.sites import Site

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


class Call(NamedTuple):
    """All that decides an op's cost. Equal calls are priced once."""

    name: str
    inputs: tuple[Operand, ...] = ()
    outputs: tuple[Operand, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()

    def option(self, name: str, default: Any = None) -> Any:
        return dict(self.options).get(name, default)


class Role(Enum):
    """What a block of memory is for."""

    WEIGHTS = "weights"
    WEIGHT_COPIES = "16-bit copies of weights"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"
    ACTIVATIONS = "activations"


class Block(NamedTuple):
    """One allocation. It keeps a shape, so that it can be scaled to another batch size."""

    shape: tuple[int, ...]
    itemsize: int
    op: int
    """The op that made it; -1 for what was there before."""
    slot: int
    """Which of that op's results it is."""
    role: Role = Role.ACTIVATIONS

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
    trains: bool = True
    """Whether it has a backward pass."""
    recomputes: bool = False
    """Whether forward ops run again during the backward pass, as under checkpointing."""

    def held(self, sizes: Sequence[int]) -> list[int]:
        """The bytes in use at each moment after the warm-up, if the blocks have these sizes."""
        changes = (sizes[event] if event >= 0 else -sizes[~event] for event in self.events)
        return list(accumulate(changes, initial=0))[self.steady_event :]

    def runs(self, *parts: str) -> bool:
        """Whether it has an op with one of these in its name."""
        return any(part in call.name for call in self.calls for part in parts)

    @property
    def is_sharded(self) -> bool:
        """Whether it is of a real rank under FSDP, and so shows its shards as they are."""
        return self.runs("reduce_scatter")

    def most_bytes(self, role: Role) -> int:
        return max(self.held([block.bytes * (block.role is role) for block in self.blocks]))

    @property
    def steady_ops(self) -> tuple[int, ...]:
        return self.ops[self.steady_op :]

    @property
    def steady_places(self) -> tuple[Site, ...]:
        return self.places[self.steady_op :]
