"""Hypothesis's search and shrinking, for trials that each cost a training run."""

from collections.abc import Callable, Hashable
from random import Random
from tempfile import TemporaryDirectory
from typing import TypeVar

from hypothesis import HealthCheck, Phase, Verbosity, configuration, find, settings
from hypothesis.errors import NoSuchExample
from hypothesis.strategies import SearchStrategy

Example = TypeVar("Example", bound=Hashable)


def smallest_failing(
    strategy: SearchStrategy[Example], fails: Callable[[Example], object], examples: int
) -> Example | None:
    """The same examples every time. Shrinking may take three times as many trials again."""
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
    with TemporaryDirectory() as folder:  # Hypothesis would leave its caches in the user's project.
        configuration.set_hypothesis_home_dir(folder)
        try:
            return find(strategy, within_budget, settings=options, random=Random(0))
        except NoSuchExample:
            return None
        finally:
            configuration.set_hypothesis_home_dir(home)
