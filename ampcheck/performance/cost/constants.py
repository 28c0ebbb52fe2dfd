"""The cost model's constants, which are the same for every GPU and every model.

Most are fitted to the times of single ops on an H200, by `recordings/steps/fit.py`. Unless their
name says otherwise, costs are in cycles of one multiprocessor, so that they carry over to a GPU of
another size and clock speed.
"""

from dataclasses import dataclass, field
from typing import Any


def _from_ops(value: float, highest: float = float("inf")) -> Any:
    """Declares a constant that is fitted to recorded ops. `highest` is its physical limit."""
    return field(default=value, metadata={"highest": highest})


def _from_steps(value: float, lowest: float, highest: float) -> Any:
    """Declares a constant that no single op's time reveals.

    `benchmarks/fit.py` fits it to whole steps on other GPUs.
    """
    return field(default=value, metadata={"bounds": (lowest, highest)})


@dataclass(frozen=True, kw_only=True)
class Constants:
    """The cost model's constants. A `Loop` names one of them in `pace`, as its cycles per step."""

    kernel_us: float = _from_ops(1.72)
    """The minimum time for which any kernel occupies the GPU."""
    overlap: float = _from_ops(2.09, highest=8.0)
    """The p of the p-norm that combines a kernel's memory and compute times. 1 would add them, and
    infinity would take the longest.
    """

    # Pointwise kernels, in cycles per element of each operand.
    strided: float = _from_ops(0.198)
    """Applies when each element's address must be computed: after a broadcast, slice or permute."""
    cast: float = _from_ops(0.274)
    """Applies when operands of different dtypes are converted one element at a time."""
    strided_cast: float = _from_ops(0.299)
    crosswise: float = _from_ops(0.568)
    """Applies when neighbouring threads read different rows, as in a transposing copy."""
    transcendental: float = _from_ops(0.0959)
    compiled: float = _from_ops(0.132)
    """Applies in a kernel that Inductor fused."""
    random: float = _from_ops(0.335)
    """Cycles per random number."""
    list_launch: float = _from_ops(11100.0)
    """Cycles that a foreach launch waits for its last thread block, which has 65,536 elements."""

    # Reductions.
    reduced_row: float = _from_ops(80.6)
    """Cycles per row, when summing along the contiguous dimension."""
    reduced_element: float = _from_ops(0.465)
    """Cycles per element of a sum that cannot use vectorized loads."""
    partial_sum: float = _from_ops(141.0)
    """Cycles per partial sum of a column. The last thread block adds up all of them alone."""
    column_walk: float = _from_ops(699.0)
    """Cycles per value that one thread adds while it loops down a column."""
    softmax: float = _from_ops(0.236)
    layer_norm_row: float = _from_ops(333.0)
    layer_norm: float = _from_ops(0.331)
    layer_norm_backward_row: float = _from_ops(189.0)
    layer_norm_weight_row: float = _from_ops(7.3)
    """Cycles per row of the weight's gradient.

    One thread block per 32 columns loops over all rows.
    """

    # BatchNorm, in cycles per element. With channels first, one thread block loops over a channel.
    cudnn_norm: float = _from_ops(0.755)
    cudnn_norm_walk: float = _from_ops(0.951)
    cudnn_norm_backward: float = _from_ops(0.724)
    cudnn_norm_backward_walk: float = _from_ops(2.46)
    cudnn_norm_held: float = _from_ops(0.696)
    """Applies when a channel fits in shared memory, and so is read only once."""
    cudnn_norm_channels_last: float = _from_ops(0.513)
    native_norm: float = _from_ops(0.556)
    native_norm_walk: float = _from_ops(1.42)
    native_norm_plane: float = _from_ops(122.0)
    """Cycles per channel of each image."""
    native_norm_backward: float = _from_ops(1.66)
    native_norm_backward_walk: float = _from_ops(3.06)
    native_norm_channels_last: float = _from_ops(1.04)
    native_norm_channels_last_backward: float = _from_ops(0.703)

    embedding_backward: float = _from_ops(2.77)
    """Cycles per element of the rows that were looked up."""
    embedding_walk: float = _from_ops(93.2)
    """Cycles per row, when there are so few that one thread block handles them all."""
    window: float = _from_ops(0.408)
    """Cycles per element of each pooling window."""
    window_backward: float = _from_ops(2.47)
    """Cycles per input element, each of which searches for the windows that contain it."""

    # Matrix products.
    product_us: float = _from_ops(0.113)
    """A product's start-up time in addition to `kernel_us`, spent on barriers and first loads."""
    product_overlap: float = _from_ops(1.95, highest=8.0)
    """Like `overlap`, but combines a product's arithmetic with its main-memory traffic."""
    pipeline_depth: float = _from_ops(122.0)
    """The `depth` of a Tensor Core kernel. `Pipeline` explains this and the next three."""
    plain_depth: float = _from_ops(41.3)
    plain_elements_per_cycle: float = _from_ops(10.7)
    plain_ramp: float = _from_ops(0.162)
    tile_overlap_loss: float = _from_ops(0.0245, highest=1.0)
    """The fraction of a tile's arithmetic or load time, whichever is shorter, that is not hidden.
    """
    tile_bytes_per_cycle: float = _from_ops(23.1, highest=64.0)
    """The bytes per cycle that the L2 cache delivers to one multiprocessor."""
    convolution_bytes_per_cycle: float = _from_ops(56.6, highest=128.0)
    """The same rate for a convolution, whose overlapping windows also hit the L1 cache."""
    weight_gradient_bytes_per_cycle: float = _from_ops(39.1, highest=128.0)
    volume_feed: float = _from_ops(0.742, highest=1.0)
    """The factor on the previous two rates for Conv3d, whose windows overflow the L1 cache."""
    narrow_loads_per_cycle: float = _from_ops(3.77)
    """The load rate of a matmul whose rows are not 16-byte aligned, and so are loaded in pieces."""
    fp32_efficiency: float = _from_ops(0.895, highest=1.0)
    tf32_one_across: float = _from_ops(0.838, highest=1.0)
    """The efficiency of a TF32 product on Hopper when one matrix is not stored along k.

    Hopper must transpose such a matrix first.
    """
    tf32_both_across: float = _from_ops(0.612, highest=1.0)
    tf32_weight_gradient: float = _from_ops(0.522, highest=1.0)
    """The same efficiency for a convolution's weight gradient, which also gathers its windows."""
    tf32_recurrent: float = _from_ops(0.445, highest=1.0)
    """The same efficiency for one time step of an RNN's backward pass, which has few rows over
    which to amortize the transpose.
    """

    # Convolutions.
    transposed: float = _from_ops(0.372)
    """Cycles per element that cuDNN copies between channels first and channels last."""
    thin: float = _from_ops(0.0121)
    """Cycles per multiplication in a layer whose input has only an image's few channels."""
    depthwise: float = _from_ops(0.174)
    """Cycles per filter tap of each result in PyTorch's own depthwise kernel.

    The next two are for its gradients.
    """
    depthwise_image: float = _from_ops(0.283)
    depthwise_weight: float = _from_ops(0.337)
    cudnn_depthwise: float = _from_ops(0.0507)
    cudnn_depthwise_fp32: float = _from_ops(0.0852)
    cudnn_depthwise_fp32_weight: float = _from_ops(1.1)

    # Attention, in cycles per score.
    score: float = _from_ops(0.0764)
    score_backward: float = _from_ops(0.23)
    score_dropout: float = _from_ops(0.197)
    score_mask: float = _from_ops(0.102)
    efficient_score_dropout: float = _from_ops(0.801)
    attention_ramp: float = _from_ops(0.47)
    """Has the same meaning as `Pipeline.ramp`."""
    efficient_attention_efficiency: float = _from_ops(0.401, highest=1.0)

    recurrent_step: float = _from_ops(799.0)
    """Cycles that one time step of an RNN waits for the previous one."""

    host_us_per_op: float = _from_steps(23.3, 5.0, 40.0)
    """The host's time per op on a typical server. It is used if the profile has no figure."""
    cudnn_host_ops: float = _from_steps(5.85, 0.0, 8.0)
    """The host's cost of describing a convolution to cuDNN and finding its plan, in plain ops."""
    plain_convolution_efficiency: float = _from_steps(0.8, 0.5, 1.0)
    """The speed of a convolution without Tensor Cores, relative to a matmul of the same size."""

    # These are not fitted. They come from the hardware's design, or from judgement.
    winograd_gain: float = 2.25
    """The speed-up of 3 x 3 filters without Tensor Cores: Winograd's F(2x2, 3x3) needs 16
    multiplications instead of 36.
    """
    widening_efficiency: float = 0.8
    """The efficiency of a 16-bit convolution without Tensor Cores, which converts values to FP32.
    """
    shared_pipe_efficiency: float = 0.72
    """FP32 efficiency from compute capability 8.6, where half the FP32 lanes also do integer work.
    """
    older_kernel_efficiency: float = 0.65
    """The fraction of Hopper's Tensor Core rate that a kernel written for Ampere reaches."""
    flash_efficiency: float = 0.85
    """The efficiency of the products in flash and cuDNN attention. The softmax is counted apart."""
    bookkeeping_share: float = 0.2
    """The host's time for a view, or for one tensor of a foreach op, relative to a kernel launch.
    """
    bus_gb_s: float = 12.0
    """The bandwidth of PCIe 3.0 x16."""


CONSTANTS = Constants()
