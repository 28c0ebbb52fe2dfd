"""Where a mode runs, but the hardware or its libraries leave no gain to expect."""

from ampcheck.cost.shares import Shares
from ampcheck.cost.units import Obstacle
from ampcheck.hardware.target import Target
from ampcheck.instrument.private import cpu_has_bf16

_GENERATIONS = {3: "Kepler", 5: "Maxwell", 6: "Pascal"}


def hardware_mark(target: Target) -> str | None:
    profile = target.profile
    if not target.mode.is_16_bit:
        return None
    if profile.is_cpu:
        emulated = "This CPU has no bf16 instructions, so bf16 is emulated and cannot gain."
        return None if cpu_has_bf16() else emulated
    if profile.has_tensor_cores:
        return None
    generation = _GENERATIONS.get(profile.capability[0])
    card = f"{profile.name} ({generation})" if generation else profile.name
    return (
        f"{card} has no Tensor Cores: PyTorch computes FP16 in FP32 there, so it saves memory "
        "but little time."
    )


def conv3d_mark(target: Target, work: Shares) -> str | None:
    share = work.of(Obstacle.CONV3D)
    if not share:
        return None
    return (
        f"Conv3d is {share:.0%} of the work, and cuDNN {target.profile.cudnn_text} has no Tensor "
        "Core kernel for it: they came with 7.6.3 for Volta and 8.0.3 for later GPUs."
    )
