"""Times a step on the real device, in rounds that alternate between the baseline and the mode."""

from collections.abc import Callable
from dataclasses import dataclass
from math import comb
from statistics import median
from time import perf_counter

from ampcheck.hardware.modes import BASELINE, Mode
from ampcheck.performance.probe import Probe

FEWEST_ROUNDS, MOST_ROUNDS = 9, 101
FEW_ROUNDS = 5
"""Rounds after which timing may stop early.

Five are a majority of nine, so if all five pass, the median will.
"""
SECONDS = 2.0
_LATER_TURN = 2
"""The rounds in each process after the first.

This way a failure rests on three processes, not one.
"""
BIAS = 0.05
"""The relative bias that alternating cannot cancel, from memory placement and caches."""
_CHANCE = 0.002
"""The accepted probability that noise alone fails a step.

Nine rounds that all agree just meet it, at 1 in 512.
"""


@dataclass(frozen=True, kw_only=True)
class Timing:
    """The step time in each round, both in the mode and without AMP."""

    step_ms: list[float]
    baseline_ms: list[float]

    @property
    def speedups(self) -> list[float]:
        pairs = zip(self.baseline_ms, self.step_ms, strict=True)
        return sorted(baseline / step for baseline, step in pairs)

    @property
    def speedup(self) -> float:
        return median(self.speedups)

    @property
    def noise(self) -> float:
        """The median absolute deviation of the rounds' speed-ups, relative to `speedup`."""
        middle = self.speedup
        return median(abs(each - middle) for each in self.speedups) / middle

    @property
    def highest_plausible(self) -> float:
        """An upper bound on the true speed-up, by the sign test, which assumes no distribution."""
        speedups, chance, beyond = self.speedups, 0.0, 0
        rounds = len(speedups)
        while (chance := chance + comb(rounds, beyond) / 2**rounds) <= _CHANCE:
            beyond += 1
        return speedups[-max(beyond, 1)] * (1 + BIAS)


@dataclass(frozen=True, kw_only=True)
class Rounds:
    """Decides when enough rounds have been timed for a verdict."""

    most: int
    decisive: float
    """The speed-up that allows an early stop if every round reaches it."""

    def suffice(self, timing: Timing) -> bool:
        count = len(timing.step_ms)
        is_decided = count >= FEW_ROUNDS and min(timing.speedups) >= self.decisive
        return is_decided or count >= min(FEWEST_ROUNDS, self.most)


class Stopwatch(Probe[list[float]]):
    """Times `rounds` updates, and returns the milliseconds per step in each.

    The second warm-up lets cuDNN finish its kernel search and the allocator fill its cache.
    """

    def __init__(self, rounds: int, warm_ups: int = 2) -> None:
        super().__init__(warm_ups)
        self._rounds, self._started = rounds, 0.0
        self._times: list[float] = []

    def start(self) -> None:
        self.synchronize()
        self._started = perf_counter()

    def stop(self, steps: int) -> list[float] | None:
        self.synchronize()
        self._times.append((perf_counter() - self._started) * 1e3 / steps)
        return self._times if len(self._times) == self._rounds else None


def time_in_turns(
    drive: Callable[[Mode, Stopwatch], list[float]], mode: Mode, rounds: Rounds, keeps_models: bool
) -> Timing:
    """Times the baseline and the mode alternately, so that other load slows both alike.

    With `keeps_models`, switching between them is free. Each turn is then one round, and a fast
    step gets more rounds than its verdict needs, for a steadier figure. Otherwise each turn starts
    a new process and times several rounds.
    """
    timing, affordable = Timing(step_ms=[], baseline_ms=[]), 0
    turn = 1 if keeps_models else min(rounds.most, FEW_ROUNDS)
    warm_ups = 1 if rounds.most == 1 else 2
    if keeps_models and rounds.most > 1:  # Warm up both before timing either.
        round_ms = sum(drive(each, Stopwatch(1, warm_ups=1))[0] for each in (BASELINE, mode))
        affordable = min(rounds.most, int(SECONDS * 1e3 / round_ms))
    while len(timing.step_ms) < affordable or not rounds.suffice(timing):
        timing.baseline_ms.extend(drive(BASELINE, Stopwatch(turn, warm_ups)))
        timing.step_ms.extend(drive(mode, Stopwatch(turn, warm_ups)))
        turn = min(turn, _LATER_TURN)
    return timing
