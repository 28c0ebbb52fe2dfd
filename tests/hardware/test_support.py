import pytest

from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import MODES
from ampcheck.hardware.support import attention_backend, unsupported


@pytest.mark.parametrize(
    ("profile", "lacking"),
    [
        ("cpu", {"tf32", "fp16", "fp16_master", "fp16_true", "fp8"}),
        ("k80", {"tf32", "bf16", "bf16_true", "fp8"}),
        ("t4", {"tf32", "bf16", "bf16_true", "fp8"}),
        ("a100", {"fp8"}),
        ("l4", set()),
    ],
)
def test_the_modes_that_a_device_lacks(profile, lacking):
    reasons = {name: unsupported(find_profile(profile), mode) for name, mode in MODES.items()}
    assert {name for name, reason in reasons.items() if reason} == lacking
    assert all(name in reasons[name] for name in lacking)


@pytest.mark.parametrize(
    ("profile", "dtype", "head_size", "has_mask", "backend"),
    [
        ("h100", "bfloat16", 64, True, "cudnn"),
        ("a100", "float16", 64, False, "flash"),
        ("a100", "float16", 64, True, "efficient"),
        ("a100", "float16", 512, False, "efficient"),
        ("a100", "float32", 64, False, "efficient"),
        ("a100", "float32", 30, False, "math"),
        ("a100", "float64", 64, False, "math"),
        ("t4", "float16", 64, False, "efficient"),
        ("t4", "float16", 20, False, "math"),
        ("t4", "bfloat16", 64, False, "math"),
        ("k80", "float32", 64, False, "math"),
    ],
)
def test_attention_backends(profile, dtype, head_size, has_mask, backend):
    assert attention_backend(find_profile(profile), dtype, head_size, has_mask) == backend


def test_no_backend_where_the_enabled_one_does_not_fit():
    assert attention_backend(find_profile("t4"), "float16", 64, False, frozenset({"flash"})) is None


@pytest.mark.parametrize(
    ("profile", "dtype", "details", "backend"),
    [
        ("h100", "bfloat16", {"grouped": True}, "cudnn"),
        ("h100", "float32", {"grouped": True}, "math"),
        ("a100", "bfloat16", {"grouped": True}, "flash"),
        ("a100", "bfloat16", {"grouped": True, "has_mask": True}, "math"),
        ("t4", "float16", {"grouped": True}, "math"),
        ("h100", "bfloat16", {"has_mask": True, "mask_needs_gradient": True}, "efficient"),
        ("h100", "bfloat16", {"has_mask": True, "strided": True}, "math"),
        ("a100", "bfloat16", {"value_size": 32}, "efficient"),
    ],
)
def test_what_else_decides_the_backend(profile, dtype, details, backend):
    details = {"has_mask": False, **details}
    assert attention_backend(find_profile(profile), dtype, 64, **details) == backend
