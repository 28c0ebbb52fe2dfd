"""Estimates a matrix product's time, using the tile size that suits it best."""

from math import ceil
from typing import NamedTuple

from ampcheck.performance.cost.pricing.rates import Rates, fp32_lanes, overlapped
from ampcheck.performance.cost.work import VECTOR_BYTES, Product

TILES = ((256, 128), (128, 128), (256, 64), (128, 64), (64, 64), (256, 32), (128, 32), (64, 16))
_FURTHER_TILES = ((192, 192), (192, 128), (96, 64))
"""cuBLAS has these tile sizes only for 16-bit matrices, and only with Hopper's instructions."""
_SHARED_LOADS = {9: 2, 10: 4}
"""By major compute capability: how many multiprocessors share a load on Hopper and Blackwell."""
_MOST_WAVES_SPLIT = 4
"""A product with too few tiles is split along k, to fill up to this many whole waves."""
_SHORTEST_PLAIN_SPLIT = 512
"""The shortest part into which k is split in FP32. In the recordings, cuBLAS split only long k."""


class Pipeline(NamedTuple):
    """How fast a family of matmul kernels processes its tiles."""

    flops: float
    """The arithmetic rate of the whole GPU, in FLOP/s."""
    feed: float
    """The bytes that one multiprocessor loads in a cycle."""
    depth: float
    """A tile's cost of filling the pipeline and writing its result, as extra steps along k."""
    ramp: float = 0.0
    """Extra waves of 128 x 128 tiles, for the time when too few threads run to hide latency."""
    tiles: tuple[tuple[int, int], ...] = TILES
    shortest_split: int = 256

    def times(self, efficiency: float) -> "Pipeline":
        return self._replace(flops=self.flops * efficiency, feed=self.feed * efficiency)


def seconds(rates: Rates, product: Product, on_tensor_cores: bool) -> float:
    """Returns the time of a matmul, without the fixed cost of starting its kernel."""
    plain = tiled(rates, product, plain_pipeline(rates, product))
    if not on_tensor_cores:
        return plain
    pipeline = tensor_pipeline(rates, product)
    if product.alignment < VECTOR_BYTES:
        feed = rates.constants.narrow_loads_per_cycle * product.alignment
        pipeline = pipeline._replace(flops=rates.older_kernel_flops(product), feed=feed)
    elif product.itemsize <= 2 and rates.has_new_instructions:
        pipeline = pipeline._replace(tiles=TILES + _FURTHER_TILES)
    else:
        pipeline = pipeline.times(tf32_efficiency(rates, product))
    # The libraries skip the Tensor Cores when a kernel without them is faster.
    return min(tiled(rates, product, pipeline), plain)


def plain_pipeline(rates: Rates, product: Product) -> Pipeline:
    """Returns the pipeline of kernels without Tensor Cores.

    Registers limit its load rate, so the elements per cycle depend on the FP32 lanes and not on the
    dtype.
    """
    constants = rates.constants
    elements = constants.plain_elements_per_cycle * fp32_lanes(rates.profile.capability) / 128
    feed = elements * product.itemsize
    return Pipeline(
        flops=rates.plain_flops(product),
        feed=feed,
        depth=constants.plain_depth,
        ramp=constants.plain_ramp,
        shortest_split=_SHORTEST_PLAIN_SPLIT,
    )


def tensor_pipeline(rates: Rates, product: Product) -> Pipeline:
    """Returns the pipeline of Tensor Core kernels."""
    feed = rates.constants.tile_bytes_per_cycle * _SHARED_LOADS.get(rates.profile.capability[0], 1)
    return Pipeline(rates.tensor_flops(product), feed, rates.constants.pipeline_depth)


def tf32_efficiency(rates: Rates, product: Product) -> float:
    """Returns the fraction of the TF32 rate that remains when Hopper must transpose an operand."""
    if product.dtype != "float32" or rates.profile.capability[0] != 9:
        return 1.0
    constants = rates.constants
    if product.convolution and product.across == 2:
        return constants.tf32_weight_gradient
    if product.recurrent and product.across == 1:
        return constants.tf32_recurrent
    return (1.0, constants.tf32_one_across, constants.tf32_both_across)[product.across]


def tiled(rates: Rates, product: Product, pipeline: Pipeline) -> float:
    """Returns the product's time with the best tile size and split along k.

    Large tiles reuse more of what they load, while small ones waste less at the edges.
    """
    processors, constants = rates.profile.multiprocessors, rates.constants
    element_seconds = product.itemsize / (rates.cycles * pipeline.feed)
    long, short = max(product.m, product.n), min(product.m, product.n)
    most_splits = product.k // pipeline.shortest_split if product.can_split else 1
    # Each part of a split product writes its sums in FP32, and a second kernel reads them.
    part_seconds = 2 * 4 * product.count * long * short / rates.bandwidth
    best = float("inf")
    for rows, columns in pipeline.tiles:
        tiles = max(1, product.count * ceil(long / rows) * ceil(short / columns))
        parts = 2 * rows * columns / pipeline.flops, (rows + columns) * element_seconds
        step = max(parts) + constants.tile_overlap_loss * min(parts)
        for splits in _splits(tiles, processors, most_splits):
            waves = ceil(tiles * splits / processors) + pipeline.ramp * 128 * 128 / (rows * columns)
            found = waves * processors * step * (product.k / splits + pipeline.depth)
            if splits > 1:
                found += constants.kernel_us * 1e-6 + splits * part_seconds
            best = min(best, found)
    return overlapped(constants.product_overlap, best, product.bytes / rates.bandwidth)


def _splits(tiles: int, processors: int, most: int) -> set[int]:
    """Returns the numbers of splits along k that are worth trying."""
    filling = (waves * processors // tiles for waves in range(1, _MOST_WAVES_SPLIT + 1))
    return {1, *(max(1, min(splits, most)) for splits in filling)}
