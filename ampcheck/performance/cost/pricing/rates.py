"""A GPU's achievable throughput, and the time of kernels that mostly move data."""

from math import ceil

from ampcheck.hardware.profile import Profile
from ampcheck.performance.cost.constants import Constants
from ampcheck.performance.cost.trace import HALF
from ampcheck.performance.cost.work import ColumnSum, Loop, Product, Stream

# A column sum's thread block is 4 rows of 32 threads, each with 4 columns (Reduce.cuh).
_BLOCK_COLUMNS, _BLOCK_ROWS = 128, 4
_FEWEST_VALUES, _MOST_VALUES = 16, 256
"""The range of how many values each thread of that block adds up."""


def fp32_lanes(capability: tuple[int, int]) -> int:
    """Returns the FP32 lanes per multiprocessor, from the CUDA programming guide."""
    if capability < (5, 0):
        return 192
    return 64 if capability == (6, 0) or (7, 0) <= capability <= (8, 0) else 128


def overlapped(norm: float, *seconds: float) -> float:
    """Combines overlapping times with a p-norm, which gives a little more than the longest one."""
    return float(sum(part**norm for part in seconds) ** (1 / norm))


class Rates:
    """Converts a profile's peak rates into the rates that kernels really reach."""

    def __init__(self, profile: Profile, constants: Constants) -> None:
        self.profile, self.constants = profile, constants
        self.bandwidth = profile.bandwidth_gb_s * 1e9 * profile.bandwidth_efficiency
        self._fp32 = profile.fp32_tflops * 1e12 * profile.sustained_clock
        # Cycles per second, summed over all multiprocessors.
        self.cycles = self._fp32 / (2 * fp32_lanes(profile.capability))
        # Hopper and the large Blackwell chips have Tensor Core instructions of their own.
        self.has_new_instructions = profile.capability[0] in (9, 10)

    def tensor_flops(self, product: Product) -> float:
        profile = self.profile
        if product.is_fp8:
            # If the profile has no FP8 rate, use twice the 16-bit rate, as every FP8 card has.
            tflops = profile.fp8_tflops or 2 * profile.tensor_tflops
        elif product.dtype in HALF:
            tflops = profile.tensor_tflops
        else:
            tflops = profile.tf32_tflops
        return tflops * 1e12 * profile.sustained_clock

    def older_kernel_flops(self, product: Product) -> float:
        """Returns the Tensor Core rate of a kernel that was written for Ampere or earlier."""
        share = self.constants.older_kernel_efficiency if self.has_new_instructions else 1.0
        return share * self.tensor_flops(product)

    def plain_flops(self, product: Product) -> float:
        """Returns the rate without Tensor Cores, where PyTorch computes 16-bit products in FP32."""
        capability, constants = self.profile.capability, self.constants
        # Kepler has a similar loss, because it cannot keep a third of its lanes busy.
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
        """Returns the time to move `moved` bytes while these loops run."""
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
        """Returns the scratch bytes: one FP32 value per partial sum and per column of a block."""
        return 4 * kernel.columns * self._partial_sums(kernel) * _BLOCK_COLUMNS

    def _partial_sums(self, kernel: ColumnSum) -> int:
        """Returns how many thread blocks share a column to fill the GPU, or 0 if none do."""
        values, side_by_side = kernel.rows // _BLOCK_ROWS, ceil(kernel.columns / _BLOCK_COLUMNS)
        room = self.profile.multiprocessors * self._threads() // (32 * _BLOCK_ROWS)
        if values < _MOST_VALUES or side_by_side > room:
            return 0
        filling = min(ceil(room / side_by_side), ceil(values / _FEWEST_VALUES))
        return max(filling, ceil(values / _MOST_VALUES))

    def _threads(self) -> int:
        """Returns the most threads per multiprocessor, from the CUDA programming guide."""
        capability = self.profile.capability
        if capability == (7, 5):
            return 1024
        return 1536 if capability >= (8, 6) and not self.has_new_instructions else 2048
