"""What each device can run."""

from ampcheck.hardware.modes import Mode
from ampcheck.hardware.profile import Profile

ATTENTION_BACKENDS = ("cudnn", "flash", "efficient", "math")
"""In the order in which PyTorch tries them."""
_ROCM_WITH_TF32 = ("gfx94", "gfx95")
"""As `torch.cuda.is_tf32_supported` has it."""


def unsupported(profile: Profile, mode: Mode) -> str | None:
    """Why the device lacks the mode, or None where it has it."""
    if profile.is_cpu:
        if mode.dtype == "float16" or mode.float8_layers:
            return f"{mode.name} is a GPU mode: CPUs train in bf16."
        return "tf32 is a GPU mode: CPUs have no TF32." if mode.tf32_matmul else None
    if profile.is_rocm:
        is_new = mode.tf32_matmul or mode.float8_layers
        if is_new and not profile.rocm_architecture.startswith(_ROCM_WITH_TF32):
            return f"{mode.name} needs an MI300 or later, and {profile.name} is none."
        return None
    if mode.float8_layers:
        needed = (8, 9)
    else:
        needed = (8, 0) if mode.dtype == "bfloat16" or mode.tf32_matmul else (0, 0)
    if profile.capability < needed:
        return (
            f"{mode.name} needs compute capability {needed[0]}.{needed[1]}, "
            f"and {profile.name} has {profile.capability_text}."
        )
    return None


def why_no_estimates(profile: Profile) -> str | None:
    """Why the cost model cannot price a step on this device, or None where it can."""
    if not profile.is_rocm:
        return None
    return (
        f"{profile.device_name} ({profile.rocm_architecture}) runs ROCm, and the cost model "
        "knows only NVIDIA's kernels."
    )


def attention_backend(
    profile: Profile,
    dtype: str,
    head_size: int,
    has_mask: bool,
    enabled: frozenset[str] = frozenset(ATTENTION_BACKENDS),
    *,
    value_size: int | None = None,
    grouped: bool = False,
    mask_needs_gradient: bool = False,
    strided: bool = False,
) -> str | None:
    """The backend of `scaled_dot_product_attention`, by the rules in PyTorch's sdp_utils.cpp.

    `value_size` is the values' head size, where it differs. `grouped` says that there are fewer
    heads of keys than of queries. `strided` says that an input or the mask has a last dimension
    whose stride is not 1. The result is None where no enabled backend takes the call.
    """
    dtype, sizes = dtype.removeprefix("torch."), {head_size, value_size or head_size}
    modern_half = dtype in ("float16", "bfloat16") and profile.capability >= (8, 0)
    has_cudnn = modern_half and profile.cudnn >= (9, 0, 0)
    fits = {
        "cudnn": has_cudnn and not mask_needs_gradient and all(map(_cudnn_fits, sizes)),
        "flash": modern_half and not has_mask and len(sizes) == 1 and head_size <= 256,
        "efficient": not grouped and all(_efficient_fits(profile, dtype, size) for size in sizes),
    }
    able = {"math"} if strided else {"math", *filter(fits.get, fits)}
    cudnn_first = profile.capability[0] in (9, 10) and profile.cudnn > (9, 15, 0)
    order = ATTENTION_BACKENDS if cudnn_first else (*ATTENTION_BACKENDS[1:], "cudnn")
    return next((name for name in order if name in enabled and name in able), None)


def _cudnn_fits(head_size: int) -> bool:
    return head_size % 8 == 0 and head_size <= 128


def _efficient_fits(profile: Profile, dtype: str, head_size: int) -> bool:
    ampere = profile.capability >= (8, 0)
    if profile.capability < (5, 0):
        return False
    if dtype == "float32":
        return not ampere or head_size % 4 == 0
    if dtype == "float16" or (dtype == "bfloat16" and ampere):
        return profile.capability < (7, 0) or head_size % 8 == 0
    return False
