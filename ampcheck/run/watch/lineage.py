"""Finds the state that is updated from its own value in 16 bits, as `ema.lerp_(weight, 0.001)` is.

Only such a tensor can lose its updates. One that is computed afresh in each step, or copied from
FP32 master weights, is as close to FP32 as one rounding leaves it. So each tensor of the state is
followed through elementwise arithmetic and casts, to see whether it comes back to itself.
Stochastic rounding works on the bits, which rightly ends the trail.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks.ops import (
    HALF,
    Op,
    dtype_name,
    mutates,
    op_name,
    outputs_of,
    overloads,
    storage_of,
    tensors_in,
)
from ampcheck.hooks.tags import Tag
from ampcheck.run.record import Rounding
from ampcheck.run.watch.state import RunState


def _with_variants(names: str) -> frozenset[Op]:
    """Each op, in place too, and for lists of tensors."""
    return overloads(" ".join(f"{n} {n}_ _foreach_{n} _foreach_{n}_" for n in names.split()))


_SCALING = _with_variants("mul div")
_ARITHMETIC = _SCALING | _with_variants("add sub lerp addcmul addcdiv")
_ARITHMETIC |= overloads("index_add index_add_ scatter_add scatter_add_")
_OVERWRITING = overloads("copy_ _foreach_copy_")
FOLLOWED = _ARITHMETIC | _OVERWRITING | overloads("_to_copy clone cat.default")


@dataclass
class _Lineage:
    """What a storage's values were computed from."""

    origins: dict[str, Rounding | None] = field(default_factory=dict)
    """The state's tensors by name, each with the op that rounded it on the way, if one did."""
    name: str | None = None
    """If the storage itself is one of them."""


_LINEAGE = Tag[_Lineage]("lineage")


def start_following(name: str, tensor: Tensor) -> None:
    _LINEAGE.set(storage_of(tensor), _Lineage({name: None}, name))


def rounding_of(name: str, tensor: Tensor) -> Rounding | None:
    """Where the tensor that has this name now was rounded on its way from its earlier value."""
    return _lineage_of(tensor).origins.get(name)


def descends_from(name: str, tensor: Tensor) -> bool:
    """Whether it is still the tensor that first had this name, or was computed from that one."""
    lineage = _lineage_of(tensor)
    return name == lineage.name or name in lineage.origins


def _lineage_of(tensor: Tensor) -> _Lineage:
    return _LINEAGE.get(storage_of(tensor)) or _Lineage()


def follow(state: RunState, op: Op, args: Any, kwargs: Any, result: Any) -> None:
    """Call it after each op of `FOLLOWED` outside backward."""
    is_foreach = op_name(op).startswith("_foreach")
    is_in_place = mutates(op) and "out" not in kwargs
    for index, output in enumerate(tensors_in(args[:1]) if is_in_place else outputs_of(result)):
        own = [each[index] if is_foreach and isinstance(each, list) else each for each in args]
        origins = _origins(tensors_in(own[1:] if op in _OVERWRITING else own))
        before = _lineage_of(output)
        if not (origins or before.origins):
            continue
        if output.dtype in HALF:
            here = Rounding(
                site=state.site(),
                op=op_name(op),
                dtype=dtype_name(output.dtype),
                lost_decay=_lost_decay(op, own, output.dtype),
            )
            origins = {name: _more_telling(earlier, here) for name, earlier in origins.items()}
        _LINEAGE.set(storage_of(output), _Lineage(origins, before.name))
        # Noted at once, since a later copy into the same tensor may end the trail.
        if before.name in state.run.state and (rounding := origins.get(before.name)):
            stored = state.run.state[before.name]
            stored.rounding = _more_telling(stored.rounding, rounding)


def _origins(inputs: list[Tensor]) -> dict[str, Rounding | None]:
    """What a forward pass makes of a weight never goes back into it."""
    found: dict[str, Rounding | None] = {}
    for tensor in inputs:
        if not (torch.is_grad_enabled() and tensor.requires_grad and tensor.is_leaf):
            origins = _lineage_of(tensor).origins
            found |= {name: found.get(name) or each for name, each in origins.items()}
    return found


def _more_telling(earlier: Rounding | None, later: Rounding) -> Rounding:
    """A lost decay says most. Arithmetic says more than a cast that only leads up to it."""
    if earlier is None or (later.lost_decay and not earlier.lost_decay):
        return later
    return later if earlier.op == "_to_copy" else earlier


def _lost_decay(op: Op, args: list[Any], dtype: torch.dtype) -> float:
    """Neighbouring values are at least half an epsilon apart, so a quarter moves none of them."""
    if op not in _SCALING or not isinstance(args[1], float):
        return 0.0
    decay = abs(1 - args[1])
    return decay if torch.finfo(torch.float32).eps < decay < torch.finfo(dtype).eps / 4 else 0.0
