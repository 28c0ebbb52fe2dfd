"""Rules for matmul, convolution, attention and RNNs, which are all modelled as matrix products."""

from dataclasses import replace
from math import ceil, prod

from ampcheck.performance.cost.rules.table import all_bytes, rule
from ampcheck.performance.cost.trace import Call, Operand
from ampcheck.performance.cost.work import (
    VECTOR_BYTES,
    Convolution,
    Kernel,
    Kind,
    Loop,
    Product,
    Scores,
    Stream,
)


@rule("mm addmm bmm baddbmm addbmm mv addmv dot vdot _addmm_activation _int_mm")
def _matmul(call: Call) -> list[Kernel]:
    left, right = call.inputs[-2:]
    return [_product(left, right, call.outputs[0])]


@rule("_scaled_mm _scaled_mm_v2")
def _scaled_matmul(call: Call) -> list[Kernel]:
    """An FP8 matmul. Its scales and bias are applied as the result is written, at no extra cost."""
    left, right = call.inputs[:2]
    return [_product(left, right, call.outputs[0])]


def _product(left: Operand, right: Operand, result: Operand) -> Product:
    m, k = (1, *left.shape)[-2:]
    n = right.shape[-1] if len(right.shape) > 1 else 1
    return Product(
        m=m,
        n=n,
        k=k,
        count=prod(left.shape[:-2]),
        dtype=left.dtype,
        bytes=left.bytes + right.bytes + result.bytes,
        # cuBLAS needs aligned leading dimensions, which are the lengths of the rows as stored.
        sizes=(left.shape[left.inner], right.shape[right.inner], n),
        across=(left.inner != -1) + (right.inner == -1),
    )


@rule("_grouped_mm _scaled_grouped_mm")
def _grouped_matmul(call: Call) -> list[Kernel]:
    """One product per expert. The rows are assumed to be split evenly among the experts."""
    left, right, result = *call.inputs[:2], call.outputs[0]
    whole = replace(_product(left, right, result), sizes=())
    groups = max(next(o.shape[0] for o in (left, right, result) if len(o.shape) == 3), 1)
    if len(left.shape) == 3 and len(right.shape) == 3:
        return [whole]
    if len(right.shape) == 3:
        each = replace(whole, m=ceil(whole.m / groups))
    elif len(left.shape) == 3:
        each = replace(whole, n=ceil(whole.n / groups))
    else:
        each = replace(whole, k=ceil(whole.k / groups))
    if left.dtype == "bfloat16" or whole.is_fp8:
        return [replace(each, count=groups)]
    # For other dtypes PyTorch loops over the experts.
    return [replace(each, count=1, bytes=whole.bytes / groups, launches=groups)]


@rule("convolution _convolution")
def _convolution(call: Call) -> list[Kernel]:
    image, weight, result = *call.inputs[:2], call.outputs[0]
    return [_convolution_passes(call, image, weight, result)[0]]


@rule("convolution_backward")
def _convolution_backward(call: Call) -> list[Kernel]:
    result, image, weight = call.inputs[:3]
    gradients = _convolution_passes(call, image, weight, result)[1:]
    wanted = call.option("output_mask")[:2]
    return [kernel for kernel, is_wanted in zip(gradients, wanted, strict=True) if is_wanted]


