"""Floating-point formats, and the precision modes that are built from them."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from ampcheck.errors import unknown


@dataclass(frozen=True, kw_only=True)
class Format:
    """A floating-point format, with the figures that `torch.finfo` gives for it."""

    dtype: str
    """The name of the torch dtype, such as "float16"."""
    itemsize: int
    epsilon: float
    """The gap between 1 and the next larger number."""
    largest: float
    smallest: float
    """The smallest positive number, counting subnormals."""


def _format(dtype: str, itemsize: int, exponent_bits: int, mantissa_bits: int) -> Format:
    epsilon, top = 2.0**-mantissa_bits, 2 ** (exponent_bits - 1) - 1
    largest, smallest = (2 - epsilon) * 2.0**top, epsilon * 2.0 ** (1 - top)
    return Format(
        dtype=dtype, itemsize=itemsize, epsilon=epsilon, largest=largest, smallest=smallest
    )


FLOAT32 = _format("float32", 4, exponent_bits=8, mantissa_bits=23)
TF32 = _format("float32", 4, exponent_bits=8, mantissa_bits=10)
FLOAT16 = _format("float16", 2, exponent_bits=5, mantissa_bits=10)
BFLOAT16 = _format("bfloat16", 2, exponent_bits=8, mantissa_bits=7)


@dataclass(frozen=True, kw_only=True)
class Mode:
    """A precision recipe: the formats a step computes and stores in, and whether it scales its
    loss.

    For example, `MODES["fp16"]` is float16 autocast with FP32 weights and a GradScaler, while
    `MODES["bf16_true"]` casts the model itself to bfloat16.
    """

    name: str
    compute: Format = FLOAT32
    storage: Format = FLOAT32
    """The format of the weights, as the forward pass sees them."""
    scaling: Literal["none", "loss"] = "none"
    master_weights: bool = False
    tf32_matmul: bool = False
    tf32_convolution: bool = True
    layer_format: Literal["fp8", "mxfp8", "nvfp4"] | None = None
    """The narrow format in which Linear layers multiply. Everything else runs in `compute`."""
    float8_rounding: float = 0.0
    """The fraction of a cast to FP8's rounding error that an FP32 run keeps. A reference uses 0."""

    @property
    def dtype(self) -> str:
        return self.compute.dtype

    @property
    def epsilon(self) -> float:
        return self.compute.epsilon

    @property
    def is_16_bit(self) -> bool:
        return self.compute.itemsize == 2

    @property
    def casts_model(self) -> bool:
        return self.storage != FLOAT32

    @property
    def autocast(self) -> bool:
        return self.is_16_bit and not self.casts_model

    @property
    def scales_blocks(self) -> bool:
        return self.layer_format in ("mxfp8", "nvfp4")

    @property
    def layer_multiple(self) -> int:
        """What a layer's sizes must be multiples of: a block, or cuBLAS's alignment for FP8."""
        return 32 if self.layer_format == "mxfp8" else 16

    @property
    def scales_loss(self) -> bool:
        return self.scaling == "loss"


FP32 = Mode(name="fp32", tf32_convolution=False)
SCALED_FP32 = replace(FP32, scaling="loss")
"""FP32 with the GradScaler enabled.

Scaling by a power of two is exact in FP32, and nothing overflows.
"""
BASELINE = Mode(name="baseline")
"""PyTorch's default settings without AMP. Speed and memory are compared with this mode."""

MODES = {
    mode.name: mode
    for mode in (
        FP32,
        Mode(name="tf32", compute=TF32, tf32_matmul=True),
        Mode(name="fp16", compute=FLOAT16, scaling="loss"),
        Mode(name="bf16", compute=BFLOAT16),
        Mode(
            name="fp16_master",
            compute=FLOAT16,
            storage=FLOAT16,
            scaling="loss",
            master_weights=True,
        ),
        Mode(name="fp16_true", compute=FLOAT16, storage=FLOAT16),
        Mode(name="bf16_true", compute=BFLOAT16, storage=BFLOAT16),
        Mode(name="fp8", compute=BFLOAT16, layer_format="fp8"),
        Mode(name="mxfp8", compute=BFLOAT16, layer_format="mxfp8"),
        Mode(name="nvfp4", compute=BFLOAT16, layer_format="nvfp4"),
    )
}


def find_mode(name: str) -> Mode:
    """Returns the mode with this name, or raises `InputError` if there is none.

    Common spellings are accepted, such as "FP16", "torch.float16" and "bf16-true".
    """
    spelling = re.sub(r"[\s-]+", "_", name.strip().lower()).removeprefix("torch.")
    spelling = spelling.replace("bfloat", "bf").replace("float", "fp").replace("half", "fp16")
    spelling = re.sub(r"^(fp|bf|tf)_", r"\1", spelling).removesuffix("_mixed")
    if spelling not in MODES:
        raise unknown("mode", name, MODES)
    return MODES[spelling]
