"""CUDA's 16-bit and TF32 arithmetic, at the speed of the CPU's FP32."""

from typing import Any

import torch
from torch import Tensor

from ampcheck.instrument.ops import (
    HALF,
    Op,
    OpMode,
    mapped,
    op_name,
    overloads,
    tensors_in,
    widened,
)
from ampcheck.instrument.private import torch_release

MATMULS = overloads(
    "mm.default addmm.default bmm.default baddbmm.default addbmm.default mv.default "
    "addmv.default dot.default _addmm_activation.default _grouped_mm"
)
CONVOLUTIONS = overloads("convolution.default _convolution.default convolution_backward.default")

# CUDA keeps these ops' sums and scalars in FP32, where the CPU's half kernels do not always.
_COMPUTED_IN_FP32 = overloads(
    "avg_pool2d_backward.default _adaptive_avg_pool2d_backward.default "
    "_adaptive_avg_pool3d.default _adaptive_avg_pool3d_backward.default "
    "_log_softmax.default col2im.default grid_sampler_2d.default grid_sampler_3d.default "
    "_embedding_bag_backward.default "
    "embedding_dense_backward.default native_layer_norm_backward.default "
    "upsample_nearest2d_backward.default upsample_bilinear2d_backward.default "
    "clamp.default clamp_min.default clamp_max.default hardtanh.default"
)
_SCALAR_IN_FP32 = overloads("add.Tensor sub.Tensor rsub.Scalar")

# From torch's op_db: the 16-bit kernels that only one of the two devices has.
_ONLY_ON_CUDA = overloads(
    "avg_pool3d.default avg_pool3d_backward.default _upsample_bilinear2d_aa.default "
    "_upsample_bilinear2d_aa_backward.default _upsample_bicubic2d_aa.default "
    "_upsample_bicubic2d_aa_backward.default multi_margin_loss.default "
    "multi_margin_loss_backward.default multilabel_margin_loss_forward.default "
    "multilabel_margin_loss_backward.default rrelu_with_noise.default round.decimals "
    "polygamma.default trace.default"
)
_ONLY_ON_CPU = overloads("igamma igammac angle histc")
if torch_release() >= (2, 14):
    _ONLY_ON_CUDA |= overloads("sparse_sampled_addmm.default")
    _ONLY_ON_CPU -= overloads("angle")

_WIDENED = (MATMULS - overloads("_grouped_mm")) | CONVOLUTIONS | _COMPUTED_IN_FP32 | _ONLY_ON_CUDA
_NORMALISATIONS = overloads("native_layer_norm.default native_group_norm.default")
_RRELU = torch.ops.aten.rrelu_with_noise.default
_C_NAMES = {torch.float16: "Half", torch.bfloat16: "BFloat16", torch.float32: "Float"}
HAS_16_BIT_RULE = _WIDENED | _SCALAR_IN_FP32 | _ONLY_ON_CPU | _NORMALISATIONS


def run_as_cuda(op: Op, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    """Runs an op of HAS_16_BIT_RULE whose first floating input is 16-bit."""
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    if op in _ONLY_ON_CPU:
        name = _C_NAMES[tensors[0].dtype]
        raise NotImplementedError(f"\"{op_name(op)}_cuda\" not implemented for '{name}'")
    if op in _NORMALISATIONS and len(dtypes) > 1:
        found = _C_NAMES.get((dtypes - {tensors[0].dtype}).pop())
        raise RuntimeError(f"expected scalar type {_C_NAMES[tensors[0].dtype]} but found {found}")
    if (op in _WIDENED and len(dtypes) == 1) or (op in _SCALAR_IN_FP32 and len(tensors) == 1):
        return rounded_once(op, args, kwargs, dtypes.pop())
    return op(*args, **kwargs)


def rounded_once(op: Op, args: Any, kwargs: Any, dtype: torch.dtype) -> Any:
    """Computes in FP32 and rounds at the end, as Tensor Cores do."""
    wide = mapped(widened, args)
    result = op(*wide, **mapped(widened, kwargs))
    if op is _RRELU:
        args[1].copy_(wide[1])
    return mapped(lambda out: out.to(dtype) if out.dtype == torch.float32 else out, result)


def rounded_to_tf32(tensor: Tensor) -> Tensor:
    """Keeps 10 mantissa bits, to nearest with ties away from zero as PTX's cvt.rna."""
    bits = tensor.view(torch.int32) + 0x1000
    return torch.where(tensor.isnan(), tensor, bits.bitwise_and_(~0x1FFF).view(torch.float32))


def asks_for_tf32(op: Op) -> bool:
    backends: Any = torch.backends
    library = backends.cudnn.conv if op in CONVOLUTIONS else backends.cuda.matmul
    return bool(library.fp32_precision == "tf32")


def run_in_tf32(op: Op, args: Any, kwargs: Any) -> Any:
    """Rounds the two factors. What is added to their product stays FP32."""
    if op_name(op) == "convolution_backward":
        factors = range(3)
    else:
        factors = range(1, 3) if "add" in op_name(op) else range(2)
    rounded = [
        rounded_to_tf32(value) if index in factors and value.layout == torch.strided else value
        for index, value in enumerate(args)
    ]
    return op(*rounded, **kwargs)


class FastCpuHalf(OpMode):
    """For processors without 16-bit instructions, whose own half matmuls are many times slower."""

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op in _WIDENED and (op in MATMULS or op in CONVOLUTIONS):
            dtypes = {tensor.dtype for tensor in tensors_in(args)}
            if len(dtypes) == 1 and (dtype := dtypes.pop()) in HALF:
                return rounded_once(op, args, kwargs, dtype)
        return op(*args, **kwargs)
