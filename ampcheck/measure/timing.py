"""Times a step on the real device, in rounds that alternate between the baseline and the mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import comb
from statistics import median

import torch

from ampcheck.hardware.modes import BASELINE, Mode
from ampcheck.hardware.profile import Profile
from ampcheck.instrument.patching import Patches
from ampcheck.instrument.switches import set_tf32, tf32_switches
from ampcheck.measure.clock import Clock
from ampcheck.measure.workload import Workload, copy_to, warm_up
from ampcheck.training.batches import resized
from ampcheck.training.precision import precision

FEWEST_ROUNDS, MOST_ROUNDS = 9, 101
FEW_ROUNDS = 5
"""Most of the fewest. If these all reach a speed-up, the median of nine would too."""
SECONDS = 2.0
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


class _Contender:
    """A model in one mode. Its switches are set only while it has its turn."""

    def __init__(self, workload: Workload, mode: Mode, device: torch.device, size: int | None):
        self.mode, self.device = mode, device
        self._clock = Clock(device)
        with self._turn():
            trainer = workload.trainer(mode, device)
            batch = workload.batch
            if size and workload.data_size:
                batch = resized(batch, workload.data_size, size)
            batch = copy_to(device, batch)
            self._cycle = warm_up(trainer, lambda: batch)
            self._tf32 = tf32_switches()

    def timed_ms(self) -> float:
        with self._turn():
            set_tf32(*self._tf32)
            start = self._clock.now_ms()
            steps = self._cycle()
            return (self._clock.now_ms() - start) / steps

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with precision(self.mode, self.device.type), Patches() as patches:
            if self.mode.is_16_bit:
                self._clock.spare_emulated_products(patches)
            yield


def time_steps(
    workload: Workload, profile: Profile, mode: Mode, size: int | None, rounds: Rounds
) -> Timing:
    """A quick step gets more rounds than its verdict needs, for a steadier figure."""
    with workload.on(profile) as device:
        baseline = _Contender(workload, BASELINE, device, size)
        contender = _Contender(workload, mode, device, size)
        timing = Timing(baseline_ms=[baseline.timed_ms()], step_ms=[contender.timed_ms()])
        if rounds.most == 1:
            return timing
        # That was a second warm-up, for cuDNN's search and the allocator. It also sets the pace.
        pace = (timing.baseline_ms.pop() + timing.step_ms.pop()) / 1e3
        affordable = min(rounds.most, int(SECONDS / pace))
        while len(timing.step_ms) < affordable or not rounds.suffice(timing):
            timing.baseline_ms.append(baseline.timed_ms())
            timing.step_ms.append(contender.timed_ms())
    return timing
