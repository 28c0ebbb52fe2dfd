"""Estimates what bfloat16 adds to a step on a processor that has no instructions for it.

Its products are then many times slower than FP32's, so timing a large step would take minutes.
"""

from collections.abc import Callable
from functools import cache, partial
from time import perf_counter

import torch
from torch.nn import functional

from ampcheck.hooks.patching import unobserved
from ampcheck.performance.estimates import Estimate

ERROR = 0.5
"""Of the step's time. The emulation's pace depends on the sizes and on the operands' layout."""
LONGEST_TIMED_MS = 2000.0
"""A step whose emulated products would take longer is estimated."""


def emulation_ms(estimate: Estimate) -> float:
    """The step's bfloat16 arithmetic, at the pace of a small sample of its kind."""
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
    """Of a forward and a backward pass, which are three products. The faster of two tries."""
    with unobserved(), torch.inference_mode(False), torch.enable_grad():
        ones = partial(torch.ones, dtype=dtype, device="cpu", requires_grad=True)
        inputs, weight, seconds = ones(input_shape), ones(weight_shape), []
        for _ in range(2):
            began = perf_counter()
            output = layer(inputs, weight)
            torch.autograd.grad(output, (inputs, weight), torch.ones_like(output))
            seconds.append(perf_counter() - began)
        return min(seconds) * 1e3 / (3 * 2 * output.numel() * weight[0].numel())
