"""Decides whether a product can use Tensor Cores, by NVIDIA's guides and cuDNN's release notes."""

from enum import Enum

from ampcheck.hardware.modes import Mode
from ampcheck.hardware.profile import Profile
from ampcheck.performance.cost.trace import HALF
from ampcheck.performance.cost.work import Convolution, Product


class Obstacle(Enum):
    """A reason why a product cannot use Tensor Cores. The values are quoted in messages."""

    NO_TENSOR_CORES = "the GPU has none"
    FULL_PRECISION = "it runs in full precision"
    UNALIGNED = "a size is not a multiple of 8"
    CONV3D = "this cuDNN version has no Tensor Core kernel for Conv3d"
    DEPTHWISE = "a depthwise convolution is not a matrix product"


def obstacle(product: Product, profile: Profile, mode: Mode) -> Obstacle | None:
    """Returns what keeps the product off the Tensor Cores, or None if nothing does.

    If there are several obstacles, one that the user cannot remove is returned first.
    """
    if not profile.has_tensor_cores:
        return Obstacle.NO_TENSOR_CORES
    convolution = product.convolution
    if convolution and convolution.depthwise:
        return Obstacle.DEPTHWISE
    if convolution and len(convolution.filter) == 3 and not _has_conv3d(profile):
        return Obstacle.CONV3D
    if not (product.dtype in HALF or product.is_fp8 or _uses_tf32(product, profile, mode)):
        return Obstacle.FULL_PRECISION
    if required_multiples(product, profile):
        return Obstacle.UNALIGNED
    return None


def required_multiples(product: Product, profile: Profile) -> tuple[int, ...]:
    """Returns the sizes that rule out Tensor Cores because they are not multiples of 8.

    Only old versions of cuBLAS and cuDNN require that. Newer ones pad or use a slower kernel.
    """
    if product.attention:
        return ()
    if product.convolution:
        sizes = _strict_convolution_sizes(product, product.convolution, profile)
    else:
        sizes = (product.m, product.n, product.k) if profile.cublas < 11 else ()
    return tuple(size for size in sizes if size % 8)


def _strict_convolution_sizes(
    product: Product, convolution: Convolution, profile: Profile
) -> tuple[int, ...]:
    if profile.cudnn < (7, 3, 0):
        return (*product.sizes, convolution.batch)
    return product.sizes if len(convolution.filter) == 3 and profile.cudnn < (8, 0, 0) else ()


def _has_conv3d(profile: Profile) -> bool:
    return profile.cudnn >= ((7, 6, 3) if profile.capability < (7, 5) else (8, 0, 3))


def _uses_tf32(product: Product, profile: Profile, mode: Mode) -> bool:
    in_cudnn = product.convolution or product.recurrent  # cuDNN's one TF32 setting covers both.
    allowed = mode.tf32_convolution if in_cudnn else mode.tf32_matmul
    return product.dtype == "float32" and profile.tf32_tflops > 0 and allowed
