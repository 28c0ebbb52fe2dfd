"""Measures how close a passing run comes to float16's largest value, and warns if it is close."""

from itertools import combinations
from math import ceil, inf, log
from statistics import median
from typing import Any

import torch

from ampcheck.diagnosis.locate import finding
from ampcheck.hardware.modes import FLOAT16
from ampcheck.hooks.op_names import usual_name
from ampcheck.run.record import Range, Run
from ampcheck.text import number, percent
from ampcheck.verdict import Finding

_CLOSE = 0.25
"""The fraction of the dtype's maximum above which one unusual batch could overflow."""
_WORTH_PROJECTING = 0.01
"""Below this fraction of the maximum, early growth does not predict where a value ends up."""
_SOON = 1000
"""The furthest projection, in steps. A few dozen observed steps cannot support a longer one."""
_FEWEST_POINTS, _MOST_POINTS = 5, 8
_STEADY = 0.9
"""The fraction of pairs of steps that must show growth for the growth to count as steady.

With seven points, pure noise reaches it once in 190 times.
"""
_LARGER_BATCH = 256
"""A production batch may well have this many times the values of the one that is checked."""
_ADDING = ("add", "add_", "_foreach_add", "_foreach_add_", "index_add_", "scatter_add_")
_MOST_WARNINGS = 3
_MOST_CHARTED = 60


def _peak(seen: Range) -> float:
    return max(seen.largest.values())


def _in_range(run: Run) -> list[Range]:
    """Returns the ranges of the ops whose values could grow into an overflow, largest first.

    Infinite values are left out, because they are masks or are already reported as overflow events.
    Casts are left out, because they only repeat another op's value.
    """
    growing = (seen for seen in run.ranges if seen.op not in ("_to_copy", "copy_"))
    finite = [seen for seen in growing if 0 < _peak(seen) < float("inf")]
    return sorted(finite, key=_peak, reverse=True)


def headroom(run: Run) -> float | None:
    """Returns the factor by which the largest 16-bit value could grow before it overflows."""
    ranges = _in_range(run)
    return run.plan.mode.compute.largest / _peak(ranges[0]) if ranges else None


def _steps_left(seen: Range, limit: float) -> float | None:
    """Estimates the steps until an op overflows, or returns None if it is not growing steadily.

    The growth rate is the median over all pairs of sampled steps.
    """
    points = sorted(seen.largest.items())
    points = points[:: ceil(len(points) / _MOST_POINTS)]
    if len(points) < _FEWEST_POINTS or min(seen.largest.values()) <= 0:
        return None
    rates = [log(b / a) / (later - step) for (step, a), (later, b) in combinations(points, 2)]
    if sum(rate > 0 for rate in rates) < _STEADY * len(rates):
        return None
    return log(limit / _peak(seen)) / median(rates)


def headroom_warnings(run: Run) -> list[Finding]:
    """Returns warnings for the ops that are close to overflow, or will be soon."""
    limit = run.plan.mode.compute.largest
    warnings = []
    for seen in _in_range(run):
        share, left = _peak(seen) / limit, _steps_left(seen, limit)
        if share >= _CLOSE or (share >= _WORTH_PROJECTING and left is not None and left < _SOON):
            op = usual_name(seen.op)
            trend = (
                "It did not grow steadily over the steps that were watched."
                if left is None
                else f"At its current rate of growth it overflows in about {left:,.0f} steps "
                "(estimated)."
            )
            trend = trend if len(seen.largest) >= _FEWEST_POINTS else ""
            message = (
                f"{op} reaches {number(_peak(seen))}, which is {percent(share)} of "
                f"{run.plan.mode.dtype}'s largest value. {trend}"
            ).rstrip()
            fix = (
                "Normalise this op's inputs, use bf16, or keep its module in float32, which "
                "`ampcheck fix` can do for you."
            )
            warnings.append(finding(run, "low-headroom", seen.site, message, fix, op, "warning"))
    return warnings[:_MOST_WARNINGS]


def batch_growth_warnings(run: Run) -> list[Finding]:
    """Returns warnings for the float16 totals that a larger batch would make overflow."""
    warnings = []
    for site, (op, value) in run.totals.items():
        factor = FLOAT16.largest / value
        if 1 < factor <= _LARGER_BATCH and run.batch_shape:
            message = (
                f"The total in {usual_name(op)} is {number(value)}, and grows with the batch. It "
                f"overflows float16 at {number(factor)} times as many values, as with a batch of "
                f"{ceil(factor * run.batch_shape[0]):,} (estimated)."
            )
            fix = "Call .float() on its input, or give the production size so that it is checked."
            warnings.append(finding(run, "low-headroom", site, message, fix, usual_name(op)))
    return warnings[:_MOST_WARNINGS]


def running_sum_warnings(run: Run) -> list[Finding]:
    """Returns warnings for the 16-bit variables that have only been added to."""
    warnings = []
    for name, stored in run.state.items():
        rounding = stored.rounding
        if not (stored.role == "other" and rounding and name in run.movement):
            continue
        start, end = (float(values[name].abs().max()) for values in (run.start, run.end))
        # It has grown in proportion to the steps, and so was not reset on the way.
        if rounding.op not in _ADDING or not _STEADY * run.steps * start / 4 < end < inf:
            continue
        limits = torch.finfo(getattr(torch, rounding.dtype))
        stalls, overflows = 2 / limits.eps, run.steps * limits.max / end
        fate = "overflows" if overflows < stalls else "stops growing"
        message = (
            f"{name} is a sum in {rounding.dtype} that grows with every step. Unless it is reset, "
            f"it {fate} at about step {min(stalls, overflows):,.0f} (estimated)."
        )
        fix = "Call .float() on what is added, so that the sum is kept in float32."
        warnings.append(finding(run, "low-headroom", rounding.site, message, fix))
    return warnings[:_MOST_WARNINGS]


def range_series(run: Run) -> dict[str, Any]:
    """Returns the data for the range chart: the op with the largest value in each module."""
    closest = {seen.site.module: seen for seen in reversed(_in_range(run))}
    charted = sorted(closest.values(), key=_peak, reverse=True)[:_MOST_CHARTED]
    limits = run.plan.mode.compute
    return {
        "ranges": [
            {
                "module": seen.site.module or str(seen.site),
                "op": usual_name(seen.op),
                "smallest": min(seen.smallest, _peak(seen)),
                "largest": _peak(seen),
            }
            for seen in sorted(charted, key=run.ranges.index)
        ],
        "limits": {"smallest": limits.smallest, "largest": limits.largest},
    }
