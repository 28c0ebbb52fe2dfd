from dataclasses import replace

import pytest

from ampcheck.hardware.attention import Attention
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import MODES
from ampcheck.hardware.support import unsupported


@pytest.mark.parametrize(
    ("profile", "lacking"),
    [
        ("cpu", {"tf32", "fp16", "fp16_master", "fp16_true", "fp8"}),
        ("k80", {"tf32", "bf16", "bf16_true", "fp8"}),
        ("t4", {"tf32", "bf16", "bf16_true", "fp8"}),
        ("a100", {"fp8"}),
        ("l4", set()),
        ("b200", set()),
    ],
)
def test_the_modes_that_a_device_lacks(profile, lacking):
    reasons = {name: unsupported(find_profile(profile), mode) for name, mode in MODES.items()}
    lacking = lacking if profile == "b200" else lacking | {"mxfp8", "nvfp4"}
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
    assert Attention(dtype, head_size, has_mask).choice(find_profile(profile)) == backend


def test_no_backend_where_the_enabled_one_does_not_fit():
    assert Attention("float16", 64, enabled=frozenset({"flash"})).choice(find_profile("t4")) is None


@pytest.mark.parametrize(
    ("profile", "dtype", "details", "backend"),
    [
        ("h100", "bfloat16", {"grouped": True}, "cudnn"),
        ("a100", "bfloat16", {"grouped": True}, "flash"),
        ("a100", "bfloat16", {"causal": True, "is_square": False}, "efficient"),
        ("h100", "bfloat16", {"has_mask": True, "dropout": 0.25}, "cudnn"),
        ("h100", "bfloat16", {"has_mask": True, "mask_needs_gradient": True}, "efficient"),
        ("h100", "bfloat16", {"has_mask": True, "strided_mask": True}, "math"),
        ("a100", "bfloat16", {"value_size": 32}, "efficient"),
    ],
)
def test_what_else_decides_the_backend(profile, dtype, details, backend):
    assert Attention(dtype, 64, **details).choice(find_profile(profile)) == backend


@pytest.mark.parametrize(
    ("call", "minor", "before", "after"),
    [
        (Attention("bfloat16", 64, has_mask=True, dropout=0.1), 12, "cudnn", "efficient"),
        (Attention("float32", 64, grouped=True), 14, "math", "efficient"),
        (Attention("bfloat16", 256), 14, "flash", "cudnn"),
        (Attention("bfloat16", 64, dimensions=3), 14, "math", "cudnn"),
    ],
)
def test_the_backend_follows_the_release_of_torch(call, minor, before, after):
    h100 = replace(find_profile("h100"), cudnn=(9, 24, 0))
    chosen = [call.choice(replace(h100, torch_release=(2, n))) for n in (minor - 1, minor)]
    assert chosen == [before, after]
