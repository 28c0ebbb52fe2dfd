"""Decides which values of a compiled step are written to memory, and which are saved for backward.

Inductor chooses what to save with a minimum cut. This module approximates that greedily: for each
value it keeps either the value or the inputs it can be recomputed from, whichever adds fewer bytes.
"""

from collections.abc import Callable, Iterable

from ampcheck.performance.cost.compiled.graph import Node, Value

_DEEPEST = 12
"""The longest chain of ops that is recomputed for one value.

An activation function that is written out by hand has about eight.
"""


def plan(nodes: list[Node]) -> None:
    """Sets `stored` and `saved` on every value in the graph."""
    made = [(node, value) for node in nodes for value in node.makes if value.maker]
    for node, value in made:
        unfused = [reader for reader in value.readers if reader.kernel is None]
        value.stored |= bool(unfused)
        value.saved = not node.backward and any(reader.backward for reader in unfused)
    for node, value in made:
        same_pass = (reader for reader in value.readers if reader.backward == node.backward)
        if any(reader.kernel != node.kernel for reader in same_pass):
            for source in _cheapest(value, lambda value: False):
                source.stored = True
    for node, value in made:
        if not node.backward and any(reader.backward for reader in value.readers):
            for source in _cheapest(value, lambda value: value.saved or value.maker is None):
                source.stored = source.saved = True


def _cheapest(value: Value, is_free: Callable[[Value], bool]) -> set[Value]:
    """Returns the cheapest values to keep for `value`: itself, or ones it is computed from."""
    found: dict[Value, set[Value]] = {}

    def cost(values: Iterable[Value]) -> int:
        return sum(value.block.bytes for value in values if not is_free(value))

    def search(value: Value, depth: int) -> set[Value]:
        if value.stored or value.maker is None or not depth:
            return {value}
        if value not in found:
            before = set().union(*(search(read, depth - 1) for read in value.maker.reads))
            found[value] = before if cost(before) <= cost([value]) else {value}
        return found[value]

    return search(value, _DEEPEST)


def sources_of(node: Node) -> list[Value]:
    """Returns the stored values from which a fused op's inputs are computed."""
    seen: dict[Value, None] = {}
    waiting = list(node.reads)
    while waiting:
        value = waiting.pop()
        if value not in seen:
            seen[value] = None
            if not value.stored and value.maker:
                waiting += value.maker.reads
    return [value for value in seen if value.stored]
