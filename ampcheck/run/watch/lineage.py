"""Finds state that is updated from its own value in 16 bits, as in `ema.lerp_(weight, 0.001)`.

Only such a tensor can lose its updates to rounding. One that is recomputed in each step, or copied
from FP32 master weights, is never more than one rounding away from FP32. So each state tensor is
tracked through elementwise arithmetic and casts, to see whether the result is written back to it.
Stochastic rounding uses bit operations, which correctly end the tracking. But they cannot bring
back a decay that was rounded away before them, so that is tracked through any elementwise op.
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
    """Returns the named ops with their in-place and foreach variants."""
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
    """The names of the state tensors that it derives from, each with the op that rounded it, if
    any.
    """
    name: str | None = None
    """The name of the state tensor that this storage itself is, if any."""


_LINEAGE = Tag[_Lineage]("lineage")


def start_following(name: str, tensor: Tensor) -> None:
    _LINEAGE.set(storage_of(tensor), _Lineage({name: None}, name))


def rounding_of(name: str, tensor: Tensor) -> Rounding | None:
    """Returns the op that rounded this state tensor while updating it from its earlier value."""
    return _lineage_of(tensor).origins.get(name)


def origins_of(tensor: Tensor) -> list[str]:
    """Returns the names of the state tensors from which this one was computed."""
    return list(_lineage_of(tensor).origins)


def descends_from(name: str, tensor: Tensor) -> bool:
    """Whether this is the tensor that first had this name, or was computed from that tensor."""
    lineage = _lineage_of(tensor)
    return name == lineage.name or name in lineage.origins


def _lineage_of(tensor: Tensor) -> _Lineage:
    return _LINEAGE.get(storage_of(tensor)) or _Lineage()


def follow(state: RunState, op: Op, args: Any, kwargs: Any, result: Any) -> None:
    """Propagates lineage through an op. Call it after each op in `FOLLOWED`, outside backward."""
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
            state.has_lost_a_decay |= bool(here.lost_decay)
            origins = {name: _more_informative(earlier, here) for name, earlier in origins.items()}
        _LINEAGE.set(storage_of(output), _Lineage(origins, before.name))
        # Record it now, since a later copy into the same tensor may erase the lineage.
        if before.name in state.run.state and (rounding := origins.get(before.name)):
            stored = state.run.state[before.name]
            stored.rounding = _more_informative(stored.rounding, rounding)


def follow_lost_decay(args: Any, result: Any) -> None:
    """Propagates only lost decays. Call it after each elementwise op that is not in `FOLLOWED`."""
    origins = _origins(tensors_in(args)).items()
    lost = {name: rounding for name, rounding in origins if rounding and rounding.lost_decay}
    for output in outputs_of(result) if lost else ():
        before = _lineage_of(output)
        _LINEAGE.set(storage_of(output), _Lineage(before.origins | lost, before.name))


def _origins(inputs: list[Tensor]) -> dict[str, Rounding | None]:
    """Merges the inputs' origins.

    It skips weights in a forward pass, whose results never update them.
    """
    found: dict[str, Rounding | None] = {}
    for tensor in inputs:
        if not (torch.is_grad_enabled() and tensor.requires_grad and tensor.is_leaf):
            origins = _lineage_of(tensor).origins
            found |= {name: found.get(name) or each for name, each in origins.items()}
    return found


def _more_informative(earlier: Rounding | None, later: Rounding) -> Rounding:
    """Picks the rounding to report: a lost decay first, then arithmetic rather than a cast."""
    if earlier is None or (later.lost_decay and not earlier.lost_decay):
        return later
    return later if earlier.op == "_to_copy" else earlier


def _lost_decay(op: Op, args: list[Any], dtype: torch.dtype) -> float:
    """Returns `abs(1 - factor)` if scaling by the op's factor changes no value, and otherwise 0.

    Neighbouring values are at least half an epsilon apart, so a change below a quarter of an
    epsilon is always rounded away.
    """
    if op not in _SCALING or not isinstance(args[1], float):
        return 0.0
    decay = abs(1 - args[1])
    return decay if torch.finfo(torch.float32).eps < decay < torch.finfo(dtype).eps / 4 else 0.0
