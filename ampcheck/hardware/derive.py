"""Derives a profile for an unknown GPU by scaling that of the most similar built-in one."""

from dataclasses import replace
from typing import Any

from ampcheck.hardware.catalog import all_profiles, spelling
from ampcheck.hardware.profile import Profile


def derive_profile(card: Any, capability: tuple[int, int]) -> Profile:
    """Returns a profile with the closest built-in GPU's rates, scaled by multiprocessor count.

    `card` is the result of `torch.cuda.get_device_properties`.
    """
    relative = min(
        (profile for profile in all_profiles() if not profile.is_cpu),
        key=lambda profile: _distance(profile, card, capability),
    )
    scale = card.multi_processor_count / relative.multiprocessors
    name = spelling(card.name) or "gpu"
    return replace(
        relative,
        # A MIG slice or a variant must not be mistaken for the built-in profile of the same name.
        name=f"{name}_detected" if name in (p.name for p in all_profiles()) else name,
        capability=capability,
        multiprocessors=card.multi_processor_count,
        fp32_tflops=relative.fp32_tflops * scale,
        tensor_tflops=relative.tensor_tflops * scale,
        tf32_tflops=relative.tf32_tflops * scale,
        fp8_tflops=relative.fp8_tflops * scale,
        bandwidth_gb_s=_bandwidth(card) or relative.bandwidth_gb_s * scale,
        sources=(f"The card's properties, with the rates of {relative.name} scaled to its size",),
    )


def _distance(profile: Profile, card: Any, capability: tuple[int, int]) -> tuple[int, ...]:
    """Returns a sort key for how different the profile is from the card.

    Compute capability matters most, then the product line, which sets the Tensor Core rate.
    """
    return (
        abs(profile.capability[0] - capability[0]),
        abs(profile.capability[1] - capability[1]),
        _product_line(profile.device_name) != _product_line(card.name),
        abs(profile.multiprocessors - card.multi_processor_count),
    )


def _product_line(device_name: str) -> str:
    words = device_name.upper().split()
    # These Turing cards were sold without Tensor Cores.
    if {"GTX", "MX450", "MX550", "T400", "T500", "T600", "T1000", "T1200", "T2000"} & set(words):
        return "GTX"
    return "GeForce" if "GEFORCE" in words else "professional"


def _bandwidth(card: Any) -> float:
    """Returns the memory bandwidth in GB/s, from the memory clock (kHz) and bus width (bits).

    It is 0 on versions of torch that do not report those two.
    """
    clock, width = getattr(card, "memory_clock_rate", 0), getattr(card, "memory_bus_width", 0)
    return 2 * clock * 1e3 * width / 8 / 1e9
