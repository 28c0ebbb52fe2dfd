"""The mode `fp8`: each Linear layer that allows it computes as torchao's FP8 layer does."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from ampcheck.errors import InputError
from ampcheck.hardware.modes import Mode
from ampcheck.hooks import private
from ampcheck.hooks.patching import Patches

ALIGNMENT = 16
"""cuBLAS multiplies FP8 matrices only in multiples of this."""


def use_float8_layers(patches: Patches, mode: Mode) -> None:
    """Changes the class and not the model, since a script builds its model where it likes."""
    patches.set(nn.Linear, "forward", _float8_forward(nn.Linear.forward, mode.autocast))


class _Weights:
    """Takes a layer's place in torchao's `forward`. Dynamo can trace a plain class like this."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias


@cache
def _float8_forward(original: Callable[..., Any], needs_autocast: bool) -> Callable[..., Any]:
    """Cached, because Dynamo would compile again for each new function and configuration."""
    converted = _converted_layer()
    forward_in_float8 = type(converted).forward
    settings = {name: value for name, value in vars(converted).items() if name[0] != "_"}
    stand_in = type("Float8Layer", (_Weights,), settings)

    def forward(layer: nn.Linear, input: Tensor) -> Any:
        weight = layer.weight
        is_kept_in_fp32 = needs_autocast and not torch.is_autocast_enabled(input.device.type)
        is_plain = type(weight) in (Tensor, nn.Parameter) and weight.is_floating_point()
        if is_kept_in_fp32 or not is_plain or any(n % ALIGNMENT for n in weight.shape):
            return original(layer, input)
        return forward_in_float8(stand_in(weight, layer.bias), input)

    # Dynamo is told to skip ampcheck's code, and would break the graph at every layer.
    return private.compiler_parts().always_traced(forward)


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
