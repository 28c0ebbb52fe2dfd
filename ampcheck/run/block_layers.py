"""Implements the modes `mxfp8` and `nvfp4`: Linear layers round their factors block by block.

All three products of a layer are rounded, each along the axis that it sums over. So a tensor and
its transpose are rounded separately, as in torchao's and Transformer Engine's training recipes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ampcheck.hardware.modes import Mode
from ampcheck.hooks import block_scales, private
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.switches import without_tf32
from ampcheck.integrations.torchao import is_converted

_FORMATS = {"mxfp8": block_scales.as_mxfp8, "nvfp4": block_scales.as_nvfp4}
Rounding = Callable[[Tensor], Tensor]


def use_block_scaled_layers(patches: Patches, mode: Mode, on_use: Callable[[], None]) -> None:
    """Changes every Linear layer whose sizes are multiples of the format's block."""
    assert mode.layer_format is not None
    rounding = _FORMATS[mode.layer_format]
    rounded = partial(_rounded, rounding, 1.0 if mode.is_16_bit else mode.float8_rounding)

    def forward(original: Any, layer: nn.Linear, input: Tensor) -> Any:
        weight, device = layer.weight, input.device.type
        if not (input.numel() and is_converted(layer, input, mode.autocast, mode.layer_multiple)):
            return original(layer, input)
        on_use()
        dtype = torch.get_autocast_dtype(device) if mode.autocast else weight.dtype
        rows = input.to(dtype).reshape(-1, input.shape[-1])
        result = _Product.apply(rows, weight.to(dtype), rounded)  # type: ignore[no-untyped-call]
        result = result.reshape(*input.shape[:-1], -1)
        return result if layer.bias is None else result + layer.bias.to(dtype)

    patches.wrap(nn.Linear, "forward", forward)


def _rounded(rounding: Rounding, share: float, values: Tensor) -> Tensor:
    """Adds the rounding error as if it were data, so that diagnosis blames only other errors."""
    values = values.float()
    error = torch.empty_like(values)
    with unobserved():
        error.copy_((rounding(values) - values).nan_to_num(0, 0, 0) * share)
    return values + error


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, rounded: Rounding) -> Tensor:
        context.save_for_backward(rows, weight)
        context.rounded = rounded
        return _product(rows, weight, rounded)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (rows, weight), wanted = context.saved_tensors, context.needs_input_grad
        return (
            _product(gradient, weight.T, context.rounded) if wanted[0] else None,
            _product(gradient.T, rows.T, context.rounded) if wanted[1] else None,
            None,
        )


def _product(left: Tensor, right: Tensor, rounded: Rounding) -> Tensor:
    """Returns `left @ right.T`, summed in FP32."""
    with private.no_autocast(), without_tf32():
        return (rounded(left) @ rounded(right).T).to(left.dtype)
