"""Computes a convolution of few pixels and many channels as one matrix product, on the CPU.

The late layers of a CNN are like that at the sizes at which it is checked. oneDNN rearranges their
weights in every call and walks through the weights' gradient once for each image, which takes
longer than the arithmetic. Copying each window of the input into a column costs less, as long as
those columns are smaller than the weights. The sums are the same, in another order.
"""

from functools import lru_cache, partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ampcheck.instrument import private
from ampcheck.instrument.ops import Op, aten, by_name
from ampcheck.instrument.patching import Patches, unobserved

FEWEST_WEIGHTS = 2**16
"""With fewer, the way through Python costs more than it saves."""
LEAST_RATIO = 2
"""Of the weights' size to the columns'. Where the columns are the larger, oneDNN is faster."""
Sizes = tuple[int, ...]


def install(patches: Patches) -> None:
    """For runs whose values count. A step that is timed must keep torch's own kernels."""
    ways = {aten.convolution.default: _forward, aten.convolution_backward.default: _backward}
    kernels: dict[Op, Any] = {
        op: partial(_kernel, op, way, torch.library.get_kernel(op, "CPU"))
        for op, way in ways.items()
    }
    patches.kernels("CPU", kernels, with_keyset=True)


def _kernel(op: Op, way: Any, original: Any, keys: Any, *args: Any) -> Any:
    with unobserved():
        given = by_name(op, args, {})
        if (windows := _windows_if_it_pays(given)) is not None:
            return way(given, windows)
        return original.call_boxed(keys, *args)


def _windows_if_it_pays(given: dict[str, Any]) -> Tensor | None:
    """None also for whatever torch would refuse, so that the error is torch's own."""
    images, weight = given["input"], given["weight"]
    if weight.numel() < FEWEST_WEIGHTS or given["transposed"] or given["groups"] != 1:
        return None
    bias, gradient = given.get("bias"), given.get("grad_output")
    tensors = [each for each in (images, weight, bias, gradient) if each is not None]
    if any(each.dtype != weight.dtype or each.layout != torch.strided for each in tensors):
        return None
    if not (_sums_in_fp32(weight.dtype) and _is_plain(images) and _is_plain(weight)):
        return None
    geometry = [tuple(given[name]) for name in ("stride", "padding", "dilation")]
    windows = _windows(images.shape[2:], weight.shape[2:], *geometry)
    if windows is None or images.shape[1] != weight.shape[1]:
        return None
    output_shape = len(images), len(weight), *windows.shape[1:]
    fits = (bias is None or bias.shape == weight.shape[:1]) and (
        gradient is None or gradient.shape == output_shape
    )
    pays = 0 < LEAST_RATIO * len(images) * windows[0].numel() <= len(weight)
    return windows if fits and pays else None


def _sums_in_fp32(dtype: torch.dtype) -> bool:
    """Whether a matrix product does. `set_float32_matmul_precision` reaches the CPU's too."""
    backend: Any = torch.backends.mkldnn
    if backend.matmul.fp32_precision not in ("none", "ieee"):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and private.onednn_multiplies_bf16())


def _is_plain(tensor: Tensor) -> bool:
    """Stricter than `is_contiguous`: even where a size is 1, strides choose the result's format."""
    return tensor.stride() == tuple(prod(tensor.shape[n + 1 :]) for n in range(tensor.dim()))


@lru_cache(maxsize=256)
def _windows(
    image: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> Tensor | None:
    """Which pixel each place of the kernel meets for each output, from 1. Padding is pixel 0.

    Its shape is (places of the kernel, *the output's sizes). None where these sizes do not fit.
    """
    if not 0 < len(image) == len(kernel) == len(stride) == len(padding) == len(dilation) <= 3:
        return None
    if min(*image, *stride, *dilation) < 1 or min(padding) < 0:
        return None
    pixels = torch.arange(1, prod(image) + 1, device="cpu").view(image)
    windows = pad(pixels, [side for side in reversed(padding) for _ in range(2)])
    for axis, size in enumerate(kernel):
        span = dilation[axis] * (size - 1) + 1
        if span > windows.shape[axis]:
            return None
        windows = windows.unfold(axis, span, stride[axis])[..., :: dilation[axis]]
    return windows.flatten(len(image)).movedim(-1, 0).contiguous()


def _columns(images: Tensor, windows: Tensor) -> Tensor:
    """A row for each channel and place of the kernel, and a column for each output and image."""
    pixels = pad(images.flatten(2).permute(1, 2, 0), (0, 0, 1, 0))
    return pixels.index_select(1, windows.flatten()).view(len(pixels) * len(windows), -1)


def _images_first(values: Tensor, shape: Any) -> Tensor:
    """From (channels, pixels, images) to a new tensor of this shape."""
    return values.new_empty(shape).copy_(values.view(*shape[1:], shape[0]).movedim(-1, 0))


def _forward(given: dict[str, Any], windows: Tensor) -> Tensor:
    images, rows, bias = given["input"], given["weight"].flatten(1), given["bias"]
    columns = _columns(images, windows)
    outputs = rows @ columns if bias is None else torch.addmm(bias[:, None], rows, columns)
    return _images_first(outputs, (len(images), len(rows), *windows.shape[1:]))


def _backward(given: dict[str, Any], windows: Tensor) -> tuple[Tensor | None, ...]:
    images, weight = given["input"], given["weight"]
    gradient = given["grad_output"].movedim(0, -1).reshape(len(weight), -1)
    of_images = of_weight = of_bias = None
    wants_images, wants_weight, wants_bias = given["output_mask"]
    if wants_images:
        # In FP32, since a pixel's gradient is a sum over its windows, and is rounded only once.
        columns = weight.flatten(1).float().t() @ gradient.float()
        channels, pixels = images.shape[1], prod(images.shape[2:])
        sums = columns.new_zeros(channels, 1 + pixels, len(images))
        sums.index_add_(1, windows.flatten(), columns.view(channels, -1, len(images)))
        of_images = _images_first(sums[:, 1:].to(images.dtype), images.shape)
    if wants_weight:
        of_weight = weight.new_empty(weight.shape)
        torch.mm(gradient, _columns(images, windows).t(), out=of_weight.flatten(1))
    if wants_bias:
        of_bias = gradient.sum(1)
    return of_images, of_weight, of_bias
