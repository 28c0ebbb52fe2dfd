"""What ampcheck knows about one device."""

import re
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from typing import Literal


@cache
def installed_torch() -> tuple[int, ...]:
    """The major and minor number of its release, read without importing it."""
    return tuple(int(part) for part in re.findall(r"\d+", version("torch"))[:2])


def _bundled_cudnn() -> tuple[int, int, int]:
    """The cuDNN that comes with the CUDA build of torch 2.14, or else with that of 2.13."""
    return (9, 24, 0) if installed_torch() >= (2, 14) else (9, 20, 0)


@dataclass(frozen=True, kw_only=True)
class Profile:
    name: str
    device_name: str
    """As `torch.cuda.get_device_name` gives it."""
    device: Literal["cuda", "cpu"] = "cuda"
    capability: tuple[int, int] = (0, 0)
    memory_bytes: int = 0
    multiprocessors: int = 0
    cudnn: tuple[int, int, int] = field(default_factory=_bundled_cudnn)
    cublas: int = 12
    torch_release: tuple[int, ...] = field(default_factory=installed_torch)
    """The release whose choice of kernels is simulated. Only a recording needs another."""

    bandwidth_gb_s: float = 0.0
    fp32_tflops: float = 0.0
    tensor_tflops: float = 0.0
    """Dense 16-bit inputs with FP32 accumulation. Zero on a card without Tensor Cores."""
    tf32_tflops: float = 0.0
    fp8_tflops: float = 0.0
    sustained_clock: float = 1.0
    """The share of the quoted boost clock that the power limit leaves under full load."""
    bandwidth_efficiency: float = 0.85
    """The share of the quoted bandwidth that a large copy reaches."""
    host_us_per_op: float | None = None
    """What the host spends on one op: Python, dispatch, autograd and the launch. None leaves
    it to the cost model, which assumes a typical server."""
    usable_memory: float = 1.0
    """The share of `memory_bytes` that ECC leaves."""

    sources: tuple[str, ...] = ()
    real: bool = False
    """Whether this is the device at hand: `cpu`, or the detected GPU."""
    device_index: int = 0
    """The N of the `cuda:N` on which a case runs, on a real GPU or a virtual one."""
    rocm_architecture: str = ""
    """Such as "gfx942"; empty for every card of NVIDIA's."""

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def is_rocm(self) -> bool:
        """An AMD card, which torch also calls `cuda`. Only a detected card can be one."""
        return bool(self.rocm_architecture)

    @property
    def has_tensor_cores(self) -> bool:
        return self.tensor_tflops > 0

    @property
    def has_bf16_and_tf32(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def capability_text(self) -> str:
        return "{}.{}".format(*self.capability)

    @property
    def cudnn_text(self) -> str:
        return "{}.{}.{}".format(*self.cudnn)
