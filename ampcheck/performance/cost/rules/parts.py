"""Adds the ops that an op's CUDA implementation calls internally, which a CPU trace cannot see."""

from math import prod

from ampcheck.performance.cost.trace import Call, Operand
from ampcheck.performance.cost.work import VECTOR_BYTES

_POINTWISE = (("pointwise", True),)
_ZEROED_FIRST = """nll_loss_backward nll_loss2d_backward embedding_dense_backward
    _embedding_bag_backward max_pool2d_with_indices_backward max_pool3d_with_indices_backward
    mse_loss_backward"""


_WANT_CONTIGUOUS = {
    **dict.fromkeys(["native_layer_norm", "_fused_rms_norm", "_softmax", "_log_softmax"], 1),
    **dict.fromkeys(["_softmax_backward_data", "_log_softmax_backward_data"], 1),
    **dict.fromkeys(["native_layer_norm_backward", "native_group_norm_backward"], 2),
}
"""For each op, how many of its first inputs it copies if they are not contiguous."""
_CONVOLVED = {"convolution": 2, "_convolution": 2, "convolution_backward": 3}


def parts_of(call: Call) -> list[Call]:
    """Returns the call together with its internal ops, as a GPU profiler would list them."""
    if call.option("compiled"):
        return _with_helpers(_as_inductor_calls_it(call))
    return [*_copies(call), *_with_helpers(call)]


def _as_inductor_calls_it(call: Call) -> Call:
    """Returns the call as Inductor makes it: Conv2d in channels last, matmul rows padded to 16
    bytes.
    """

    def changed(operand: Operand) -> Operand:
        if call.name in _CONVOLVED and len(operand.shape) == 4:
            return operand._replace(inner=1, dense=True)
        if call.name in ("mm", "addmm"):
            grain = VECTOR_BYTES // operand.itemsize
            return operand._replace(shape=tuple(size + -size % grain for size in operand.shape))
        return operand

    inputs, outputs = (tuple(map(changed, side)) for side in (call.inputs, call.outputs))
    return call._replace(inputs=inputs, outputs=outputs)


def scratch_of(parts: list[Call]) -> int:
    """Returns the bytes of the temporary tensors that the parts pass to each other."""
    return sum(part.outputs[0].bytes for part in parts if part.option("temporary"))


def _temporary(name: str, inputs: tuple[Operand, ...], result: Operand) -> Call:
    return Call(name, inputs, (result,), (*_POINTWISE, ("temporary", True)))


def _copies(call: Call) -> list[Call]:
    """Returns a copy op for each input that does not have the memory layout the kernel needs."""
    inputs, inner = list(call.inputs[: _WANT_CONTIGUOUS.get(call.name, 0)]), -1
    if call.name in _CONVOLVED:
        *inputs, weight = call.inputs[: _CONVOLVED[call.name]]
        inner = 1 if weight.channels_last or inputs[-1].channels_last else -1
    return [
        _temporary("clone", (operand,), Operand(*operand[:3], inner=inner))
        for operand in inputs
        if not operand.dense or (operand.inner != inner and _has_two_orders(operand))
    ]


def _has_two_orders(operand: Operand) -> bool:
    """Whether channels first and last differ. With one channel or one pixel, they do not."""
    return len(operand.shape) < 3 or min(operand.shape[1], prod(operand.shape[2:])) > 1


def _with_helpers(call: Call) -> list[Call]:
    if call.name == "_safe_softmax":
        return _safe_softmax(call)
    if call.name == "_softmax_backward_data":
        return [_temporary("mul", call.inputs, call.inputs[1]), call]
    if call.name in ("convolution", "_convolution") and len(call.inputs) > 2:
        result = call.outputs[0]
        return [call, Call("add_", (result, call.inputs[2]), (result,), _POINTWISE)]
    if call.name == "convolution_backward" and call.option("output_mask")[2]:
        gradient = call.inputs[0]
        return [call, _sum(gradient, (0, *range(2, len(gradient.shape))))]
    if call.name == "attention_backward" and call.inputs[0].dtype == "float32":
        # The memory-efficient kernel leaves the sum of each result times its gradient to PyTorch.
        result = Operand(call.inputs[0].shape, "float32", 4)
        return [_temporary("mul", (result, result), result), _sum(result, (-1,)), call]
    if call.name in _ZEROED_FIRST.split():
        return [Call("fill_", call.outputs[:1], call.outputs[:1]), call]
    if call.name in ("mse_loss", "smooth_l1_loss", "huber_loss") and not call.outputs[0].shape:
        each = call.inputs[0]
        return [call._replace(outputs=(each,)), _sum(each, ())._replace(name="mean")]
    return [call]


def _safe_softmax(call: Call) -> list[Call]:
    """Expands `_safe_softmax` into a softmax and the ops that zero each fully masked row."""
    scores, result = call.inputs[0], call.outputs[0]
    masked = Operand(scores.shape, "bool", 1)
    rows = _sum(masked, (call.option("dim"),))._replace(name="all")
    return [
        Call("_softmax", (scores,), (result,), (*call.options, ("temporary", True))),
        _temporary("isneginf", (scores,), masked),
        rows,
        Call("where", (rows.outputs[0], result), (result,), _POINTWISE),
    ]


def _sum(operand: Operand, dims: tuple[int, ...]) -> Call:
    rank = len(operand.shape)
    summed = {dim % rank for dim in dims} or range(rank)
    kept = tuple(size for dim, size in enumerate(operand.shape) if dim not in summed)
    result = Operand(kept, operand.dtype, operand.itemsize)
    return Call("sum", (operand,), (result,), (("dim", dims),))
