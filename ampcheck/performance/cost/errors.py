"""Computes the error bar of a time estimate from the kinds of kernel in its step.

Each kind has a spread: the standard deviation of its estimates against recorded times, with the
recorded model left out of the fit (`recordings/steps/fit.py`). The kinds' errors are independent,
so a step's spread is the root sum of squares of theirs, each weighted by its share of the time. The
reported error is the range in which nine in ten real figures should lie.
"""

from collections.abc import Iterator
from math import hypot

from ampcheck.hardware.profile import Profile
from ampcheck.performance.cost.timeline import StepTime
from ampcheck.performance.cost.work import Kind

NINE_IN_TEN = 1.645
"""The half-width of a normal distribution's 90% interval, in standard deviations."""
SPREADS = {
    Kind.MATMUL: 0.07,  # The fit gives 0.05 on large products. Small ones have larger errors.
    Kind.UNALIGNED_MATMUL: 0.10,
    Kind.CONVOLUTION: 0.14,
    Kind.ATTENTION: 0.09,
    Kind.POINTWISE: 0.07,
    Kind.REDUCTION: 0.25,
    Kind.SOFTMAX: 0.09,
    Kind.LAYER_NORM: 0.06,
    Kind.BATCH_NORM: 0.08,
    Kind.INDEXING: 0.66,
    Kind.LISTS: 0.05,
    # Only one recorded model has each of these kernels, so their spreads are set by judgement.
    Kind.DEPTHWISE: 0.30,
    Kind.RNN: 0.30,
    Kind.POOLING: 0.30,
    # The fit gives 0.10, but on the same five steps from which the fusion rules were written.
    Kind.COMPILED: 0.25,
    Kind.UNRECORDED: 0.40,
}
_UNSEEN_OPS = 0.02
"""The spread for ops that a CPU trace lacks entirely, such as copies inside some CUDA ops."""
_OTHER_GPU = 0.13
"""The extra spread on GPUs other than Hopper, which was recorded.

It comes from published step times (`benchmarks/fit.py`).
"""
_OTHER_GPU_SPEEDUP = 0.11
_UNKNOWN_HOST = 0.40
"""The spread of an uncalibrated host's time per op.

The host that made the recordings took twice the default.
"""
_CALIBRATED_HOST = 0.15


def time_error(time: StepTime, profile: Profile) -> float:
    """Returns the relative error of an estimated step time, as a 90% interval."""
    other_gpu = 0.0 if _is_recorded(profile) else _OTHER_GPU
    host = _waiting(time) * _host_spread(profile)
    return NINE_IN_TEN * hypot(*_kernel_spreads(time), other_gpu, host)


def speedup_error(time: StepTime, baseline: StepTime, profile: Profile) -> float:
    """Returns the relative error of an estimated speed-up, as a 90% interval.

    The two steps run different kernels, so those errors are independent. They share one host, whose
    error cancels to the extent that both are bound by it.
    """
    other_gpu = 0.0 if _is_recorded(profile) else _OTHER_GPU_SPEEDUP
    host = (_waiting(time) - _waiting(baseline)) * _host_spread(profile)
    # Each step's launch overhead also has an error of its own, as large as a calibrated host's.
    counting = max(_waiting(time), _waiting(baseline)) * _CALIBRATED_HOST / 2
    kernels = *_kernel_spreads(time), *_kernel_spreads(baseline)
    return NINE_IN_TEN * hypot(*kernels, other_gpu, host, counting)


def _kernel_spreads(time: StepTime) -> Iterator[float]:
    yield _UNSEEN_OPS
    for kind, ms in time.kinds_ms.items():
        yield SPREADS[kind] * ms / time.step_ms


def _waiting(time: StepTime) -> float:
    """Returns how strongly the step time depends on the host, from 0 to 1.

    It is above 0 even where the host keeps up with the GPU, because a slower host might not.
    """
    return min(1.0, time.host_ms / time.step_ms) ** 2 if time.step_ms else 0.0


def _host_spread(profile: Profile) -> float:
    return _CALIBRATED_HOST if profile.host_us_per_op else _UNKNOWN_HOST


def _is_recorded(profile: Profile) -> bool:
    return profile.capability == (9, 0)
