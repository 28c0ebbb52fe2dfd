"""Reads the recordings, and traces the same steps so that the two can be compared."""

import csv
import pickle
import sys
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

from ampcheck.cases.settings import Settings
from ampcheck.cases.source import ModuleSource
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import BASELINE, find_mode
from ampcheck.performance.estimates import Estimate, Estimator
from ampcheck.performance.tracing import Tracer
from ampcheck.performance.workload import Workload

HERE = Path(__file__).parent
KEY = ("gpu", "workload", "batch", "compiled", "mode")
COMPILE = "_eager = make_model\nmake_model = lambda: torch.compile(_eager())\n"


@dataclass(frozen=True)
class Step:
    """One row of steps.csv, with the estimate of the same step."""

    row: dict[str, str]
    estimate: Estimate

    @property
    def key(self) -> tuple[str, ...]:
        return key_of(self.row)

    @property
    def name(self) -> str:
        return "{workload} {batch} {mode}".format(**self.row)

    @property
    def busy_ms(self) -> float:
        return float(self.row["gpu_busy_ms"])


def key_of(row: dict[str, str]) -> tuple[str, ...]:
    return tuple(row[column] for column in KEY)


def read(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def add_options(parser) -> None:
    parser.add_argument("--folder", type=Path, default=HERE, help="with steps.csv and ops.csv")
    parser.add_argument("--only", nargs="+", help="these workloads")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the traces for next time")


def traced_steps(options, compiled: set[bool]) -> list[Step]:
    rows = [
        row
        for row in sorted(read(options.folder / "steps.csv"), key=key_of)
        if int(row["compiled"]) in compiled
        and row["workload"] in (options.only or [row["workload"]])
    ]
    steps = []
    for key, group in groupby(rows, key=lambda row: key_of(row)[:-1]):
        same_model = list(group)
        cached = options.cache and options.cache / ("-".join(key) + ".pickle")
        if cached and cached.exists():
            estimates = pickle.loads(cached.read_bytes())
        else:
            estimates = _estimates(same_model)
            if cached:
                cached.write_bytes(pickle.dumps(estimates))
        steps += map(Step, same_model, estimates)
    return steps


def _estimates(rows: list[dict[str, str]]) -> list[Estimate]:
    """With a host that costs nothing, since they are held to the time that the GPU was busy."""
    first = rows[0]
    print("tracing {workload} at batch {batch}".format(**first), file=sys.stderr)
    # torch's choice of attention backend has changed since the release that was recorded.
    software = {"torch_release": (2, 11), "cudnn": (9, 19, 0)}
    profile = replace(find_profile(first["gpu"]), host_us_per_op=0.01, **software)
    source = (HERE / "workloads.py").read_text()
    source += "WORKLOAD, BATCH = {workload!r}, {batch}\n".format(**first)
    if int(first["compiled"]):
        source += COMPILE
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.py")
        path.write_text(source)
        workload = Workload(ModuleSource(path=path), Settings())
        estimator = Estimator(Tracer(workload, lambda text: None).traced)
        modes = [BASELINE if row["mode"] == "default" else find_mode(row["mode"]) for row in rows]
        return [estimator.estimate(profile, mode) for mode in modes]
