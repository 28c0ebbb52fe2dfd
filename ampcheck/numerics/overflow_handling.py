"""The scaler's invariants: what must be true of a run in which a gradient overflowed.

The update is skipped, the loss scale falls once, the next update goes ahead, nothing raises or
becomes NaN, and all ranks agree. diagnosis/overflows.py explains each violation.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import takewhile
from math import isclose

from ampcheck.run.record import Run, Update

LOWEST_USABLE_SCALE = 2.0**-10
"""A loss scale below this has collapsed: float16 then flushes every gradient under 6e-5 to zero.
A scale a little below 1 can be right, as for a loss that is summed over a large batch."""


class Breach(Enum):
    """The invariant that was violated."""

    NOT_SKIPPED = auto()
    WRONG_SCALE_AFTER = auto()
    SCALER_BYPASSED = auto()
    SKIPPED_AGAIN = auto()
    RANKS_DISAGREE = auto()
    RAISED = auto()
    NOT_FINITE = auto()


@dataclass(frozen=True)
class Mishandling:
    """One violation, with the update or the rank at which it was seen."""

    breach: Breach
    update: Update | None = None
    following: Update | None = None
    """The same optimizer's next update."""
    rank: int = 0


def mishandlings(run: Run, clean: Run) -> Iterator[Mishandling]:
    """Yields the violations in the order in which they happened.

    `clean` is a run of the same steps with no overflow.
    """
    for index, update in enumerate(run.updates):
        if update.taken and (update.injected or update.overflowed):
            yield Mishandling(Breach.NOT_SKIPPED, update)
        elif not update.taken:
            yield from _wrong_scale_after(run, index)
            if not update.injected and not _was_injected_near(run, update):
                yield Mishandling(Breach.SKIPPED_AGAIN, update)
    yield from _skips_by_a_guard(run, clean)
    for rank, other in enumerate(run.other_ranks, 1):
        if not (run.is_broken or other.is_broken) and _disagree(run, other):
            yield Mishandling(Breach.RANKS_DISAGREE, rank=rank)
    if run.crash is not None:
        yield Mishandling(Breach.RAISED)
    elif run.not_finite is not None:
        yield Mishandling(Breach.NOT_FINITE)


def weights_apart(run: Run, other: Run) -> list[str]:
    """Returns the unsharded weights that differ between two ranks."""
    shared = [name for name in run.weights if name in run.end and name not in run.sharding.shards]
    return [name for name in shared if not run.end[name].equal(other.end[name])]


def _disagree(run: Run, other: Run) -> bool:
    skips = [[update.step for update in each.skipped] for each in (run, other)]
    has_same_scale = run.final_scale == other.final_scale
    return bool(weights_apart(run, other)) or skips[0] != skips[1] or not has_same_scale


def _was_injected_near(run: Run, update: Update) -> bool:
    """Whether an overflow was injected on any rank since this optimizer's last attempt to step.

    Any parameter counts, because clipping spreads an overflow from one optimizer to another.
    """
    earlier = [
        u.step for u in run.updates if u.optimizer == update.optimizer and u.step < update.step
    ]
    return any(max(earlier, default=-1) < o.step <= update.step for o in run.plan.overflows)


def _wrong_scale_after(run: Run, index: int) -> Iterator[Mishandling]:
    update = run.updates[index]
    later = (n for n, u in enumerate(run.updates) if n > index and u.optimizer == update.optimizer)
    if update.scaler is None or (following := next(later, None)) is None:
        return
    scaler, after = run.scalers[update.scaler], run.updates[following]
    wanted = max(update.scale * scaler.backoff_factor, min(scaler.lowest, update.scale))
    if after.scale == update.scale and _skips_at_this_scale(run, index) < scaler.hysteresis:
        return
    if scaler.is_static or after.scaler is None or isclose(after.scale, wanted, rel_tol=1e-5):
        return
    fell_further = after.scale < wanted and _may_fall_further(run, index, following)
    if after.scaler != update.scaler or not fell_further:
        yield Mishandling(Breach.WRONG_SCALE_AFTER, update, after)


def _skips_at_this_scale(run: Run, index: int) -> int:
    """Returns how many updates have been skipped at this one's scale, up to and with it."""
    alike = takewhile(lambda u: u.scale == run.updates[index].scale, run.updates[index::-1])
    return sum(not update.taken for update in alike)


def _may_fall_further(run: Run, first: int, last: int) -> bool:
    """Whether it is correct for the scale to fall by more than its backoff factor here.

    Between the two updates, another optimizer's overflow may lower a shared scale again. Also, a
    step that caps the scale lowers the initial one to that cap, with or without an overflow.
    """
    is_initial = any(update is run.updates[first] for update in run.first_updates)
    return is_initial or any(not update.taken for update in run.updates[first + 1 : last])


def _skips_by_a_guard(run: Run, clean: Run) -> Iterator[Mishandling]:
    """Yields the violations of a step that checks for overflow itself, and bypasses the scaler."""
    attempted = {update.step for update in run.updates}
    expected = {update.step for update in clean.updates}
    missing = [step for step in sorted(expected - attempted) if step < run.steps]
    if not missing or not run.uses_scaler or run.is_broken or run.scalers[0].is_static:
        return
    if not any(change.after < change.before for change in run.scale_changes):
        yield Mishandling(Breach.SCALER_BYPASSED, replace(clean.updates[0], step=missing[0]))
    elif len(missing) > len(run.plan.overflows):
        yield Mishandling(Breach.SKIPPED_AGAIN, replace(clean.updates[0], step=missing[-1]))
