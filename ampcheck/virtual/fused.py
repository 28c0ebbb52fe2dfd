"""Ops that CUDA runs as one kernel, where the CPU would round after each part."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ampcheck.hardware.support import attention_backend
from ampcheck.instrument import private
from ampcheck.instrument.ops import HALF, Op, aten, mapped, overloads, tensors_in, widened
from ampcheck.instrument.patching import Patches
from ampcheck.instrument.private import decomposed
from ampcheck.virtual.placement import CPU, check_mix, place_of
from ampcheck.virtual.state import VirtualGpu

ATTENTION = aten.scaled_dot_product_attention.default
RECURRENT = overloads("lstm gru rnn_tanh rnn_relu")


def install(gpu: VirtualGpu, patches: Patches) -> None:
    gpu.fused[ATTENTION] = partial(_attention, gpu)
    gpu.fused[aten.dropout.default] = _dropout
    gpu.fused |= {op: partial(_recurrent, gpu, op) for op in RECURRENT}
    patches.kernels("AutogradCPU", {op: partial(run_composite, gpu, op) for op in gpu.fused})


def run_composite(gpu: VirtualGpu, op: Op, *args: Any, **kwargs: Any) -> Any:
    with private.no_function_modes():
        if op in gpu.fused and place_of(args[0]) != CPU:
            return gpu.fused[op](*args, **kwargs)
        return decomposed(op, *args, **kwargs)


def _in_fp32(op: Op, args: Any, kwargs: Any, dtype: torch.dtype) -> Any:
    result = decomposed(op, *mapped(widened, args), **mapped(widened, kwargs))
    return mapped(lambda out: out.to(dtype), result)


def _attention(gpu: VirtualGpu, *args: Any, **kwargs: Any) -> Any:
    """Every CUDA backend keeps the scores in FP32, so they differ here only in what they accept."""
    query, key, value = args[:3]
    mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
    tensors = [query, key, value] if mask is None else [query, key, value, mask]
    check_mix(ATTENTION, args, tensors, place_of(query))
    if not torch.backends.cuda.math_sdp_enabled():
        _require_fused_backend(gpu, query, has_mask=mask is not None)
    accepted = mask is None or mask.dtype in (torch.bool, torch.float32, query.dtype)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        if query.dtype in HALF and query.dtype == key.dtype == value.dtype and accepted:
            return _in_fp32(ATTENTION, args, kwargs, query.dtype)
        return decomposed(ATTENTION, *args, **kwargs)


def enabled_backends() -> frozenset[str]:
    cuda = torch.backends.cuda
    switches = {
        "cudnn": cuda.cudnn_sdp_enabled(),
        "flash": cuda.flash_sdp_enabled(),
        "efficient": cuda.mem_efficient_sdp_enabled(),
        "math": cuda.math_sdp_enabled(),
    }
    return frozenset(name for name, is_on in switches.items() if is_on)


def _require_fused_backend(gpu: VirtualGpu, query: Tensor, has_mask: bool) -> None:
    gpu.consult("capability")
    gpu.consult("cudnn")
    dtype = str(query.dtype).removeprefix("torch.")
    if not attention_backend(gpu.profile, dtype, query.shape[-1], has_mask, enabled_backends()):
        raise RuntimeError("No available kernel. Aborting execution.")


def _dropout(tensor: Tensor, p: float, train: bool) -> Any:
    if train and 0 < p < 1 and tensor.numel() > 0 and not tensor.is_nested:
        return aten.native_dropout.default(tensor, p, train)[0]
    return decomposed(aten.dropout.default, tensor, p, train)


def native_dropout(tensor: Tensor, p: float, train: bool | None) -> Any:
    """As on CUDA, the mask depends on the dtype, since that decides the kernel's layout."""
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
            return _in_fp32(op, args, {}, dtype)
        return decomposed(op, *args)
