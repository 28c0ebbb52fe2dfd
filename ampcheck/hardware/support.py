"""Which modes a device supports, and whether the cost model covers it."""

from ampcheck.hardware.modes import Mode
from ampcheck.hardware.profile import Profile

_ROCM_WITH_TF32 = ("gfx94", "gfx95")
"""The AMD architectures that support TF32, according to `torch.cuda.is_tf32_supported`."""


def unsupported(profile: Profile, mode: Mode) -> str | None:
    """Returns the reason why the device cannot run this mode, or None if it can."""
    if profile.is_cpu:
        if mode.dtype == "float16" or mode.layer_format:
            return f"{mode.name} is a GPU mode: CPUs train in bf16."
        return "tf32 is a GPU mode: CPUs have no TF32." if mode.tf32_matmul else None
    if profile.is_rocm and mode.scales_blocks:
        return f"ampcheck has {mode.name} only for NVIDIA's GPUs."
    if profile.is_rocm:
        is_new = mode.tf32_matmul or mode.layer_format
        if is_new and not profile.rocm_architecture.startswith(_ROCM_WITH_TF32):
            return f"{mode.name} needs an MI300 or later, and {profile.name} is not one."
        return None
    if mode.layer_format:
        needed = (10, 0) if mode.scales_blocks else (8, 9)
    else:
        needed = (8, 0) if mode.dtype == "bfloat16" or mode.tf32_matmul else (0, 0)
    if profile.capability < needed:
        return (
            f"{mode.name} needs compute capability {needed[0]}.{needed[1]}, "
            f"and {profile.name} has {profile.capability_text}."
        )
    return None


def why_no_estimates_in(mode: Mode) -> str | None:
    """Returns why time and memory cannot be estimated in this mode, or None if they can."""
    if mode.scales_blocks:
        return f"No Blackwell card was recorded, so there is no estimate for {mode.name}."
    return None


def why_no_estimates(profile: Profile) -> str | None:
    """Returns why step times cannot be estimated for this device, or None if they can."""
    if not profile.is_rocm:
        return None
    return (
        f"{profile.device_name} ({profile.rocm_architecture}) runs ROCm, and the cost model "
        "knows only NVIDIA's kernels."
    )
