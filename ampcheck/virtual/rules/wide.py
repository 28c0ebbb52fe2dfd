"""Ops that CUDA computes in FP32 and rounds once, where the CPU rounds on the way or cannot run."""

from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks.ops import (
    Op,
    by_name,
    mapped,
    mutates,
    op_name,
    overloads,
    tensors_in,
    widened,
    written,
)
from ampcheck.hooks.private import torch_release
from ampcheck.virtual.rules.scalars import C_NAMES
from ampcheck.virtual.rules.table import Call, rule

_BAG_MAXIMUM = 2
_SUMS = overloads(
    "avg_pool2d_backward.default _adaptive_avg_pool3d.default "
    "max_pool2d_with_indices_backward.default "
    "upsample_nearest1d_backward.default upsample_nearest2d_backward.default "
    "upsample_nearest3d_backward.default _upsample_nearest_exact1d_backward.default "
    "_upsample_nearest_exact2d_backward.default _upsample_nearest_exact3d_backward.default "
    "_log_softmax.default nll_loss_forward.default prod.default prod.dim_int col2im.default "
    "grid_sampler_2d.default grid_sampler_3d.default"
    " upsample_linear1d.default upsample_bilinear2d.default upsample_trilinear3d.default"
    " upsample_bicubic2d.default"
)
_SCALARS = overloads(
    "clamp.default clamp_min.default clamp_max.default hardtanh.default "
    "_foreach_add.List _foreach_sub.List _foreach_add.Scalar _foreach_sub.Scalar "
    "_foreach_add.ScalarList _foreach_sub.ScalarList _foreach_clamp_min.Scalar "
    "_foreach_clamp_max.Scalar _foreach_mul.Scalar _foreach_mul.ScalarList "
    "_fused_sgd_ _fused_adagrad_"
)
# From torch's op_db: 16-bit kernels that the CPU lacks.
_ONLY_ON_CUDA = overloads(
    "avg_pool3d.default _upsample_bilinear2d_aa.default _upsample_bicubic2d_aa.default "
    "multi_margin_loss.default multi_margin_loss_backward.default "
    "multilabel_margin_loss_forward.default multilabel_margin_loss_backward.default "
    "rrelu_with_noise.default round.decimals polygamma.default trace.default"
)
if torch_release() >= (2, 14):
    _ONLY_ON_CUDA |= overloads("sparse_sampled_addmm.default")


def rounded_once(op: Op, args: Any, kwargs: Any, dtype: torch.dtype, kernel: Any = None) -> Any:
    """Computes in FP32 and rounds at the end, as Tensor Cores do. `kernel` stands in for `op`."""
    wide_args, wide_kwargs = mapped(widened, args), mapped(widened, kwargs)
    result = (kernel or op)(*wide_args, **wide_kwargs)
    if mutates(op):
        targets = written(op, args, kwargs), written(op, wide_args, wide_kwargs)
        for target, values in zip(*targets, strict=True):
            target.copy_(values)
    return mapped(lambda out: out.to(dtype) if out.dtype == torch.float32 else out, result)


def has_one_dtype(args: Any) -> bool:
    return len({tensor.dtype for tensor in tensors_in(args) if tensor.is_floating_point()}) == 1


@rule(_SUMS | _SCALARS | _ONLY_ON_CUDA)
def _in_fp32(call: Call, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("dtype") is None and (has_one_dtype(args) or mutates(call.op)):
        return rounded_once(call.op, args, kwargs, call.dtype)
    return NotImplemented


@rule("_embedding_bag_backward.default")
def _bag_backward(call: Call, *args: Any) -> Any:
    """Sums in FP32, except for the gradient of a maximum, which both devices add in 16 bits."""
    is_maximum = by_name(call.op, args, {})["mode"] == _BAG_MAXIMUM
    return NotImplemented if is_maximum else _in_fp32(call, *args)


@rule("segment_reduce.default")
def _segment_reduce(call: Call, values: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Sums a vector in FP32, like CUB's tree of sums. With more dimensions, both devices stall."""
    return _in_fp32(call, values, *args, **kwargs) if values.dim() == 1 else NotImplemented


@rule(
    "native_batch_norm.default _native_batch_norm_legit.default _native_batch_norm_legit.no_stats "
    "_native_batch_norm_legit_no_training.default native_layer_norm.default"
)
def _normalise(call: Call, *args: Any) -> Any:
    """The mean and inverse deviation that are saved for backward stay in FP32."""
    if not has_one_dtype(args):
        return NotImplemented
    wide = mapped(widened, args)
    result, *statistics = call.op(*wide)
    if "batch_norm" in op_name(call.op):
        # The schema of native_batch_norm does not say that it updates the running statistics.
        running = tensors_in(args[3:5]), tensors_in(wide[3:5])
        for target, values in zip(*running, strict=True):
            target.copy_(values)
    return result.to(call.dtype), *statistics


@rule("native_batch_norm_backward.default native_layer_norm_backward.default")
def _normalise_backward(call: Call, gradient: Tensor, *args: Any) -> Any:
    weight = args[1 if "batch_norm" in op_name(call.op) else 4]
    if weight is not None and weight.dtype != call.dtype:
        return NotImplemented  # Given FP32 weights, the CPU's kernel works in FP32 too.
    return rounded_once(call.op, (gradient, *args), {}, call.dtype)


@rule("native_layer_norm.default native_group_norm.default")
def _refuse_fp32_weights(call: Call, values: Tensor, *args: Any) -> Any:
    for weight in tensors_in(args):
        if weight.dtype != values.dtype:
            expected, found = C_NAMES.get(values.dtype), C_NAMES.get(weight.dtype)
            raise RuntimeError(f"expected scalar type {expected} but found {found}")
    return NotImplemented
