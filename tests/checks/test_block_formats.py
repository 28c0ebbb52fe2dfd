"""The formats MXFP8 and NVFP4: as modes, and in code that uses them. torchao is the oracle."""

import pytest
import torch
from checking import assert_quiet, examine, marked_lines, write_model
from torch.nn import functional as F

from ampcheck import virtual_gpu
from ampcheck.hooks.block_scales import as_mxfp8, as_nvfp4

mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
COMPARED = ["runs", "parity", "gradients"]
WIDE = """
    def make_model():
        return nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 32))
"""


def values(rows=40, columns=96, **options):
    generator = torch.Generator().manual_seed(rows)
    sizes = 10 ** (4 * torch.rand(rows, 1, generator=generator) - 3)
    made = torch.randn(rows, columns, generator=generator) * sizes
    made[3, :32] = 0
    return made.to(**options)


def to_mx(x, dtype=torch.float8_e4m3fn, **options):
    return mx.MXTensor.to_mx(x, dtype, 32, mx.ScaleCalculationMode.RCEIL, **options)


def to_nvfp4(x, **options):
    scale = nv.per_tensor_amax_to_scale(x.abs().max())
    return nv.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale, **options)


@pytest.mark.parametrize("ours, torchaos", [(as_mxfp8, to_mx), (as_nvfp4, to_nvfp4)])
def test_the_rounding_is_torchaos(ours, torchaos):
    torch.testing.assert_close(ours(values()), torchaos(values()).dequantize(), atol=0, rtol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float4_e2m1fn_x2, "nvfp4"])
def test_a_scaled_matmul_is_the_product_of_what_torchao_dequantizes(dtype):
    if not hasattr(F, "scaled_mm"):
        pytest.skip("This torch has no F.scaled_mm.")
    with virtual_gpu("b200"):
        sides = [values(rows, 192, device="cuda", dtype=torch.bfloat16) for rows in (144, 48)]
        if dtype == "nvfp4":
            left, right = (to_nvfp4(each, is_swizzled_scales=True) for each in sides)
        else:
            options = {"kernel_preference": mx.KernelPreference.AUTO, "is_swizzled_scales": True}
            left, right = (to_mx(each, dtype, **options) for each in sides)
        expected = left.dequantize(torch.float32) @ right.dequantize(torch.float32).T
        error = (torch.mm(left, right.t()).float() - expected).norm() / expected.norm()
    assert error < 0.01


@pytest.mark.parametrize("profile, count, told", [("h100", 512, "10.0"), ("b200", 16, "512 elem")])
def test_what_cublas_refuses(profile, count, told):
    with virtual_gpu(profile), pytest.raises(RuntimeError, match=told):
        factor = torch.ones(16, 32, device="cuda").to(torch.float8_e4m3fn)
        scales = torch.ones(count, device="cuda").to(torch.float8_e8m0fnu)
        torch._scaled_mm(factor, factor.T, scales, scales, out_dtype=torch.bfloat16)


@pytest.mark.parametrize("mode, least", [("mxfp8", 0.02), ("nvfp4", 0.08)])
def test_a_mode_rounds_and_a_healthy_model_passes_without_an_estimate(tmp_path, mode, least):
    path = write_model(tmp_path, WIDE)
    verdicts = examine(path, mode, "b200", [*COMPARED, "speed"], steps=4)
    assert "No Blackwell card was recorded" in verdicts.pop("speed").reason
    assert_quiet(verdicts)
    assert verdicts["gradients"].metrics["gradient_error"] > least
    assert examine(path, mode, "h100", ["runs"])["runs"].outcome == "skipped"


def test_a_model_with_no_layer_to_convert_fails(tmp_path):
    verdict = examine(write_model(tmp_path), "mxfp8", "b200", ["runs"], steps=3)["runs"]
    assert verdict.outcome == "failed" and "multiples of 32" in verdict.findings[0].message


