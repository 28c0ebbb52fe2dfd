"""Computes an op's work after a hypothetical change to the model, to estimate its gain."""

from collections.abc import Callable
from dataclasses import replace

from ampcheck.performance.cost.rules import work_of
from ampcheck.performance.cost.trace import Call, Operand
from ampcheck.performance.cost.work import Product, Work


def padded(size: int) -> int:
    """Rounds a size up to a multiple of 8."""
    return -(-size // 8) * 8


def with_size_padded(size: int, call: Call) -> Work:
    """Returns the op's work if every layer of width `size` were widened to a multiple of 8."""
    work = work_of(call)
    if not any(isinstance(k, Product) and size in (*k.sizes, k.m, k.k) for k in work.kernels):
        return work
    # A convolution's channels are in its first two dimensions. Others match `size` only by chance.
    dims = 2 if "convolution" in call.name else 3

    def widen(operand: Operand) -> Operand:
        shape = (padded(s) if s == size and d < dims else s for d, s in enumerate(operand.shape))
        return operand._replace(shape=tuple(shape))

    return _with_operands(call, widen)


def with_channels_last(call: Call) -> Work:
    """Returns the op's work if convolutions and BatchNorm had channels-last inputs."""
    if "convolution" not in call.name and "batch_norm" not in call.name:
        return work_of(call)
    return _with_operands(call, lambda o: o._replace(inner=1) if len(o.shape) >= 4 else o)


def with_fp16(call: Call) -> Work:
    """Returns the op's work with float16 for bfloat16.

    Some cuDNN kernels exist only for float16.
    """
    if "batch_norm" not in call.name and "convolution" not in call.name:
        return work_of(call)
    return _with_operands(call, lambda o: o._replace(dtype=o.dtype.replace("bfloat", "float")))


def _with_operands(call: Call, change: Callable[[Operand], Operand]) -> Work:
    inputs, outputs = (tuple(map(change, side)) for side in (call.inputs, call.outputs))
    return work_of(call._replace(inputs=inputs, outputs=outputs))


def with_products_in(dtype: str, call: Call) -> Work:
    """Returns the op's work if its FP32 matrix products ran in this 16-bit dtype."""
    work = work_of(call)
    kernels = (
        replace(k, dtype=dtype, bytes=k.bytes / 2)
        if isinstance(k, Product) and k.dtype == "float32"
        else k
        for k in work.kernels
    )
    return replace(work, kernels=tuple(kernels))
