"""`Profile`, the description of one device."""

import re
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from typing import Literal


@cache
def installed_torch() -> tuple[int, ...]:
    """Returns the installed torch's (major, minor) version, without importing torch."""
    return tuple(int(part) for part in re.findall(r"\d+", version("torch"))[:2])


def _bundled_cudnn() -> tuple[int, int, int]:
    """Returns the cuDNN version bundled with torch 2.14, or with 2.13 if torch is older."""
    return (9, 24, 0) if installed_torch() >= (2, 14) else (9, 20, 0)


@dataclass(frozen=True, kw_only=True)
class Profile:
    """The properties of one GPU or of the CPU: its compute capability, memory and throughput.

    The virtual GPU imitates a profile, and the cost model estimates step times from it. Profiles
    come from TOML files, as with `find_profile("t4")`, or from `detect_gpu()`.
    """

    name: str
    device_name: str
    """The name that `torch.cuda.get_device_name` returns."""
    device: Literal["cuda", "cpu"] = "cuda"
    capability: tuple[int, int] = (0, 0)
    memory_bytes: int = 0
    multiprocessors: int = 0
    cudnn: tuple[int, int, int] = field(default_factory=_bundled_cudnn)
    cublas: int = 12
    torch_release: tuple[int, ...] = field(default_factory=installed_torch)
    """The torch version whose choice of kernels is simulated.

    It differs from the installed version only for a step that was recorded elsewhere.
    """

    bandwidth_gb_s: float = 0.0
    fp32_tflops: float = 0.0
    tensor_tflops: float = 0.0
    """Throughput for dense 16-bit inputs with FP32 accumulation, or 0 without Tensor Cores."""
    tf32_tflops: float = 0.0
    fp8_tflops: float = 0.0
    sustained_clock: float = 1.0
    """The fraction of the advertised boost clock that the power limit allows under full load."""
    bandwidth_efficiency: float = 0.85
    """The fraction of the advertised bandwidth that a large copy reaches."""
    host_us_per_op: float | None = None
    """Host time per op in microseconds, for Python, dispatch, autograd and the kernel launch.

    If it is None, the cost model assumes a typical server.
    """
    usable_memory: float = 1.0
    """The fraction of `memory_bytes` that remains after ECC."""

    sources: tuple[str, ...] = ()
    real: bool = False
    """Whether the device is in this machine (`cpu` or the detected GPU) and not simulated."""
    device_index: int = 0
    """The N in the `cuda:N` on which a case runs, whether the GPU is real or virtual."""
    rocm_architecture: str = ""
    """An AMD card's architecture, such as "gfx942". It is empty for NVIDIA cards."""
    file: str | None = field(default=None, compare=False)
    """The TOML file that the profile was read from, or None if it is built in or detected."""

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def is_rocm(self) -> bool:
        """Whether this is an AMD card, which torch also calls `cuda`. It is never simulated."""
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
