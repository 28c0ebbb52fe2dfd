"""Kernels that only one of the two devices has, from torch's op_db and native_functions.yaml."""

from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks.ops import op_name, overloads, tensors_in
from ampcheck.hooks.private import torch_release
from ampcheck.virtual.rules.scalars import C_NAMES
from ampcheck.virtual.rules.table import Call, rule

_NO_16_BIT_KERNEL = overloads("igamma.default igammac.default histc.default")
if torch_release() < (2, 14):
    _NO_16_BIT_KERNEL |= overloads("angle.default")
_INTEGERS = {
    torch.uint8: "Byte",
    torch.int8: "Char",
    torch.int16: "Short",
    torch.int32: "Int",
    torch.int64: "Long",
}
_KERNELS = (
    dict.fromkeys(["bmm", "baddbmm"], "baddbmm_cuda")
    | dict.fromkeys(["mv", "addmv"], "addmv_impl_cuda")
    | dict.fromkeys(["dot", "vdot"], "dot")
)


@rule(_NO_16_BIT_KERNEL)
@rule("_embedding_bag_per_sample_weights_backward.default", dtypes=(torch.bfloat16,))
def _refuse_the_dtype(call: Call, *args: Any, **kwargs: Any) -> None:
    name = C_NAMES[call.dtype]
    raise NotImplementedError(f"\"{op_name(call.op)}_cuda\" not implemented for '{name}'")


@rule(
    "histogram _histogramdd_bin_edges _histogramdd_from_bin_cts _histogramdd_from_bin_tensors "
    "_sparse_mm_reduce_impl _spdiags",
    dtypes=None,
)
def _refuse(call: Call, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        f"Could not run '{call.op.name()}' with arguments from the 'CUDA' backend."
    )


@rule("mm addmm addbmm mv addmv bmm baddbmm dot vdot", dtypes=tuple(_INTEGERS))
def _refuse_integers(call: Call, *args: Any, **kwargs: Any) -> None:
    """cuBLAS multiplies no integers, apart from those of `torch._int_mm`."""
    tensors = tensors_in(args)
    if any(tensor.is_floating_point() or not tensor.numel() for tensor in tensors):
        return NotImplemented  # type: ignore[no-any-return]
    kernel = _KERNELS.get(op_name(call.op), "addmm_cuda")
    raise NotImplementedError(f"\"{kernel}\" not implemented for '{_INTEGERS[call.dtype]}'")


@rule("_int_mm", dtypes=None)
def _refuse_small_integer_products(call: Call, left: Tensor, right: Tensor, **kwargs: Any) -> None:
    if len(left) <= 16:
        raise RuntimeError(f"self.size(0) needs to be greater than 16, but got {len(left)}")
    for name, size in ("self", left.shape[1]), ("mat2", right.shape[1]):
        if size == 0 or size % 8:
            raise RuntimeError(
                f"{name}.size(1) needs to be greater than 0 and a multiple of 8, but got {size}"
            )
    return NotImplemented  # type: ignore[no-any-return]


@rule("convolution.default _convolution.default", dtypes=tuple(_INTEGERS))
def _refuse_integer_convolutions(call: Call, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(f"\"convolution\" not implemented for '{_INTEGERS[call.dtype]}'")


@rule("histc.default", dtypes=tuple(_INTEGERS))
def _count_integers(call: Call, values: Tensor, *args: Any) -> Tensor:
    """Computes `histc` of integers, which only CUDA can."""
    return call.op(values.double(), *args).to(call.dtype)