def _convolution_passes(
    call: Call, image: Operand, weight: Operand, result: Operand
) -> tuple[Product, Product, Product]:
    """Returns the forward pass and the input's and weight's gradients, as implicit GEMMs."""
    if call.option("transposed"):
        image, result = result, image
    groups, taps, stride = call.option("groups"), prod(weight.shape[2:]), max(call.option("stride"))
    outputs, inputs = weight.shape[0] // groups, weight.shape[1]
    batch, plane = result.shape[0], prod(result.shape[2:])
    channels_last = image.channels_last or weight.channels_last
    stored_rows = (inputs, outputs) if channels_last else (plane,)
    is_aligned = all(size * weight.itemsize % VECTOR_BYTES == 0 for size in stored_rows)
    layer = Convolution(
        computes="result",
        image=image,
        result=result,
        filter=weight.shape[2:],
        stride=stride,
        dilated=max(call.option("dilation", (1,))) > 1,
        depthwise=groups > 1 and inputs == 1,
        channels_last=channels_last,
        is_matmul=taps == stride == groups == 1 and is_aligned,
    )
    gather = Product(
        m=batch * plane,
        n=outputs,
        k=inputs * taps,
        count=groups,
        dtype=weight.dtype,
        bytes=image.bytes + weight.bytes + result.bytes,
        sizes=(image.shape[1], result.shape[1]),
        convolution=layer,
    )
    weight_layer, image_layer = replace(layer, computes="weight"), replace(layer, computes="image")
    for_weight = replace(
        gather, m=outputs, n=inputs * taps, k=batch * plane, across=2, convolution=weight_layer
    )
    scatter = replace(gather, n=inputs, k=outputs * taps, across=1, convolution=image_layer)
    if layer.is_matmul and not channels_last:
        # Each image is a matrix of its own, with a row for each channel.
        gather, scatter = (replace(p, m=plane, count=batch, across=1) for p in (gather, scatter))
        can_split = weight.dtype != "float32"  # In the recordings, only 16-bit kernels split k.
        for_weight = replace(for_weight, k=plane, count=batch, across=0, can_split=can_split)
    if call.option("transposed"):
        return scatter, gather, for_weight
    return gather, scatter, for_weight


@rule("attention attention_backward")
def _attention(call: Call) -> list[Kernel]:
    """Attention has two products forward, and five backward because it recomputes the scores."""
    query, key, value = call.inputs[:3]
    scores = Scores(call=call.option("kind"), backward=call.name.endswith("backward"))
    with_keys, with_values = (3, 2) if scores.backward else (1, 1)
    product = Product(
        m=query.shape[2],
        n=key.shape[2],
        k=with_keys * query.shape[3] + with_values * value.shape[3],
        count=prod(query.shape[:2]),
        dtype=query.dtype,
        bytes=all_bytes(call),
        sizes=(),
        attention=scores,
        share=0.5 if scores.call.causal else 1.0,
    )
    if not scores.backward or query.dtype == "float32":
        return [product]
    # Extra kernels multiply each result by its gradient beforehand, and afterwards cast the
    # queries' gradient, which is accumulated in FP32.
    around = Stream(bytes=3 * query.bytes + 2 * 4 * query.elements, launches=3, kind=Kind.ATTENTION)
    return [product, around]


@rule("rnn rnn_backward")
def _rnn(call: Call) -> list[Kernel]:
    """cuDNN multiplies all of an RNN's inputs at once, but its hidden state once per time step."""
    data, steps = call.inputs[0], max(call.option("steps"), 1)
    tokens, backward = prod(data.shape[:-1]), call.name.endswith("backward")
    weights = [w for w in call.inputs[call.option("weights_from") :] if len(w.shape) == 2]
    kernels: list[Kernel] = []
    for index, weight in enumerate(weights):
        gates, width = weight.shape
        rounds = steps if index % 2 else 1
        rows = ceil(tokens / rounds)
        if backward:
            for_input = _layer(weight, rows, width, gates)
            kernels.append(replace(for_input, across=1, can_split=False, launches=rounds))
            kernels.append(replace(_layer(weight, gates, width, tokens), across=2))
        else:
            kernels.append(replace(_layer(weight, rows, gates, width), launches=rounds))
        if index % 2:
            moved = 4 * tokens * gates * weight.itemsize
            waits = Loop("recurrent_step", steps, serial=True)
            kernels.append(Stream(bytes=moved, launches=steps, kind=Kind.RNN))
            kernels.append(Stream(loops=(waits,), launches=0, kind=Kind.RNN))
    return kernels


def _layer(weight: Operand, m: int, n: int, k: int) -> Product:
    moved = (m * k + k * n + m * n) * weight.itemsize
    sizes = weight.shape
    return Product(m=m, n=n, k=k, dtype=weight.dtype, bytes=moved, sizes=sizes, recurrent=True)
