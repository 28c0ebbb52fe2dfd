"""Merges the ranks' records of their shards into one record of the whole model.

Sketches are linear, so the ranks' sketches, concatenated, are a sketch of the whole tensor.
"""

from dataclasses import replace

import torch

from ampcheck.hooks.patching import unobserved
from ampcheck.hooks.sketch import LARGEST_EXACT
from ampcheck.run.observations import Key, Kind, Observation
from ampcheck.run.record import Run, StateTensor, Update


def whole_run(ranks: list[Run]) -> Run:
    """Returns rank 0's run, with each sharded weight, gradient and moment merged over all ranks."""
    first = ranks[0]
    if not first.sharding.shards:
        return first
    moments = (name for run in ranks for name, each in run.state.items() if each.role == "moment")
    sharded = first.sharding.shards | set(moments)
    keys = dict.fromkeys(
        key
        for run in ranks
        for key in run.observed
        if key.kind in (Kind.STATE, Kind.GRADIENT) and key.name in sharded
    )
    with unobserved():
        return replace(
            first,
            observed=first.observed | {key: _observation(ranks, key) for key in keys},
            state=first.state | {key.name: _state_tensor(ranks, key.name) for key in keys},
            updates=[_update(ranks, update) for update in first.updates],
            overflowed_steps=sorted({step for run in ranks for step in run.overflowed_steps}),
        )


def _observation(ranks: list[Run], key: Key) -> Observation:
    """Concatenates the ranks' observations. A rank with an empty shard may have none."""
    parts, zeros, size = [], 0.0, 0
    for run in ranks:
        if key in run.observed:
            parts.append(run.observed[key].values)
            zeros += run.observed[key].zero_share * run.state[key.name].size
            size += run.state[key.name].size
        else:
            parts.append(0 * run.start.get(key.name, torch.zeros(1, device="cpu")))
    return Observation(values=torch.cat(parts), zero_share=zeros / max(size, 1))


def _state_tensor(ranks: list[Run], name: str) -> StateTensor:
    shards = [run.state[name] for run in ranks if name in run.state]
    whole = replace(shards[0], size=sum(each.size for each in shards), peak_elements=None)
    if any(each.peak_gradient is not None for each in shards):
        squares = sum(each.size * (each.peak_gradient or 0.0) ** 2 for each in shards)
        whole.peak_gradient = (squares / max(whole.size, 1)) ** 0.5
    # The peaks line up with the sketch only if every shard is small enough to be its own sketch.
    is_exact = all(each.size <= LARGEST_EXACT for each in shards)
    if is_exact and any(each.peak_elements is not None for each in shards):
        whole.peak_elements = torch.cat([_peaks(each) for each in shards])
    return whole


def _peaks(shard: StateTensor) -> torch.Tensor:
    if shard.peak_elements is None:
        return torch.zeros(shard.size, device="cpu")
    return shard.peak_elements


def _update(ranks: list[Run], first: Update) -> Update:
    """Merges one update over the ranks.

    `taken` stays rank 0's, as ranks may wrongly differ on it.
    """
    same = [
        update
        for run in ranks
        for update in run.updates
        if (update.step, update.optimizer, update.attempt)
        == (first.step, first.optimizer, first.attempt)
    ]
    changed = tuple(dict.fromkeys(name for update in same for name in update.changed))
    return replace(
        first,
        parameters=tuple(dict.fromkeys(name for update in same for name in update.parameters)),
        injected=any(update.injected for update in same),
        overflowed=any(update.overflowed for update in same),
        changed=changed,
    )
