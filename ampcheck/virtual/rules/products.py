"""Matrix products and convolutions: 16-bit or TF32 factors, FP32 sums, and one rounding."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks.ops import Op, aten, by_name, op_name, overloads, tensors_in
from ampcheck.virtual.rules.scalars import C_NAMES
from ampcheck.virtual.rules.table import Call, rule
from ampcheck.virtual.rules.wide import has_one_dtype, rounded_once

MATRIX_PRODUCTS = overloads(
    "mm.default addmm.default bmm.default baddbmm.default addbmm.default _addmm_activation.default"
)
VECTOR_PRODUCTS = overloads("mv.default addmv.default dot.default")
WITH_OUT_DTYPE = overloads(
    "mm.dtype addmm.dtype bmm.dtype baddbmm.dtype "
    "mm.dtype_out addmm.dtype_out bmm.dtype_out baddbmm.dtype_out"
)
CONVOLUTIONS = overloads("convolution.default _convolution.default convolution_backward.default")
_IMAGE_CHANNELS = 4
_TENSOR_CORE_DEPTH = 16
"""How many 16-bit products one instruction adds to its accumulator."""


@rule(MATRIX_PRODUCTS | VECTOR_PRODUCTS | CONVOLUTIONS)
def plain_product(call: Call, *args: Any, **kwargs: Any) -> Any:
    if not has_one_dtype(args):
        return NotImplemented
    return summed_in_fp32(call.op, call.op, args, kwargs)


def summed_in_fp32(op: Op, kernel: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Multiplies 16-bit factors in FP32 with the CPU's `kernel`, and rounds only the result."""
    return rounded_once(op, args, kwargs, args[0].dtype, kernel)


def _add_up(start: Tensor, pairs: Iterable[tuple[Tensor, Tensor]], alpha: float = 1) -> Tensor:
    """Adds the product of each pair to a total, which is rounded to 16 bits every time."""
    total = start
    for left, right in pairs:
        total = (left.float() @ right.float()).mul_(alpha).add_(total).to(left.dtype)
    return total


@rule("addbmm.default")
def _addbmm(
    call: Call, start: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1
) -> Any:
    """On CUDA this is a loop of `addmm_`."""
    if not (
        has_one_dtype([start, left, right]) and left.dim() == 3 and len(left) == len(right) > 1
    ):
        return NotImplemented
    first = torch.addmm(start.float(), left[0].float(), right[0].float(), beta=beta, alpha=alpha)
    return _add_up(first.to(call.dtype), zip(left[1:], right[1:], strict=True), alpha)


@rule("mm.default addmm.default bmm.default baddbmm.default", dtypes=(torch.float16,))
def _with_fp16_accumulation(call: Call, *args: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    backend: Any = torch.backends.cuda.matmul
    *start, left, right = args
    if not (backend.allow_fp16_accumulation and has_one_dtype(args) and left.numel()):
        return NotImplemented
    if not call.gpu.consult("has_tensor_cores") or left.shape[-1] != right.shape[-2]:
        return NotImplemented
    parts = left.split(_TENSOR_CORE_DEPTH, -1), right.split(_TENSOR_CORE_DEPTH, -2)
    total = _add_up(left.new_zeros(()), zip(*parts, strict=True)) * alpha
    return total + start[0] * beta if start and beta else total


@rule("mm.default addmm.default bmm.default _sparse_addmm.default")
def _refuse_sparse(call: Call, *args: Tensor, **kwargs: Any) -> Any:
    """CUDA's kernel for a COO matrix times a dense one has no 16-bit form. That for CSR has."""
    if args[-2].is_sparse != args[-1].is_sparse:
        name = "bmm_sparse_cuda" if op_name(call.op) == "bmm" else "addmm_sparse_cuda"
        raise NotImplementedError(f"\"{name}\" not implemented for '{C_NAMES[call.dtype]}'")
    return NotImplemented


def product_with_out_dtype(op: Op, *args: Any, out: Any = None, **kwargs: Any) -> Tensor:
    """The kernel of `mm(a, b, out_dtype)` and its like, which the CPU lacks."""
    *tensors, out_dtype = args
    left, right = tensors[-2:]
    if left.dtype != right.dtype:
        raise RuntimeError("input dtypes must be the same")
    if out_dtype != left.dtype and (out_dtype != torch.float32 or left.element_size() != 2):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    result = rounded_once(op.overloadpacket.default, tensors, kwargs, out_dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def rounded_to_tf32(tensor: Tensor) -> Tensor:
    """Keeps 10 mantissa bits, to nearest with ties away from zero as PTX's cvt.rna."""
    bits = tensor.view(torch.int32) + 0x1000
    return torch.where(tensor.isnan(), tensor, bits.bitwise_and_(~0x1FFF).view(torch.float32))


def _uses_tf32(call: Call, args: Any) -> bool:
    backends: Any = torch.backends
    library = backends.cudnn.conv if call.op in CONVOLUTIONS else backends.cuda.matmul
    return (
        library.fp32_precision == "tf32"
        and has_one_dtype(args)
        and all(tensor.layout == torch.strided for tensor in tensors_in(args))
        and not (call.op in CONVOLUTIONS and _is_depthwise(by_name(call.op, args, {})))
        and call.gpu.consult("has_tf32")
    )


def _is_depthwise(given: dict[str, Any]) -> bool:
    """Whether the convolution is depthwise. torch runs those in FP32, without Tensor Cores."""
    return 1 < given["groups"] == given["input"].shape[1] and not given["transposed"]


def _reads_an_image(given: dict[str, Any]) -> bool:
    """Whether the convolution has as few input channels as an image. The recorded H200 then used
    TF32 only for the weight's gradient.
    """
    return given["input"].shape[1] <= _IMAGE_CHANNELS and not given["transposed"]


@rule(MATRIX_PRODUCTS | WITH_OUT_DTYPE | CONVOLUTIONS | overloads("_grouped_mm"), (torch.float32,))
def _in_tf32(call: Call, *args: Any, **kwargs: Any) -> Any:
    """Rounds the two factors. What is added to their product stays FP32."""
    if not _uses_tf32(call, args):
        return NotImplemented
    is_backward = call.op is aten.convolution_backward.default
    is_thin = call.op in CONVOLUTIONS and _reads_an_image(by_name(call.op, args, {}))
    if is_thin and not is_backward:
        return NotImplemented
    first = 1 if "add" in op_name(call.op) else 0
    factors = range(first, 3 if is_backward else first + 2)
    rounded = [rounded_to_tf32(each) if at in factors else each for at, each in enumerate(args)]
    result = call.op(*rounded, **kwargs)
    if is_thin and result[0] is not None:
        exact = call.op(*args[:-1], [True, False, False])
        return exact[0], *result[1:]
    return result
