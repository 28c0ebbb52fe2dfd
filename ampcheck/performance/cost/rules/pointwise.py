"""Rules for elementwise ops: arithmetic, copies, fills and the optimizers' foreach ops."""

from math import ceil

from ampcheck.performance.cost.rules.table import all_bytes, device_bytes, largest, rule
from ampcheck.performance.cost.trace import HALF, Call, Operand
from ampcheck.performance.cost.work import Kernel, Kind, Loop, Stream

_TRANSCENDENTAL = ("gelu", "erf", "mish", "softplus", "log_sigmoid", "binary_cross_entropy")
"""Name prefixes of the ops that are bound by arithmetic rather than by memory in 16 bits."""
# The limits of one foreach launch (MultiTensorApply.cuh). It takes between 30 and 110 tensors,
# depending on how many lists the op has.
_TENSORS_PER_LAUNCH, _CHUNKS_PER_LAUNCH, _CHUNK = 48, 320, 65_536


@rule("""_to_copy clone native_dropout_backward where masked_fill
    gelu gelu_backward silu_backward elu_backward hardtanh_backward hardswish hardswish_backward
    hardsigmoid_backward leaky_relu leaky_relu_backward softplus_backward mish_backward glu
    glu_backward log_sigmoid_forward log_sigmoid_backward _prelu_kernel _prelu_kernel_backward
    floor_divide complex polar mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward
    huber_loss huber_loss_backward binary_cross_entropy_backward _amp_update_scale
    rrelu_with_noise _assert_async""")
def pointwise(call: Call) -> list[Kernel]:
    """An elementwise kernel.

    It is vectorized only if all operands share shape, dtype and layout.
    """
    operands = [operand for operand in call.inputs + call.outputs if not operand.on_host]
    paces = [_addressing(call, operands)]
    if call.name.startswith(_TRANSCENDENTAL):
        paces.append("transcendental")
    steps = largest(call).elements * len(operands)
    loops = tuple(Loop(pace, steps) for pace in paces if pace)
    return [Stream(bytes=all_bytes(call), loops=loops, kind=Kind.POINTWISE)]


def _addressing(call: Call, operands: list[Operand]) -> str | None:
    """Returns the constant for the TensorIterator loop that runs (CUDALoops.cuh), or None if it is
    the vectorized one.

    The loop depends on the operands' strides and dtypes.
    """
    whole = largest(call)
    orders = {o.inner for o in operands if o.shape == whole.shape and not o.broadcast}
    if len(orders) > 1:
        return "crosswise"
    casts = len({operand.dtype for operand in operands} - {"bool"}) > 1
    if not all(operand.dense and operand.elements == whole.elements for operand in operands):
        return "strided_cast" if casts else "strided"
    # Downcasts from FP32 have vectorized kernels of their own, but upcasts do not.
    narrows = len(operands) == 2 and operands[0].dtype == "float32" and operands[1].dtype in HALF
    return "cast" if casts and not narrows else None


@rule("copy")
def _copy(call: Call) -> list[Kernel]:
    return pointwise(call._replace(inputs=call.inputs[1:]))


@rule("cat stack")
def _concatenate(call: Call) -> list[Kernel]:
    """Dense inputs of one dtype use a vectorized kernel. Others are copied element by element."""
    result = call.outputs[0]
    is_plain = all(
        operand.dense and (operand.dtype, operand.inner) == (result.dtype, result.inner)
        for operand in call.inputs
    )
    loops = () if is_plain else (Loop("strided", 2 * result.elements),)
    return [Stream(bytes=all_bytes(call), loops=loops, kind=Kind.POINTWISE)]


@rule("select_backward slice_backward diagonal_backward constant_pad_nd")
def _into_a_blank(call: Call) -> list[Kernel]:
    """These ops fill the result, and then copy the input into a part of it."""
    source = call.inputs[0]
    loop = Loop("strided", 2 * source.elements)
    return [*_write_only(call), Stream(bytes=2 * source.bytes, loops=(loop,), kind=Kind.POINTWISE)]


@rule("""zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full zero fill
    scalar_tensor arange linspace eye _efficientzerotensor""")
def _write_only(call: Call) -> list[Kernel]:
    return [Stream(bytes=device_bytes(call.outputs), kind=Kind.POINTWISE)]


@rule("""native_dropout rand randn randint randperm rand_like randn_like randint_like normal
    uniform bernoulli exponential random""")
def _random(call: Call) -> list[Kernel]:
    moved = all_bytes(call) if call.name == "native_dropout" else device_bytes(call.outputs)
    loop = Loop("random", call.outputs[0].elements)
    return [Stream(bytes=moved, loops=(loop,), kind=Kind.POINTWISE)]


@rule("compiled")
def _fused_by_inductor(call: Call) -> list[Kernel]:
    loop = Loop("compiled", sum(operand.elements for operand in call.inputs + call.outputs))
    return [Stream(bytes=all_bytes(call), loops=(loop,), kind=Kind.COMPILED)]


def on_lists(call: Call) -> list[Kernel]:
    """The rule for foreach ops and fused optimizers, which process many tensors per launch."""
    tensors = call.outputs or call.inputs
    if call.name.startswith("_foreach_norm"):
        tensors = call.inputs
    if call.name.startswith("_fused_"):
        tensors = tensors[: len(tensors) // 4 or 1]  # Weights, gradients and state share chunks.
    chunks = sum(ceil(tensor.elements / _CHUNK) for tensor in tensors)
    launches = ceil(max(len(tensors) / _TENSORS_PER_LAUNCH, chunks / _CHUNKS_PER_LAUNCH, 1))
    fullest = min(1.0, max(tensor.elements for tensor in tensors) / _CHUNK)
    tails = Loop("list_launch", launches * fullest, serial=True)
    return [
        Stream(bytes=all_bytes(call), launches=launches, kind=Kind.LISTS),
        Stream(loops=(tails,), launches=0, kind=Kind.LISTS),
    ]
