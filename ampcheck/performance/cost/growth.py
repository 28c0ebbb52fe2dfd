"""Finds the tensors that make a step's peak memory, or make it higher than another's."""

from collections import Counter, defaultdict
from dataclasses import replace
from math import prod
from typing import NamedTuple

from ampcheck.hooks.sites import Site
from ampcheck.performance.cost.trace import Block, Role, Trace

_Origin = tuple[Role, Site]
"""A block's role and the line that allocated it, regardless of the module."""


class Growth(NamedTuple):
    """The tensors with one role that one line allocated, and that are alive at the memory peak."""

    role: Role
    site: Site
    op: str | None
    """The op that allocated most of their bytes."""
    tensors: int
    bytes: int
    baseline_bytes: int
    """The most bytes that this line's tensors hold at any point in the baseline's step."""
    repeats_casts: bool
    """Whether there are more 16-bit copies than the model has weights of that size."""


def largest_growth(trace: Trace, baseline: Trace) -> Growth | None:
    """Returns the group of tensors that grew most over the baseline, or None if none grew.

    Each line is compared with its own highest use in the baseline, not with its use at the
    baseline's peak. That peak may come during the optimizer's update, when no activation is alive.
    """
    alive = _alive_at_peak(trace)
    groups: dict[_Origin, list[Block]] = defaultdict(list)
    for block in alive:
        groups[_origin(trace, block)].append(block)
    before = _most_held(baseline)
    excess = {key: sum(b.bytes for b in blocks) - before[key] for key, blocks in groups.items()}
    origin = max(excess, key=excess.__getitem__, default=None)
    if origin is None or excess[origin] <= 0:
        return None
    (role, site), blocks = origin, groups[origin]
    modules = {_site(trace, block).module for block in blocks}
    ops = Counter[str]()
    for block in blocks:
        if 0 <= block.op < len(trace.ops):
            ops[trace.calls[trace.ops[block.op]].name] += block.bytes
    weights = Counter(prod(block.shape) for block in alive if block.role is Role.WEIGHTS)
    copies = Counter(prod(block.shape) for block in blocks)
    return Growth(
        role=role,
        site=replace(site, module=modules.pop()) if len(modules) == 1 else site,
        op=max(ops, key=ops.__getitem__, default=None),
        tensors=len(blocks),
        bytes=excess[origin] + before[origin],
        baseline_bytes=before[origin],
        repeats_casts=role is Role.WEIGHT_COPIES
        and any(0 < weights[size] < count for size, count in copies.items()),
    )


def largest_activations(trace: Trace) -> tuple[Site, int] | None:
    """Returns the line whose activations take the most memory when all take most, and their bytes.

    A backward op counts for the line of its forward op.
    """
    held = Counter[Site]()
    for block in _alive_at_peak(trace, Role.ACTIVATIONS):
        role, site = _origin(trace, block)
        if role is Role.ACTIVATIONS and (site.file or site.library_file):
            held[site] += block.bytes
    return next(iter(held.most_common(1)), None)


def _site(trace: Trace, block: Block) -> Site:
    return trace.places[block.op] if 0 <= block.op < len(trace.places) else Site()


def _origin(trace: Trace, block: Block) -> _Origin:
    return block.role, replace(_site(trace, block), module=None)


def _alive_at_peak(trace: Trace, role: Role | None = None) -> list[Block]:
    held = trace.held([block.bytes * (role in (None, block.role)) for block in trace.blocks])
    events = trace.events[: trace.steady_event + held.index(max(held))]
    freed = {~event for event in events if event < 0}
    return [trace.blocks[event] for event in events if event >= 0 and event not in freed]


def _most_held(trace: Trace) -> Counter[_Origin]:
    held, most = Counter[_Origin](), Counter[_Origin]()
    for event in trace.events:
        block = trace.blocks[event if event >= 0 else ~event]
        origin = _origin(trace, block)
        held[origin] += block.bytes if event >= 0 else -block.bytes
        most[origin] = max(most[origin], held[origin])
    return most
