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
"""Rounds after which timing may stop early. If five of nine pass, the median will."""
SECONDS = 2.0
_LATER_TURN = 2
"""The rounds in each further process. A failure then rests on three processes, and not on one."""
BIAS = 0.05
"""What alternating cannot cancel: where each model landed in memory, and the caches."""
_CHANCE = 0.002
"""How often noise alone may fail a step. Nine rounds that all agree just reach it: 1 in 512."""


@dataclass(frozen=True, kw_only=True)
class Timing:
    """The time of a step in each round, in the mode and without AMP."""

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
        """How far the median round's speed-up is from `speedup`, as a share of it."""
        middle = self.speedup
        return median(abs(each - middle) for each in self.speedups) / middle

    @property
    def highest_plausible(self) -> float:
        """By the sign test, which assumes nothing of the noise, the true speed-up is below this."""
        speedups, chance, beyond = self.speedups, 0.0, 0
        rounds = len(speedups)
        while (chance := chance + comb(rounds, beyond) / 2**rounds) <= _CHANCE:
            beyond += 1
        return speedups[-max(beyond, 1)] * (1 + BIAS)


@dataclass(frozen=True, kw_only=True)
class Rounds:
    """How many rounds a verdict needs."""

    most: int
    decisive: float
    """The speed-up from which more rounds could not change the verdict."""

    def suffice(self, timing: Timing) -> bool:
        count = len(timing.step_ms)
        is_decided = count >= FEW_ROUNDS and min(timing.speedups) >= self.decisive
        return is_decided or count >= min(FEWEST_ROUNDS, self.most)


class Stopwatch(Probe[list[float]]):
    """Times some updates, and gives the milliseconds of a step in each.

    The second warm-up is for cuDNN's search for kernels, and for the allocator.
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
    """Lets the baseline and the mode take turns, so that other load slows both alike.

    With `keeps_models` a turn costs nothing to start. It is then one round, and a quick step gets
    more rounds than its verdict needs, for a steadier figure. Otherwise each turn is a new process.
    """
    timing, affordable = Timing(step_ms=[], baseline_ms=[]), 0
    turn = 1 if keeps_models else min(rounds.most, FEW_ROUNDS)
    warm_ups = 1 if rounds.most == 1 else 2
    if keeps_models and rounds.most > 1:  # Both are warm before either is timed.
        round_ms = sum(drive(each, Stopwatch(1, warm_ups=1))[0] for each in (BASELINE, mode))
        affordable = min(rounds.most, int(SECONDS * 1e3 / round_ms))
    while len(timing.step_ms) < affordable or not rounds.suffice(timing):
        timing.baseline_ms.extend(drive(BASELINE, Stopwatch(turn, warm_ups)))
        timing.step_ms.extend(drive(mode, Stopwatch(turn, warm_ups)))
        turn = min(turn, _LATER_TURN)
    return timing
