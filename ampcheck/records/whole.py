"""Joins the ranks' records of their shards into the record of the whole model.

Sketches are linear, so the ranks' sketches laid end to end are a sketch of the whole tensor.
"""

from dataclasses import replace
from math import hypot

import torch
from torch import Tensor

from ampcheck.instrument.patching import unobserved
from ampcheck.instrument.sketch import Sketches
from ampcheck.records.run import Run, Update


def whole_run(ranks: list[Run]) -> Run:
    """Rank 0's run, in which each sharded weight stands for all its shards."""
    first = ranks[0]
    if not first.sharding.shards:
        return first
    join = _Join(ranks)
    lengths = {name: sum(len(run.start[name]) for run in ranks) for name in join.shards}
    peaks = join.sketches([run.peak_elements for run in ranks])
    return replace(
        first,
        sizes=first.sizes | {name: sum(run.sizes[name] for run in ranks) for name in join.shards},
        start=join.sketches([run.start for run in ranks]),
        end=join.sketches([run.end for run in ranks]),
        updates=[join.update(update) for update in first.updates],
        overflowed_steps=sorted({step for run in ranks for step in run.overflowed_steps}),
        peak_gradients=join.means([run.peak_gradients for run in ranks], power=2),
        # Only where every shard is small enough to be its own sketch.
        peak_elements={
            name: values
            for name, values in peaks.items()
            if name not in lengths or lengths[name] == sum(run.sizes[name] for run in ranks)
        },
        moments={
            name: hypot(*(run.moments.get(name, 0.0) for run in ranks))
            for name in dict.fromkeys(name for run in ranks for name in run.moments)
        },
    )


class _Join:
    """Joins one kind of figure at a time. A rank that holds nothing of a weight may lack it."""

    def __init__(self, ranks: list[Run]) -> None:
        self.ranks, self.shards = ranks, ranks[0].sharding.shards

    def _names(self, by_rank: list[dict[str, float]] | list[Sketches]) -> list[str]:
        return [n for n in self.ranks[0].start if n in self.shards and any(n in r for r in by_rank)]

    def sketches(self, by_rank: list[Sketches]) -> Sketches:
        def joined(name: str) -> Tensor:
            pairs = zip(by_rank, self.ranks, strict=True)
            return torch.cat([own.get(name, run.start[name] * 0) for own, run in pairs])

        with unobserved():
            return by_rank[0] | {name: joined(name) for name in self._names(by_rank)}

    def means(self, by_rank: list[dict[str, float]], power: int = 1) -> dict[str, float]:
        def mean(name: str) -> float:
            sizes = [run.sizes[name] for run in self.ranks]
            terms = (n * own.get(name, 0.0) ** power for own, n in zip(by_rank, sizes, strict=True))
            return float((sum(terms) / max(sum(sizes), 1)) ** (1 / power))

        return by_rank[0] | {name: mean(name) for name in self._names(by_rank)}

    def update(self, first: Update) -> Update:
        """Whether it was taken stays rank 0's word, since ranks may wrongly differ in that."""
        each = [_same_update(run, first) for run in self.ranks]
        named = dict.fromkeys(name for update in each for name in update.parameters)
        changed = tuple(dict.fromkeys(name for update in each for name in update.changed))
        gradients = self.sketches([update.gradients or {} for update in each])
        return replace(
            first,
            parameters=tuple(named),
            planted=any(update.planted for update in each),
            overflowed=any(update.overflowed for update in each),
            changed=changed,
            unchanged=tuple(name for name in first.unchanged if name not in changed),
            gradients=None if first.gradients is None else gradients,
            zero_shares=self.means([update.zero_shares for update in each]),
        )


def _same_update(run: Run, update: Update) -> Update:
    """An empty one where the rank made no such attempt."""
    same = (u for u in run.updates if (u.step, u.optimizer) == (update.step, update.optimizer))
    empty = Update(step=update.step, optimizer=update.optimizer, site=update.site, parameters=())
    return next(same, empty)