FAKE_QUANTIZED = """
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

    class Rounded(nn.Module):
        def forward(self, x):
            x, exact = x.float(), x.detach().float() * {size}
{body}
            return x + (rounded / {size} - x).detach()

    def make_model():
        return nn.Sequential(nn.Linear(16, 32), Rounded(), nn.Linear(32, 4))
"""
WRONG_SCALES = {
    "a tensor's scale that is left out": (
        1e4,
        """
            scale = exact.abs().max() / 448 / 6 if FIXED else None
            rounded = nvfp4_tensor.NVFP4Tensor.to_nvfp4(exact, 16, scale).dequantize()  # fault
        """,
    ),
    "a block's scale that is too small": (
        1,
        """
            scale = (exact.abs().amax(1, True) / (448 if FIXED else 4480)).log2().ceil().exp2()
            narrow = (exact / scale).clamp(-448, 448).to(torch.float8_e4m3fn)  # fault
            rounded = narrow.float() * scale
        """,
    ),
    "a block's scale that rounds to zero": (
        1e-3,
        """
            scale = exact.abs().amax(1, True) / 6
            scale = scale if FIXED else scale.to(torch.float8_e4m3fn).float()  # fault
            rounded = exact / scale * scale
        """,
    ),
}


@pytest.mark.parametrize("name", WRONG_SCALES)
def test_a_wrong_scale_gets_its_line(tmp_path, name):
    size, body = WRONG_SCALES[name]
    changes = FAKE_QUANTIZED.format(size=size, body=body)
    path = write_model(tmp_path, changes)
    verdicts = examine(path, "bf16", "b200", COMPARED, steps=4).values()
    cause = next(each for each in verdicts if each.outcome == "failed").findings[0]
    assert cause.line in marked_lines(path), cause
    assert_quiet(examine(write_model(tmp_path, changes, True), "bf16", "b200", COMPARED, steps=4))


def test_torchaos_mx_tensors_have_a_reference(tmp_path):
    body = "            rounded = mx_tensor.MXTensor.to_mx(exact, torch.float8_e4m3fn).dequantize()"
    path = write_model(tmp_path, FAKE_QUANTIZED.format(size=1, body=body))
    assert_quiet(examine(path, "bf16", "b200", COMPARED, steps=4))


SCALED_MM = """
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor, utils

    def quantized(values):
        if {is_nvfp4}:
            whole = values.abs().max() / 448 / 6
            made = nvfp4_tensor.NVFP4Tensor.to_nvfp4(values, 16, whole)
            data, scales = made.qdata.view(torch.float4_e2m1fn_x2), made.scale
        else:
            made = mx_tensor.MXTensor.to_mx(values, torch.float8_e4m3fn)
            data, scales, whole = made.qdata, made.scale, 1.0
        scales = scales.view(128, -1)
        return data, utils.to_blocked(scales) if FIXED else scales.flatten(), whole

    class Gram(nn.Module):
        def forward(self, x):
            rows = x.detach().float().repeat(8, 1)[:128] * torch.arange(1, 129).to(x)[:, None]
            data, scales, whole = quantized(rows)
            gram = torch._scaled_mm(data, data.T, scales, scales, out_dtype=x.dtype)  # fault
            return x * (gram * whole**2).float().mean().clamp(0.5, 1)

    def make_model():
        return nn.Sequential(nn.Linear(16, 128), Gram(), nn.Linear(128, 4))
"""


@pytest.mark.parametrize("is_nvfp4", [False, True])
def test_scales_that_are_not_swizzled_fail_at_the_matmul(tmp_path, is_nvfp4):
    changes = SCALED_MM.format(is_nvfp4=is_nvfp4)
    path = write_model(tmp_path, changes)
    cause = examine(path, "bf16", "b200", ["runs"], steps=2)["runs"].findings[0]
    assert cause.code == "fp8-scale" and cause.line in marked_lines(path)
    assert_quiet(examine(write_model(tmp_path, changes, True), "bf16", "b200", ["runs"], steps=2))
