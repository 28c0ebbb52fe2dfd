"""Rules for BatchNorm, InstanceNorm (which runs as BatchNorm), GroupNorm, LayerNorm and RMSNorm."""

from math import prod

from ampcheck.performance.cost.rules.table import all_bytes, largest, rule
from ampcheck.performance.cost.trace import Call, Operand
from ampcheck.performance.cost.work import Kernel, Kind, Loop, Stream

_HELD_BYTES = 100 * 1024
"""The largest channel that cuDNN kept in shared memory in the recordings."""
_MOST_ROWS_WALKED = 64 * 1024
"""With more rows than this, LayerNorm computes the weight's gradient in parallel
(layer_norm_kernel.cu).
"""


def _uses_cudnn(data: Operand, weights: tuple[Operand, ...]) -> bool:
    """Whether BatchNorm uses cuDNN.

    It does only with FP32 weights, and never in bfloat16 (Normalization.cpp).
    """
    has_fp32_weights = bool(weights) and weights[0].dtype == "float32"
    return data.dtype != "bfloat16" and len(data.shape) >= 3 and has_fp32_weights


def _is_channels_last(data: Operand) -> bool:
    return data.inner == 1 or prod(data.shape[2:]) == 1


def _by_channel(data: Operand, pace: str) -> tuple[Loop, ...]:
    """One thread block loops over each channel, so few channels leave most of the GPU idle."""
    walk = Loop(f"{pace}_walk", data.elements / max(data.shape[1], 1), serial=True)
    return Loop(pace, data.elements), walk


def _stream(moved: float, *loops: Loop, launches: int = 1) -> Stream:
    return Stream(bytes=moved, loops=loops, launches=launches, kind=Kind.BATCH_NORM)


def _cudnn(data: Operand, pace: str, reads: int) -> list[Kernel]:
    """cuDNN's BatchNorm reads `reads` tensors once for the sums, and again for the result."""
    twice = (2 * reads + 1) * data.bytes
    if _is_channels_last(data):
        return [_stream(twice, Loop("cudnn_norm_channels_last", data.elements), launches=2)]
    if reads * data.bytes <= _HELD_BYTES * data.shape[1]:
        return [_stream((reads + 1) * data.bytes, Loop("cudnn_norm_held", reads * data.elements))]
    return [_stream(twice, *_by_channel(data, pace))]


@rule("""native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    _batch_norm_with_update _batch_norm_no_update""")
def _batch_norm(call: Call) -> list[Kernel]:
    data = call.inputs[0]
    scaling = Loop("strided", 2 * data.elements)
    if call.option("training") is False or "_no_" in call.name:
        return [Stream(bytes=2 * data.bytes, loops=(scaling,))]
    if _uses_cudnn(data, call.inputs[1:]):
        return _cudnn(data, "cudnn_norm", reads=1)
    if _is_channels_last(data):
        loop = Loop("native_norm_channels_last", data.elements)
        return [_stream(3 * data.bytes, loop, launches=3)]
    planes = Loop("native_norm_plane", data.shape[0] * data.shape[1])
    statistics = _stream(data.bytes, *_by_channel(data, "native_norm"), launches=2)
    walk = Loop("native_norm_walk", prod(data.shape[2:]), serial=True)  # A block for each plane.
    return [statistics, _stream(2 * data.bytes, scaling, planes, walk)]


@rule("native_batch_norm_backward batch_norm_backward")
def _batch_norm_backward(call: Call) -> list[Kernel]:
    data = call.inputs[1]
    # Without a weight, the next inputs are the statistics, and no weight gradient is requested.
    weights = call.inputs[2:] if len(call.outputs) > 1 else ()
    if call.option("train") is not False and _uses_cudnn(data, weights):
        return _cudnn(data, "cudnn_norm_backward", reads=2)
    if _is_channels_last(data):
        loop = Loop("native_norm_channels_last_backward", data.elements)
        return [_stream(5 * data.bytes, loop, launches=2)]
    return [_stream(5 * data.bytes, *_by_channel(data, "native_norm_backward"))]


@rule("native_group_norm")
def _group_norm(call: Call) -> list[Kernel]:
    """GroupNorm uses one thread block per group of each example, like BatchNorm's per channel."""
    data, groups = call.inputs[0], call.outputs[1].elements
    walk = Loop("native_norm_walk", data.elements / max(groups, 1), serial=True)
    return [
        Stream(bytes=data.bytes, loops=(Loop("native_norm", data.elements), walk), launches=2),
        Stream(bytes=2 * data.bytes, loops=(Loop("strided", 4 * data.elements),)),
    ]


@rule("native_group_norm_backward")
def _group_norm_backward(call: Call) -> list[Kernel]:
    """Sums over each channel of each image, then runs a pointwise kernel (group_norm_kernel.cu)."""
    data = call.inputs[1]
    planes = prod(data.shape[:2])
    sums = Loop("reduced_element", data.elements), Loop("layer_norm_backward_row", planes)
    return [
        Stream(bytes=2 * data.bytes, loops=sums, launches=4),
        Stream(bytes=3 * data.bytes, loops=(Loop("strided", 5 * data.elements),)),
    ]


def _rows(call: Call, data: Operand) -> int:
    return data.elements // max(prod(call.option("normalized_shape", data.shape[-1:])), 1)


@rule("native_layer_norm _fused_rms_norm")
def _layer_norm(call: Call) -> list[Kernel]:
    """LayerNorm uses one thread block per row, however short the row is."""
    data = call.inputs[0]
    loops = Loop("layer_norm_row", _rows(call, data)), Loop("layer_norm", data.elements)
    return [Stream(bytes=all_bytes(call), loops=loops, kind=Kind.LAYER_NORM)]


@rule("native_layer_norm_backward _fused_rms_norm_backward")
def _layer_norm_backward(call: Call) -> list[Kernel]:
    data = largest(call)
    rows = _rows(call, data)
    loop = Loop("layer_norm_backward_row", rows)
    kernels: list[Kernel] = [Stream(bytes=3 * data.bytes, loops=(loop,), kind=Kind.LAYER_NORM)]
    if any(0 < result.elements < data.elements for result in call.outputs):  # A weight's gradient.
        walked = rows if rows <= _MOST_ROWS_WALKED else 0
        walk = Loop("layer_norm_weight_row", walked, serial=True)
        kernels.append(Stream(bytes=2 * data.bytes, loops=(walk,), kind=Kind.LAYER_NORM))
    return kernels
