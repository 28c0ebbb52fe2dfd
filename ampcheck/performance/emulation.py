"""Estimates the extra time that bfloat16 takes on a CPU without bfloat16 instructions.

Its products are then many times slower than in FP32, so timing a large step would take minutes.
"""

from collections.abc import Callable
from functools import cache, partial
from time import perf_counter

import torch
from torch.nn import functional

from ampcheck.hooks.patching import unobserved
from ampcheck.performance.estimates import Estimate

ERROR = 0.5
"""The relative error of the step time.

Emulation speed varies with the operands' sizes and layout.
"""
LONGEST_TIMED_MS = 2000.0
"""A step whose emulated products would take longer than this is estimated instead of timed."""


def emulation_ms(estimate: Estimate) -> float:
    """Returns the time that emulating bfloat16 adds to a step, extrapolated from small samples."""
    parts = (part for part in estimate.work.parts if part.product.dtype == "bfloat16")
    total = sum(part.flops * _extra_ms_a_flop(bool(part.product.convolution)) for part in parts)
    return total / estimate.trace.steps


@cache
def _extra_ms_a_flop(is_convolution: bool) -> float:
    if is_convolution:
        sample = partial(_ms_a_flop, functional.conv2d, (4, 64, 16, 16), (64, 64, 3, 3))
    else:
        sample = partial(_ms_a_flop, functional.linear, (256, 256), (256, 256))
    return max(0.0, sample(torch.bfloat16) - sample(torch.float32))


def _ms_a_flop(
    layer: Callable[..., torch.Tensor],
    input_shape: tuple[int, ...],
    weight_shape: tuple[int, ...],
    dtype: torch.dtype,
) -> float:
    """Times a layer's forward and backward pass (three products), and returns the best of two."""
    with unobserved(), torch.inference_mode(False), torch.enable_grad():
        ones = partial(torch.ones, dtype=dtype, device="cpu", requires_grad=True)
        inputs, weight, seconds = ones(input_shape), ones(weight_shape), []
        for _ in range(2):
            began = perf_counter()
            output = layer(inputs, weight)
            torch.autograd.grad(output, (inputs, weight), torch.ones_like(output))
            seconds.append(perf_counter() - began)
        return min(seconds) * 1e3 / (3 * 2 * output.numel() * weight[0].numel())
