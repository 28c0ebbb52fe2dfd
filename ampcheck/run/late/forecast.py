"""Advances a run's `LRScheduler`s directly, to learn the rates of the steps beyond its reach."""

import gc
from collections.abc import Iterator
from itertools import pairwise

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ampcheck.hooks import private
from ampcheck.hooks.patching import unobserved
from ampcheck.hooks.sketch import total
from ampcheck.run.survey import Forecast, Rates, largest

_MOST_ADVANCES = 300_000
_SHARE_OF_A_TAIL = 0.2
"""A schedule that ends on a constant rate is taken to keep it for this share of its length."""
_VANISHED = 1e-20
"""A rate this far below the peak belongs to a decay without an end, such as ExponentialLR's."""


def rates_of(optimizers: list[Optimizer]) -> Rates:
    return tuple(
        tuple(_number(group.get("lr")) for group in optimizer.param_groups)
        for optimizer in optimizers
    )


def _number(rate: float | Tensor | None) -> float:
    return total(rate) if isinstance(rate, Tensor) else float(rate or 0)


def forecast(optimizers: list[Optimizer], steps: int, length: int | None) -> Forecast | None:
    """Returns the rates after `steps` steps, up to step `length` or to the schedule's own end.

    The schedulers are of no use afterwards.
    """
    schedulers = _schedulers(optimizers)
    if not schedulers or not steps:
        return None
    count = max(scheduler.last_epoch for scheduler in schedulers)
    schedulers = [scheduler for scheduler in schedulers if scheduler.last_epoch == count]
    # One that has not stepped yet does so once an epoch, which is at least as long as this run.
    stride = max(round(steps / max(count, 1)), 1)
    most = _MOST_ADVANCES if length is None else min((length - steps) // stride, _MOST_ADVANCES)
    with unobserved():
        rates = list(_advanced(schedulers, optimizers, most))
    if length is None:
        del rates[_length(list(map(largest, rates))) :]
    return Forecast(stride=stride, rates=rates) if rates else None


def _schedulers(optimizers: list[Optimizer]) -> list[LRScheduler]:
    """Returns the outermost schedulers. An optimizer does not know its own, so this searches."""
    found = [each for each in gc.get_objects() if LRScheduler in type(each).__mro__]
    inner = [each for scheduler in found for each in private.inner_schedulers(scheduler)]
    groups = [optimizer.param_groups for optimizer in optimizers]
    return [
        each
        for each in found
        if each not in inner
        and not isinstance(each, ReduceLROnPlateau)
        and hasattr(each, "last_epoch")
        and any(each.optimizer.param_groups is own for own in groups)
    ]


def _advanced(
    schedulers: list[LRScheduler], optimizers: list[Optimizer], most: int
) -> Iterator[Rates]:
    for _ in range(most):
        try:
            for scheduler in schedulers:
                scheduler.step()
        except Exception:
            return  # A schedule may refuse to go past its end, as OneCycleLR does.
        yield rates_of(optimizers)


def _length(rates: list[float]) -> int:
    """Returns how many of the rates belong to the run, judging by their curve alone."""
    peak, latest_change, has_fallen = 0.0, 0, False
    for index, (before, rate) in enumerate(pairwise(rates), 1):
        peak = max(peak, before)
        if 0 < rate < _VANISHED * peak:
            return rates.index(peak) + 1
        if has_fallen and (rate <= 0 or rate > before):
            return index  # It has reached zero, or a cosine has begun its next period.
        has_fallen |= rate < before
        latest_change = index if rate != before else latest_change
    if len(rates) < _MOST_ADVANCES:
        return len(rates)
    if latest_change > len(rates) * (1 - _SHARE_OF_A_TAIL):  # It never ends.
        return rates.index(max(rates)) + 1
    return round(latest_change * (1 + _SHARE_OF_A_TAIL)) + bool(latest_change)
