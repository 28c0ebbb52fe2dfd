"""A trace as a graph: each op with the values that it reads and makes."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ampcheck.performance.cost.rules import work_of
from ampcheck.performance.cost.trace import Block, Call, Operand, Trace
from ampcheck.performance.cost.work import Product

_NEVER_FUSED = (
    "sort",
    "topk",
    "cum",
    "_fft",
    "_unique",
    "nonzero",
    "embedding_dense",
    "_embedding",
)
"""The starts of the names of ops that Inductor leaves to ATen, or gives a kernel of their own."""
_REDUCTION = 4
"""A result this many times smaller than an input is never computed twice (partitioners.py)."""


class Access(NamedTuple):
    """The blocks that one op touches, by their numbers."""

    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    backward: bool = False


@dataclass(eq=False)
class Value:
    """What a block holds from one write to the next."""

    number: int
    """The block's."""
    block: Block
    maker: "Node | None" = None
    """None for what was made outside compiled code."""
    readers: list["Node"] = field(default_factory=list)
    stored: bool = True
    """Whether it reaches memory. If not, each kernel that needs it computes it."""
    saved: bool = False
    """Whether it is kept from the forward pass for the backward pass."""

    @property
    def elements(self) -> int:
        return self.block.bytes // self.block.itemsize


@dataclass(eq=False)
class Node:
    """One op. Those that are fused into one kernel have the same `kernel`."""

    index: int
    call: Call
    backward: bool
    reads: list[Value]
    kernel: tuple[int, int] | None
    """The stretch between two ops that are not fused, and the number of elements."""
    makes: list[Value] = field(default_factory=list)
    drops: tuple[int, ...] = ()
    """The blocks that it no longer makes, since an earlier op made the same."""

    @property
    def is_compiled(self) -> bool:
        return bool(self.call.option("compiled"))


def nodes_of(trace: Trace, accesses: list[Access]) -> list[Node]:
    """The ops that touch memory, in order."""
    current: dict[int, Value] = {}
    casts: dict[tuple[Value, str], Value] = {}
    nodes, stretch = [], 0
    for index, access in enumerate(accesses):
        if not access.reads and not access.writes:
            continue
        call = trace.calls[trace.ops[index]]
        stretch += not _is_fused(call)
        size = max(operand.elements for operand in _iterated(call))
        reads = [current.setdefault(n, Value(n, trace.blocks[n])) for n in access.reads]
        cast = _whole_cast(call, reads)
        if cast and cast in casts:  # Autocast casts an input anew for each layer that reads it.
            current[access.writes[0]] = casts[cast]
            nodes.append(Node(index, call, access.backward, [], (-1, 0), drops=access.writes))
            continue
        kernel = (2 * stretch + access.backward, size) if _is_fused(call) else None
        node = Node(index, call, access.backward, reads, kernel)
        for value in reads:
            value.readers.append(node)
        for slot, number in enumerate(access.writes):
            current[number] = _made(node, slot, number, trace, current.get(number))
            node.makes.append(current[number])
        if cast:
            casts[cast] = node.makes[0]
        nodes.append(node)
    return nodes


def _whole_cast(call: Call, reads: list[Value]) -> tuple[Value, str] | None:
    """What tells one compiled cast of a whole value from another. Inductor makes each once."""
    if call.name != "_to_copy" or not call.option("compiled") or len(reads) != 1:
        return None
    result, source = call.outputs[0], reads[0]
    is_whole = result.elements == source.elements and not result.on_host
    return (source, result.dtype) if source.maker and is_whole else None


def _is_fused(call: Call) -> bool:
    if not call.option("compiled") or call.name.startswith(_NEVER_FUSED):
        return False
    work = work_of(call)
    return not work.guessed and not any(isinstance(kernel, Product) for kernel in work.kernels)


def _iterated(call: Call) -> tuple[Operand, ...]:
    """The operands that a kernel walks through. Of a table it reads only some rows."""
    looks_up = call.name.startswith(("embedding", "index", "gather"))
    return (call.outputs if looks_up else ()) or call.inputs + call.outputs


def _made(node: Node, slot: int, number: int, trace: Trace, before: Value | None) -> Value:
    block = trace.blocks[number]
    is_new = block.op == node.index
    if not node.is_compiled or not (is_new or (before and before.maker)):
        return Value(number, block)  # Outside, or a change to a buffer: that keeps its place.
    block = block._replace(op=node.index, slot=slot)
    if "max_pool" in node.call.name and slot == 1:
        block = block._replace(itemsize=1)  # An offset in the window, in place of an index.
    value = Value(number, block, node)
    is_random = "dropout" in node.call.name and slot == 1
    is_reduced = node.kernel is not None and value.elements * _REDUCTION <= node.kernel[1]
    value.stored = node.kernel is None or is_random or is_reduced
    return value
