"""Samples how close a model's float16 values come to 65,504, in a few steps of a long run."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ampcheck.diagnosis.headroom import headroom_warnings
from ampcheck.hardware.modes import FLOAT16, MODES
from ampcheck.hooks import private
from ampcheck.hooks.op_names import usual_name
from ampcheck.hooks.patching import unobserved
from ampcheck.hooks.sites import Site, user_site
from ampcheck.recorder.modes import SwitchedMode
from ampcheck.run.plan import Plan
from ampcheck.run.record import Range, Run
from ampcheck.verdict import Finding

_PRODUCTS = {"linear", "matmul", "baddbmm", "einsum", "sum", "cumsum"}
_PRODUCTS |= {f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)}
_POINTWISE = {"add", "sub", "mul", "div", "pow", "square", "exp"}
"""What these make large and negative may be a mask, so only their largest value counts."""
_LONGEST_GAP = 200
_KEPT_SAMPLES = 7
_MOST_LISTED = 8
_MOST_OPS = 20_000
"""In one sample. A loop over time steps may run far more, and each needs a little memory."""


def is_unchanged_by_modes(module: nn.Module) -> bool:
    """Under any function mode, torch's attention in eval mode leaves its fast path, and the other
    path rounds differently."""
    layers = (each for each in module.modules() if isinstance(each, nn.MultiheadAttention))
    return all(layer.training for layer in layers)


class Ranges(SwitchedMode):
    """A function mode that is on for one forward pass now and then, and only reads results.

    The gap between samples grows with the run, up to 200 steps, and shrinks again while the
    largest value approaches the limit.
    """

    def __init__(self) -> None:
        super().__init__()
        self.next_step = 0
        self.uses_float16 = True
        """False once a sample has shown no such op. No mode is needed after that."""
        self.unread: list[Tensor] = []
        """The lowest and the highest value of each sampled op, still on the device."""
        self._places: list[tuple[Site, str]] = []
        self._names: dict[int, str] = {}
        self._ranges: dict[tuple[Site, str], Range] = {}
        self._last: tuple[int, float] | None = None

    def learn_names(self, modules: list[tuple[str, nn.Module]]) -> None:
        self._names.update({id(module): name for name, module in modules})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if type(result) is Tensor and result.dtype == torch.float16:
            name = usual_name(getattr(func, "__name__", ""))
            if (name in _PRODUCTS or name in _POINTWISE) and len(self._places) < _MOST_OPS:
                self._sample(name, result)
        return result

    def _sample(self, name: str, result: Tensor) -> None:
        with unobserved():
            is_plain = not result.is_nested and not private.is_functorch_wrapper(result)
            if is_plain and result.layout == torch.strided and result.numel():
                self.unread += torch.aminmax(result)
                self._places.append((user_site(self._names), name))

    def magnitudes(self, values: list[float]) -> dict[tuple[Site, str], float]:
        """Takes the values of `unread`. Returns each place's largest, which is inf for a NaN."""
        found: dict[tuple[Site, str], float] = {}
        for place, low, high in zip(self._places, values[::2], values[1::2], strict=True):
            largest = max(high, -low) if place[1] in _PRODUCTS else high
            found[place] = max(math.inf if math.isnan(largest) else largest, found.get(place, 0.0))
        return found

    def end_sample(self, step: int, values: list[float]) -> dict[str, float]:
        """Takes the values of `unread`. Returns the largest magnitudes, by their places."""
        seen_now = self.magnitudes(values)
        sample = {place: largest for place, largest in seen_now.items() if 0 < largest < math.inf}
        overflowed = {_label(*place) for place, largest in seen_now.items() if largest == math.inf}
        self.uses_float16 = bool(self._ranges or self._places)
        self.unread, self._places, self._names = [], [], {}
        for (site, op), largest in sample.items():
            new = Range(site=site, op=op, smallest=0.0, largest={})
            seen = self._ranges.setdefault((site, op), new)
            seen.largest = dict([*seen.largest.items(), (step, largest)][-_KEPT_SAMPLES:])
        self._schedule(step, max(sample.values(), default=0.0))
        closest = sorted(sample.items(), key=lambda each: -each[1])[:_MOST_LISTED]
        labelled = {_label(*place): largest for place, largest in reversed(closest)}
        # A module's other ops of the same name would make its range seem to have fallen.
        return {label: largest for label, largest in labelled.items() if label not in overflowed}

    def _schedule(self, step: int, peak: float) -> None:
        gap = min(step / 4, _LONGEST_GAP)
        if self._last and peak > self._last[1] > 0:
            growth = math.log(peak / self._last[1]) / max(step - self._last[0], 1)
            steps_left = math.log(FLOAT16.largest / peak) / growth
            # A value that stays near the limit must not have every step sampled from then on.
            gap = min(gap, max(steps_left / 4, gap / 8))
        self._last, self.next_step = (step, peak), step + max(1, int(gap))

    def warning(self) -> Finding | None:
        """For the op that is closest to overflowing, by the same rule as in the checks."""
        run = Run(plan=Plan(mode=MODES["fp16"], steps=1), ranges=list(self._ranges.values()))
        return next(iter(headroom_warnings(run)), None)


def _label(site: Site, op: str) -> str:
    return f"{op} in {site.module}" if site.module else f"{op} at {site.in_full}"
