"""Collectives for which gloo is stricter than NCCL, which it replaces on the virtual GPU."""

from typing import Any

import torch
from torch import Tensor

from ampcheck.virtual.rules.table import Call, rule

_ON_FLAT_MEMORY = frozenset(
    getattr(torch.ops.c10d, name).default
    for name in ("_allgather_base_", "_reduce_scatter_base_")
    if torch.distributed.is_available()
)


@rule(_ON_FLAT_MEMORY, dtypes=None)
def _ignore_shapes(call: Call, output: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """NCCL checks only the number of elements. gloo also wants the shapes to match."""
    if not (output.is_contiguous() and input.is_contiguous()):
        return NotImplemented
    _, work = call.op(output.view(-1), input.view(-1), *args, **kwargs)
    return output, work
