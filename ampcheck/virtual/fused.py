"""Ops that CUDA runs as a single kernel, and the CPU as several, rounding after each."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks import private
from ampcheck.hooks.ops import HALF, Op, aten, mapped, overloads, tensors_in, widened
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.private import decomposed
from ampcheck.virtual.attention import ATTENTION, attention, install_flex_attention
from ampcheck.virtual.placement import CPU, check_mix, place_of
from ampcheck.virtual.state import VirtualGpu

_CUMPROD_BACKWARD = aten.cumprod_backward.default
RECURRENT = overloads("lstm gru rnn_tanh rnn_relu")


def install(gpu: VirtualGpu, patches: Patches) -> None:
    gpu.fused[ATTENTION] = partial(attention, gpu)
    gpu.fused[_CUMPROD_BACKWARD] = partial(_cumprod_backward, gpu)
    gpu.fused[aten.dropout.default] = _dropout
    gpu.fused |= {op: partial(_recurrent, gpu, op) for op in RECURRENT}
    patches.kernels("AutogradCPU", {op: partial(run_composite, gpu, op) for op in gpu.fused})
    install_flex_attention(gpu, patches)


def run_composite(gpu: VirtualGpu, op: Op, *args: Any, **kwargs: Any) -> Any:
    with private.no_function_modes():
        if op in gpu.fused and place_of(args[0]) != CPU:
            return gpu.fused[op](*args, **kwargs)
        return decomposed(op, *args, **kwargs)


def _cumprod_backward(
    gpu: VirtualGpu, gradient: Tensor, factors: Tensor, dim: int, products: Tensor
) -> Any:
    """Uses the formula that a GPU uses. Under a dispatch mode, torch would take a quadratic one."""
    with unobserved():
        is_plain = factors.dim() and not private.is_functorch_wrapper(factors)
        can_divide = is_plain and factors.is_floating_point() and gpu.rounds and factors.all()
    if not can_divide:
        return decomposed(_CUMPROD_BACKWARD, gradient, factors, dim, products)
    return (products * gradient).flip(dim).cumsum(dim).flip(dim) / factors


def _dropout(tensor: Tensor, p: float, train: bool) -> Any:
    if train and 0 < p < 1 and tensor.numel() > 0 and not tensor.is_nested:
        return aten.native_dropout.default(tensor, p, train)[0]
    return decomposed(aten.dropout.default, tensor, p, train)


def native_dropout(tensor: Tensor, p: float, train: bool | None) -> Any:
    """Dropout whose mask depends on the dtype, as CUDA's does through the layout of its kernel."""
    if train is False or not 0 < p < 1:
        return aten.native_dropout.default(tensor, p, train)
    draws = torch.empty(tensor.shape, dtype=torch.float32, device=tensor.device).uniform_()
    keep = draws >= p if tensor.element_size() > 2 else draws < 1 - p
    return dropped(tensor, keep, p), keep


def dropped(tensor: Tensor, keep: Tensor, p: float) -> Tensor:
    return (tensor * keep).mul_(1 / (1 - p))


def _recurrent(gpu: VirtualGpu, op: Op, *args: Any) -> Any:
    """cuDNN computes a 16-bit RNN in FP32 and stores its results in 16 bits."""
    floating = [tensor for tensor in tensors_in(args) if tensor.is_floating_point()]
    check_mix(op, args, floating, place_of(args[0]))
    dtypes = {tensor.dtype for tensor in floating}
    with private.no_autocast():
        if len(dtypes) == 1 and (dtype := dtypes.pop()) in HALF:
            return mapped(lambda out: out.to(dtype), decomposed(op, *mapped(widened, args)))
        return decomposed(op, *args)
