"""Leaves out of a run's record the 16-bit weights that are only rounded copies of FP32 ones."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ampcheck.hooks.ops import HALF
from ampcheck.hooks.patching import unobserved
from ampcheck.run.observations import Key, Kind
from ampcheck.run.record import Run


def forget_copies_of_masters(
    run: Run, weights: Mapping[str, Tensor], others: Mapping[str, Tensor]
) -> None:
    """It is the master weight that has to move as in FP32. `others` may hold the masters."""
    with unobserved():
        masters = [t for t in (*weights.values(), *others.values()) if t.dtype == torch.float32]
        for name, weight in weights.items():
            alike = (master for master in masters if master.shape == weight.shape)
            if weight.dtype in HALF and any(master.to(weight).equal(weight) for master in alike):
                run.observed.pop(Key(Kind.STATE, name, run.steps), None)
