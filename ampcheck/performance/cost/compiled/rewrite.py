"""Rewrites an eager trace as a compiled one, with fused kernels and the lifetimes of stored values.

Every op keeps its position, so that traces at two batch sizes can still be paired op by op.
"""

from collections import defaultdict
from dataclasses import replace
from math import inf

from ampcheck.performance.cost.compiled.graph import Access, Node, Value, nodes_of
from ampcheck.performance.cost.compiled.plan import plan, sources_of
from ampcheck.performance.cost.rules import work_of
from ampcheck.performance.cost.trace import Call, Operand, Role, Trace
from ampcheck.performance.cost.work import ColumnSum

_FUSED_AWAY = Call("compiled")
_TWO_PASSES = ("batch_norm", "group_norm")
"""Name fragments of ops that need a second pass, since their sums are complete only after the
first.
"""
_LONGEST_HELD = 1024 * 16
"""The longest row that a softmax reads only once. A longer row is read twice."""


def as_compiled(trace: Trace, accesses: list[Access], freed: dict[int, int]) -> Trace:
    """Returns the trace as `torch.compile` would run it.

    `freed` maps each block to the op after which the eager step freed it.
    """
    nodes = nodes_of(trace, accesses)
    _narrow_backward_products(nodes)
    plan(nodes)
    kernels = defaultdict(list)
    last_use: dict[Value, float] = {}
    for node in nodes:
        if node.kernel is None:
            last_use |= dict.fromkeys(node.reads, node.index)
        elif any(value.stored for value in node.makes):
            kernels[node.kernel].append(node)
    calls = [trace.calls[number] for number in trace.ops]
    for node in nodes:
        calls[node.index] = node.call if node.kernel is None else _FUSED_AWAY
    for members in kernels.values():
        end = members[-1].index
        calls[end] = _kernel(members)
        for source, use in _last_uses(members).items():
            last_use[source] = max(use, last_use.get(source, 0))
    numbers: dict[Call, int] = {}
    ops = tuple(numbers.setdefault(call, len(numbers)) for call in calls)
    return _with_lives(replace(trace, calls=tuple(numbers), ops=ops), nodes, last_use, freed)


def _narrow_backward_products(nodes: list[Node]) -> None:
    """Switches compiled FP32 matmuls in the backward pass to 16 bits, as torch.compile does.

    The backward pass is compiled under the forward pass's autocast (`backward_pass_autocast`). So a
    matmul that ran in FP32, as in attention's fallback, has 16-bit gradients, and a tensor that is
    saved only for those gradients is saved in 16 bits.
    """
    made = (value for node in nodes for value in node.makes if value.maker)
    if not any(value.block.role is Role.WEIGHT_COPIES for value in made):
        return  # The step does not use autocast.

    def narrow(operand: Operand) -> Operand:
        return operand._replace(dtype="bfloat16", itemsize=2)

    products = {
        node
        for node in nodes
        if node.is_compiled and node.backward and node.call.name in ("mm", "bmm")
        if node.call.inputs[0].dtype == "float32"
    }
    for node in products:
        inputs, outputs = (tuple(map(narrow, s)) for s in (node.call.inputs, node.call.outputs))
        node.call = node.call._replace(inputs=inputs, outputs=outputs)
        for value in node.reads + node.makes:
            readers = {reader for reader in value.readers if reader.backward}
            if value.maker and (value.maker is node or readers <= products):
                value.block = value.block._replace(itemsize=2)


def _outer_sources(members: list[Node]) -> list[Value]:
    found = dict.fromkeys(source for node in members for source in sources_of(node))
    return [value for value in found if not value.maker or value.maker.kernel != members[0].kernel]


def _results(members: list[Node]) -> list[Value]:
    return [value for node in members for value in node.makes if value.stored]


def _kernel(members: list[Node]) -> Call:
    """Returns these ops' fused kernel, which reads each source and writes each stored result."""
    assert members[0].kernel is not None
    size = members[0].kernel[1]

    def operand(value: Value) -> Operand:
        return Operand((min(value.elements, size),), "any", value.block.itemsize)

    reads = _outer_sources(members)
    for node in filter(_needs_another_pass, members):
        reads += sources_of(node)
    return Call("compiled", tuple(map(operand, reads)), tuple(map(operand, _results(members))))


def _needs_another_pass(node: Node) -> bool:
    call = node.call
    if "softmax" in call.name:
        return call.inputs[0].shape[call.option("dim")] > _LONGEST_HELD
    if call.name == "sum":
        return any(isinstance(kernel, ColumnSum) for kernel in work_of(call).kernels)
    return any(part in call.name for part in _TWO_PASSES)


def _last_uses(members: list[Node]) -> dict[Value, float]:
    """Returns the op at which the kernel last uses each value.

    A source lives until the kernel ends, unless a result of the same size reuses its memory.
    """
    end = members[-1].index
    uses: dict[Value, float] = dict.fromkeys(_outer_sources(members) + _results(members), end)
    results = [value for value in _results(members) if value.maker]
    for source in _outer_sources(members):
        heir = next((value for value in results if value.block[:2] == source.block[:2]), None)
        if heir and source.maker:
            results.remove(heir)
            uses[source] = heir.block.op - 1
    return uses


def _with_lives(
    trace: Trace, nodes: list[Node], last_use: dict[Value, float], freed: dict[int, int]
) -> Trace:
    inside = [value for node in nodes for value in node.makes if value.maker]
    replaced = {value.number for value in inside} | {n for node in nodes for n in node.drops}
    ends = {n: freed.get(n, inf) for n in range(len(trace.blocks)) if n not in replaced}
    for value, use in last_use.items():
        if value.number in ends:
            ends[value.number] = max(ends[value.number], use)
    lives = [(trace.blocks[number], end) for number, end in ends.items()]
    for value in (value for value in inside if value.stored):
        end = max(last_use.get(value, 0), value.block.op)
        if any(not reader.is_compiled for reader in value.readers):
            end = max(end, freed.get(value.number, inf))  # The user's code holds a reference.
        lives.append((value.block, end))
    # Within one op, results are allocated before anything is freed.
    moments = [(block.op, 0, number) for number, (block, _) in enumerate(lives)]
    moments += [(int(end), 1, ~number) for number, (_, end) in enumerate(lives) if end < inf]
    moments.sort()
    return replace(
        trace,
        blocks=tuple(block for block, _ in lives),
        events=tuple(event for *_, event in moments),
        steady_event=sum(op < trace.steady_op for op, *_ in moments),
    )
