"""Lists the ops that multiply matrices, and runs their 16-bit forms quickly on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ampcheck.hooks import private
from ampcheck.hooks.ops import HALF, Op, overloads, tensors_in
from ampcheck.hooks.patching import Patches
from ampcheck.virtual.rules.products import (
    CONVOLUTIONS,
    MATRIX_PRODUCTS,
    VECTOR_PRODUCTS,
    WITH_OUT_DTYPE,
    summed_in_fp32,
)

MATMULS = (
    MATRIX_PRODUCTS
    | VECTOR_PRODUCTS
    | WITH_OUT_DTYPE
    | overloads("_grouped_mm _scaled_mm.default _scaled_mm_v2.default")
)
MAY_USE_TF32 = MATMULS | CONVOLUTIONS | overloads("_euclidean_dist.default")
"""The last one is the kernel of `cdist`, which has a matmul inside."""
_ATTENTION_BACKWARD = overloads("_scaled_dot_product_flash_attention_for_cpu_backward.default")
"""This op has matmuls inside its kernel. One of its inputs is always FP32."""
_SLOW_IN_16_BITS = MATRIX_PRODUCTS | VECTOR_PRODUCTS | CONVOLUTIONS | _ATTENTION_BACKWARD
_KEY = private.DispatchKey.BackendSelect
"""The last dispatch key before the kernel. It is always active, and these ops do not use it."""

Kernel = Callable[..., Any]


def replace_emulated_products(patches: Patches, run: Callable[..., Any] = summed_in_fp32) -> None:
    """Calls `replace_products` if the processor has no 16-bit instructions, since torch's own
    kernels are then many times slower.
    """
    if not private.cpu_has_bf16():
        replace_products(patches, run)


def replace_products(patches: Patches, run: Callable[..., Any] = summed_in_fp32) -> None:
    """Makes `run` compute the CPU's 16-bit matmuls and convolutions. Other ops are not slowed."""

    def replacement(op: Op, keys: Any, *args: Any, **kwargs: Any) -> Any:
        with private.no_function_modes():
            kernel = partial(op.redispatch, keys.remove(_KEY))
            first, *others = tensors_in(args)
            is_alike = all(t.dtype == first.dtype for t in others) or op in _ATTENTION_BACKWARD
            if first.is_cpu and first.dtype in HALF and is_alike:
                return run(op, kernel, args, kwargs)
            return kernel(*args, **kwargs)

    kernels: dict[Op, Kernel] = {op: partial(replacement, op) for op in _SLOW_IN_16_BITS}
    patches.kernels(_KEY.name, kernels, with_keyset=True)
