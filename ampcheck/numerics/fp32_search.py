"""The search for the fewest regions that must be kept in FP32 to remove a fault."""

from collections.abc import Callable, Container, Iterable
from typing import TypeVar

from ampcheck.run.plan import Fp32Region

Region = TypeVar("Region", bound=Fp32Region)
ROUNDS = 4
"""Each round costs a run, or a whole check."""
CURED = 0.5
"""Regions are the cause of an error if at most this share of it is left with them in FP32.

Independent errors add as squares, so they then make three quarters of the whole.
"""


def fewest_in_fp32(
    suspects: Callable[[tuple[Region, ...]], Iterable[Region]],
    cures: Callable[[tuple[Region, ...]], bool],
    needed: Container[Region] = (),
    rounds: int = ROUNDS,
) -> tuple[Region, ...]:
    """Adds suspects until a run is cured, and then drops those that it can do without.

    `suspects` is given the regions so far, and names the next to try. Regions that are known to be
    `needed` are never dropped, which saves a run each. The result is empty if nothing cured it.
    """
    kept: tuple[Region, ...] = ()
    for _ in range(rounds):
        if not (more := [each for each in dict.fromkeys(suspects(kept)) if each not in kept]):
            break
        kept = (*kept, *more)
        if cures(kept):
            # A deep model may have too many to try the run without each.
            for spare in [each for each in kept if each not in needed][-2 * rounds :]:
                fewer = tuple(each for each in kept if each != spare)
                if fewer and cures(fewer):
                    kept = fewer
            return kept
    return ()
