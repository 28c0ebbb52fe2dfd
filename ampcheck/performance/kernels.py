"""Uses torch's profiler to find which kernels a step runs on a real GPU.

The profiler sees every kernel, including those of Triton and of extensions, which a trace cannot
follow. A kernel's name shows whether it uses Tensor Cores, because cuBLAS, cuDNN and CUTLASS put
the instruction into the name.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import nn
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, supported_activities

from ampcheck.hardware.profile import Profile
from ampcheck.hooks.patching import Patches
from ampcheck.performance.probe import Probe


class Unit(Enum):
    """The hardware that a matmul, convolution or attention kernel uses, as a regex for its name."""

    DEPTHWISE = r"depthwise|_c1_k1_|grouped_direct"
    PLAIN = r"simt|[sd]gemm|scudnn|f32f32_f32f32|gemv|gemmSN|gemmk1|[wd]grad_(alg\d_)?engine"
    TF32 = r"tf32|tensorop_s1688(gemm|fprop|dgrad|wgrad)_(?!b?f16)|fmha_cutlass._f32"
    HALF = (
        r"nvjet|tensorop|[xwh]mma|_[sh](884|1688|16816)|sdpa|flash_[fb]wd|fmha_"
        r"|cutlass.*(ImplicitGemm|device_kernel)"
    )


_WITHOUT_PRODUCTS = re.compile(
    r"at::(native|cuda)::|at_cuda_detail|cub::|elementwise_kernel|softmax_warp|indexing_backward"
    r"|cudnn::(bn_|batchnorm)|n[chw]{3}ToN[chw]{3}|[Pp]addingKernel|region_transform|splitKreduce"
    r"|(LSTM|GRU|RNN)_elementWise|^triton_(poi|red|per|for)_|^nccl|^Mem(cpy|set)"
)
"""Matches the kernels of torch, Inductor and NVIDIA's libraries that multiply no matrices."""
MOST_UNRECOGNISED = 0.2
"""If unrecognised kernels take more than this fraction of the time, the Tensor Core share is
unknown.
"""


def unit_of(kernel: str) -> Unit | None:
    """Returns the unit that a kernel's name indicates, or None if it shows no matrix product."""
    return next((unit for unit in Unit if re.search(unit.value, kernel)), None)


def _unit_on(profile: Profile, kernel: str) -> Unit | None:
    """Returns the unit that the kernel uses on this GPU: the plain cores if it lacks the named one.

    For example, FP32 memory-efficient attention has one name everywhere, but uses TF32 only from
    Ampere on.
    """
    unit = unit_of(kernel)
    return Unit.PLAIN if unit and _peak_rates(profile).get(unit) == 0 else unit


def _peak_rates(profile: Profile) -> dict[Unit, float]:
    return {
        Unit.PLAIN: profile.fp32_tflops,
        Unit.TF32: profile.tf32_tflops,
        Unit.HALF: profile.tensor_tflops,
    }


@dataclass(frozen=True)
class Kernels:
    """The milliseconds that each kernel ran in one step, by the kernel's name."""

    ms: dict[str, float]

    @property
    def busy_ms(self) -> float:
        return sum(self.ms.values())

    @property
    def unrecognised(self) -> dict[str, float]:
        """The kernels whose names do not show what they do, such as the user's Triton kernels."""
        return {
            name: ms
            for name, ms in self.ms.items()
            if unit_of(name) is None and not _WITHOUT_PRODUCTS.search(name)
        }

    @property
    def unrecognised_share(self) -> float:
        return sum(self.unrecognised.values()) / (self.busy_ms or 1)

    def longest_on(self, unit: Unit, profile: Profile) -> str | None:
        names = (name for name in self.ms if _unit_on(profile, name) is unit)
        return max(names, key=self.ms.__getitem__, default=None)

    def tensor_core_share(self, profile: Profile) -> float | None:
        """Returns the fraction of the arithmetic that ran on Tensor Cores.

        A kernel's arithmetic is taken to be its time multiplied by its unit's peak rate. Depthwise
        convolutions are left out, because they reach only a small part of that rate. The result is
        None if no kernel is known to multiply matrices, or if too many are unrecognised.
        """
        if self.unrecognised_share > MOST_UNRECOGNISED:
            return None
        rates = _peak_rates(profile)
        work = dict.fromkeys(rates, 0.0)
        for name, ms in self.ms.items():
            if (unit := _unit_on(profile, name)) in rates:
                work[unit] += ms * rates[unit]
        total = sum(work.values())
        return 1 - work[Unit.PLAIN] / total if total else None


def can_profile() -> bool:
    """Whether torch can profile CUDA kernels, which needs a build with CUPTI."""
    return ProfilerActivity.CUDA in supported_activities()


def new_profiler() -> torch.profiler.profile:
    return torch.profiler.profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA])


def kernels_in(events: Iterable[Any], steps: int = 1) -> Kernels:
    """Sums the kernel times per step from a profiler's events.

    Annotated ranges, such as the optimizer's, are skipped because they span other kernels.
    """
    ms = defaultdict[str, float](float)
    for event in events:
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            ms[event.name] += event.time_range.elapsed_us() / 1e3 / steps
    return Kernels(dict(ms))


class KernelProbe(Probe[Kernels]):
    """Profiles one update. A second warm-up keeps cuDNN's kernel search out of the profile."""

    def __init__(self) -> None:
        super().__init__(warm_ups=2)
        self._profiler: torch.profiler.profile | None = None

    def begin(self, model: nn.Module, patches: Patches) -> None:
        patches.callback(self._stop_profiler)  # In case the step raises.

    def start(self) -> None:
        self.synchronize()
        self._stop_profiler()
        self._profiler = new_profiler()
        self._profiler.start()

    def stop(self, steps: int) -> Kernels:
        profiler = self._profiler
        assert profiler is not None
        self.synchronize()
        self._stop_profiler()
        return kernels_in(profiler.events(), steps)

    def _stop_profiler(self) -> None:
        if self._profiler is not None:
            self._profiler.stop()
            self._profiler = None
