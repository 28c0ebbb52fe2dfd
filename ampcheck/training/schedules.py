"""Overflow schedules: which steps, which parameters, inf or NaN, alone or in bursts."""

from collections.abc import Iterator
from dataclasses import replace

from hypothesis import strategies

from ampcheck.training.invariance import update_period
from ampcheck.training.plan import Overflow, Plan
from ampcheck.training.run import Run
from ampcheck.training.runs import SCALED_FP32

Schedule = tuple[Overflow, ...]


def schedules(clean: Run, rounds: int) -> strategies.SearchStrategy[Schedule]:
    """Overflows that start in the first `rounds` rounds of updates."""
    period = update_period(clean)
    parameters = list(dict.fromkeys(name for u in clean.updates for name in u.parameters))

    def burst(first: int, length: int, parameter: str, value: str, rank: int | None) -> Schedule:
        steps = range(first, first + length * period, period)
        return tuple(Overflow(step=s, parameter=parameter, value=value, rank=rank) for s in steps)

    bursts = strategies.builds(
        burst,
        strategies.sampled_from(range(rounds * period)),
        strategies.sampled_from(range(1, rounds + 1)),
        strategies.sampled_from(parameters),
        strategies.sampled_from(["inf", "nan", "-inf"]),
        strategies.sampled_from(_ranks(clean)),
    )
    several = strategies.lists(bursts, min_size=1, max_size=rounds - 1)
    return several.map(lambda found: tuple(dict.fromkeys(o for each in found for o in each)))


def one_for_each_optimizer(clean: Run) -> Iterator[Schedule]:
    """In its second update, when it has moments to spoil. No search may miss these."""
    for first in clean.first_updates:
        if first.parameters:
            step, rank = first.step + update_period(clean), _ranks(clean)[-1]
            yield (Overflow(step=step, parameter=first.parameters[-1], value="nan", rank=rank),)


def _ranks(run: Run) -> list[int | None]:
    return list(range(len(run.other_ranks) + 1)) if run.other_ranks else [None]


def plan_for(schedule: Schedule, clean: Run) -> Plan:
    """Goes on for one round after the last overflow, to see training resume."""
    period = update_period(clean)
    rounds = max(overflow.step for overflow in schedule) // period + 2
    return Plan(mode=SCALED_FP32, steps=rounds * period, overflows=schedule)


def without_skipped_updates(run: Run, clean: Run) -> Iterator[Plan]:
    """Two ways to leave those updates out with no overflow. A correct step equals one of them."""
    plain = replace(run.plan, overflows=())
    yield replace(
        plain,
        feigned_skips=tuple((update.step, update.optimizer) for update in run.skipped),
        learning_rates=tuple(update.learning_rates for update in run.updates),
    )
    period = update_period(clean)
    yield replace(
        plain,
        omitted_steps=tuple(u.step - back for u in run.skipped for back in range(period)),
        learning_rates=tuple(update.learning_rates for update in run.updates if update.taken),
    )
