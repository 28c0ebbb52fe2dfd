"""Simulates how `torch.compile` changes rounding, without compiling anything.

Inductor fuses pointwise ops and reductions into kernels that load 16-bit values, compute in FP32,
and round only what they store. So this overflows in eager float16, but not when compiled:

    x / (x * x).mean(-1, keepdim=True).sqrt()

Here compiled code runs eagerly, and each 16-bit result of a fusable op keeps its FP32 values beside
it. The next fusable op of the same call reads those. Matmuls, and code outside the compiled call,
read the 16-bit values.
"""

import sys
import threading
from bisect import bisect_right
from collections.abc import Callable
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ampcheck.hooks import private
from ampcheck.hooks.ops import (
    HALF,
    Op,
    OpMode,
    current_node,
    is_pointwise,
    is_view,
    mapped,
    mutates,
    op_name,
    outputs_of,
    pass_on,
    storage_of,
    tensors_in,
    written,
)
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.tags import Tag
from ampcheck.virtual.rules.table import inputs_among, plain_form

# Beside pointwise ops: those that Inductor generates its own code for, forward and backward.
_FUSABLE = set(
    """
    _to_copy copy cat stack repeat flip roll constant_pad_nd index index_select gather tril triu
    masked_fill glu hardswish log_sigmoid_forward log_sigmoid _prelu_kernel slice select
    sum nansum mean prod amax amin var std var_mean std_mean linalg_vector_norm logsumexp
    cumsum cumprod logcumsumexp _softmax _log_softmax _softmax_backward_data
    _log_softmax_backward_data native_layer_norm native_group_norm native_dropout
    mse_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits nll_loss_forward nll_loss
    """.split()  # noqa: SIM905
)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.region: int | None = None
        self.interrupted: int | None = None
        """The region that was running when a compiled or an excluded function was called."""
        self.starts: list[int] = [0]
        self.regions: list[int | None] = [None]
        """Autograd nodes from `starts[n]` on were made in `regions[n]`."""


_thread = _Thread()
_numbers = count(1)


def compiled_region() -> int | None:
    """A number for the call of compiled code that the running op belongs to, or None outside one.

    An op of the backward pass belongs to the call that ran its forward op.
    """
    if _thread.region is None and len(_thread.starts) > 1 and (node := current_node()):
        return _thread.regions[bisect_right(_thread.starts, private.node_number(node)) - 1]
    return _thread.region


def follow_compiled_calls(patches: Patches) -> None:
    """Tracks which code is inside a compiled function.

    Dynamo switches itself on and off around compiled and excluded functions. This replaces that
    switch with one that only notes the region, so it also covers functions that were compiled
    earlier.
    """
    switch_off, switch, choose = private.compiler_switches()
    patches.set(*switch_off, _interrupt)
    patches.set(*switch, _enter)
    patches.set(*choose, _region_for)


def _enter(region: int | None) -> int | None:
    before, _thread.region = _thread.region, region
    if region != before:
        _thread.starts.append(private.next_node_number())
        _thread.regions.append(region)
    return before


def _interrupt(nothing: None) -> int | None:
    _thread.interrupted = _enter(None)
    return _thread.interrupted


def _region_for(compiler: Any) -> int | None:
    if callable(compiler):
        return _thread.interrupted or next(_numbers)  # Nested calls are compiled as one.
    # `checkpoint` is marked as excluded, yet Dynamo knows it and compiles what it is given.
    excluded = sys._getframe(1).f_locals.get("fn")
    if getattr(excluded, "__module__", None) == "torch.utils.checkpoint":
        return _thread.interrupted
    return compiler or None


@cache
def is_fusable(op: Op) -> bool:
    """Whether Inductor would compute the op inside a kernel that it generates."""
    if op.namespace != "aten" or is_view(op) or torch.Tag.nondeterministic_seeded in op.tags:
        return False
    return is_pointwise(op) or op_name(op).removesuffix("_").removesuffix("_backward") in _FUSABLE


class _Unrounded(NamedTuple):
    """The FP32 values behind a 16-bit result. They are kept on its storage, for its views too."""

    region: int
    dtype: torch.dtype
    values: Tensor


_UNROUNDED = Tag[_Unrounded]("unrounded")


def unrounded(tensor: Tensor, region: int | None) -> Tensor | None:
    """The FP32 values that fused ops of this region see in place of the tensor, if it has them."""
    kept = _UNROUNDED.get(storage_of(tensor))
    if kept is None or (kept.region, kept.dtype) != (region, tensor.dtype):
        return None
    return kept.values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def run_compiled(region: int, op: Op, args: Any, kwargs: Any, eagerly: Callable[[], Any]) -> Any:
    """Runs an op of compiled code. `eagerly` runs it as usual, which settles dtypes and strides."""
    targets = written(op, args, kwargs) if mutates(op) else []
    exact = _in_fp32(region, op, args, kwargs)
    result = eagerly()
    if exact is None:
        for target in targets:
            _UNROUNDED.set(storage_of(target), None)
        return result
    for output, values in zip(targets or outputs_of(result), outputs_of(exact), strict=False):
        output.copy_(values)
        # What is written into older memory, such as a weight, is stored and so rounded.
        if not targets and output.dtype in HALF:
            size = storage_of(output).nbytes() // output.element_size()
            memory = output.new_empty(size, dtype=torch.float32)
            _UNROUNDED.set(storage_of(output), _Unrounded(region, output.dtype, memory))
        if (kept := unrounded(output, region)) is not None:
            kept.copy_(values)
    return result


class _Fusion(OpMode):
    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (region := compiled_region()) is None:
            return pass_on(op, args, kwargs)
        return run_compiled(region, op, args, kwargs, lambda: op(*args, **kwargs))


def simulate_on_real_device(patches: Patches) -> None:
    """Simulates compiled code on a real GPU or the CPU, for runs in which every op must be seen."""
    follow_compiled_calls(patches)
    # A GPU's backward pass has a thread of its own, which would not know the regions of this one.
    patches.enter_context(torch.autograd.set_multithreading_enabled(False))
    patches.enter_context(_Fusion())
    patches.in_new_threads(_Fusion)


def _in_fp32(region: int, op: Op, args: Any, kwargs: Any) -> Any:
    """The op's results as a fused kernel has them, or None where fusion changes nothing."""
    tensors, plain = tensors_in(args), plain_form(op)
    if not is_fusable(op) or mutates(plain) or any(t.layout != torch.strided for t in tensors):
        return None
    if kwargs.get("dtype") in HALF:
        kwargs = {**kwargs, "dtype": torch.float32}
    elif not any(tensor.dtype in HALF for tensor in tensors):
        return None

    def as_loaded(tensor: Tensor) -> Tensor:
        if tensor.dtype not in HALF:
            return tensor
        kept = unrounded(tensor, region)
        return tensor.float() if kept is None else kept

    args = [torch.float32 if isinstance(x, torch.dtype) and x in HALF else x for x in args]
    return plain(*mapped(as_loaded, args), **mapped(as_loaded, inputs_among(op, kwargs)))
