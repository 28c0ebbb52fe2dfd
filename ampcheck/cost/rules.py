"""A table from each op to the work that CUDA's kernels do for it."""

from collections.abc import Callable
from functools import lru_cache
from math import ceil, log2

from ampcheck.cost import products
from ampcheck.cost.products import Kernels
from ampcheck.cost.trace import Call, Operand
from ampcheck.cost.work import Stream, Work

Rule = Callable[[Call], Kernels]
RULES: dict[str, Rule] = {}

_TENSORS_PER_LAUNCH = 48
"""For ops on lists of tensors: between 110 and 30, by their depth (MultiTensorApply.cuh)."""
_NO_KERNEL = "view empty empty_like empty_strided new_empty new_empty_strided resize record_stream"
_WAITING = """_local_scalar_dense nonzero masked_select equal _unique2 unique_dim bincount
    unique_consecutive allclose is_nonzero _linalg_check_errors"""


@lru_cache(maxsize=50_000)
def work_of(call: Call) -> Work:
    name = call.name.removesuffix("_")
    operands = call.inputs + call.outputs
    if name in _NO_KERNEL.split() or all(operand.on_host for operand in operands):
        return Work(host="bookkeeping", tensors=len(call.outputs))
    if name in ("_to_copy", "copy") and _crosses_the_bus(call):
        return Work(transferred=call.outputs[0].bytes, waits=not call.option("non_blocking"))
    if name.startswith(("_foreach_", "_amp_foreach_", "_fused_")):
        return Work(kernels=tuple(_on_lists(call)), tensors=len(call.outputs) or len(call.inputs))
    rule = RULES.get(name, _pointwise if call.option("pointwise") else None)
    waits = name in _WAITING.split() or (name == "index" and call.inputs[-1].dtype == "bool")
    return Work(kernels=tuple((rule or _one_by_one)(call)), waits=waits, guessed=rule is None)


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _crosses_the_bus(call: Call) -> bool:
    source = call.inputs[-1]
    return source.on_host != call.outputs[0].on_host and bool(source.shape or not source.on_host)


def _bytes(operands: tuple[Operand, ...]) -> int:
    return sum(operand.bytes for operand in operands if not operand.on_host)


def _largest(call: Call) -> Operand:
    return max(call.inputs + call.outputs, key=lambda operand: operand.elements)


_rule("mm addmm bmm baddbmm addbmm mv addmv dot vdot _addmm_activation _int_mm")(products.matmul)
_rule("_grouped_mm")(products.grouped_matmul)
_rule("convolution _convolution")(products.convolution)
_rule("convolution_backward")(products.convolution_backward)
_rule("attention attention_backward")(products.attention)
_rule("rnn rnn_backward")(products.rnn)


@_rule("""_to_copy clone native_dropout native_dropout_backward where masked_fill
    gelu gelu_backward silu_backward elu_backward hardtanh_backward hardswish hardswish_backward
    hardsigmoid_backward leaky_relu leaky_relu_backward softplus_backward mish_backward glu
    glu_backward log_sigmoid_forward log_sigmoid_backward _prelu_kernel _prelu_kernel_backward
    floor_divide complex polar mse_loss_backward smooth_l1_loss_backward huber_loss_backward
    binary_cross_entropy_backward _amp_update_scale rrelu_with_noise _assert_async""")
def _pointwise(call: Call) -> Kernels:
    """Vectorised only where every operand has one shape and one order in memory."""
    operands = [operand for operand in call.inputs + call.outputs if not operand.on_host]
    layouts = {(operand.shape, operand.inner) for operand in operands}
    vectorised = len(layouts) == 1 and all(operand.dense for operand in operands)
    # Reading across the order in memory fetches sectors of which only a part is used.
    crosswise = len({operand.inner for operand in operands if operand.dense and operand.shape}) > 1
    indexed = 0 if vectorised else _largest(call).elements * (2 if crosswise else 1)
    return [Stream(bytes=_bytes(call.inputs + call.outputs), indexed=indexed)]


@_rule("copy")
def _copy(call: Call) -> Kernels:
    return _pointwise(call._replace(inputs=call.inputs[1:]))


@_rule("""zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full zero fill
    scalar_tensor arange linspace eye rand randn randint randperm rand_like randn_like randint_like
    normal uniform bernoulli exponential random _efficientzerotensor""")
def _write_only(call: Call) -> Kernels:
    return [Stream(bytes=_bytes(call.outputs))]


@_rule("""sum mean prod amax amin max min argmax argmin any all var std var_mean std_mean norm
    linalg_vector_norm logsumexp aminmax nansum count_nonzero cat stack equal allclose is_nonzero
    _local_scalar_dense _linalg_check_errors mse_loss smooth_l1_loss huber_loss
    binary_cross_entropy binary_cross_entropy_with_logits _weight_norm_interface
    _weight_norm_interface_backward select_backward slice_backward trace""")
