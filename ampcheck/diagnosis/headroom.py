"""How close a passing run comes to float16's largest value."""

from itertools import combinations
from math import ceil, log
from statistics import median
from typing import Any

from ampcheck.diagnosis.locate import finding
from ampcheck.numerics.shadows.names import usual_name
from ampcheck.run.record import Range, Run
from ampcheck.text import number, percent
from ampcheck.verdict import Finding

_CLOSE = 0.25
"""A share of the largest value from which one unusual batch is enough to overflow."""
_WORTH_PROJECTING = 0.01
"""Below this share, growth in the first steps says nothing of where a value ends."""
_SOON = 1000
"""In steps. A few dozen support no projection further than this."""
_FEWEST_POINTS, _MOST_POINTS = 5, 8
_STEADY = 0.9
"""Noise puts this share of seven points' pairs in rising order once in 190 times."""
_MOST_WARNINGS = 3
_MOST_CHARTED = 60


def _peak(seen: Range) -> float:
    return max(seen.largest.values())


def _in_range(run: Run) -> list[Range]:
    """The ops whose values can grow, largest first.

    An infinity is a mask, or else an event tells of it. A cast only repeats another op's value.
    """
    growing = (seen for seen in run.ranges if seen.op not in ("_to_copy", "copy_"))
    finite = [seen for seen in growing if 0 < _peak(seen) < float("inf")]
    return sorted(finite, key=_peak, reverse=True)


def headroom(run: Run) -> float | None:
    """The factor by which the largest value could grow."""
    ranges = _in_range(run)
    return run.plan.mode.compute.largest / _peak(ranges[0]) if ranges else None


def _steps_left(seen: Range, limit: float) -> float | None:
    """At the median growth between any two of the watched steps, if nearly all show growth."""
    points = sorted(seen.largest.items())
    points = points[:: ceil(len(points) / _MOST_POINTS)]
    if len(points) < _FEWEST_POINTS or min(seen.largest.values()) <= 0:
        return None
    rates = [log(b / a) / (later - step) for (step, a), (later, b) in combinations(points, 2)]
    if sum(rate > 0 for rate in rates) < _STEADY * len(rates):
        return None
    return log(limit / _peak(seen)) / median(rates)


def headroom_warnings(run: Run) -> list[Finding]:
    limit = run.plan.mode.compute.largest
    warnings = []
    for seen in _in_range(run):
        share, left = _peak(seen) / limit, _steps_left(seen, limit)
        if share >= _CLOSE or (share >= _WORTH_PROJECTING and left is not None and left < _SOON):
            op = usual_name(seen.op)
            trend = (
                "It did not grow steadily over the compared steps."
                if left is None
                else f"At its current rate of growth it overflows in about {left:,.0f} steps "
                "(estimated)."
            )
            message = (
                f"{op} reaches {number(_peak(seen))}, which is {percent(share)} of "
                f"{run.plan.mode.dtype}'s largest value. {trend}"
            )
            fix = (
                "Normalise this op's inputs, use bf16, or keep its module in float32, which "
                "`ampcheck fix` can do for you."
            )
            warnings.append(finding(run, "low-headroom", seen.site, message, fix, op, "warning"))
    return warnings[:_MOST_WARNINGS]


def range_series(run: Run) -> dict[str, Any]:
    """Each module's op that came closest to the limit."""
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
