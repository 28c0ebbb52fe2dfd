"""Estimates a step's time by simulating the host, which queues kernels, and the GPU, which runs
them.

Either may have to wait for the other.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ampcheck.hardware.modes import Mode
from ampcheck.hardware.profile import Profile
from ampcheck.performance.cost.constants import CONSTANTS, Constants
from ampcheck.performance.cost.pricing import Pricer
from ampcheck.performance.cost.rules import work_of
from ampcheck.performance.cost.trace import Call, Trace
from ampcheck.performance.cost.work import Kind, Product, Work


@dataclass(frozen=True, kw_only=True)
class StepTime:
    """The estimated time of one step, and how much of it the GPU and the host are busy."""

    step_ms: float
    gpu_ms: float
    """The GPU's busy time, not counting each kernel's fixed minimum time."""
    host_ms: float
    kinds_ms: dict[Kind, float]
    """The time spent in each kind of kernel."""

    @property
    def too_small(self) -> bool:
        """Whether the step is so bound by launch overhead that faster kernels would not help."""
        return self.gpu_ms < 0.5 * self.step_ms or self.host_ms > self.gpu_ms


def step_time(
    trace: Trace,
    profile: Profile,
    mode: Mode,
    *,
    work: Callable[[Call], Work] = work_of,
    constants: Constants = CONSTANTS,
) -> StepTime:
    """Estimates the time of one step after the warm-up.

    Pass another `work` function to estimate the effect of a change, such as those in `changes.py`.
    """
    pricer, ops = Pricer(profile, mode, constants), trace.steady_ops
    prices = {number: _price(work(trace.calls[number]), pricer) for number in set(ops)}
    costs = [prices[number] for number in ops]
    # The first pass only fills the GPU's queue, as the previous step would have.
    host, gpu = _run(costs, 0.0, 0.0)
    _, later = _run(costs, host, gpu)
    per_step = 1e3 / trace.steps
    host_seconds = sum(cost.host for cost in costs)
    kinds = defaultdict[Kind, float](float)
    for number, count in Counter(ops).items():
        for kind, seconds in prices[number].kinds.items():
            kinds[kind] += count * seconds * per_step
    return StepTime(
        step_ms=max(later - gpu, host_seconds) * per_step,
        gpu_ms=sum(cost.useful for cost in costs) * per_step,
        host_ms=host_seconds * per_step,
        kinds_ms=dict(kinds),
    )


def host_ops(trace: Trace) -> float:
    """Returns the host's work after the warm-up, in units of one plain op."""
    return sum(_host_ops(work_of(trace.calls[number]), CONSTANTS) for number in trace.steady_ops)


class _Cost(NamedTuple):
    """The cost of one op, in seconds."""

    host: float
    gpu: float
    waits: bool
    useful: float
    """The GPU's time, not counting each kernel's fixed minimum time."""
    kinds: dict[Kind, float]


def _price(work: Work, pricer: Pricer) -> _Cost:
    constants, kinds = pricer.constants, defaultdict[Kind, float](float)
    for kernel in work.kernels:
        kinds[kernel.kind] += pricer.seconds(kernel)
    gpu = sum(kinds.values()) + work.transferred / (constants.bus_gb_s * 1e9)
    useful = gpu - sum(kernel.launches for kernel in work.kernels) * constants.kernel_us * 1e-6
    host_us = pricer.profile.host_us_per_op or constants.host_us_per_op
    return _Cost(_host_ops(work, constants) * host_us * 1e-6, gpu, work.waits, useful, kinds)


def _host_ops(work: Work, constants: Constants) -> float:
    """Returns the host's work for one op, in units of one plain op."""
    if work.host == "nothing":
        return 0.0
    if work.host == "bookkeeping":
        return constants.bookkeeping_share * max(work.tensors, 1)
    # An op's additional kernels are cheaper to launch: they skip Python, dispatch and autograd.
    further = max(sum(kernel.launches for kernel in work.kernels) - 1, 0)
    convolutions = sum(isinstance(k, Product) and bool(k.convolution) for k in work.kernels)
    small_jobs = constants.bookkeeping_share * (work.tensors + further)
    return 1 + small_jobs + constants.cudnn_host_ops * convolutions


def _run(costs: list[_Cost], host: float, gpu: float) -> tuple[float, float]:
    for host_seconds, gpu_seconds, waits, _, _ in costs:
        host += host_seconds
        if gpu_seconds:
            gpu = (gpu if gpu > host else host) + gpu_seconds
        if waits and gpu > host:
            host = gpu
    return host, gpu
