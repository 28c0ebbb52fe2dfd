"""The mode `fp8`, whose Linear layers compute like torchao's, and the reference of MX and NVFP4."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from ampcheck.errors import InputError
from ampcheck.hardware.modes import Mode
from ampcheck.hooks import private
from ampcheck.hooks.block_scales import LARGEST_FP4
from ampcheck.hooks.imports import after_import
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.widening import casts_as_written


def is_converted(layer: nn.Linear, input: Tensor, needs_autocast: bool, multiple: int) -> bool:
    """Whether this call of a layer multiplies in the mode's narrow format."""
    weight = layer.weight
    is_kept_in_fp32 = needs_autocast and not torch.is_autocast_enabled(input.device.type)
    is_plain = type(weight) in (Tensor, nn.Parameter) and weight.is_floating_point()
    return is_plain and not is_kept_in_fp32 and not any(n % multiple for n in weight.shape)


def use_float8_layers(patches: Patches, mode: Mode) -> None:
    """Makes Linear layers multiply in FP8.

    It patches the class rather than a model, because a script can build its model anywhere.
    """
    forward = _float8_forward(nn.Linear.forward, mode.autocast, mode.layer_multiple)
    patches.set(nn.Linear, "forward", forward)


class _Weights:
    """Stands in for the layer in torchao's `forward`.

    It is a plain class so Dynamo can trace it.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias


@cache
def _float8_forward(
    original: Callable[..., Any], needs_autocast: bool, multiple: int
) -> Callable[..., Any]:
    """Returns the replacement for `nn.Linear.forward`.

    It is cached, because Dynamo would recompile for each new function and configuration.
    """
    converted = _converted_layer(multiple)
    forward_in_float8 = type(converted).forward
    settings = {name: value for name, value in vars(converted).items() if name[0] != "_"}
    stand_in = type("Float8Layer", (_Weights,), settings)

    def forward(layer: nn.Linear, input: Tensor) -> Any:
        if not is_converted(layer, input, needs_autocast, multiple):
            return original(layer, input)
        return forward_in_float8(stand_in(layer.weight, layer.bias), input)

    # Dynamo skips ampcheck's code, so without this it would break the graph at every layer.
    return private.compiler_parts().always_traced(forward)


def require_torchao() -> None:
    if find_spec("torchao") is None:
        raise InputError("The mode fp8 needs torchao: pip install 'ampcheck[fp8]'.")


def _converted_layer(size: int) -> nn.Module:
    """Returns an FP8 layer with torchao's default recipe, which is one dynamic scale per tensor."""
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError as error:
        raise InputError(
            f"The mode fp8 needs a torchao that works with torch {torch.__version__}: {error}"
        ) from error

    # Padding allows any batch size.
    config = Float8LinearConfig(pad_inner_dim=True)
    layer = nn.Linear(size, size, device="meta")
    converted: nn.Module = convert_to_float8_training(layer, config=config)
    return converted


def keep_block_formats_wide(patches: Patches) -> None:
    """Lets torchao's MX and NVFP4 tensors be part of an FP32 run."""
    package = "torchao.prototype.mx_formats"
    after_import(
        patches,
        f"{package}.mx_tensor",
        lambda module: patches.wrap(module.MXTensor, "__new__", _with_wide_elements),
    )
    after_import(
        patches,
        f"{package}.nvfp4_tensor",
        lambda module: patches.wrap(module, "nvfp4_quantize", _with_exact_scales),
    )


def _with_wide_elements(
    original: Any, kind: type, qdata: Tensor, scale: Tensor, elem_dtype: Any, *args: Any, **kw: Any
) -> Any:
    """An MXTensor asserts that its elements are FP8, and in an FP32 run they are not."""
    if qdata.dtype != torch.float32:
        return original(kind, qdata, scale, elem_dtype, *args, **kw)
    with casts_as_written():
        narrow = torch.empty_like(qdata, dtype=elem_dtype)
    made = original(kind, narrow, scale, elem_dtype, *args, **kw)
    made.qdata = qdata
    return made


def _with_exact_scales(
    original: Any, data_hp: Tensor, block_size: int = 16, per_tensor_scale: Any = None
) -> tuple[Tensor, Tensor]:
    """Gives NVFP4's blocks FP32 scales, which no scale of the whole tensor can put out of range.

    The values stay packed in FP4, since code handles them as bytes.
    """
    blocks = data_hp.float().reshape(len(data_hp), -1, block_size)
    scales = blocks.abs().amax(-1) / LARGEST_FP4
    unit = blocks / scales.clamp(min=torch.finfo().tiny)[..., None]
    ones, packed = original(unit.reshape(data_hp.shape), block_size)
    scales = scales if per_tensor_scale is None else scales / per_tensor_scale
    return scales.reshape(ones.shape), packed
