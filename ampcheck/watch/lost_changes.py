"""Finds 16-bit updates that change nothing where FP32's do, such as `moment.mul_(0.999)`.

Their harm grows for thousands of steps, and no comparison of the first thirty shows it. The op that
drops the change shows it at once.
"""

from typing import Any

from torch import Tensor

from ampcheck.instrument.ops import (
    HALF,
    Op,
    dtype_name,
    mapped,
    mutates,
    op_name,
    overloads,
    storage_of,
    tensors_in,
    widened,
)
from ampcheck.instrument.patching import unobserved
from ampcheck.records.run import LostChange
from ampcheck.watch.state import RunState

_SHRINKING = overloads("mul mul_ div_ lerp lerp_ _foreach_mul _foreach_mul_ _foreach_lerp_")
_ADDING = overloads("add_ sub_ _foreach_add_ _foreach_sub_")
UPDATES = _SHRINKING | _ADDING | overloads("copy_ addcdiv_ addcmul_ _foreach_addcdiv_")
_SAMPLE = 4096
_FEWEST_CHANGED = 16
"""With fewer elements that FP32 changes, it may be chance that 16 bits change none."""


def look_for_lost_change(state: RunState, op: Op, args: Any, kwargs: Any, looks: bool) -> None:
    """Call it before each op of `UPDATES` outside autograd. `looks` is for the watched steps."""
    targets = tensors_in(args[:1])
    if looks and op in _SHRINKING | _ADDING and "out" not in kwargs:
        lasting = [n for n, t in enumerate(targets) if t.dtype in HALF and _lasts(t, state.step)]
        if lasting:
            index = max(lasting, key=lambda n: targets[n].numel())
            # Of a foreach op, one tensor stands for all.
            own = [[value[index]] if isinstance(value, list) else value for value in args]
            _try(state, op, own, kwargs, targets[index])
    for target in targets if mutates(op) else ():
        if target.dtype in HALF:
            storage = vars(storage_of(target))
            storage.setdefault("_ampcheck_first_written", state.step)
            if looks:
                storage["_ampcheck_written_at"] = state.site()


def _lasts(tensor: Tensor, step: int) -> bool:
    """Adding an epsilon to a temporary changes nothing either, and harms nothing."""
    return getattr(storage_of(tensor), "_ampcheck_first_written", step) < step


def _try(state: RunState, op: Op, args: list[Any], kwargs: Any, target: Tensor) -> None:
    others = [t for t in tensors_in(args) if storage_of(t) is not storage_of(target)]
    if any(t.dim() and t.shape != target.shape for t in others) or target.is_sparse:
        return
    # Kahan summation adds a lasting remainder, and keeps what did not arrive.
    if op in _ADDING and any(_lasts(t, state.step) for t in others):
        return
    with unobserved():
        before = _sample(target)
        rounded = _result(op, mapped(_sample, args), kwargs)
        exact = _result(op, mapped(lambda tensor: widened(_sample(tensor)), args), kwargs)
        if not rounded.equal(before) or int((exact != before).sum()) < _FEWEST_CHANGED:
            return
        change = float((exact - before).norm() / before.float().norm())
    names = (name for name, t in state.tensors.items() if storage_of(t) is storage_of(target))
    lost = LostChange(
        step=state.step,
        site=state.site(),
        op=op_name(op),
        dtype=dtype_name(target.dtype),
        tensor=next(names, None),
        change=change,
    )
    state.run.lost_changes.append(lost)


def _sample(tensor: Tensor) -> Tensor:
    return tensor.flatten()[:_SAMPLE].clone() if tensor.dim() else tensor.clone()


def _result(op: Op, args: list[Any], kwargs: Any) -> Tensor:
    result = op(*args, **kwargs)
    return tensors_in([args[0] if mutates(op) else result])[0]
