"""Single ops against their time on an H200 (recordings/steps/ops.csv), and the kernels' choice."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ampcheck import virtual_gpu
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import BASELINE
from ampcheck.performance.cost.capture import capture
from ampcheck.performance.cost.errors import time_error
from ampcheck.performance.cost.hollow import HollowTensors
from ampcheck.performance.cost.memory import live_peak, step_memory
from ampcheck.performance.cost.pricing import Pricer
from ampcheck.performance.cost.rules import kernels_of
from ampcheck.performance.cost.shapes import Layout
from ampcheck.performance.cost.timeline import step_time

H200 = find_profile("h200")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def traced(function, profile=H200):
    """`function` gets a maker of hollow tensors on the GPU. Its result is differentiated."""
    hollow = HollowTensors(lambda: False)

    def make(*shape, dtype=BF16, last=False):
        tensor = hollow.empty(Layout.contiguous(shape, dtype, channels_last=last))
        with captured.recorder.paused():
            return tensor.cuda().requires_grad_(dtype.itemsize > 1)

    with virtual_gpu(profile), capture(torch.device("cuda"), hollow=hollow) as captured:
        hollow.forget([])
        result = function(make)
        if result.requires_grad:
            result.backward(torch.ones_like(result))
        return captured.recorder.trace()


def microseconds(function, op):
    [call] = [call for call in traced(function).calls if call.name == op]
    return sum(map(Pricer(H200, BASELINE).seconds, kernels_of(call))) * 1e6


def batch_norm(channels, size, dtype, last=False):
    def run(make):
        weight, bias = make(channels, dtype=FP32), make(channels, dtype=FP32)
        images = make(256, channels, size, size, dtype=dtype, last=last)
        return F.batch_norm(images, None, None, weight, bias, training=True)

    return run


def convolution(channels, size, taps, dtype=BF16, last=False, groups=1, batch=256):
    return lambda make: F.conv2d(
        make(batch, channels, size, size, dtype=dtype, last=last),
        make(channels, channels // groups, taps, taps, dtype=dtype),
        padding=taps // 2,
        groups=groups,
    )


def head(words):
    return lambda make: make(16384, 768).detach() @ make(words, 768).detach().T


def attention(make):
    inputs = make(2, 32, 2048, 64), make(2, 8, 2048, 64), make(2, 8, 2048, 64)
    return F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize(
    ("function", "op", "recorded"),
    [
        (batch_norm(64, 56, FP16), "native_batch_norm", 581),
        (batch_norm(64, 56, BF16), "native_batch_norm", 861),
        (batch_norm(64, 56, BF16, last=True), "native_batch_norm", 298),
        (batch_norm(16, 112, FP32), "native_batch_norm_backward", 4371),
        (batch_norm(96, 112, FP32), "native_batch_norm_backward", 4779),
        (convolution(128, 28, 3), "convolution", 184),
        (convolution(128, 28, 3, last=True), "convolution", 88),
        (convolution(144, 56, 3, groups=144), "convolution_backward", 3558),
        (convolution(96, 56, 7, BF16, True, 96, batch=128), "convolution_backward", 873),
        (convolution(96, 56, 7, FP32, True, 96, batch=128), "convolution_backward", 9624),
        (head(50304), "mm", 1752),
        (head(30522), "mm", 3231),
        (attention, "attention", 101),
        (attention, "attention_backward", 311),
        (lambda make: make(16384, 768).sum(0), "sum", 31),
        (lambda make: make(16384, 50257, dtype=FP32).log_softmax(1), "_log_softmax", 2926),
    ],
)
def test_an_op_takes_about_as_long_as_was_recorded(function, op, recorded):
    assert microseconds(function, op) == pytest.approx(recorded, rel=0.25)


def test_only_fp16_gets_cudnns_depthwise_kernel_with_channels_first():
    fp16, bf16 = (
        microseconds(convolution(144, 56, 3, dtype, groups=144), "convolution_backward")
        for dtype in (FP16, BF16)
    )
    assert fp16 < 0.8 * bf16


def ops_of(function, profile):
    return {call.name for call in traced(function, find_profile(profile)).calls}


def test_grouped_queries_fall_back_where_only_the_efficient_kernel_is_left():
    def grouped(make):
        query, key = make(2, 8, 1024, 64, dtype=FP16), make(2, 2, 1024, 64, dtype=FP16)
        return F.scaled_dot_product_attention(query, key, key, enable_gqa=True)

    # From torch 2.14, the efficient kernel takes grouped queries too.
    cards = (replace(find_profile(name), torch_release=(2, 13)) for name in ("a100", "t4"))
    fused, unfused = (traced(grouped, card) for card in cards)
    assert "attention" in {call.name for call in fused.calls}
    assert live_peak(unfused) > 10 * live_peak(fused)
    assert all(call.option("fallback") for call in unfused.calls if call.name == "bmm")


@pytest.mark.parametrize("contiguous", [False, True])
def test_a_learned_bias_is_fused_only_if_its_rows_are_contiguous(contiguous):
    def biased(make):
        query, bias = make(4, 8, 256, 64), make(256, 256, 8).permute(2, 0, 1)[None]
        bias = bias.contiguous() if contiguous else bias
        return F.scaled_dot_product_attention(query, query, query, bias)

    assert ("attention" in ops_of(biased, "h200")) == contiguous


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_rms_norm_is_one_kernel_unless_its_weight_has_another_dtype():
    def normed(dtype):
        return lambda make: F.rms_norm(make(4096, 2048), (2048,), make(2048, dtype=dtype))

    assert "_fused_rms_norm_backward" in ops_of(normed(BF16), "h200")
    assert "rsqrt" in ops_of(normed(FP32), "h200")


def test_a_mean_squared_error_holds_on_to_as_much_as_torchs_own_does():
    def loss(make):
        return nn.MSELoss()(*(make(4096, 1024, dtype=FP32).detach() for _ in "xy"))

    real = F.mse_loss(*torch.zeros(2, 4096, 1024)).untyped_storage().nbytes()
    assert live_peak(traced(loss)) == pytest.approx(2 * 4096 * 1024 * 4 + real, abs=512)


def test_fp8_products_run_at_twice_the_rate():
    def scaled(make):
        left, right = (make(8192, 8192, dtype=torch.float8_e4m3fn) for _ in "lr")
        one = torch.ones((), device="cuda")
        return torch._scaled_mm(left, right.T, one, one, out_dtype=BF16)

    plain = microseconds(lambda make: make(8192, 8192).detach() @ make(8192, 8192).detach(), "mm")
    assert 1.6 < plain / microseconds(scaled, "_scaled_mm") < 2.1


def test_the_error_follows_the_kernels_and_the_gpu():
    def error(function, name):
        profile = find_profile(name)
        return time_error(step_time(traced(function), profile, BASELINE), profile)

    grouped = convolution(256, 56, 3, last=True, groups=32)
    assert error(head(50304), "h200") < error(head(50304), "a100") < error(grouped, "h200")


def test_cudnns_workspace_widens_the_error_of_memory():
    first, last = (
        step_memory(traced(convolution(128, 28, 3, last=last)), H200, BASELINE)
        for last in (False, True)
    )
    assert first.peak_mib > last.peak_mib and first.error > last.error
