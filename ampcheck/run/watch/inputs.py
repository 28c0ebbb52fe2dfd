"""Summarises what a model is given, to tell whether two runs had the same batches."""

import math
from typing import Any

import torch

from ampcheck.hooks.ops import outside_transforms
from ampcheck.hooks.patching import unobserved
from ampcheck.hooks.sketch import sketch
from ampcheck.run.batches import tensors_of
from ampcheck.run.observations import Key, Kind, Observation
from ampcheck.run.watch.state import RunState


def observe_inputs(state: RunState, inputs: Any) -> None:
    with unobserved():
        values = torch.tensor(fingerprint(tensors_of(inputs)[:4]), device="cpu")
    state.run.observed[Key(Kind.INPUTS, step=state.step)] = Observation(values=values)


def fingerprint(tensors: list[torch.Tensor]) -> tuple[float, ...]:
    """A few of each tensor's values, mixed so that their order counts, as a share of its norm."""
    found = []
    with unobserved():
        for values in map(sketch, map(outside_transforms, tensors)):
            values = (values - values.mean()).nan_to_num(0, 0, 0).double()
            phases = torch.arange(len(values), dtype=torch.float64, device="cpu")
            size = float(values.norm()) or math.inf
            found += [float(values @ (phases * rate).sin()) / size for rate in (1.0, 2.3, 0.4)]
    return tuple(found)
