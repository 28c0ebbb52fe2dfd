"""The cost model's constants. They hold for every GPU and every model.

Most are fitted to the time of single ops on an H200, by `recordings/steps/fit.py`. They count the
cycles of one multiprocessor, so that they carry over to a GPU of another size and clock.
"""

from dataclasses import dataclass, field
from typing import Any


def _from_ops(value: float, highest: float = float("inf")) -> Any:
    """Fitted to recorded ops. `highest` is what is physically possible."""
    return field(default=value, metadata={"highest": highest})


def _from_steps(value: float, lowest: float, highest: float) -> Any:
    """Fitted to whole steps on other GPUs, by `benchmarks/fit.py`: no op's time shows it."""
    return field(default=value, metadata={"bounds": (lowest, highest)})


@dataclass(frozen=True, kw_only=True)
class Constants:
    """A `Loop` names one of these as its pace."""

    kernel_us: float = _from_ops(1.72)
    """The least that a kernel occupies the GPU."""
    overlap: float = _from_ops(2.09, highest=8.0)
    """A kernel's limits combine as this norm: 1 would add them, and infinity take the longest."""

    # Pointwise kernels, for each element of each operand.
    strided: float = _from_ops(0.198)
    """Where each element's address is worked out: after a broadcast, a slice or a permutation."""
    cast: float = _from_ops(0.274)
    """Where operands of several dtypes are converted one element at a time."""
    strided_cast: float = _from_ops(0.299)
    crosswise: float = _from_ops(0.568)
    """Where neighbouring threads read different rows, as in a transposing copy."""
    transcendental: float = _from_ops(0.0959)
    compiled: float = _from_ops(0.132)
    """In a kernel that Inductor fused."""
    random: float = _from_ops(0.335)
    """For each random number."""
    list_launch: float = _from_ops(11100.0)
    """An op on lists gives each thread block 65,536 elements; a launch waits for the last."""

    # Reductions.
    reduced_row: float = _from_ops(80.6)
    """For each row that is summed along memory."""
    reduced_element: float = _from_ops(0.465)
    """For each element of a sum that cannot load vectors."""
    partial_sum: float = _from_ops(141.0)
    """For each thread block's partial sum of a column, which the last block adds up alone."""
    column_walk: float = _from_ops(699.0)
    """For each value that one thread adds up on its way down a column."""
    softmax: float = _from_ops(0.236)
    layer_norm_row: float = _from_ops(333.0)
    layer_norm: float = _from_ops(0.331)
    layer_norm_backward_row: float = _from_ops(189.0)
    layer_norm_weight_row: float = _from_ops(7.3)
    """The weight's gradient walks down all rows in one thread block for each 32 columns."""

    # BatchNorm, for each element. With channels first, one thread block walks a whole channel.
    cudnn_norm: float = _from_ops(0.755)
    cudnn_norm_walk: float = _from_ops(0.951)
    cudnn_norm_backward: float = _from_ops(0.724)
    cudnn_norm_backward_walk: float = _from_ops(2.46)
    cudnn_norm_held: float = _from_ops(0.696)
    """Where a channel fits in shared memory, and is read only once."""
    cudnn_norm_channels_last: float = _from_ops(0.513)
    native_norm: float = _from_ops(0.556)
    native_norm_walk: float = _from_ops(1.42)
    native_norm_plane: float = _from_ops(122.0)
    """For each image of each channel."""
    native_norm_backward: float = _from_ops(1.66)
    native_norm_backward_walk: float = _from_ops(3.06)
    native_norm_channels_last: float = _from_ops(1.04)
    native_norm_channels_last_backward: float = _from_ops(0.703)

    embedding_backward: float = _from_ops(2.77)
    """For each element of the rows that were looked up."""
    embedding_walk: float = _from_ops(93.2)
    """For each row, where there are so few that one thread block takes them all."""
    window: float = _from_ops(0.408)
    """For each element of each pooling window."""
    window_backward: float = _from_ops(2.47)
    """For each element of the image, which looks for the windows that hold it."""

    # Matrix products.
    product_us: float = _from_ops(0.113)
    """What a product takes beyond `kernel_us` before its first result: barriers and first loads."""
    product_overlap: float = _from_ops(1.95, highest=8.0)
    """As `overlap`, for a product's arithmetic and its traffic with main memory."""
    pipeline_depth: float = _from_ops(122.0)
    """Of a Tensor Core kernel. `Pipeline` explains this and the next three."""
    plain_depth: float = _from_ops(41.3)
    plain_elements_per_cycle: float = _from_ops(10.7)
    plain_ramp: float = _from_ops(0.162)
    tile_overlap_loss: float = _from_ops(0.0245, highest=1.0)
    """The part of the shorter of a tile's arithmetic and its loads that is not hidden."""
    tile_bytes_per_cycle: float = _from_ops(23.1, highest=64.0)
    """What the L2 cache delivers to one multiprocessor."""
    convolution_bytes_per_cycle: float = _from_ops(56.6, highest=128.0)
    """The same for a convolution, whose overlapping windows also hit the L1 cache."""
    weight_gradient_bytes_per_cycle: float = _from_ops(39.1, highest=128.0)
    volume_feed: float = _from_ops(0.742, highest=1.0)
    """What is left of those two for Conv3d, whose windows span more than the L1 cache holds."""
    narrow_loads_per_cycle: float = _from_ops(3.77)
    """Of a matmul whose rows do not start on 16 bytes, so that it loads them in small pieces."""
    fp32_efficiency: float = _from_ops(0.895, highest=1.0)
    tf32_one_across: float = _from_ops(0.838, highest=1.0)
    """Hopper multiplies TF32 only along k, and first turns a matrix that is stored otherwise."""
    tf32_both_across: float = _from_ops(0.612, highest=1.0)
    tf32_weight_gradient: float = _from_ops(0.522, highest=1.0)
    """The same for a convolution's weight, whose windows are gathered as well."""
    tf32_recurrent: float = _from_ops(0.445, highest=1.0)
    """The same for one time step of an RNN's backward pass, which has few rows to share it."""

    # Convolutions.
    transposed: float = _from_ops(0.372)
    """For each element that cuDNN copies between channels first and channels last."""
    thin: float = _from_ops(0.0121)
    """For each multiplication of a layer that takes an image's few channels."""
    depthwise: float = _from_ops(0.174)
    """PyTorch's own kernel, for each tap of each result; and so on for the two gradients."""
    depthwise_image: float = _from_ops(0.283)
    depthwise_weight: float = _from_ops(0.337)
    cudnn_depthwise: float = _from_ops(0.0507)
    cudnn_depthwise_fp32: float = _from_ops(0.0852)
    cudnn_depthwise_fp32_weight: float = _from_ops(1.1)

    # Attention, for each score.
    score: float = _from_ops(0.0764)
    score_backward: float = _from_ops(0.23)
    score_dropout: float = _from_ops(0.197)
    score_mask: float = _from_ops(0.102)
    efficient_score_dropout: float = _from_ops(0.801)
    attention_ramp: float = _from_ops(0.47)
    """As a `Pipeline`'s ramp."""
    efficient_attention_efficiency: float = _from_ops(0.401, highest=1.0)

    recurrent_step: float = _from_ops(799.0)
    """What one time step of an RNN waits for the step before it."""

    host_us_per_op: float = _from_steps(23.3, 5.0, 40.0)
    """On a typical server, for a profile that has no figure of its own."""
    cudnn_host_ops: float = _from_steps(5.85, 0.0, 8.0)
    """Describing a convolution to cuDNN and finding its plan, in units of one plain op."""
    plain_convolution_efficiency: float = _from_steps(0.8, 0.5, 1.0)
    """Of a convolution off the Tensor Cores, against a matmul of its size."""

    # Set from the hardware's design, or by judgement.
    winograd_gain: float = 2.25
    """For 3 x 3 filters off the Tensor Cores: F(2x2, 3x3) has 16 products for 36."""
    widening_efficiency: float = 0.8
    """Of a 16-bit convolution off the Tensor Cores, which converts each value to FP32."""
    shared_pipe_efficiency: float = 0.72
    """From compute capability 8.6 half of the FP32 lanes also do the integer work."""
    older_kernel_efficiency: float = 0.65
    """What a kernel written for Ampere's instructions gets of Hopper's Tensor Cores."""
    flash_efficiency: float = 0.85
    """Of the products inside flash and cuDNN attention, with the softmax priced apart."""
    bookkeeping_share: float = 0.2
    """The host's time for a view, or for one tensor of a list, against that for a launch."""
    bus_gb_s: float = 12.0
    """What PCIe 3.0 x16 delivers."""


CONSTANTS = Constants()
