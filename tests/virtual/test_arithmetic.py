"""Rounding, and the ops that CUDA runs as one kernel."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ampcheck import virtual_gpu
from ampcheck.hooks.switches import restoring_tf32, set_tf32
from ampcheck.virtual.rules.products import rounded_to_tf32
from ampcheck.virtual.rules.wide import rounded_once

seeded = settings(derandomize=True, database=None, max_examples=100, deadline=None)


@seeded
@given(st.floats(-(2.0**100), 2.0**100, width=32, allow_subnormal=False))
def test_tf32_is_the_nearest_number_with_ten_mantissa_bits(value):
    mantissa, exponent = math.frexp(value)
    nearest = math.copysign(
        math.ldexp(math.floor(abs(mantissa) * 2048 + 0.5), exponent - 11), value
    )
    assert rounded_to_tf32(torch.tensor(value)).item() == nearest


def test_tf32_keeps_what_is_not_finite():
    every_bit_set = torch.tensor([-1], dtype=torch.int32).view(torch.float32)
    assert rounded_to_tf32(every_bit_set).isnan()
    assert rounded_to_tf32(torch.tensor(-math.inf)) == -math.inf


@seeded
@given(st.lists(st.integers(-200, 200), min_size=1, max_size=200))
def test_a_product_is_summed_exactly_and_rounded_once(numbers):
    row = torch.tensor([numbers], dtype=torch.float16)
    product = rounded_once(torch.ops.aten.mm.default, (row, row.T), {}, torch.float16)
    assert product == torch.tensor(float(sum(n * n for n in numbers))).half()


@pytest.mark.parametrize(
    ("profile", "switches", "rounds"),
    [
        ("a100", (True, True), [True, True]),
        ("a100", (False, True), [False, True]),
        ("a100", (False, False), [False, False]),
        ("t4", (True, True), [False, False]),
    ],
)
def test_tf32_follows_the_switches_and_the_card(profile, switches, rounds):
    with restoring_tf32(), virtual_gpu(profile):
        set_tf32(*switches)
        x, one = torch.full((1, 1, 1), 1 + 2**-12).cuda(), torch.ones(1, 1, 1).cuda()
        convolved = F.conv1d(x.expand(1, 8, 1), one.expand(1, 8, 1))
        assert [(x @ one).item() == 1, convolved.item() == 8] == rounds


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rnns_run_in_float16_under_either_autocast_as_cudnns_do(layer, dtype):
    with virtual_gpu("a100"):
        rnn, x = layer(4, 8, 2).cuda(), torch.randn(5, 3, 4).cuda()
        with torch.autocast("cuda", dtype):
            output = rnn(x)[0]
        output.sum().backward()
        assert (output.dtype, rnn.weight_hh_l0.grad.dtype) == (torch.float16, torch.float32)
        assert torch.allclose(output.float(), rnn(x)[0], atol=5e-3)


def test_attention_keeps_its_scores_in_fp32():
    with virtual_gpu("t4"), torch.autocast("cuda"):
        q = torch.full((1, 1, 2, 8), 200.0).cuda()
        assert (q @ q.mT).isinf().all()
        assert F.scaled_dot_product_attention(q, q, q).equal(q.half())


def test_a_forced_attention_backend_must_exist_on_the_card():
    q = torch.ones(1, 1, 2, 8).half()
    with virtual_gpu("a100"), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert F.scaled_dot_product_attention(*[q.cuda()] * 3, dropout_p=0.1).is_cuda
        with virtual_gpu("t4"), pytest.raises(RuntimeError, match="No available kernel"):
            F.scaled_dot_product_attention(*[q.cuda()] * 3)


def test_dropout_masks_depend_on_the_dtype_as_on_cuda():
    masks = []
    with virtual_gpu("t4"):
        for dtype in torch.float32, torch.float16:
            torch.manual_seed(0)
            masks.append(F.dropout(torch.ones(4000, dtype=dtype).cuda(), 0.25) == 0)
        assert not masks[0].equal(masks[1])
        assert [mask.float().mean().item() for mask in masks] == pytest.approx([0.25] * 2, abs=0.03)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_half_fft_exists_for_powers_of_two_only():
    with virtual_gpu("t4"):
        x = torch.ones(3, 12).half().cuda()
        assert torch.fft.rfft(x, n=16).dtype == torch.complex32
        for transform in torch.fft.rfft, lambda x: torch.fft.fft2(x[:, :8]):
            with pytest.raises(RuntimeError, match="powers of two"):
                transform(x)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_half_spectrogram_needs_a_power_of_two_or_an_fp32_window():
    with virtual_gpu("t4"):
        x = torch.randn(2, 64).half().cuda().requires_grad_()

        def spectrogram(size, dtype):
            window = torch.hann_window(size, dtype=dtype, device="cuda")
            return torch.stft(x, n_fft=size, window=window, return_complex=True)

        assert spectrogram(12, torch.float32).dtype == torch.complex64
        assert spectrogram(16, torch.float16).dtype == torch.complex32
        torch.view_as_real(spectrogram(16, torch.float16)).float().square().mean().backward()
        assert x.grad.is_cuda and x.grad.abs().sum() > 0
        with pytest.raises(RuntimeError, match="powers of two"):
            spectrogram(12, torch.float16)


def one_bag(table):
    return F.embedding_bag(table.new_zeros(1, 5000, dtype=torch.long), table, mode="sum")


def sampled_between_pixels(image):
    grid = image.new_full((*[1] * (image.dim() - 1), image.dim() - 2), 0.75)
    return F.grid_sample(image, grid, align_corners=True)


STRIPES = torch.arange(1002.0) % 2
FP32_INSIDE = {
    "a large vocabulary": (lambda x: x.log_softmax(1), torch.zeros(1, 100_000)),
    "a confident prediction": (lambda x: x.log_softmax(1)[:, 0], torch.tensor([[8.0, 0.0]])),
    "a large bag": (one_bag, torch.ones(1, 2)),
    "overlapping patches": (lambda x: F.fold(x, (1, 799), (1, 400)), torch.ones(1, 400, 400) * 7),
    "a wide image": (sampled_between_pixels, STRIPES.view(1, 1, 1, -1)),
    "a wide volume": (sampled_between_pixels, STRIPES.view(1, 1, 1, 1, -1)),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", FP32_INSIDE)
def test_kernels_that_cuda_computes_in_fp32_round_once(name, dtype):
    function, values = FP32_INSIDE[name]

    def result_and_gradient(x):
        result = function(x.requires_grad_())
        return result, *torch.autograd.grad(result.flatten()[0], x)

    expected = result_and_gradient(values.clone())
    with virtual_gpu("a100"):
        seen = [tensor.cpu() for tensor in result_and_gradient(values.to("cuda", dtype))]
    assert seen[0].equal(expected[0].to(dtype))
    if function is not sampled_between_pixels:  # CUDA's backward has 16-bit coordinates too.
        limits = torch.finfo(dtype)
        close = {"rtol": 4 * limits.eps, "atol": limits.tiny * limits.eps}
        torch.testing.assert_close(seen[1].float(), expected[1], **close)


LARGE_PRODUCTS = {
    "linear": (F.linear, (96, 256), (64, 256), (64,)),
    "one row": (F.linear, (1, 4096), (64, 4096), (64,)),
    "one column": (F.linear, (4096, 64), (1, 64), (1,)),
    "batched": (
        partial(torch.baddbmm, beta=0.7, alpha=0.3),
        (64, 4, 4),
        (64, 4, 256),
        (64, 256, 4),
    ),
    "convolution": (partial(F.conv2d, padding=1), (32, 16, 8, 8), (24, 16, 3, 3), (24,)),
    "pointwise": (F.conv1d, (8, 64, 64), (16, 64, 1), (16,)),
    "depthwise": (partial(F.conv2d, groups=16), (32, 16, 8, 8), (16, 1, 3, 3), (16,)),
    "dilated": (partial(F.conv3d, dilation=2), (32, 4, 6, 6, 6), (8, 4, 2, 2, 2), (8,)),
    "transposed": (
        partial(F.conv_transpose2d, dilation=2, output_padding=1),
        *((64, 8, 8, 8), (8, 8, 3, 3), (8,)),
    ),
}


@pytest.mark.parametrize("has_onednn", [True, False])
@pytest.mark.parametrize("name", LARGE_PRODUCTS)
def test_a_large_bfloat16_product_is_rounded_once_on_any_processor(name, has_onednn):
    product, *shapes = LARGE_PRODUCTS[name]
    torch.manual_seed(0)
    inputs = [torch.randn(shape).bfloat16() for shape in shapes]
    gradient = torch.randn(product(*inputs).shape).bfloat16()

    def results(*target):
        leaves = [each.to(*target, copy=True).requires_grad_() for each in inputs]
        output = product(*leaves)
        found = [output, *torch.autograd.grad(output, leaves, gradient.to(*target))]
        # Autograd multiplies baddbmm's gradients by alpha afterwards, on a GPU too.
        return [each.cpu().bfloat16() for each in found[: 1 if name == "batched" else None]]

    expected = results(torch.float64)
    with torch.backends.mkldnn.flags(has_onednn, allow_tf32=None), virtual_gpu("a100"):
        seen = results("cuda")
    for one, other in zip(seen, expected, strict=True):
        # The order of the sums moves a few results past a rounding's edge. A second moves a third.
        assert (one != other).sum() <= 1 + 0.01 * one.numel()
