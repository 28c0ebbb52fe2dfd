"""`torch._scaled_mm`, beyond what the recorded probes cover."""

import pytest
import torch

from ampcheck import virtual_gpu

E4M3 = torch.float8_e4m3fn


def product(left_scale=(), right_scale=(), right=None, **options):
    """Ones times ones, 256 deep, with scales of 2."""
    left = torch.ones(32, 256, device="cuda").to(E4M3)
    right = left[:16].T if right is None else right(left)
    scales = [torch.full(shape, 2.0, device="cuda") for shape in (left_scale, right_scale)]
    return torch._scaled_mm(left, right, *scales, **{"out_dtype": torch.bfloat16, **options})


@pytest.mark.parametrize("scales", [((), ()), ((32, 1), (1, 16)), ((32, 2), (2, 1))])
def test_scales_by_tensor_row_or_block(scales):
    with virtual_gpu("h100"):
        assert product(*scales).unique().tolist() == [1024]


@pytest.mark.parametrize(
    ("profile", "call", "message"),
    [
        ("a100", product, "8.9"),
        ("h100", lambda: product((32, 1), ()), "Invalid scaling"),
        ("h100", lambda: product((32,), (16,)), "Invalid scaling"),
        ("h100", lambda: product(right=lambda left: left.T.contiguous()), "column-major"),
        ("h100", lambda: product(right=lambda left: left[:8].T), "divisible by 16"),
        ("h100", lambda: product(bias=torch.ones(16).cuda()), "Bias"),
        ("l4", lambda: product((32, 2), (2, 1)), "SM90"),
    ],
)
def test_what_cublas_refuses_raises(profile, call, message):
    with virtual_gpu(profile), pytest.raises(RuntimeError, match=message):
        call()


def truncated_bit_by_bit(left, right):
    """Hopper's instruction: 32 products and the sum so far, cut 13 bits below the largest."""
    total = torch.zeros(len(left), len(right), 1, dtype=torch.float64)
    for a, b in zip(left.double().split(32, 1), right.double().split(32, 1), strict=True):
        terms = torch.cat([a[:, None] * b, total], -1)
        place = (terms.abs().amax(-1, keepdim=True).log2().floor() - 13).exp2()
        total = ((terms / place).trunc() * place).sum(-1, keepdim=True)
    return total[..., 0]


@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
def test_fast_accumulation_loses_about_what_the_hardware_would(draw):
    torch.manual_seed(0)
    left, right = (draw(16, 2048).to(E4M3) for _ in range(2))
    with virtual_gpu("h100"):
        one = torch.ones((), device="cuda")
        options = {"out_dtype": torch.float32, "use_fast_accum": True}
        fast = torch._scaled_mm(left.cuda(), right.cuda().T, one, one, **options).cpu()
    exact = left.double() @ right.double().T
    ratio = (fast - exact).norm() / (truncated_bit_by_bit(left, right) - exact).norm()
    assert 0.5 < ratio < 2
