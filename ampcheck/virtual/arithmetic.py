"""The ops that multiply matrices, and a fast way to run their 16-bit forms on the CPU."""

from typing import Any

from ampcheck.instrument.ops import HALF, Op, OpMode, overloads, pass_on, tensors_in
from ampcheck.virtual.rules.products import (
    CONVOLUTIONS,
    MATRIX_PRODUCTS,
    VECTOR_PRODUCTS,
    WITH_OUT_DTYPE,
)
from ampcheck.virtual.rules.wide import rounded_once

MATMULS = (
    MATRIX_PRODUCTS
    | VECTOR_PRODUCTS
    | WITH_OUT_DTYPE
    | overloads("_grouped_mm _scaled_mm.default _scaled_mm_v2.default")
)
_SLOW_IN_16_BITS = MATRIX_PRODUCTS | VECTOR_PRODUCTS | CONVOLUTIONS


class FastCpuHalf(OpMode):
    """For processors without 16-bit instructions, whose own half matmuls are many times slower."""

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op in _SLOW_IN_16_BITS:
            dtypes = {tensor.dtype for tensor in tensors_in(args)}
            if len(dtypes) == 1 and (dtype := dtypes.pop()) in HALF:
                return rounded_once(op, args, kwargs, dtype)
        return pass_on(op, args, kwargs)
