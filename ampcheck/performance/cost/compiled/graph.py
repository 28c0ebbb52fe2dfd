"""Turns a trace into a dataflow graph, which links each op to the values it reads and writes."""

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
"""Name prefixes of the ops that Inductor leaves to ATen or gives a kernel of their own."""
_REDUCTION = 4
"""A result this many times smaller than its input is never recomputed (torch's partitioners.py)."""


class Access(NamedTuple):
    """The numbers of the blocks that one op reads and writes."""

    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    backward: bool = False


@dataclass(eq=False)
class Value:
    """The contents of a block between one write and the next."""

    number: int
    """The block's index in the trace."""
    block: Block
    maker: "Node | None" = None
    """The op that computed the value, or None if that happened outside compiled code."""
    readers: list["Node"] = field(default_factory=list)
    stored: bool = True
    """Whether the value is written to memory. If not, each kernel that needs it recomputes it."""
    saved: bool = False
    """Whether the value is saved in the forward pass for the backward pass."""

    @property
    def elements(self) -> int:
        return self.block.bytes // self.block.itemsize


@dataclass(eq=False)
class Node:
    """One op in the graph. Ops that are fused together have the same `kernel`."""

    index: int
    call: Call
    backward: bool
    reads: list[Value]
    kernel: tuple[int, int] | None
    """Identifies the op's fused kernel, or is None if the op is not fused.

    It pairs the run of ops between two unfused ones with the number of elements.
    """
    makes: list[Value] = field(default_factory=list)
    drops: tuple[int, ...] = ()
    """The blocks that this op no longer allocates, because an earlier op computed the same value.
    """

    @property
    def is_compiled(self) -> bool:
        return bool(self.call.option("compiled"))


def nodes_of(trace: Trace, accesses: list[Access]) -> list[Node]:
    """Returns a node for each op that reads or writes memory, in execution order."""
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
        if cast and cast in casts:  # Autocast casts an input again for each layer that reads it.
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
    """Returns (source, dtype) if the op is a compiled cast of a whole value, and otherwise None.

    Inductor computes casts with the same source and dtype only once.
    """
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
    """Returns the operands that a kernel iterates over.

    A lookup reads only some rows of its table.
    """
    looks_up = call.name.startswith(("embedding", "index", "gather"))
    return (call.outputs if looks_up else ()) or call.inputs + call.outputs


def _made(node: Node, slot: int, number: int, trace: Trace, before: Value | None) -> Value:
    block = trace.blocks[number]
    is_new = block.op == node.index
    if not node.is_compiled or not (is_new or (before and before.maker)):
        # Uncompiled results and in-place updates of a buffer keep their allocation.
        return Value(number, block)
    block = block._replace(op=node.index, slot=slot)
    if "max_pool" in node.call.name and slot == 1:
        block = block._replace(itemsize=1)  # Inductor stores an offset in the window, not an index.
    value = Value(number, block, node)
    is_random = "dropout" in node.call.name and slot == 1
    is_reduced = node.kernel is not None and value.elements * _REDUCTION <= node.kernel[1]
    value.stored = node.kernel is None or is_random or is_reduced
    return value
