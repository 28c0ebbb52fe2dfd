"""The precision modes."""

import re
from dataclasses import dataclass
from typing import Literal

from ampcheck.errors import unknown


@dataclass(frozen=True, kw_only=True)
class Mode:
    name: str
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    autocast: bool = False
    casts_model: bool = False
    master_weights: bool = False
    scales_loss: bool = False
    tf32_matmul: bool = False
    tf32_convolution: bool = True

    @property
    def is_16_bit(self) -> bool:
        return self.dtype != "float32"

    @property
    def epsilon(self) -> float:
        """The spacing of numbers at 1 in the mode's arithmetic."""
        if self.dtype == "bfloat16":
            return 2.0**-7
        return 2.0**-10 if self.is_16_bit or self.tf32_matmul else 2.0**-23


FP32 = Mode(name="fp32", tf32_convolution=False)
BASELINE = Mode(name="baseline")
"""PyTorch's defaults with no AMP: what speed and memory are compared with."""

MODES = {
    mode.name: mode
    for mode in (
        FP32,
        Mode(name="tf32", tf32_matmul=True),
        Mode(name="fp16", dtype="float16", autocast=True, scales_loss=True),
        Mode(name="bf16", dtype="bfloat16", autocast=True),
        Mode(
            name="fp16_master",
            dtype="float16",
            casts_model=True,
            master_weights=True,
            scales_loss=True,
        ),
        Mode(name="fp16_true", dtype="float16", casts_model=True),
        Mode(name="bf16_true", dtype="bfloat16", casts_model=True),
    )
}


def find_mode(name: str) -> Mode:
    """The mode of that name, also as people spell it: "FP16", "torch.float16", "bf16-true"."""
    spelling = re.sub(r"[\s-]+", "_", name.strip().lower()).removeprefix("torch.")
    spelling = spelling.replace("bfloat", "bf").replace("float", "fp").replace("half", "fp16")
    spelling = re.sub(r"^(fp|bf|tf)_", r"\1", spelling).removesuffix("_mixed")
    if spelling not in MODES:
        raise unknown("mode", name, MODES)
    return MODES[spelling]
