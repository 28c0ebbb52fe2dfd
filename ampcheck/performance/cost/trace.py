"""A training step as plain data: the ops that it ran, and the lifetime of each storage."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

from ampcheck.hooks.sites import Site

HALF = ("float16", "bfloat16")


class Operand(NamedTuple):
    """The shape, dtype and memory layout of one of an op's tensors."""

    shape: tuple[int, ...]
    dtype: str
    itemsize: int
    inner: int = -1
    """The dimension with the smallest stride, or -1 if that is the last one."""
    dense: bool = True
    """Whether the tensor fills its memory without gaps or repeats, in any order of dimensions."""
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
    """One op with everything that determines its cost. Equal calls are estimated only once."""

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
    """The index of the op that allocated it, or -1 if it existed before the recording."""
    slot: int
    """The index of the block among that op's results."""
    role: Role = Role.ACTIVATIONS

    @property
    def bytes(self) -> int:
        return prod(self.shape) * self.itemsize


@dataclass(frozen=True, kw_only=True, eq=False)
class Trace:
    """The ops and allocations of a recorded step, from which its time and memory are estimated.

    It starts with a warm-up, which creates the optimizer's state. The part after that is called
    steady. For example, this lists the names of the steady ops:

        [trace.calls[number].name for number in trace.steady_ops]
    """

    calls: tuple[Call, ...]
    """The distinct calls."""
    ops: tuple[int, ...]
    """The ops in execution order, as indices into `calls`."""
    places: tuple[Site, ...]
    """The site of each op. A backward op has the site of its forward op."""
    blocks: tuple[Block, ...]
    events: tuple[int, ...]
    """The allocations and frees in order: `n` allocates block n, and `~n` frees it."""
    steady_op: int = 0
    steady_event: int = 0
    """`steady_op` and `steady_event` are the indices at which the warm-up ends."""
    steps: int = 1
    """The number of steps after the warm-up. It is above 1 with gradient accumulation."""
    trains: bool = True
    """Whether the step has a backward pass."""
    recomputes: bool = False
    """Whether forward ops run again during the backward pass, as under checkpointing."""

    def held(self, sizes: Sequence[int]) -> list[int]:
        """Returns the bytes in use at each event after the warm-up, given each block's size."""
        changes = (sizes[event] if event >= 0 else -sizes[~event] for event in self.events)
        return list(accumulate(changes, initial=0))[self.steady_event :]

    def runs(self, *parts: str) -> bool:
        """Whether any op's name contains one of these strings."""
        return any(part in call.name for call in self.calls for part in parts)

    @property
    def is_sharded(self) -> bool:
        """Whether this was traced on a rank under FSDP, so that its tensors are already sharded."""
        return self.runs("reduce_scatter")

    def most_bytes(self, role: Role) -> int:
        return max(self.held([block.bytes * (block.role is role) for block in self.blocks]))

    @property
    def steady_ops(self) -> tuple[int, ...]:
        return self.ops[self.steady_op :]

    @property
    def steady_places(self) -> tuple[Site, ...]:
        return self.places[self.steady_op :]
