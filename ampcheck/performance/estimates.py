"""The cost model's estimates for one case, GPU and mode, with their errors and caveats."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from ampcheck.hardware.modes import Mode
from ampcheck.hardware.profile import Profile
from ampcheck.hardware.support import why_no_estimates
from ampcheck.performance.cost import errors
from ampcheck.performance.cost.allocator import MIB
from ampcheck.performance.cost.memory import StepMemory, capacity_bytes, max_batch, step_memory
from ampcheck.performance.cost.ranks import ALONE, Ranks
from ampcheck.performance.cost.rules import work_of
from ampcheck.performance.cost.shares import Shares, shares
from ampcheck.performance.cost.timeline import StepTime, step_time
from ampcheck.performance.cost.trace import HALF, Call, Trace
from ampcheck.performance.cost.work import Work
from ampcheck.performance.tracing import Method, StepFailed, Traced, priced_as
from ampcheck.verdict import Finding, Verdict


class NoEstimate(StepFailed):
    """Raised when the cost model does not support the device. The step itself may be fine."""


@dataclass(frozen=True)
class Estimate:
    """The estimated time and memory of one traced step on one GPU, each with its own error.

    Figures are computed when they are first read:

        estimate = estimator.estimate(find_profile("t4"), MODES["fp16"])
        estimate.time.step_ms, estimate.memory.peak_mib, estimate.max_batch
    """

    traced: Traced
    profile: Profile
    mode: Mode
    ranks: Ranks = ALONE
    """How the model is distributed.

    Memory is per rank, and time excludes waiting for other ranks.
    """

    @property
    def trace(self) -> Trace:
        return self.traced.trace

    @cached_property
    def time(self) -> StepTime:
        return step_time(self.trace, self.profile, self.mode)

    @property
    def time_error(self) -> float:
        return errors.time_error(self.time, self.profile)

    def speedup_error(self, baseline: "Estimate") -> float:
        return errors.speedup_error(self.time, baseline.time, self.profile)

    @cached_property
    def work(self) -> Shares:
        return shares(self.trace, self.profile, self.mode)

    @cached_property
    def half_dtype(self) -> str | None:
        """The 16-bit dtype in which most of the matmul and convolution work runs, if any."""
        flops = Counter[str]()
        for part in self.work.parts:
            flops[part.product.dtype] += round(part.flops)
        return next((dtype for dtype in HALF if flops[dtype] > self.work.flops / 2), None)

    @cached_property
    def memory(self) -> StepMemory:
        return step_memory(self.trace, self.profile, self.mode, self.ranks)

    def sharded_over(self, count: int) -> "Estimate":
        return replace(self, ranks=Ranks(count=count, sharded=True, layers=self.traced.layers))

    @property
    def fits(self) -> bool:
        return not self.profile.memory_bytes or self.memory.needed_mib <= self.capacity_mib

    @property
    def capacity_mib(self) -> float:
        return capacity_bytes(self.profile) / MIB

    @cached_property
    def max_batch(self) -> int | None:
        scalable = self.traced.scalable
        return max_batch(scalable, self.profile, self.mode, self.ranks) if scalable else None

    def time_at(self, batch: int) -> StepTime:
        assert self.traced.scalable is not None
        return step_time(self.traced.scalable.ops_at(batch), self.profile, self.mode)

    def gain_from(self, changed: Callable[[Call], Work]) -> float:
        """Returns the speed-up factor if each op did the work that `changed` returns for it."""
        return (
            self.time.step_ms / step_time(self.trace, self.profile, self.mode, work=changed).step_ms
        )

    def caveats(self) -> list[Finding]:
        """Returns findings for whatever makes this estimate less reliable than usual."""
        return [*self.unpriced_ops(), *self._method()]

    def unpriced_ops(self) -> list[Finding]:
        """Returns a warning that names the ops for which the cost model has no rule, if any."""
        trace = self.trace
        unpriced = {n for n in set(trace.steady_ops) if work_of(trace.calls[n]).guessed}
        pairs = zip(trace.steady_ops, trace.steady_places, strict=True)
        places = {trace.calls[n].name: place for n, place in reversed(list(pairs)) if n in unpriced}
        if not places:
            return []
        names = sorted(places)
        finding = Finding(
            code="unpriced-op",
            severity="warning",
            message=f"The cost model has no rule for {', '.join(names)}. The estimate counts only "
            "the time to read their inputs and write their results, which is too low for an op "
            "that does much arithmetic.",
            fix="If these ops matter to the step, measure it on a real GPU.",
            op=names[0],
            **places[names[0]].as_fields(),
        )
        return [finding]

    def _method(self) -> list[Finding]:
        method = self.traced.method
        if method is not Method.REAL and method.guess is None:
            return []
        finding = Finding(
            code="data-dependent-step",
            severity="info" if method is Method.REAL else "warning",
            message=f"The step depends on its tensors' values, so it was traced on {method.value}.",
            fix="If other data takes other branches, expect its time and memory to differ."
            if method is Method.REAL
            else "The estimate assumes that every mask selects all elements. To trace real values, "
            "build the model on a device other than meta.",
        )
        return [finding]


class Estimator:
    """Makes and caches the estimates for one case.

    All of the case's targets share one estimator, since most of them have the same baseline.
    """

    def __init__(self, trace: Callable[[Profile, Mode], Traced], ranks: Ranks = ALONE) -> None:
        self._trace, self._ranks = trace, ranks
        self._made: dict[tuple[Profile, Mode], Estimate] = {}

    def estimate(self, profile: Profile, mode: Mode) -> Estimate:
        """Returns the estimate for this profile and mode.

        Raises `StepFailed` if the step cannot be traced, or if the cost model does not support the
        device.
        """
        if reason := why_no_estimates(profile):
            raise NoEstimate(NotImplementedError(reason))
        if (profile, mode) not in self._made:
            traced = self._trace(profile, mode)
            ranks = ALONE if traced.trace.is_sharded else replace(self._ranks, layers=traced.layers)
            self._made[profile, mode] = Estimate(traced, profile, priced_as(mode, traced), ranks)
        return self._made[profile, mode]


def baseline_name(baseline: Estimate | None) -> str:
    """Names the baseline in a message. A model that is built in 16 bits stays so without AMP."""
    if baseline and baseline.half_dtype:
        return f"in plain {baseline.half_dtype}"
    return "without AMP"


def as_warning(verdict: Verdict) -> Verdict:
    """Turns a failed verdict into a pass with a warning, for a GPU that the user did not name.

    The memory check treats the CPU the same way. On such a device, an estimate can fail a check
    only against a limit that the user set.
    """
    findings = (replace(verdict.findings[0], severity="warning"), *verdict.findings[1:])
    reason = f"{verdict.reason} This is only a warning, since you may not train on this device."
    return replace(verdict, outcome="passed", reason=reason, findings=findings)
