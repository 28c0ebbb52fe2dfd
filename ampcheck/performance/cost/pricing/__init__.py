"""Estimates how long one kernel takes on one GPU."""

from ampcheck.hardware.modes import Mode
from ampcheck.hardware.profile import Profile
from ampcheck.performance.cost.constants import CONSTANTS, Constants
from ampcheck.performance.cost.pricing import attention, convolution, matmul
from ampcheck.performance.cost.pricing.rates import Rates
from ampcheck.performance.cost.units import obstacle
from ampcheck.performance.cost.work import ColumnSum, Kernel, Product, Stream


class Pricer:
    """Estimates the time and workspace of kernels on one GPU.

    Only the TF32 settings of `mode` matter, since each kernel carries its own dtype.

        Pricer(find_profile("t4"), FP32).seconds(Stream(bytes=2**30))
    """

    def __init__(self, profile: Profile, mode: Mode, constants: Constants = CONSTANTS) -> None:
        self.profile, self.mode, self.constants = profile, mode, constants
        self._rates = Rates(profile, constants)

    def seconds(self, kernel: Kernel) -> float:
        """Returns how long the kernel occupies the GPU."""
        if isinstance(kernel, Stream):
            return self._rates.stream(kernel)
        if isinstance(kernel, ColumnSum):
            return self._rates.column_sum(kernel)
        least = (self.constants.kernel_us + self.constants.product_us) * 1e-6
        return kernel.launches * (least + self._product(kernel))

    def workspace(self, kernel: Kernel) -> float:
        """Returns the bytes that the kernel takes from the allocator while it runs."""
        if isinstance(kernel, ColumnSum):
            return self._rates.column_sum_workspace(kernel)
        if isinstance(kernel, Product) and kernel.convolution and self._on_tensor_cores(kernel):
            return kernel.bytes if convolution.transposes(kernel.convolution) else 0
        return 0

    def _on_tensor_cores(self, product: Product) -> bool:
        return obstacle(product, self.profile, self.mode) is None

    def _product(self, product: Product) -> float:
        rates, on_tensor_cores = self._rates, self._on_tensor_cores(product)
        if product.attention:
            return attention.seconds(rates, product, product.attention, on_tensor_cores)
        if product.convolution:
            return convolution.seconds(rates, product, product.convolution, on_tensor_cores)
        return matmul.seconds(rates, product, on_tensor_cores)
