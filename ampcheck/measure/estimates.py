"""What the cost model says of one case on one GPU in one mode, and how far that can be trusted."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from ampcheck.cost.allocator import MIB
from ampcheck.cost.memory import StepMemory, capacity_bytes, max_batch, step_memory
from ampcheck.cost.rules import work_of
from ampcheck.cost.timeline import StepTime, step_time
from ampcheck.cost.trace import Call, Trace
from ampcheck.cost.work import Work
from ampcheck.hardware.modes import Mode
from ampcheck.hardware.profile import Profile
from ampcheck.measure.tracing import Method, Traced, priced_as
from ampcheck.verdict import Finding, Verdict

# Mean errors against published measurements, each GPU left out of the fit (docs/estimates.md).
TIME_ERROR = 0.11
SPEEDUP_ERROR = 0.10
MEMORY_ERROR = 0.04


@dataclass(frozen=True)
class Estimate:
    """The time and memory of one traced step on one GPU."""

    traced: Traced
    profile: Profile
    mode: Mode

    @property
    def trace(self) -> Trace:
        return self.traced.trace

    @cached_property
    def time(self) -> StepTime:
        return step_time(self.trace, self.profile, self.mode)

    @cached_property
    def memory(self) -> StepMemory:
        return step_memory(self.trace, self.profile, self.mode)

    @property
    def fits(self) -> bool:
        return not self.profile.memory_bytes or self.memory.needed_mib <= self.capacity_mib

    @property
    def capacity_mib(self) -> float:
        return capacity_bytes(self.profile) / MIB

    @cached_property
    def max_batch(self) -> int | None:
        return max_batch(self.traced.scalable, self.profile) if self.traced.scalable else None

    def time_at(self, batch: int) -> StepTime:
        assert self.traced.scalable is not None
        return step_time(self.traced.scalable.at(batch), self.profile, self.mode)

    def gain_from(self, changed: Callable[[Call], Work]) -> float:
        """How many times faster the step would be if its ops asked for this work instead."""
        return (
            self.time.step_ms / step_time(self.trace, self.profile, self.mode, work=changed).step_ms
        )

    def caveats(self) -> list[Finding]:
        """Where the estimate is weaker than its usual error."""
        return [*self._unpriced_ops(), *self._method()]

    def _unpriced_ops(self) -> list[Finding]:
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
            message=f"The cost model has no rule for {', '.join(names)}. Each is priced as one "
            "pass over its inputs and results, which is too little if it does much arithmetic.",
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
            fix="Data that sends the step down other paths will cost differently."
            if method is Method.REAL
            else "Masks count as selecting everything. Build the model off the meta device for a "
            "trace that follows real values.",
        )
        return [finding]


class Estimator:
    """Prices a case's traces. All its targets share one, since most have the same baseline."""

    def __init__(self, trace: Callable[[Profile, Mode], Traced]) -> None:
        self._trace = trace
        self._made: dict[tuple[Profile, Mode], Estimate] = {}

    def estimate(self, profile: Profile, mode: Mode) -> Estimate:
        if (profile, mode) not in self._made:
            traced = self._trace(profile, mode)
            self._made[profile, mode] = Estimate(traced, profile, priced_as(mode, traced))
        return self._made[profile, mode]


def as_warning(verdict: Verdict) -> Verdict:
    """For a GPU that the user never named: its estimate fails only a limit that they set."""
    findings = (replace(verdict.findings[0], severity="warning"), *verdict.findings[1:])
    reason = f"{verdict.reason} Only a warning, since this device was not chosen for it."
    return replace(verdict, outcome="passed", reason=reason, findings=findings)
