"""Holds the estimates to the recorded steps, and fails if they are further off than the limits.

    python recordings/steps/score.py [--compiled] [--only WORKLOAD ...] [--folder FOLDER]

A speed-up is against the same model's row in the mode `default`.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import mean
from typing import NamedTuple

from recorded import Step, add_options, traced_steps

from ampcheck.performance.cost.errors import speedup_error, time_error
from ampcheck.performance.cost.memory import step_memory
from ampcheck.performance.cost.timeline import StepTime, step_time

LIMITS = {"step time": (0.08, 0.25), "speed-up": (0.08, 0.25), "memory": (0.03, 0.10)}
"""For the mean error and the worst. Compiled steps may be twice as far off."""
LEAST_COVERED = 0.9


class Miss(NamedTuple):
    off: float
    """The estimate over the recording, less 1."""
    claimed: float
    """The error that the estimate carries."""

    @property
    def is_covered(self) -> bool:
        return abs(1 / (1 + self.off) - 1) <= self.claimed

    def __str__(self) -> str:
        return f"{self.off:+6.1%} (claims {self.claimed:3.0%})"


@dataclass(frozen=True)
class Scored:
    step: Step
    time: StepTime

    @property
    def time_miss(self) -> Miss:
        claimed = time_error(self.time, self.step.estimate.profile)
        return Miss(self.time.step_ms / self.step.busy_ms - 1, claimed)

    @property
    def memory_miss(self) -> Miss:
        estimate = self.step.estimate
        memory = step_memory(estimate.trace, estimate.profile, estimate.mode)
        return Miss(memory.peak_mib / float(self.step.row["peak_mib"]) - 1, memory.error)


def speedup_misses(scored: list[Scored]) -> Iterator[Miss]:
    baselines = {one.step.key[:-1]: one for one in scored if one.step.row["mode"] == "default"}
    for one in scored:
        baseline = baselines.get(one.step.key[:-1], one)
        if baseline is not one:
            off = (1 + baseline.time_miss.off) / (1 + one.time_miss.off) - 1
            yield Miss(off, speedup_error(one.time, baseline.time, one.step.estimate.profile))


def misses(scored: list[Scored], memory: bool = True) -> dict[str, list[Miss]]:
    found = {
        "step time": [one.time_miss for one in scored],
        "speed-up": list(speedup_misses(scored)),
        "memory": [one.memory_miss for one in scored if memory],
    }
    return {name: some for name, some in found.items() if some}


def summary(scored: list[Scored], memory: bool = True) -> str:
    return "; ".join(
        f"{name} {mean(abs(m.off) for m in some):.1%} (worst {max(abs(m.off) for m in some):.0%}, "
        f"{sum(m.is_covered for m in some)} of {len(some)} within their error)"
        for name, some in misses(scored, memory).items()
    )


def is_within_limits(name: str, some: list[Miss], slack: int) -> bool:
    offs, (typical, worst) = [abs(miss.off) for miss in some], LIMITS[name]
    covered = mean(miss.is_covered for miss in some) >= LEAST_COVERED
    return covered and mean(offs) <= slack * typical and max(offs) <= slack * worst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_options(parser)
    parser.add_argument("--compiled", action="store_true", help="the compiled steps instead")
    options = parser.parse_args()
    scored = [
        Scored(step, step_time(step.estimate.trace, step.estimate.profile, step.estimate.mode))
        for step in traced_steps(options, compiled={options.compiled})
    ]
    for one in scored:
        print(f"{one.step.name:36} time {one.time_miss}   memory {one.memory_miss}")
    print(summary(scored))
    slack = 2 if options.compiled else 1
    failed = [n for n, some in misses(scored).items() if not is_within_limits(n, some, slack)]
    sys.exit(f"Beyond the limits: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
