"""The cost model's constants. They hold for every GPU and every model."""

from dataclasses import dataclass, field
from typing import Any


def _fitted(value: float, lowest: float, highest: float) -> Any:
    """A constant that `benchmarks/fit.py` may move, within what is physically possible."""
    return field(default=value, metadata={"bounds": (lowest, highest)})


@dataclass(frozen=True, kw_only=True)
class Constants:
    overlap_loss: float = _fitted(0.58, 0.0, 1.0)
    """The part of the shorter of arithmetic and memory traffic that the longer does not hide."""
    indexed_per_cycle: float = _fitted(1.97, 1.0, 4.0)
    """Elements that one multiprocessor gets through where it works out each one's address."""
    transposed_share: float = _fitted(0.6, 0.3, 1.0)
    """Of a convolution's operands in the wrong layout, the part that cuDNN copies."""
    host_us_per_op: float = _fitted(22.9, 5.0, 40.0)
    """On a typical server, for a profile that has no figure of its own."""
    cudnn_host_ops: float = _fitted(5.05, 0.0, 8.0)
    """Describing a convolution to cuDNN and finding its plan, in units of one plain op."""

    kernel_us: float = 4.0
    """The least that a kernel occupies the GPU."""
    tile_bytes_per_cycle: float = 32.0
    """What the L2 cache delivers to one multiprocessor: a sector."""
    winograd_gain: float = 2.25
    """For 3 x 3 filters off the Tensor Cores: F(2x2, 3x3) has 16 products for 36."""
    widening_efficiency: float = 0.8
    """Of a 16-bit convolution off the Tensor Cores, which converts each value to FP32."""
    fp32_efficiency: float = 0.9
    tile_overlap_loss: float = 0.2
    """As `overlap_loss`, for a tile's loads from the L2 cache, which double buffering hides."""
    shared_pipe_efficiency: float = 0.72
    """From compute capability 8.6 half of the FP32 lanes also do the integer work."""
    flash_efficiency: float = 0.55
    efficient_attention_efficiency: float = 0.35
    depthwise_efficiency: float = 0.15
    unaligned_efficiency: float = 0.5
    """Of a matmul whose rows do not start on 16 bytes, so that it loads them in small pieces."""
    bookkeeping_share: float = 0.2
    """The host's time for a view, or for one tensor of a list, against that for a launch."""
    bus_gb_s: float = 12.0
    """What PCIe 3.0 x16 delivers."""


CONSTANTS = Constants()
