"""Fits the cost model's constants to measured steps, and checks them on each GPU left out.

    python benchmarks/fit.py FIGURES.csv

One row for each measurement. Columns: model (a model module, relative to the CSV), profile, mode,
series (rows of one series are compared for the speed-up), and step_ms or mib with mib_metric
(peak_mib or device_mib). It prints; the constants go into ampcheck/cost/constants.py by hand.
"""

import csv
import sys
from collections import defaultdict
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from statistics import mean

from ampcheck.cases.settings import Settings
from ampcheck.cases.source import ModuleSource
from ampcheck.checks.estimates import Estimate, Estimator
from ampcheck.checks.tracing import Tracer
from ampcheck.cost.constants import CONSTANTS, Constants
from ampcheck.cost.timeline import step_time
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import find_mode
from ampcheck.training.workload import Workload

BOUNDS = {field.name: field.metadata["bounds"] for field in fields(Constants) if field.metadata}
MIDDLE = Constants(**{name: (low + high) / 2 for name, (low, high) in BOUNDS.items()})
"""Every fit starts here, so that nothing learnt from a GPU reaches the fit that leaves it out."""
PULL = 0.02
"""Towards the middle, so that a constant moves only as far as the figures insist."""


@dataclass(frozen=True)
class Row:
    columns: dict[str, str]
    estimate: Estimate

    def time_ratio(self, constants: Constants) -> float:
        found = self.estimate
        time = step_time(found.trace, found.profile, found.mode, constants=constants)
        return time.step_ms / float(self.columns["step_ms"])


@cache
def estimator(path: Path) -> Estimator:
    print(f"tracing {path.name}", file=sys.stderr)
    return Estimator(Tracer(Workload(ModuleSource(path=path), Settings()), lambda text: None))


def read_rows(path: Path) -> list[Row]:
    rows = []
    for columns in csv.DictReader(path.read_text().splitlines()):
        profile, mode = find_profile(columns["profile"]), find_mode(columns["mode"])
        model = (path.parent / columns["model"]).absolute()
        rows.append(Row(columns, estimator(model).estimate(profile, mode)))
    return rows


def errors(rows: list[Row], constants: Constants) -> tuple[list[float], list[float]]:
    """Of each step time, and of each speed-up over the first row of a series."""
    series = defaultdict(list)
    for row in rows:
        series[row.columns["series"], row.columns["profile"]].append(row.time_ratio(constants))
    times = [abs(ratio - 1) for ratios in series.values() for ratio in ratios]
    return times, [abs(first / ratio - 1) for first, *rest in series.values() for ratio in rest]


def fitted(rows: list[Row]) -> Constants:
    """Coordinate descent, in shrinking steps."""

    def loss(constants: Constants) -> float:
        times, speedups = errors(rows, constants)
        moves = [
            (getattr(constants, name) - getattr(MIDDLE, name)) / (high - low)
            for name, (low, high) in BOUNDS.items()
        ]
        return mean(times) + mean(speedups or [0]) / 2 + PULL * sum(move**2 for move in moves)

    best, least = MIDDLE, loss(MIDDLE)
    for step in (0.2, -0.2, 0.1, -0.1, 0.05, -0.05, 0.05, -0.05):
        for name, (low, high) in BOUNDS.items():
            while True:
                value = min(high, max(low, getattr(best, name) + step * (high - low)))
                candidate = replace(best, **{name: value})
                if (found := loss(candidate)) >= least:
                    break
                best, least = candidate, found
    return best


def summary(times: list[float], speedups: list[float]) -> str:
    speedup = f", speed-up {mean(speedups):.1%} ({len(speedups)})" if speedups else ""
    return f"step time {mean(times):.1%} ({len(times)}, worst {max(times):.0%}){speedup}"


def report(rows: list[Row]) -> None:
    timed = [row for row in rows if row.columns.get("step_ms")]
    print("as shipped:", summary(*errors(timed, CONSTANTS)))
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
