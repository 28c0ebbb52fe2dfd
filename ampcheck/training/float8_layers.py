"""The mode `fp8`: each Linear layer that allows it computes as torchao's FP8 layer does."""

from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ampcheck.errors import InputError
from ampcheck.hardware.modes import Mode
from ampcheck.instrument.patching import Patches

ALIGNMENT = 16
"""cuBLAS multiplies FP8 matrices only in multiples of this."""


def use_float8_layers(patches: Patches, mode: Mode) -> None:
    """Changes the class and not the model, since a script builds its model where it likes."""
    converted = _converted_layer()

    def forward(original: Any, layer: nn.Linear, input: Tensor) -> Any:
        is_kept_in_fp32 = mode.autocast and not torch.is_autocast_enabled(input.device.type)
        is_plain = type(layer.weight) in (Tensor, nn.Parameter) and layer.weight.is_floating_point()
        if is_kept_in_fp32 or not is_plain or any(n % ALIGNMENT for n in layer.weight.shape):
            return original(layer, input)
        weights = {"weight": layer.weight, "bias": layer.bias}
        return type(converted).forward(SimpleNamespace(**vars(converted), **weights), input)

    patches.wrap(nn.Linear, "forward", forward)


def require_torchao() -> None:
    if find_spec("torchao") is None:
        raise InputError("The mode fp8 needs torchao: pip install 'ampcheck[fp8]'.")


def _converted_layer() -> nn.Module:
    """A layer with torchao's default recipe: one dynamic scale for each tensor."""
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError as error:
        raise InputError(
            f"The mode fp8 needs a torchao that works with torch {torch.__version__}: {error}"
        ) from error

    # Padding lets the number of examples be anything.
    config = Float8LinearConfig(pad_inner_dim=True)
    layer = nn.Linear(ALIGNMENT, ALIGNMENT, device="meta")
    converted: nn.Module = convert_to_float8_training(layer, config=config)
    return converted
