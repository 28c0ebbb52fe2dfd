"""Fits the cost model's constants to the time of single ops, and checks them on models left out.

    python recordings/steps/fit.py [--cache FOLDER]

No step's total enters the fit. It prints the constants and each kind's error, which go into
ampcheck/performance/cost/constants.py and ampcheck/performance/cost/errors.py by hand.
"""

import argparse
from collections import defaultdict
from dataclasses import fields, replace
from math import exp, log, sqrt
from statistics import mean

import torch
from by_op import Group, groups_of
from recorded import add_options, read, traced_steps
from score import Scored, summary

from ampcheck.performance.cost.constants import CONSTANTS, Constants
from ampcheck.performance.cost.timeline import step_time

HIGHEST = {f.name: f.metadata["highest"] for f in fields(Constants) if "highest" in f.metadata}
ROUNDS, ROUNDS_LEFT_OUT = 3, 4
NUDGE = 0.03
SMALLEST_SHARE = 2e-4
"""An op with less of its step than this is left out, to save time."""
DAMPING = 0.02
"""Just enough to hold a constant that no op tells anything about."""


def family(workload: str) -> str:
    """Variants of one model are left out together: `gpt2` would give `gpt2_padded` away."""
    return workload.split("_")[0]


def moved(constants: Constants, logs: dict[str, float]) -> Constants:
    scaled = {name: getattr(constants, name) * exp(by) for name, by in logs.items()}
    return replace(constants, **{name: min(scaled[name], HIGHEST[name]) for name in scaled})


class Problem:
    """Least absolute log ratios, each op weighted by its share of its step."""

    def __init__(self, groups: list[Group]) -> None:
        self.groups = groups
        self.families = [family(group.step.row["workload"]) for group in groups]
        shares = [group.recorded_us / 1e3 / group.step.busy_ms for group in groups]
        totals = defaultdict(float)
        for name, share in zip(self.families, shares, strict=True):
            totals[name] += share
        self.weights = torch.tensor(shares, dtype=torch.float64)
        self.weights /= torch.tensor([totals[name] for name in self.families])

    def residuals(self, constants: Constants) -> torch.Tensor:
        ratios = [group.estimated_us(constants) / group.recorded_us for group in self.groups]
        return torch.tensor(ratios, dtype=torch.float64).log()

    def slopes(self, constants: Constants) -> torch.Tensor:
        here = self.residuals(constants)
        lower = [self.residuals(moved(constants, {name: -NUDGE})) for name in HIGHEST]
        return (here - torch.stack(lower)) / NUDGE

    def improved(self, constants: Constants, slopes: torch.Tensor, without: str = "") -> Constants:
        """One damped step of Gauss-Newton, reweighted so that an outlier counts only linearly."""
        here = self.residuals(constants)
        kept = torch.tensor([name != without for name in self.families])
        weighted = slopes * (kept * self.weights / here.abs().clamp(min=0.1))
        damping = DAMPING * torch.eye(len(HIGHEST))
        step = torch.linalg.solve(weighted @ slopes.T + damping, weighted @ here).clamp(-0.4, 0.4)
        return moved(constants, dict(zip(HIGHEST, (-step).tolist(), strict=True)))

    def known_only_from(self, slopes: torch.Tensor, name: str) -> list[str]:
        """The constants that a fit without this family cannot find, and so leaves as they are."""
        others = torch.tensor([other != name for other in self.families])
        pairs = zip(HIGHEST, slopes.abs() > 0.1, strict=True)
        return [constant for constant, felt in pairs if felt.any() and not felt[others].any()]


def kind_ratios(groups: list[Group], constants: Constants) -> dict:
    """For each step and each kind of kernel: its share, and its estimate over its recording."""
    sums = defaultdict(lambda: [0.0, 0.0])
    for group in groups:
        key = group.step.key, group.step.busy_ms, next(iter(group.kernels)).kind
        sums[key][0] += group.estimated_us(constants)
        sums[key][1] += group.recorded_us
    return {key: (real / key[1], found / real) for key, (found, real) in sums.items()}


def left_out(problem: Problem, best: Constants, steps: list) -> None:
    slopes, scored, by_kind = problem.slopes(best), [], defaultdict(list)
    for name in dict.fromkeys(problem.families):
        constants, own = best, []
        for _ in range(ROUNDS_LEFT_OUT):
            constants = problem.improved(constants, slopes, without=name)
        for step in (step for step in steps if family(step.row["workload"]) == name):
            found = step.estimate
            time = step_time(found.trace, found.profile, found.mode, constants=constants)
            own.append(Scored(step, time))
        groups = [group for group in problem.groups if family(group.step.row["workload"]) == name]
        for (*_, kind), found in kind_ratios(groups, constants).items():
            by_kind[kind].append(found)
        alone = problem.known_only_from(slopes, name)
        note = f"; only it shows {', '.join(alone)}" if alone else ""
        print(f"without {name}: {summary(own, memory=False)}{note}", flush=True)
        scored += own
    for compiled, kind in ("0", "eager"), ("1", "compiled"):
        some = [one for one in scored if one.step.row["compiled"] == compiled]
        print(f"each left out, {kind}: {summary(some, memory=False)}")
    for kind, found in by_kind.items():
        spread = mean(share * log(ratio) ** 2 for share, ratio in found)
        print(f"  {kind.name}: {sqrt(spread / mean(share for share, _ in found)):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_options(parser)
    options = parser.parse_args()
    steps = traced_steps(options, compiled={False, True})
    groups = [
        group
        for group in groups_of(steps, read(options.folder / "ops.csv"))
        if group.is_paired and group.recorded_us / 1e3 > SMALLEST_SHARE * group.step.busy_ms
    ]
    problem, best = Problem(groups), CONSTANTS
    for _ in range(ROUNDS):
        slopes = problem.slopes(best)
        best = problem.improved(problem.improved(best, slopes), slopes)
    for name in HIGHEST:
        print(f"{name} = {getattr(best, name):.3g}")
    error = problem.residuals(best).abs() @ problem.weights / problem.weights.sum()
    print(f"{len(groups)} ops and sizes, with a mean error of {error:.1%} by their time")
    left_out(problem, best, steps)


if __name__ == "__main__":
    main()
