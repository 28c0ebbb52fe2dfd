"""What one GPU gets through in a second, and the time of kernels that only move data."""

from math import ceil

from ampcheck.hardware.profile import Profile
from ampcheck.performance.cost.constants import Constants
from ampcheck.performance.cost.trace import HALF
from ampcheck.performance.cost.work import ColumnSum, Loop, Product, Stream

# A column sum's thread block is 4 rows of 32 threads, each with 4 columns (Reduce.cuh).
_BLOCK_COLUMNS, _BLOCK_ROWS = 128, 4
_FEWEST_VALUES, _MOST_VALUES = 16, 256
"""How many values each of its threads adds up."""


def fp32_lanes(capability: tuple[int, int]) -> int:
    """In one multiprocessor, from the CUDA programming guide's throughput table."""
    if capability < (5, 0):
        return 192
    return 64 if capability == (6, 0) or (7, 0) <= capability <= (8, 0) else 128


def overlapped(norm: float, *seconds: float) -> float:
    """The time of a kernel with several limits: a little more than the longest of them."""
    return float(sum(part**norm for part in seconds) ** (1 / norm))


class Rates:
    """A profile's peaks, turned into what kernels reach."""

    def __init__(self, profile: Profile, constants: Constants) -> None:
        self.profile, self.constants = profile, constants
        self.bandwidth = profile.bandwidth_gb_s * 1e9 * profile.bandwidth_efficiency
        self._fp32 = profile.fp32_tflops * 1e12 * profile.sustained_clock
        # Cycles in a second, summed over the multiprocessors.
        self.cycles = self._fp32 / (2 * fp32_lanes(profile.capability))
        # Hopper and the large Blackwell chips have Tensor Core instructions of their own.
        self.has_new_instructions = profile.capability[0] in (9, 10)

    def tensor_flops(self, product: Product) -> float:
        profile = self.profile
        if product.is_fp8:
            # Every card with FP8 has twice its 16-bit rate, should the profile not say so.
            tflops = profile.fp8_tflops or 2 * profile.tensor_tflops
        elif product.dtype in HALF:
            tflops = profile.tensor_tflops
        else:
            tflops = profile.tf32_tflops
        return tflops * 1e12 * profile.sustained_clock

    def older_kernel_flops(self, product: Product) -> float:
        """The Tensor Cores' rate in a kernel that was written for Ampere or before."""
        share = self.constants.older_kernel_efficiency if self.has_new_instructions else 1.0
        return share * self.tensor_flops(product)

    def plain_flops(self, product: Product) -> float:
        """Without Tensor Cores PyTorch computes 16-bit products in FP32 as well."""
        capability, constants = self.profile.capability, self.constants
        # Kepler cannot feed a third of its lanes either.
        shares_pipe = (capability >= (8, 6) and not self.has_new_instructions) or capability < (
            5,
            0,
        )
        efficiency = constants.shared_pipe_efficiency if shares_pipe else constants.fp32_efficiency
        if product.dtype == "float64":
            has_fp64 = capability[1] == 0 and 6 <= capability[0] <= 10
            efficiency /= 2 if has_fp64 else 32
        return self._fp32 * efficiency

    def loop(self, loop: Loop) -> float:
        seconds: float = loop.steps * getattr(self.constants, loop.pace) / self.cycles
        return seconds * self.profile.multiprocessors if loop.serial else seconds

    def moving(self, moved: float, *loops: Loop) -> float:
        """The time to move these bytes while these loops run."""
        shared = sum(self.loop(loop) for loop in loops if not loop.serial)
        serial = sum(self.loop(loop) for loop in loops if loop.serial)
        return overlapped(self.constants.overlap, moved / self.bandwidth, shared, serial)

    def stream(self, stream: Stream) -> float:
        least = stream.launches * self.constants.kernel_us * 1e-6
        return least + self.moving(stream.bytes, *stream.loops)

    def column_sum(self, kernel: ColumnSum) -> float:
        partial_sums = self._partial_sums(kernel)
        walk = Loop("column_walk", kernel.rows / _BLOCK_ROWS / max(partial_sums, 1), serial=True)
        last_block = self.loop(Loop("partial_sum", partial_sums, serial=True))
        return self.stream(Stream(bytes=kernel.bytes, loops=(walk,))) + last_block

    def column_sum_workspace(self, kernel: ColumnSum) -> int:
        """PyTorch reserves an FP32 value for each partial sum and each column of a block."""
        return 4 * kernel.columns * self._partial_sums(kernel) * _BLOCK_COLUMNS

    def _partial_sums(self, kernel: ColumnSum) -> int:
        """How many thread blocks share a column, so that they fill the GPU; 0 if one has it all."""
        values, side_by_side = kernel.rows // _BLOCK_ROWS, ceil(kernel.columns / _BLOCK_COLUMNS)
        room = self.profile.multiprocessors * self._threads() // (32 * _BLOCK_ROWS)
        if values < _MOST_VALUES or side_by_side > room:
            return 0
        filling = min(ceil(room / side_by_side), ceil(values / _FEWEST_VALUES))
        return max(filling, ceil(values / _MOST_VALUES))

    def _threads(self) -> int:
        """That one multiprocessor holds, from the CUDA programming guide."""
        capability = self.profile.capability
        if capability == (7, 5):
            return 1024
        return 1536 if capability >= (8, 6) and not self.has_new_instructions else 2048
