"""Searches for the fewest regions that must be kept in FP32 to remove a fault."""

from collections.abc import Callable, Container, Iterable
from typing import TypeVar

from ampcheck.run.plan import Fp32Region

Region = TypeVar("Region", bound=Fp32Region)
ROUNDS = 4
"""The default limit on search rounds. Each round costs a run, or a whole check."""
HALVED = 0.5
"""Regions count as an error's cause if keeping them in FP32 leaves at most this share of it.

Independent errors add in quadrature, so the regions then account for three quarters of the squared
error.
"""


def fewest_in_fp32(
    suspects: Callable[[tuple[Region, ...]], Iterable[Region]],
    cures: Callable[[tuple[Region, ...]], bool],
    needed: Container[Region] = (),
    rounds: int = ROUNDS,
) -> tuple[Region, ...]:
    """Adds suspects until the fault is gone, and then drops the ones that are not needed.

    `suspects` takes the regions so far and returns the next ones to try. `cures` says whether the
    fault is gone with the given regions in FP32. Regions in `needed` are never dropped, which saves
    a run for each. The result is empty if nothing removed the fault.
    """
    kept: tuple[Region, ...] = ()
    for _ in range(rounds):
        if not (more := [each for each in dict.fromkeys(suspects(kept)) if each not in kept]):
            break
        kept = (*kept, *more)
        if cures(kept):
            # A deep model may have too many regions to try dropping each, so try only the last.
            for spare in [each for each in kept if each not in needed][-2 * rounds :]:
                fewer = tuple(each for each in kept if each != spare)
                if fewer and cures(fewer):
                    kept = fewer
            return kept
    return ()