def _one_pass(call: Call) -> Kernels:
    return [Stream(bytes=_bytes(call.inputs + call.outputs))]


@_rule("""_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data
    native_layer_norm _fused_rms_norm cumsum cumprod tril triu flip roll repeat constant_pad_nd
    repeat_interleave nonzero masked_select masked_scatter bincount histc multinomial im2col col2im
    pixel_shuffle pixel_unshuffle channel_shuffle unfold_backward diagonal_backward searchsorted
    bucketize isin _pack_padded_sequence as_strided_scatter slice_scatter select_scatter
    reflection_pad1d reflection_pad2d reflection_pad3d reflection_pad1d_backward
    reflection_pad2d_backward reflection_pad3d_backward replication_pad1d replication_pad2d
    replication_pad3d replication_pad1d_backward replication_pad2d_backward
    replication_pad3d_backward""")
def _one_by_one(call: Call) -> Kernels:
    return [Stream(bytes=_bytes(call.inputs + call.outputs), indexed=_largest(call).elements)]


_WINDOWS = """max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d
    _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa grid_sampler_2d grid_sampler_3d
    affine_grid_generator"""


@_rule(" ".join(f"{name} {name}_backward" for name in _WINDOWS.split()))
def _window(call: Call) -> Kernels:
    """Each element is visited from about four windows."""
    return [Stream(bytes=_bytes(call.inputs + call.outputs), indexed=4 * _largest(call).elements)]


@_rule("native_batch_norm _native_batch_norm_legit _batch_norm_with_update native_group_norm")
def _statistics_then_scale(call: Call) -> Kernels:
    data = call.inputs[0]
    return [Stream(bytes=3 * data.bytes, indexed=2 * _by_plane(data), launches=2)]


@_rule("""native_batch_norm_backward batch_norm_backward native_group_norm_backward
    native_layer_norm_backward _fused_rms_norm_backward""")
def _sums_then_gradient(call: Call) -> Kernels:
    """Reads the input and its gradient twice, and writes once."""
    data = call.inputs[0]
    return [Stream(bytes=5 * data.bytes, indexed=3 * _by_plane(data), launches=2)]


def _by_plane(data: Operand) -> int:
    """With channels last, neighbouring channels are handled together as vectors."""
    return 0 if data.channels_last else data.elements


@_rule("embedding index index_select gather take _unsafe_index _embedding_bag")
def _gather(call: Call) -> Kernels:
    """Reads only what it selects."""
    moved = _bytes(call.inputs[1:]) + 2 * _bytes(call.outputs)
    return [Stream(bytes=moved, indexed=call.outputs[0].elements)]


@_rule("""index_put _index_put_impl index_add index_copy index_fill scatter scatter_add
    scatter_reduce put""")
def _scatter(call: Call) -> Kernels:
    copied = 0 if call.name.endswith("_") else 2 * _bytes(call.outputs)
    values = call.inputs[-1]
    return [Stream(bytes=copied + 3 * _bytes(call.inputs[1:]), indexed=2 * values.elements)]


@_rule("embedding_dense_backward _embedding_bag_backward")
def _embedding_backward(call: Call) -> Kernels:
    """Zeroes the table, sorts the indices and sums by segment, in about ten kernels."""
    return [Stream(bytes=_bytes(call.outputs) + 3 * call.inputs[0].bytes, launches=10)]


@_rule("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward")
def _nll_loss(call: Call) -> Kernels:
    """Touches one score for each target; backward zeroes the rest."""
    targets = tuple(operand for operand in call.inputs if operand.dtype == "int64")
    return [Stream(bytes=2 * _bytes(targets) + _bytes(call.outputs), launches=2)]


@_rule(
    "sort topk kthvalue median _unique2 unique_dim unique_consecutive _fft_r2c _fft_c2r _fft_c2c"
)
def _several_passes(call: Call) -> Kernels:
    """Radix sorts and FFTs handle about eight bits of the length in each pass."""
    passes = max(1, ceil(log2(max(call.inputs[0].shape, default=1) + 1) / 8))
    moved, elements = _bytes(call.inputs + call.outputs), _largest(call).elements
    return [Stream(bytes=passes * moved, indexed=4 * passes * elements, launches=passes)]


def _on_lists(call: Call) -> Kernels:
    launches = ceil(max(len(call.outputs), 1) / _TENSORS_PER_LAUNCH)
    return [Stream(bytes=_bytes(call.inputs + call.outputs), launches=launches)]
