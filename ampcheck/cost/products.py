"""Matmul, convolution, attention and RNNs, as matrix products."""

from math import prod
from typing import Any

from ampcheck.cost.trace import Call, Operand
from ampcheck.cost.work import Convolution, Product, Stream

Kernels = list[Stream | Product]


def matmul(call: Call) -> Kernels:
    left, right = call.inputs[-2:]
    m, k = (1, *left.shape)[-2:]
    n = right.shape[-1] if len(right.shape) > 1 else 1
    # cuBLAS minds the leading dimensions: the length of each matrix's rows as they are stored.
    sizes = (left.shape[left.inner], right.shape[right.inner], n)
    moved = left.bytes + right.bytes + call.outputs[0].bytes
    count = prod(left.shape[:-2])
    return [Product(m=m, n=n, k=k, count=count, dtype=left.dtype, bytes=moved, sizes=sizes)]


def grouped_matmul(call: Call) -> Kernels:
    """Each row meets one expert's matrix, so the work is that of one product over all rows."""
    left, right = call.inputs[:2]
    m, k = left.shape[-2:]
    count = left.shape[0] if len(left.shape) == len(right.shape) == 3 else 1
    moved, n = left.bytes + right.bytes + call.outputs[0].bytes, right.shape[-1]
    return [Product(m=m, n=n, k=k, count=count, dtype=left.dtype, bytes=moved, sizes=())]


def convolution(call: Call) -> Kernels:
    image, weight, result = *call.inputs[:2], call.outputs[0]
    kernels: Kernels = [_convolution_passes(call, image, weight, result)[0]]
    if len(call.inputs) > 2:  # PyTorch adds the bias in a kernel of its own.
        kernels.append(Stream(bytes=2 * result.bytes, indexed=result.elements))
    return kernels


def convolution_backward(call: Call) -> Kernels:
    result, image, weight = call.inputs[:3]
    _, for_image, for_weight = _convolution_passes(call, image, weight, result)
    kernels: Kernels = [for_image, for_weight, Stream(bytes=result.bytes)]
    wanted = call.option("output_mask")
    return [kernel for kernel, is_wanted in zip(kernels, wanted, strict=True) if is_wanted]


def _convolution_passes(
    call: Call, image: Operand, weight: Operand, result: Operand
) -> tuple[Product, Product, Product]:
    """The forward pass and the gradients of the image and the weight, as implicit products."""
    groups, taps = call.option("groups"), prod(weight.shape[2:])
    narrow = image if call.option("transposed") else result
    positions = narrow.elements // max(narrow.shape[1], 1)
    outputs, inputs = weight.shape[0] // groups, weight.shape[1]
    shared: dict[str, Any] = {
        "count": groups,
        "dtype": weight.dtype,
        "bytes": image.bytes + weight.bytes + result.bytes,
        "sizes": (image.shape[1], result.shape[1]),
        "convolution": Convolution(
            filter=weight.shape[2:],
            strided=max(call.option("stride")) > 1,
            depthwise=groups > 1 and inputs == 1,
            channels_last=image.channels_last or weight.channels_last,
            batch=image.shape[0],
        ),
    }
    gather = Product(m=positions, n=outputs, k=inputs * taps, **shared)
    scatter = Product(m=positions, n=inputs, k=outputs * taps, **shared)
    for_weight = Product(m=outputs, n=inputs * taps, k=positions, **shared)
    if call.option("transposed"):
        return scatter, gather, for_weight
    return gather, scatter, for_weight


def attention(call: Call) -> Kernels:
    """Two products forward. Backward recomputes the scores, which makes five."""
    query, key = call.inputs[:2]
    products = 5 if call.name.endswith("backward") else 2
    product = Product(
        m=query.shape[2],
        n=key.shape[2],
        k=query.shape[3] * products,
        count=prod(query.shape[:2]),
        dtype=query.dtype,
        bytes=sum(operand.bytes for operand in call.inputs + call.outputs),
        sizes=(),
        attention=call.option("kind"),
        share=0.5 if call.option("causal") else 1.0,
    )
    return [product]


def rnn(call: Call) -> Kernels:
    """cuDNN multiplies all inputs at once, and the hidden state one time step after another."""
    data, steps = call.inputs[0], max(call.option("steps"), 1)
    tokens = prod(data.shape[:-1])
    weights = [w for w in call.inputs[call.option("weights_from") :] if len(w.shape) == 2]
    kernels: Kernels = []
    for index, weight in enumerate(weights):
        gates, width = weight.shape
        rounds = steps if index % 2 else 1
        kernels.append(_layer_product(weight, -(-tokens // rounds), gates, width, rounds))
        if index % 2:
            kernels.append(Stream(bytes=4 * tokens * gates * weight.itemsize, launches=steps))
        if call.name.endswith("backward"):
            kernels.append(_layer_product(weight, gates, width, tokens, 1))
    return kernels


def _layer_product(weight: Operand, m: int, n: int, k: int, launches: int) -> Product:
    moved = (m * k + k * n + m * n) * weight.itemsize
    sizes = weight.shape
    return Product(m=m, n=n, k=k, dtype=weight.dtype, bytes=moved, sizes=sizes, launches=launches)
