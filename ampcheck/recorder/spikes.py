"""Tells when a loss or a gradient norm has jumped far above its recent range."""

import math
from collections import deque
from dataclasses import dataclass
from itertools import islice
from statistics import median
from typing import Literal

_RECENT = 100
"""The steps whose median is the usual value. No step is judged before there are this many."""
_FEWEST_REMEMBERED, _MOST_REMEMBERED = 150, 1000
"""The steps whose rises above the usual value show how noisy the series is. A loss is noisier
while it is high, so within these bounds they are those of the latest half of the run."""
_LAG = 5
"""A spike may take a few steps to build up, so the latest steps do not count as noise yet."""
_TIMES_THE_NOISE = {"loss": 5.0, "gradient norm": 10.0}
_SHARE_OF_THE_SCALE = {"loss": 0.1, "gradient norm": 1.0}
"""A series near zero has no noise to speak of. A spike must also matter beside its first values."""


@dataclass(frozen=True, kw_only=True)
class Spike:
    """A value far above those before it."""

    what: Literal["loss", "gradient norm"]
    value: float
    usual: float


class SpikeDetector:
    """Follows one series of finite values."""

    def __init__(self, what: Literal["loss", "gradient norm"]) -> None:
        self._what = what
        self._values: deque[float] = deque(maxlen=_RECENT)
        self._rises: deque[float] = deque(maxlen=_MOST_REMEMBERED)
        self._first: float | None = None
        self._count = 0

    def add(self, value: float) -> Spike | None:
        usual = median(self._values) if self._values else value
        self._first = value if self._first is None else self._first
        rise, spike = value - usual, None
        scale = max(abs(usual), abs(self._first - usual))
        if len(self._values) == _RECENT and rise > _SHARE_OF_THE_SCALE[self._what] * scale:
            remembered = max(_FEWEST_REMEMBERED, self._count // 2)
            noise = max(islice(reversed(self._rises), _LAG, remembered))
            if rise > _TIMES_THE_NOISE[self._what] * noise:
                spike = Spike(what=self._what, value=value, usual=usual)
        self._values.append(value)
        self._rises.append(rise)
        self._count += 1
        return spike


class SpikeWatch:
    """Follows the loss and the gradient norm of one optimizer.

    A step that adds up more passes, or multiplies its loss by a larger scale, has larger values
    although nothing is wrong. So a spike must also be one after dividing by the step's weight.
    """

    def __init__(self) -> None:
        self._detectors = [
            (SpikeDetector("loss"), SpikeDetector("loss")),
            (SpikeDetector("gradient norm"), SpikeDetector("gradient norm")),
        ]

    def add(self, loss: float | None, norm: float, weight: float) -> Spike | None:
        """`weight` is the sum, over the step's passes, of the factor in each one's loss."""
        found = None
        for (plain, weighted), value in zip(self._detectors, (loss, norm), strict=True):
            if value is not None and math.isfinite(value):
                spike = plain.add(value)
                if 0 < weight < math.inf and weighted.add(value / weight):
                    found = found or spike
        return found
