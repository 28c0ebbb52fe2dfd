"""The gradients of interpolation and 3-D pooling, which CUDA also adds atomically in 16 bits.

These ops are linear and treat each dimension apart, so the terms that CUDA adds can be read off
the forward op. Sources, in PyTorch's aten/src/ATen/native/cuda: UpSample*.cu, AveragePool3d.cu and
GridSampler.cu. Nearest-neighbour interpolation and `avg_pool2d` sum in FP32, and are in `wide.py`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ampcheck.hooks.ops import aten, op_name
from ampcheck.virtual.rules.atomics import add_in_turn
from ampcheck.virtual.rules.table import Call, rule

_MOST_TERMS_AT_ONCE = 2**22
"""Bounds the memory: an output gives up to 16 terms in bicubic interpolation."""
_CUBIC_REACH = 4


def _terms_along(resample: Callable[[Tensor], Tensor], size: int, reach: int) -> list[Tensor]:
    """The output, input and weight of every term of a linear map of rows.

    An output reads at most `reach` neighbours, so it sees one tooth at most of a comb with that
    pitch. Each comb then gives one weight, and the comb times the positions says whose it is.
    """
    positions = torch.arange(size, dtype=torch.float64)
    combs = (positions % reach == torch.arange(reach)[:, None]).double()
    weights, moments = resample(combs).T, resample(combs * positions).T
    found = weights.nonzero(as_tuple=True)
    return [found[0], (moments[found] / weights[found]).round().long(), weights[found].float()]


def _add_terms(gradient: Tensor, shape: list[int], terms: list[list[Tensor]]) -> Tensor:
    """The gradient of an input of this shape. `terms` has an entry for each resampled dimension."""
    rank = len(terms)
    outputs, inputs, weights = terms[0]
    for dim, (output, source, weight) in enumerate(terms[1:], 1 - rank):
        outputs = (outputs[:, None] * gradient.shape[dim] + output).flatten()
        inputs = (inputs[:, None] * shape[dim] + source).flatten()
        weights = (weights[:, None] * weight).flatten()
    planes = gradient.flatten(-rank).flatten(0, -2)
    total = planes.new_zeros(len(planes), math.prod(shape[-rank:]))
    step = max(1, _MOST_TERMS_AT_ONCE // len(weights))
    for part, target in zip(planes.split(step), total.split(step), strict=True):
        add_in_turn(target, [None, inputs], part.index_select(1, outputs).mul_(weights))
    return total.view(shape)


def _along(dim: int, rank: int, value: Any, elsewhere: Any) -> list[Any]:
    return [value if each == dim else elsewhere for each in range(rank)]


@rule(
    "upsample_linear1d_backward.default upsample_bilinear2d_backward.default "
    "upsample_trilinear3d_backward.default upsample_bicubic2d_backward.default "
    "_upsample_bilinear2d_aa_backward.default _upsample_bicubic2d_aa_backward.default"
)
def _interpolation_backward(
    call: Call, gradient: Tensor, size: list[int], shape: list[int], aligned: bool, *scales: Any
) -> Any:
    if not gradient.numel():
        return NotImplemented
    forward, rank = getattr(aten, op_name(call.op).removesuffix("_backward")).default, len(size)
    scales += (None,) * (rank - len(scales))

    def terms(dim: int) -> list[Tensor]:
        def resample(rows: Tensor) -> Tensor:
            # Two copies in the other dimensions: the CPU antialiases a width of 1 wrongly.
            rows = rows.view(len(rows), 1, *_along(dim, rank, -1, 1))
            rows = rows.expand(-1, -1, *_along(dim, rank, -1, 2))
            scale = _along(dim, rank, scales[dim], None)
            result = forward(rows, _along(dim, rank, size[dim], 2), aligned, *scale)
            return result[(slice(None), 0, *_along(dim, rank, slice(None), 0))]

        # Antialiasing widens the filter by the factor by which the image shrinks.
        widening = shape[2 + dim] // max(1, size[dim] - 1) + 2 if "_aa" in op_name(call.op) else 1
        return _terms_along(resample, shape[2 + dim], _CUBIC_REACH * widening)

    return _add_terms(gradient, shape, [terms(dim) for dim in range(rank)])


@rule("avg_pool3d_backward.default")
def _avg_pool3d_backward(call: Call, gradient: Tensor, volume: Tensor, *options: Any) -> Any:
    kernel, stride, padding = ((list(each or options[0]) * 3)[:3] for each in options[:3])
    ceil_mode, counts_padding, divisor = options[3:]
    if not gradient.numel() or (stride == [1] * 3 and padding == [0] * 3):  # Summed in FP32.
        return call.op(gradient.float(), volume.float(), *options).to(call.dtype)

    def terms(dim: int) -> list[Tensor]:
        def resample(rows: Tensor) -> Tensor:
            return aten.avg_pool3d(
                rows.view(len(rows), *_along(dim, 3, -1, 1)),
                _along(dim, 3, kernel[dim], 1),
                _along(dim, 3, stride[dim], 1),
                _along(dim, 3, padding[dim], 0),
                ceil_mode,
                counts_padding,
                divisor and (1 if dim else divisor),
            ).flatten(1)

        return _terms_along(resample, volume.shape[dim - 3], kernel[dim])

    return _add_terms(gradient, list(volume.shape), [terms(dim) for dim in range(3)])


@rule("grid_sampler_2d_backward.default grid_sampler_3d_backward.default")
def _grid_sample_backward(
    call: Call, gradient: Tensor, image: Tensor, grid: Tensor, *options: Any
) -> Any:
    """CUDA rounds each pixel coordinate once. The CPU's three roundings put more points in the
    wrong cell, which the grid's gradient shows. The image's gradient stalls alike on both."""
    *_, aligned, wanted = options
    if not (wanted[1] and image.dtype == grid.dtype):
        return NotImplemented
    sizes = torch.tensor(image.shape[:1:-1], dtype=torch.float64)
    span = (sizes - 1).clamp(min=1) if aligned else sizes
    pixels = (grid.double() * span + sizes - 1) / 2
    # The nudge keeps a point that was rounded onto a pixel from falling back into the cell before.
    rounded = ((pixels.to(call.dtype).double() + 1e-9) * 2 + 1 - sizes) / span
    of_grid = call.op(gradient.double(), image.double(), rounded, *options[:-1], [False, True])[1]
    return call.op(gradient, image, grid, *options)[0], of_grid.to(call.dtype)
