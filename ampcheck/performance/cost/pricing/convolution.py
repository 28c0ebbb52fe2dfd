"""Estimates a convolution's time, for the kernel that PyTorch (Convolution.cpp) and cuDNN pick."""

from dataclasses import replace
from math import ceil

from ampcheck.performance.cost.pricing import matmul
from ampcheck.performance.cost.pricing.rates import Rates
from ampcheck.performance.cost.trace import HALF
from ampcheck.performance.cost.work import Convolution, Loop, Product, Stream

IMAGE_CHANNELS = 4
"""A layer with at most this many input channels uses the kernels that are meant for raw images."""
_CHANNEL_TILE_BYTES = 64
"""A Tensor Core kernel loads one filter tap's channels in chunks of this size, and pads the last.
"""
_THIN_SETUP, _DEPTHWISE_SETUP = 32, 4
"""The cost of locating one result's window and writing the result, in multiplications."""


def seconds(rates: Rates, product: Product, layer: Convolution, on_tensor_cores: bool) -> float:
    """Returns the time of a convolution's forward pass, or of one of its two gradients."""
    if layer.depthwise:
        return _depthwise(rates, product, layer)
    plain = _plain(rates, product, layer)
    if not on_tensor_cores:
        return plain
    if _is_thin(layer):
        steps = layer.result.elements * (IMAGE_CHANNELS * layer.taps + _THIN_SETUP)
        return rates.moving(product.bytes, Loop("thin", steps))
    return min(plain, _on_tensor_cores(rates, product, layer))


def transposes(layer: Convolution) -> bool:
    """Whether cuDNN copies the operands to channels last, the only layout that Tensor Cores use."""
    return not (layer.channels_last or layer.is_matmul)


def _is_thin(layer: Convolution) -> bool:
    return layer.image.shape[1] <= IMAGE_CHANNELS and layer.taps > 1 and layer.computes != "image"


def _copies(rates: Rates, product: Product, share: float = 1.0) -> float:
    """Returns the time to copy this fraction of the three operands into another layout."""
    moved = share * product.bytes
    loop = Loop("transposed", moved / product.itemsize)
    return rates.stream(Stream(bytes=2 * moved, loops=(loop,), launches=ceil(3 * share)))


def _plain(rates: Rates, product: Product, layer: Convolution) -> float:
    """Returns the time without Tensor Cores.

    These kernels need channels first, so channels-last operands are copied.
    """
    constants = rates.constants
    efficiency = constants.plain_convolution_efficiency
    if layer.filter == (3, 3) and layer.stride == 1:
        efficiency *= constants.winograd_gain
    if product.dtype in HALF:
        efficiency *= constants.widening_efficiency
    found = matmul.tiled(rates, product, matmul.plain_pipeline(rates, product).times(efficiency))
    return found + _copies(rates, product) if layer.channels_last and not layer.is_matmul else found


def _on_tensor_cores(rates: Rates, product: Product, layer: Convolution) -> float:
    pipeline, constants = matmul.tensor_pipeline(rates, product), rates.constants
    efficiency = matmul.tf32_efficiency(rates, product)
    if layer.is_matmul:
        return matmul.tiled(rates, product, pipeline.times(efficiency))
    if layer.computes == "weight":
        tiles, feed = product, constants.weight_gradient_bytes_per_cycle
    else:
        grain = _CHANNEL_TILE_BYTES // product.itemsize
        tiles = replace(product, k=layer.taps * grain * ceil(product.k / layer.taps / grain))
        feed = constants.convolution_bytes_per_cycle
    if len(layer.filter) == 3:
        feed *= constants.volume_feed
    found = matmul.tiled(rates, tiles, pipeline._replace(feed=feed).times(efficiency))
    if transposes(layer):
        found += _copies(rates, product)
    # cuDNN also copies the image or the result if it has to pad their channels to 16 bytes.
    return found + _copies(rates, product, share=len(product.unaligned_sizes) / 4)


def _depthwise(rates: Rates, product: Product, layer: Convolution) -> float:
    # The input's gradient visits every tap of every pixel, including those that a stride skips.
    pixels = layer.image.elements if layer.computes == "image" else layer.result.elements
    steps = pixels * (layer.taps + _DEPTHWISE_SETUP)
    if not layer.channels_last and not _cudnn_takes_channels_first(rates, product, layer):
        paces = {"result": "depthwise", "image": "depthwise_image", "weight": "depthwise_weight"}
        return rates.moving(product.bytes, Loop(paces[layer.computes], steps))
    if product.dtype in HALF:
        pace = "cudnn_depthwise"
    elif layer.computes == "weight":
        pace = "cudnn_depthwise_fp32_weight"
    else:
        pace = "cudnn_depthwise_fp32"
    found = rates.moving(product.bytes, Loop(pace, steps))
    return found if layer.channels_last else found + _copies(rates, product)


def _cudnn_takes_channels_first(rates: Rates, product: Product, layer: Convolution) -> bool:
    """Whether cuDNN runs a channels-first depthwise convolution, instead of PyTorch's own kernel.

    PyTorch uses cuDNN only in float16, and only for certain shapes.
    """
    channels, width = layer.image.shape[1], layer.image.shape[-1]
    if product.dtype != "float16" or rates.profile.capability < (7, 0):
        return False
    if layer.dilated or channels < 32:
        return False
    if len(layer.filter) == 1:
        return layer.stride == 1
    if layer.filter not in ((1, 1), (3, 3), (5, 5)) or width < 7 or layer.stride > 2:
        return False
    is_wide = channels >= 512 or (channels >= 256 and width >= 28)
    return layer.stride == 1 or layer.batch == 1 or is_wide
