"""Gives a script's own step the saved batch, to get the loss as the current code computes it.

A recording holds the job's calls of torch's functions, so it can show a fault in the loss but not
a fix of it. For that the script has to run its own lines, and it must be certain that they ran on
the saved values.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ampcheck.recorder.tape import Pass
from ampcheck.text import listed


class OwnStep:
    """Overwrites the tensors that one pass of the script reads with those that the job's read."""

    def __init__(self, saved: Mapping[str, Any]) -> None:
        """`saved` is the job's pass."""
        given = saved["given"].items()
        self._unused = [v for slot, v in given if "tensor" in v and slot != saved["scale_slot"]]
        self._filled: dict[int, Tensor] = {}
        self._is_a_guess = False

    def fill(self, tensor: Tensor, use: str) -> None:
        """`use` says which argument of which function the tensor is about to be."""
        if isinstance(tensor, nn.Parameter):
            return
        kind = tensor.dtype, tensor.dim()
        alike = [
            each for each in self._unused if (each["tensor"].dtype, each["tensor"].dim()) == kind
        ]
        used_alike = [each for each in alike if each["first_use"] == use]
        # A lone number with another use is more likely a new constant than the job's own.
        if chosen := used_alike or (alike if tensor.dim() else []):
            self._is_a_guess |= not used_alike and len(alike) > 1
            self._unused = [each for each in self._unused if each is not chosen[0]]
            tensor.data = chosen[0]["tensor"].to(tensor.device, copy=True)
            self._filled[id(tensor)] = tensor

    def doubt(self, taped: Pass, unusual_ops: Mapping[str, int] | None) -> str | None:
        """Returns a clause that says why this pass may not have run on the saved values.

        `unusual_ops` counts the ops and numbers that the job had in that step and not in its first.
        """
        if unusual_ops is None:
            return "this recording is too old to show that the loss ran on the saved values"
        if self._is_a_guess:
            return "the loss now reads its tensors in another way, so they may have been mixed up"
        if any(each["is_needed"] for each in self._unused):
            return "the script's first step does not read all of the saved batch"
        others = [t for slot, t in taped.batch().items() if t.dim() and id(t) not in self._filled]
        if any(not each.requires_grad for each in others):
            return "the loss now reads a tensor that the job's did not, which was not saved"
        if missing := Counter(unusual_ops) - taped.count_ops():
            return (
                "the job's loss in that step had ops or numbers that the script's first step lacks "
                f"({listed(list(missing))})"
            )
        return None
