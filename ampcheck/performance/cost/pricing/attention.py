"""Estimates the time of fused attention: its matrix products, and the softmax between them."""

from math import ceil

from ampcheck.performance.cost.pricing.rates import Rates, overlapped
from ampcheck.performance.cost.work import Loop, Product, Scores

_TILES = {"cudnn": 128, "flash": 128, "efficient": 64}
"""How many queries and keys each backend processes at once. A short sequence costs a whole tile."""


def seconds(rates: Rates, product: Product, scores: Scores, on_tensor_cores: bool) -> float:
    """Returns the time of one fused attention kernel, for the backend that this GPU would use."""
    backend = scores.call.backend(rates.profile)
    tile = _TILES.get(backend, 1)
    queries, keys = (tile * ceil(size / tile) for size in (product.m, product.n))
    processors = rates.profile.multiprocessors
    waves = ceil(product.count * queries / tile / processors) + rates.constants.attention_ramp
    count = waves * processors * tile * keys
    if scores.call.causal:  # Tiles on the diagonal are computed in full.
        count *= min(1.0, (1 + tile / max(keys, 1)) / 2)
    paces = ["score_backward" if scores.backward else "score"]
    if scores.call.has_mask:
        paces.append("score_mask")
    if scores.call.has_dropout:
        paces.append("efficient_score_dropout" if backend == "efficient" else "score_dropout")
    arithmetic = 2 * count * product.k / _flops(rates, product, backend, on_tensor_cores)
    arithmetic += sum(rates.loop(Loop(pace, count)) for pace in paces)
    return overlapped(rates.constants.product_overlap, arithmetic, product.bytes / rates.bandwidth)


def _flops(rates: Rates, product: Product, backend: str, on_tensor_cores: bool) -> float:
    constants = rates.constants
    if backend == "cudnn":
        return rates.tensor_flops(product) * constants.flash_efficiency
    if backend == "flash":
        return rates.older_kernel_flops(product) * constants.flash_efficiency
    efficiency = constants.efficient_attention_efficiency
    if product.dtype == "float32" and rates.profile.tf32_tflops:
        # This kernel splits each FP32 product into three TF32 ones, regardless of the TF32 setting.
        return rates.older_kernel_flops(product) / 3 * efficiency
    if on_tensor_cores:
        return rates.older_kernel_flops(product) * efficiency
    return rates.plain_flops(product) * _PLAIN_EFFICIENCY


_PLAIN_EFFICIENCY = 0.6
"""The speed of the memory-efficient kernel without Tensor Cores, relative to a matmul.

It is set by judgement.
"""
