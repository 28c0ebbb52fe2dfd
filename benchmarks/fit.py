"""Fits the constants that no single op shows to whole steps, and checks on each GPU left out.

    python benchmarks/fit.py FIGURES.csv

One row for each measurement. Columns: model (a model module, relative to the CSV), profile, mode,
series (rows of one series are compared for the speed-up), and step_ms or mib with mib_metric
(peak_mib or device_mib). It prints; the constants go into
ampcheck/performance/cost/constants.py by hand.
"""

import csv
import sys
from collections import defaultdict
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from statistics import mean

import torch

from ampcheck.cases.settings import Settings
from ampcheck.cases.source import ModuleSource
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import find_mode
from ampcheck.performance.cost.constants import CONSTANTS, Constants
from ampcheck.performance.cost.errors import time_error
from ampcheck.performance.cost.timeline import step_time
from ampcheck.performance.estimates import Estimate, Estimator
from ampcheck.performance.tracing import Tracer
from ampcheck.performance.workload import Workload

BOUNDS = {
    field.name: field.metadata["bounds"]
    for field in fields(Constants)
    if "bounds" in field.metadata
}
ITERATIONS = 12
PULL = 0.04
"""Towards the middle of the bounds, so that a constant moves only as far as the figures insist."""


@dataclass(frozen=True)
class Row:
    columns: dict[str, str]
    estimate: Estimate

    def time_ratio(self, constants: Constants) -> float:
        found = self.estimate
        time = step_time(found.trace, found.profile, found.mode, constants=constants)
        return time.step_ms / float(self.columns["step_ms"])

    @property
    def is_covered(self) -> bool:
        claimed = time_error(self.estimate.time, self.estimate.profile)
        return abs(1 / self.time_ratio(CONSTANTS) - 1) <= claimed


@cache
def estimator(path: Path) -> Estimator:
    print(f"tracing {path.name}", file=sys.stderr)
    return Estimator(
        Tracer(Workload(ModuleSource(path=path), Settings()), lambda text: None).traced
    )


def read_rows(path: Path) -> list[Row]:
    rows = []
    for columns in csv.DictReader(path.read_text().splitlines()):
        profile, mode = find_profile(columns["profile"]), find_mode(columns["mode"])
        model = (path.parent / columns["model"]).absolute()
        rows.append(Row(columns, estimator(model).estimate(profile, mode)))
    return rows


def ratios(rows: list[Row], constants: Constants) -> tuple[list[float], list[float]]:
    """Estimated over measured: each step time, and each speed-up over a series' first row."""
    series = defaultdict(list)
    for row in rows:
        series[row.columns["series"], row.columns["profile"]].append(row.time_ratio(constants))
    times = [ratio for found in series.values() for ratio in found]
    return times, [first / ratio for first, *rest in series.values() for ratio in rest]


def errors(rows: list[Row], constants: Constants) -> tuple[list[float], list[float]]:
    times, speedups = ratios(rows, constants)
    return [abs(ratio - 1) for ratio in times], [abs(ratio - 1) for ratio in speedups]


def constants_at(position: torch.Tensor) -> Constants:
    """Each coordinate runs from -0.5 to 0.5 between its constant's bounds."""
    pairs = zip(BOUNDS.items(), position.tolist(), strict=True)
    return Constants(**{name: low + (at + 0.5) * (high - low) for (name, (low, high)), at in pairs})


def fitted(rows: list[Row]) -> Constants:
    """Damped Gauss-Newton on log ratios, reweighted so that an outlier counts only linearly."""

    def residuals(position: torch.Tensor) -> torch.Tensor:
        times, speedups = ratios(rows, constants_at(position))
        return torch.tensor(times + speedups, dtype=torch.float64).log()

    # From the middle, so that nothing learnt from a GPU reaches the fit that leaves it out.
    position = torch.zeros(len(BOUNDS), dtype=torch.float64)
    axes = torch.eye(len(BOUNDS), dtype=torch.float64)
    for _ in range(ITERATIONS):
        here = residuals(position)
        slopes = torch.stack([(residuals(position + 0.02 * a) - here) / 0.02 for a in axes])
        weighted = slopes / (here.abs().clamp(min=0.05) * len(here))
        step = torch.linalg.solve(
            weighted @ slopes.T + PULL * axes, weighted @ here + PULL * position
        )
        position = (position - 0.5 * step).clamp(-0.5, 0.5)
    return constants_at(position)


def summary(times: list[float], speedups: list[float]) -> str:
    speedup = f", speed-up {mean(speedups):.1%} ({len(speedups)})" if speedups else ""
    return f"step time {mean(times):.1%} ({len(times)}, worst {max(times):.0%}){speedup}"


def report(rows: list[Row]) -> None:
    timed = [row for row in rows if row.columns.get("step_ms")]
    print("as shipped:", summary(*errors(timed, CONSTANTS)))
    print(f"{sum(row.is_covered for row in timed)} step times lie within the error they carry")
    best = fitted(timed)
    print("refitted:  ", summary(*errors(timed, best)))
    for name in BOUNDS:
        print(f"  {name} = {getattr(best, name):.3g}")
    all_times, all_speedups = [], []
    for gpu in sorted({row.columns["profile"] for row in timed}):
        others = [row for row in timed if row.columns["profile"] != gpu]
        if others:
            own = [row for row in timed if row.columns["profile"] == gpu]
            times, speedups = errors(own, fitted(others))
            all_times, all_speedups = all_times + times, all_speedups + speedups
            print(f"without {gpu}: {summary(times, speedups)}", flush=True)
    if all_times:
        print("each GPU left out:", summary(all_times, all_speedups))
    memory = [
        abs(getattr(row.estimate.memory, row.columns["mib_metric"]) / float(row.columns["mib"]) - 1)
        for row in rows
        if row.columns.get("mib")
    ]
    if memory:
        print(f"memory: {mean(memory):.1%} ({len(memory)}, worst {max(memory):.0%})")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    report(read_rows(Path(sys.argv[1])))
