"""How far an estimate can be off, from the kinds of kernel that make up its step.

Each kind has a spread: the standard deviation of its estimates against its recordings, with the
model that was recorded left out of the fit (`recordings/steps/fit.py`). The kinds err
independently, so a step's spread is the root of the squares of theirs, each weighted by its share
of the time. An error is the range that nine in ten real figures should lie in.
"""

from collections.abc import Iterator
from math import hypot

from ampcheck.hardware.profile import Profile
from ampcheck.performance.cost.timeline import StepTime
from ampcheck.performance.cost.work import Kind

NINE_IN_TEN = 1.645
"""Standard deviations of a normal distribution."""
SPREADS = {
    Kind.MATMUL: 0.07,  # The fit gives 0.05, from large products. Small ones err more.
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
    # One model is all that shows each of these kernels, so these spreads are set by judgement.
    Kind.DEPTHWISE: 0.30,
    Kind.RNN: 0.30,
    Kind.POOLING: 0.30,
    # The rules for fusion were written from the same five steps that give this a spread of 0.10.
    Kind.COMPILED: 0.25,
    Kind.UNRECORDED: 0.40,
}
_UNSEEN_OPS = 0.02
"""For what a trace on the CPU lacks altogether, such as the copies that some CUDA ops make."""
_OTHER_GPU = 0.13
"""Of published steps on GPUs other than the recorded one, Hopper (`benchmarks/fit.py`)."""
_OTHER_GPU_SPEEDUP = 0.11
_UNKNOWN_HOST = 0.40
"""Hosts differ: the one that made the recordings took twice the default's time for an op."""
_CALIBRATED_HOST = 0.15


def time_error(time: StepTime, profile: Profile) -> float:
    other_gpu = 0.0 if _is_recorded(profile) else _OTHER_GPU
    host = _waiting(time) * _host_spread(profile)
    return NINE_IN_TEN * hypot(*_kernel_spreads(time), other_gpu, host)


def speedup_error(time: StepTime, baseline: StepTime, profile: Profile) -> float:
    """The two steps run other kernels, but on one host, whose error cancels where both wait."""
    other_gpu = 0.0 if _is_recorded(profile) else _OTHER_GPU_SPEEDUP
    host = (_waiting(time) - _waiting(baseline)) * _host_spread(profile)
    # Launching is known no better than a calibrated host is, in either step.
    counting = max(_waiting(time), _waiting(baseline)) * _CALIBRATED_HOST / 2
    kernels = *_kernel_spreads(time), *_kernel_spreads(baseline)
    return NINE_IN_TEN * hypot(*kernels, other_gpu, host, counting)


def _kernel_spreads(time: StepTime) -> Iterator[float]:
    yield _UNSEEN_OPS
    for kind, ms in time.kinds_ms.items():
        yield SPREADS[kind] * ms / time.step_ms


def _waiting(time: StepTime) -> float:
    """How much of the step hangs on the host. A slower one would also show where it keeps up."""
    return min(1.0, time.host_ms / time.step_ms) ** 2 if time.step_ms else 0.0


def _host_spread(profile: Profile) -> float:
    return _CALIBRATED_HOST if profile.host_us_per_op else _UNKNOWN_HOST


def _is_recorded(profile: Profile) -> bool:
    return profile.capability == (9, 0)
