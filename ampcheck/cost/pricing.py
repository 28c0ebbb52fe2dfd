"""How long one kernel occupies one GPU."""

from math import ceil, prod

from ampcheck.cost.constants import CONSTANTS, Constants
from ampcheck.cost.trace import HALF
from ampcheck.cost.units import obstacle
from ampcheck.cost.work import Product, Stream
from ampcheck.hardware.modes import Mode
from ampcheck.hardware.profile import Profile

IMAGE_CHANNELS = 4
_TILES = ((256, 128), (128, 128), (256, 64), (128, 64), (64, 64), (128, 32), (64, 16))
_SHARED_LOADS = {9: 2, 10: 4}
"""Hopper and Blackwell send one load to a cluster of this many multiprocessors."""
_PIPELINE_DEPTH = 32
"""Steps along k that a tile spends filling its pipeline and writing its result."""
_SHORTEST_SPLIT = 256
"""A product with too few tiles for the GPU is split along k, into parts no shorter than this."""


def fp32_lanes(capability: tuple[int, int]) -> int:
    """In one multiprocessor, from the CUDA programming guide's throughput table."""
    if capability < (5, 0):
        return 192
    return 64 if capability == (6, 0) or (7, 0) <= capability <= (8, 0) else 128


class Pricer:
    def __init__(self, profile: Profile, mode: Mode, constants: Constants = CONSTANTS) -> None:
        self.profile, self.mode, self.constants = profile, mode, constants
        self._bandwidth = profile.bandwidth_gb_s * 1e9 * profile.bandwidth_efficiency
        self._fp32 = profile.fp32_tflops * 1e12 * profile.sustained_clock
        # Cycles in a second, summed over the multiprocessors.
        self._cycles = self._fp32 / (2 * fp32_lanes(profile.capability))

    def seconds(self, kernel: Stream | Product) -> float:
        least = self.constants.kernel_us * 1e-6
        if isinstance(kernel, Stream):
            return kernel.launches * least + self._stream(kernel.bytes, kernel.indexed)
        return kernel.launches * (least + self._product(kernel))

    def transposes(self, product: Product) -> bool:
        """Whether cuDNN copies the operands to NHWC for the Tensor Cores."""
        if product.convolution is None or product.convolution.channels_last:
            return False
        return obstacle(product, self.profile, self.mode) is None

    def _stream(self, moved: float, indexed: float) -> float:
        issuing = indexed / (self._cycles * self.constants.indexed_per_cycle)
        return self._overlapped(moved / self._bandwidth, issuing)

    def _overlapped(self, first: float, second: float) -> float:
        return max(first, second) + self.constants.overlap_loss * min(first, second)

    def _product(self, product: Product) -> float:
        if obstacle(product, self.profile, self.mode):
            return self._on_unit(product, on_tensor_cores=False)
        seconds = self._on_unit(product, on_tensor_cores=True)
        if product.attention:
            return seconds
        # The libraries keep a plain kernel where that is the faster one.
        return min(seconds, self._on_unit(product, on_tensor_cores=False))

    def _on_unit(self, product: Product, on_tensor_cores: bool) -> float:
        rate = self._tensor_rate(product) if on_tensor_cores else self._plain_rate(product)
        convolution, moving = product.convolution, product.bytes / self._bandwidth
        if product.attention:
            return self._overlapped(product.flops / self._attention_rate(product, rate), moving)
        if convolution and convolution.depthwise:
            efficiency = self.constants.depthwise_efficiency
            return self._overlapped(product.flops / (rate * efficiency), moving)
        arithmetic = self._tiled(product, rate) * self._penalty(product, on_tensor_cores)
        seconds = self._overlapped(arithmetic, moving)
        # Tensor Core kernels work in NHWC and the others in NCHW; cuDNN copies what is not.
        if convolution and convolution.channels_last != on_tensor_cores:
            copied = self.constants.transposed_share * product.bytes
            seconds += self.seconds(Stream(bytes=2 * copied, launches=3))
        if convolution and on_tensor_cores:
            # It also copies each operand whose channels it pads. An image's have special kernels.
            padded = sum(size > IMAGE_CHANNELS for size in product.unaligned_sizes)
            seconds += self.seconds(Stream(bytes=padded * product.bytes, launches=padded))
        return seconds

    def _tensor_rate(self, product: Product) -> float:
        profile = self.profile
        tflops = profile.tensor_tflops if product.dtype in HALF else profile.tf32_tflops
        return tflops * 1e12 * profile.sustained_clock

    def _plain_rate(self, product: Product) -> float:
        """Without Tensor Cores PyTorch computes 16-bit products in FP32 as well."""
        capability, constants = self.profile.capability, self.constants
        # Kepler cannot feed a third of its lanes either.
        shares_pipe = (capability >= (8, 6) and capability[0] not in (9, 10)) or capability < (5, 0)
        efficiency = constants.shared_pipe_efficiency if shares_pipe else constants.fp32_efficiency
        if product.dtype == "float64":
            has_fp64 = capability[1] == 0 and 6 <= capability[0] <= 10
            efficiency /= 2 if has_fp64 else 32
        return self._fp32 * efficiency

    def _attention_rate(self, product: Product, rate: float) -> float:
        assert product.attention is not None
        profile, constants = self.profile, self.constants
        if product.attention.backend(profile) != "efficient":
            return rate * constants.flash_efficiency
        if product.dtype == "float32" and profile.tf32_tflops:
            # It splits each FP32 product into three in TF32, whatever the TF32 switch says.
            rate = self._tensor_rate(product) / 3
        elif obstacle(product, profile, self.mode):
            return rate * constants.flash_efficiency
        return rate * constants.efficient_attention_efficiency

    def _tiled(self, product: Product, rate: float) -> float:
        """With the best tile: large ones reuse what they load, small ones waste less at edges."""
        processors = self.profile.multiprocessors
        sharing = _SHARED_LOADS.get(self.profile.capability[0], 1)
        feed = self._cycles * self.constants.tile_bytes_per_cycle * sharing
        long, short = max(product.m, product.n), min(product.m, product.n)
        best = float("inf")
        for rows, columns in _TILES:
            tiles = max(1, product.count * ceil(long / rows) * ceil(short / columns))
            splits = max(1, min(processors // tiles, product.k // _SHORTEST_SPLIT))
            waves = ceil(tiles * splits / processors)
            parts = 2 * rows * columns / rate, (rows + columns) * product.itemsize / feed
            step = max(parts) + self.constants.tile_overlap_loss * min(parts)
            best = min(best, waves * processors * step * (product.k / splits + _PIPELINE_DEPTH))
        return best

    def _penalty(self, product: Product, on_tensor_cores: bool) -> float:
        constants, convolution = self.constants, product.convolution
        if convolution is None:
            unaligned = on_tensor_cores and product.unaligned_sizes
            return 1 / constants.unaligned_efficiency if unaligned else 1.0
        if on_tensor_cores:
            return _padding(product)
        winograd = convolution.filter == (3, 3) and not convolution.strided
        gain = constants.winograd_gain if winograd else 1.0
        widening = constants.widening_efficiency if product.dtype in HALF else 1.0
        return 1 / (gain * widening)


def _padding(product: Product) -> float:
    """cuDNN pads channels to a multiple of 16 bytes, or to 4 for an image."""
    multiple = 16 // product.itemsize
    return prod(
        (IMAGE_CHANNELS if size <= IMAGE_CHANNELS else ceil(size / multiple) * multiple) / size
        for size in product.unaligned_sizes
    )
