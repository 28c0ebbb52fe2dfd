"""Extrapolates traces at two batch sizes to any other, taking each dimension to be linear."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import cached_property
from math import prod

from ampcheck.performance.cost.trace import Block, Call, Operand, Trace

Shape = tuple[int, ...]


class ScalableTrace:
    """A trace that can be scaled to other batch sizes, given a second trace to compare it with.

    scalable = ScalableTrace(8, trace_at_8, 16, trace_at_16)
    scalable.at(512)  # A dimension that went from 24 to 48 is now 1536.
    """

    def __init__(
        self, batch: int, trace: Trace, other_batch: int = 0, other: Trace | None = None
    ) -> None:
        self.batch, self.trace = batch, trace
        self._other_batch, self._other = other_batch, other

    @property
    def scalable(self) -> bool:
        return self._other is not None

    def at(self, batch: int) -> Trace:
        """Returns the trace at this batch size."""
        if batch == self.batch:
            return self.trace
        shapes = self._shapes_at(self._position(batch))
        blocks = tuple(
            Block(shapes[kind], *block[1:])
            for block, kind in zip(self.trace.blocks, self._block_kinds[1], strict=True)
        )
        return replace(self.ops_at(batch), blocks=blocks, events=self.trace.events)

    def ops_at(self, batch: int) -> Trace:
        """Returns the trace at this batch size for timing, which needs no allocations."""
        if batch == self.batch:
            return self.trace
        position = self._position(batch)
        pairs, ops = self._call_pairs
        calls = tuple(_call_between(first, second, position) for first, second in pairs)
        return replace(self.trace, calls=calls, ops=ops, blocks=(), events=())

    def sizes_at(self, batch: int) -> list[int]:
        """Returns each block's bytes at this batch size, for the search for the largest batch."""
        kinds, blocks = self._block_kinds
        shapes = self._shapes_at(self._position(batch))
        sizes = [prod(shape) * kind[2] for shape, kind in zip(shapes, kinds, strict=True)]
        return [sizes[kind] for kind in blocks]

    def _shapes_at(self, position: float) -> list[Shape]:
        return [_between(first, second, position) for first, second, _ in self._block_kinds[0]]

    def _position(self, batch: int) -> float:
        return (batch - self.batch) / (self._other_batch - self.batch)

    @cached_property
    def _partners(self) -> list[int | None]:
        """For each op, the index of the same op in the other trace, or None if it did not run
        there.

        Different data can send a step down different code paths.
        """
        assert self._other is not None
        others = {key: index for index, key in enumerate(_op_keys(self._other))}
        return [others.get(key) for key in _op_keys(self.trace)]

    @cached_property
    def _call_pairs(self) -> tuple[list[tuple[Call, Call]], tuple[int, ...]]:
        assert self._other is not None
        other = self._other
        numbers: dict[tuple[int, int | None], int] = {}
        ops = tuple(
            numbers.setdefault((call, None if op is None else other.ops[op]), len(numbers))
            for call, op in zip(self.trace.ops, self._partners, strict=True)
        )
        calls = self.trace.calls
        return [(calls[a], calls[a] if b is None else other.calls[b]) for a, b in numbers], ops

    @cached_property
    def _block_kinds(self) -> tuple[list[tuple[Shape, Shape, int]], list[int]]:
        """The distinct (shape, other shape, item size) triples, and each block's index in them."""
        assert self._other is not None
        shapes = {(block.op, block.slot): block.shape for block in self._other.blocks}
        kinds: dict[tuple[Shape, Shape, int], int] = {}
        blocks = []
        for block in self.trace.blocks:
            op = -1 if block.op < 0 else self._partners[block.op]
            other = block.shape if op is None else shapes.get((op, block.slot), block.shape)
            blocks.append(kinds.setdefault((block.shape, other, block.itemsize), len(kinds)))
        return list(kinds), blocks


def _op_keys(trace: Trace) -> Iterator[Hashable]:
    seen: Counter[Hashable] = Counter()
    for index, (number, place) in enumerate(zip(trace.ops, trace.places, strict=True)):
        key = (trace.calls[number].name, place.module, index >= trace.steady_op)
        seen[key] += 1
        yield key, seen[key]


def _call_between(first: Call, second: Call, position: float) -> Call:
    if first == second:
        return first
    return first._replace(
        inputs=_operands_between(first.inputs, second.inputs, position),
        outputs=_operands_between(first.outputs, second.outputs, position),
    )


def _operands_between(
    first: tuple[Operand, ...], second: tuple[Operand, ...], position: float
) -> tuple[Operand, ...]:
    if len(first) != len(second):
        return first
    return tuple(
        a._replace(shape=_between(a.shape, b.shape, position))
        for a, b in zip(first, second, strict=True)
    )


def _between(first: Shape, second: Shape, position: float) -> Shape:
    if len(first) != len(second):
        return first
    return tuple(
        max(min(a, 1), round(a + (b - a) * position)) for a, b in zip(first, second, strict=True)
    )
