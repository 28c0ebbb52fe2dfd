"""What the virtual GPU cannot run, told apart from faults in the code that it runs."""

import re
import traceback
from pathlib import Path

import torch

from ampcheck.hooks.private import NEWEST_TORCH, OLDEST_TORCH, torch_release

_NEEDS_A_DRIVER = {
    r"Could not run '([\w:.]+)' with arguments from the 'CPU' backend": "the CUDA-only op {}",
    r"must be (?:a|on) CUDA|Expected \S+is_cuda\(\)": "a CUDA extension",
    r"not compiled with CUDA|no NVIDIA driver|CUDA driver|libcuda\.so": "a call to the CUDA driver",
    r"no attribute '_cuda_|dummy base class|Cannot access accelerator": "a call to the CUDA driver",
    r"not linked with support for cuda|doesn't support events": "torch.Stream or torch.Event",
    r"nvidia-ml-py|NVML": "a reading from NVML, such as a GPU's temperature",
    r"USE_HUB_KERNELS": "a CUDA kernel from the Hugging Face Hub",
    r"not available in CPU-only version of bitsandbytes": "a CUDA-only part of bitsandbytes",
    # Installing these would not help, and on a machine without CUDA is often impossible.
    r"No module named 'deepspeed|DeepSpeed is not (?:available|installed)": "DeepSpeed",
    r"No module named 'flash_attn|FlashAttention\d has been toggled on": "the flash-attn package",
    r"No module named 'transformer_engine": "Transformer Engine",
}
# By their path in site-packages. An error that passes through one of these is the simulator's.
_PACKAGES = {
    "triton": "a Triton kernel",
    "cupy": "CuPy",
    "deepspeed": "DeepSpeed",
    "transformer_engine": "Transformer Engine",
    "flash_attn": "the flash-attn package",
    "torch/multiprocessing/spawn": "a spawned process, only the ranks that `world_size` starts",
    "torch/utils/cpp_extension": "a CUDA extension",
    "torch/_higher_order_ops/(?!flex_attention)\\w+": "a compiled operator such as torch.cond",
}


class NotSimulated(RuntimeError):
    def __init__(self, feature: str) -> None:
        super().__init__(f"The virtual GPU cannot simulate {feature}.")
        self.feature = feature


def refuse_nested(tensors: list[torch.Tensor]) -> None:
    """They have no shape to price. Jagged ones never come here, only the tensors inside them."""
    for tensor in tensors:
        if tensor.is_nested:
            raise NotSimulated("nested tensors of the strided layout")


def unsimulated_feature(error: BaseException) -> str | None:
    """What the error shows to be missing from the virtual GPU, if that is its cause."""
    if isinstance(error, NotSimulated):
        return error.feature
    for frame in traceback.extract_tb(error.__traceback__):
        for package, feature in _PACKAGES.items():
            if re.search(rf"/(site|dist)-packages/{package}[/.]", Path(frame.filename).as_posix()):
                return feature
    for pattern, feature in _NEEDS_A_DRIVER.items():
        if match := re.search(pattern, str(error)):
            return feature.format(*match.groups())
    return None


def untested_torch() -> str | None:
    """A warning for a release outside the tested range."""
    if OLDEST_TORCH <= torch_release() <= NEWEST_TORCH:
        return None
    return "ampcheck is tested with torch {}.{} to {}.{}, and this is {}.".format(
        *OLDEST_TORCH, *NEWEST_TORCH, torch.__version__
    )
