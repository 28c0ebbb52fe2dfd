"""What each device can run."""

from ampcheck.hardware.modes import Mode
from ampcheck.hardware.profile import Profile

ATTENTION_BACKENDS = ("cudnn", "flash", "efficient", "math")
"""In the order in which PyTorch tries them."""


def unsupported(profile: Profile, mode: Mode) -> str | None:
    """Why the device lacks the mode, or None where it has it."""
    if profile.is_cpu:
        if mode.dtype == "float16":
            return f"{mode.name} is a GPU mode: CPUs train in bf16."
        return "tf32 is a GPU mode: CPUs have no TF32." if mode.tf32_matmul else None
    if (mode.dtype == "bfloat16" or mode.tf32_matmul) and not profile.has_bf16_and_tf32:
        return (
            f"{mode.name} needs compute capability 8.0, "
            f"and {profile.name} has {profile.capability_text}."
        )
    return None


def attention_backend(
    profile: Profile,
    dtype: str,
    head_size: int,
    has_mask: bool,
    enabled: frozenset[str] = frozenset(ATTENTION_BACKENDS),
) -> str | None:
    """The backend of `scaled_dot_product_attention`, by the rules in PyTorch's sdp_utils.cpp."""
    dtype = dtype.removeprefix("torch.")
    modern_half = dtype in ("float16", "bfloat16") and profile.capability >= (8, 0)
    cudnn = modern_half and profile.cudnn >= (9, 0, 0) and head_size % 8 == 0 and head_size <= 128
    fits = {
        "cudnn": cudnn,
        "flash": modern_half and not has_mask and head_size <= 256,
        "efficient": _efficient_fits(profile, dtype, head_size),
        "math": True,
    }
    cudnn_first = profile.capability[0] in (9, 10) and profile.cudnn > (9, 15, 0)
    order = ATTENTION_BACKENDS if cudnn_first else (*ATTENTION_BACKENDS[1:], "cudnn")
    return next((name for name in order if name in enabled and fits[name]), None)


def _efficient_fits(profile: Profile, dtype: str, head_size: int) -> bool:
    ampere = profile.capability >= (8, 0)
    if profile.capability < (5, 0):
        return False
    if dtype == "float32":
        return not ampere or head_size % 4 == 0
    if dtype == "float16" or (dtype == "bfloat16" and ampere):
        return profile.capability < (7, 0) or head_size % 8 == 0
    return False
