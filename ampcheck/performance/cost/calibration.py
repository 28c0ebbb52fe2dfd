"""Benchmarks a device, and finds the rates at which the cost model predicts the same times."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import nn

from ampcheck.hardware.modes import FP32, MODES, Mode
from ampcheck.hardware.profile import Profile
from ampcheck.hooks.switches import restoring_tf32, set_tf32
from ampcheck.performance.cost.pricing import Pricer
from ampcheck.performance.cost.recorder import Recorder
from ampcheck.performance.cost.timeline import host_ops
from ampcheck.performance.cost.work import Product

SECONDS = 1.0
"""How long each benchmark runs.

It is long enough for the clocks to settle under the power limit.
"""
_LONG_ENOUGH = 0.01
_LARGEST_MATRIX = 8192
_COPIED_BYTES = 256 * 2**20
_FURTHEST_RISE = 4.0


def calibrated(profile: Profile) -> Profile:
    """Returns the profile with bandwidth, matmul rates and host overhead measured on the device."""
    device = torch.device("cpu") if profile.is_cpu else torch.device("cuda", profile.device_index)
    profile = replace(
        profile,
        bandwidth_gb_s=_bandwidth(device) / 1e9,
        bandwidth_efficiency=1.0,
        sustained_clock=1.0,
        sources=(f"Measured by `ampcheck calibrate` with torch {torch.__version__}",),
    )
    profile = _with_rate(profile, "fp32_tflops", FP32, device)
    if profile.has_tensor_cores:
        profile = _with_rate(profile, "tensor_tflops", MODES["fp16"], device)
    if profile.tf32_tflops:
        profile = _with_rate(profile, "tf32_tflops", MODES["tf32"], device)
    if profile.fp8_tflops:  # FP8 is not measured. It stays at twice the 16-bit rate.
        profile = replace(profile, fp8_tflops=2 * profile.tensor_tflops)
    return replace(profile, host_us_per_op=_host_us_per_op(device))


def _seconds(work: Callable[[], Any], device: torch.device, duration: float) -> float:
    """Returns the median time of `work` in seconds, after one warm-up call."""
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < duration:
        start = perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(perf_counter() - start)
    return median(times[1:])


def _bandwidth(device: torch.device) -> float:
    source = torch.zeros(_COPIED_BYTES // 4, device=device)
    target = torch.empty_like(source)
    # A GPU copies this in 0.1 ms and synchronizing takes a fifth of that, so time several at once.
    copies = 16 if device.type == "cuda" else 1

    def copy() -> None:
        for _ in range(copies):
            target.copy_(source)

    return 2 * copies * _COPIED_BYTES / _seconds(copy, device, SECONDS)


def _with_rate(profile: Profile, field: str, mode: Mode, device: torch.device) -> Profile:
    product, measured = _timed_matmul(mode, device)
    reached = product.flops / measured / 1e12

    def at(rate: float) -> Profile:
        changes: dict[str, Any] = {field: rate}
        return replace(profile, **changes)

    if profile.is_cpu:
        return at(reached)
    # A profile holds peak rates, and the model applies its own inefficiencies to them. So search
    # for the peak at which the model predicts the measured time.
    low, high = reached, reached * _FURTHEST_RISE
    while high > low * 1.001:
        middle = (low + high) / 2
        too_slow = Pricer(at(middle), mode).seconds(product) > measured
        low, high = (middle, high) if too_slow else (low, middle)
    return at(low)


def _timed_matmul(mode: Mode, device: torch.device) -> tuple[Product, float]:
    size, dtype = 256, getattr(torch, mode.dtype)
    generator = torch.Generator().manual_seed(0)
    with restoring_tf32():
        set_tf32(mode.tf32_matmul, mode.tf32_convolution)
        while True:
            # Use random values, because zeros draw less power and so run at a higher clock.
            matrix = torch.randn(size, size, generator=generator).to(device, dtype)
            multiply = partial(matrix.mm, matrix)
            if size >= _LARGEST_MATRIX or _seconds(multiply, device, 0) > _LONG_ENOUGH:
                break
            size *= 2
        seconds = _seconds(multiply, device, SECONDS)
    moved = 3 * matrix.nbytes
    return Product(m=size, n=size, k=size, dtype=mode.dtype, bytes=moved, sizes=()), seconds


def _host_us_per_op(device: torch.device) -> float:
    """Measures the host's time per op, with a model so narrow that its step is all overhead."""
    with torch.random.fork_rng(devices=[]):
        layers = [
            layer for _ in range(20) for layer in (nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8))
        ]
    model, batch = nn.Sequential(*layers).to(device), torch.ones(8, 8, device=device)

    def step() -> None:
        model.zero_grad()
        model(batch).sum().backward()

    with Recorder() as recorder:
        step()
    return _seconds(step, device, SECONDS) * 1e6 / host_ops(recorder.trace())
