"""Makes compared runs draw the same random numbers, whatever their dtype and device."""

from functools import cache, partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ampcheck.hooks import private
from ampcheck.hooks.ops import (
    HALF,
    Op,
    OpMode,
    aten,
    mapped,
    mutates,
    op_name,
    outputs_of,
    pass_on,
    tensors_in,
    widened,
)
from ampcheck.hooks.patching import Patches
from ampcheck.run.watch.state import RunState
from ampcheck.virtual import fused

_UNIFORM = {"rand", "rand_like", "uniform_"}
_MIRRORED = torch.finfo(torch.bfloat16).eps / 4
"""The draws within this distance of 1 round to 1 in bfloat16."""


@cache
def is_random(op: Op) -> bool:
    is_fused = any(part in op_name(op) for part in ("attention", "rnn", "lstm", "gru", "rrelu"))
    return torch.Tag.nondeterministic_seeded in op.tags and not is_fused


def noted_draw(state: RunState, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs a random op, and records its result's layout if this is the first step.

    Runs with the same recorded layouts have drawn the same numbers.
    """
    result = _draw(op, args, kwargs, is_compared=state.has_begun and state.plan.has_reference)
    if state.has_begun and state.step == 0:
        for drawn in outputs_of(result)[:1]:
            layout = zip(drawn.shape, drawn.stride(), strict=True)
            state.run.draws.append(tuple((size, step) for size, step in layout if size > 1))
    return result


class SameDraws(OpMode):
    """Draws as a watched run does, in the steps that nothing watches."""

    is_on = True

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_on and is_random(op):
            return _draw(op, args, kwargs, is_compared=True)
        return pass_on(op, args, kwargs)


def _draw(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], is_compared: bool) -> Any:
    """Draws in FP32 and rounds, because a kernel's use of the generator depends on the dtype."""
    if op is aten.native_dropout.default and args[2] is not False and 0 < args[1] < 1:
        keep = torch.empty_like(args[0], dtype=torch.float32).bernoulli_(1 - args[1]).bool()
        return fused.dropped(args[0], keep, args[1]), keep
    inputs = tensors_in(args)
    dtype = kwargs.get("dtype") or (inputs[0].dtype if inputs else torch.float32)
    wraps_around = is_uniform(op, args) and (dtype in HALF or is_compared)
    if not (dtype in HALF or wraps_around) or "out" in kwargs:
        return op(*args, **kwargs)
    if kwargs.get("dtype") in HALF:
        kwargs = {**kwargs, "dtype": torch.float32}
    wide = op(*mapped(widened, args), **kwargs)
    if wraps_around:
        _wrap_around(wide, dtype)
    if dtype not in HALF:
        return wide
    if mutates(op):
        return args[0].copy_(wide)
    return mapped(lambda out: out.to(dtype) if out.is_floating_point() else out, wide)


def is_uniform(op: Op, args: tuple[Any, ...]) -> bool:
    """Whether the op draws from [0, 1), as `torch.rand` does."""
    return op_name(op) in _UNIFORM and args[1:] in ((), (0, 1))


def _wrap_around(draws: torch.Tensor, dtype: torch.dtype) -> None:
    """Turns the draws that would round to 1 into 0, as CUDA's `uniform_kernel` does.

    That makes one bfloat16 draw in 512 exactly zero, which breaks `log(rand)`. Compared runs must
    agree on which draws are small, so in every dtype the same ones are mirrored to just above zero.
    """
    if not draws.is_floating_point():
        return
    becomes_zero = draws.to(dtype) == 1
    draws.copy_(torch.where(draws >= 1 - _MIRRORED, 1 - draws, draws).masked_fill(becomes_zero, 0))


def unfuse_dropout(patches: Patches) -> None:
    """Runs attention and RNNs with dropout unfused on a real GPU.

    The fused kernels draw their own masks internally, which could not be made to match.
    """
    ops = [fused.ATTENTION, *fused.RECURRENT]
    patches.kernels("AutogradCUDA", {op: partial(with_plain_dropout, op) for op in ops})


def with_plain_dropout(op: Op, *args: Any, **kwargs: Any) -> Any:
    names = [argument.name for argument in private.schema_of(op).arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    if given.get("dropout_p"):
        with sdpa_kernel(SDPBackend.MATH):
            return fused.decomposed(op, *args, **kwargs)
    if given.get("dropout") and given["train"]:
        with torch.backends.cudnn.flags(enabled=False, allow_tf32=False):
            return fused.decomposed(op, *args, **kwargs)
    return fused.decomposed(op, *args, **kwargs)
