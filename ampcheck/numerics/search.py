"""Searches for failing inputs with Hypothesis, when each trial costs a training run."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from random import Random
from tempfile import TemporaryDirectory
from typing import TypeVar

from hypothesis import HealthCheck, Phase, Verbosity, configuration, find, settings, strategies
from hypothesis.errors import HypothesisWarning, NoSuchExample
from hypothesis.strategies import SearchStrategy

from ampcheck.hardware.modes import SCALED_FP32
from ampcheck.numerics.invariance import update_period
from ampcheck.run.plan import Overflow, Plan
from ampcheck.run.record import Run

Example = TypeVar("Example", bound=Hashable)


def smallest_failing(
    strategy: SearchStrategy[Example], fails: Callable[[Example], object], examples: int
) -> Example | None:
    """Returns the smallest example that fails, or None if none is found.

    The search tries the same `examples` examples every time. Shrinking may add three times as many
    trials.
    """
    outcomes: dict[Example, bool] = {}

    def within_budget(example: Example) -> bool:
        if example not in outcomes and len(outcomes) < 4 * examples:
            outcomes[example] = bool(fails(example))
        return outcomes.get(example, False)

    options = settings(
        max_examples=examples,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    home = getattr(configuration, "__hypothesis_home_directory", None)
    with (
        TemporaryDirectory() as folder,  # Keeps Hypothesis's caches out of the user's project.
        # Hypothesis warns if it finds no reference to its generator, and it cannot see objects that
        # the garbage collector has frozen.
        warnings.catch_warnings(action="ignore", category=HypothesisWarning),
    ):
        configuration.set_hypothesis_home_dir(folder)
        try:
            return find(strategy, within_budget, settings=options, random=Random(0))
        except NoSuchExample:
            return None
        finally:
            configuration.set_hypothesis_home_dir(home)


Schedule = tuple[Overflow, ...]


def schedules(clean: Run, rounds: int) -> strategies.SearchStrategy[Schedule]:
    """Returns a strategy for bursts of overflows that start in the first `rounds` rounds.

    In one round, every optimizer updates once.
    """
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
    """Yields the schedules that are always tried: one overflow for each optimizer.

    It comes in the optimizer's second update, when there are already moments to corrupt.
    """
    for first in clean.first_updates:
        if first.parameters:
            step, rank = first.step + update_period(clean), _ranks(clean)[-1]
            yield (Overflow(step=step, parameter=first.parameters[-1], value="nan", rank=rank),)


def _ranks(run: Run) -> list[int | None]:
    return list(range(len(run.other_ranks) + 1)) if run.other_ranks else [None]


def plan_for(schedule: Schedule, clean: Run) -> Plan:
    """Returns the plan that injects the overflows, and then runs one more round to see recovery."""
    period = update_period(clean)
    rounds = max(overflow.step for overflow in schedule) // period + 2
    return Plan(mode=SCALED_FP32, steps=rounds * period, overflows=schedule)


def without_skipped_updates(run: Run, clean: Run, can_omit_steps: bool) -> Iterator[Plan]:
    """Yields plans that leave out the run's skipped updates, without any overflow.

    One plan omits the steps entirely. It is cheaper, but not always possible. The other runs them
    and makes the scaler skip. A correct step matches at least one of the two.
    """
    plain, period = replace(run.plan, overflows=()), update_period(clean)
    omitting = replace(
        plain,
        omitted_steps=tuple(u.step - back for u in run.skipped for back in range(period)),
        learning_rates=tuple(update.learning_rates for update in run.updates if update.taken),
    )
    forcing_skip = replace(
        plain,
        forced_skips=run.skips_to_force,
        learning_rates=tuple(update.learning_rates for update in run.updates),
    )
    return iter([omitting, forcing_skip] if can_omit_steps else [forcing_skip])
