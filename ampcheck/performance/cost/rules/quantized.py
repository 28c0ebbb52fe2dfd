"""Rules for bitsandbytes: 4-bit and 8-bit weights, as in QLoRA, and its 8-bit optimizers."""

from ampcheck.performance.cost.rules.table import all_bytes, largest, rule
from ampcheck.performance.cost.trace import Call
from ampcheck.performance.cost.work import Kernel, Loop, Product, Stream


@rule("""dequantize_4bit quantize_4bit dequantize_blockwise quantize_blockwise int8_mm_dequant
    int8_vectorwise_quant int8_vectorwise_dequant int8_double_quant optimizer_update_32bit
    optimizer_update_8bit_blockwise""")
def _by_table(call: Call) -> list[Kernel]:
    """These ops make one pass that converts each element separately, like a cast between dtypes."""
    return [Stream(bytes=all_bytes(call), loops=(Loop("cast", 2 * largest(call).elements),))]


@rule("gemm_4bit gemv_4bit")
def _four_bit_matmul(call: Call) -> list[Kernel]:
    """With more than a few rows, the whole weight is dequantized and then passed to cuBLAS."""
    data, packed, result = *call.inputs[:2], call.outputs[0]
    k, n = data.shape[-1], result.shape[-1]
    unpacked = k * n * data.itemsize
    moved = data.bytes + unpacked + result.bytes
    return [
        Stream(bytes=packed.bytes + unpacked, loops=(Loop("cast", 2 * k * n),)),
        Product(m=data.elements // k, n=n, k=k, dtype=data.dtype, bytes=moved, sizes=(k, n)),
    ]


@rule("int8_linear_matmul int8_scaled_mm int8_mixed_scaled_mm")
def _eight_bit_matmul(call: Call) -> list[Kernel]:
    """Counts as a 16-bit product, since the 32-bit result offsets the faster multiplication."""
    data, result = call.inputs[0], call.outputs[0]
    k, n = data.shape[-1], result.shape[-1]
    product = Product(m=data.elements // k, n=n, k=k, dtype="float16", bytes=0, sizes=(k, n))
    return [product, Stream(bytes=all_bytes(call) + 2 * 4 * result.elements)]
