"""A case's time and memory, measured or estimated once for all its targets."""

from dataclasses import replace
from functools import cache, cached_property

from ampcheck.executors.base import Executor
from ampcheck.hardware.profile import Profile
from ampcheck.measure.estimates import Estimator


class Measurements:
    """Remembers what an executor measured, since most targets share a baseline and a loader."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._loader_ms: list[float | None] = []
        self.estimator = Estimator(executor.trace, executor.ranks_beside_trace)
        self.footprint = cache(executor.footprint)

    @cached_property
    def as_given(self) -> Executor:
        """The case without the `batch_size` setting, to tell whether resizing broke it."""
        executor = self._executor
        if not executor.settings.batch_size:
            return executor
        return executor.with_settings(replace(executor.settings, batch_size=None))

    def loader_ms(self, profile: Profile) -> float | None:
        """The time to load a batch, which no profile changes. None where it cannot be told."""
        if not self._loader_ms:
            self._loader_ms.append(self._executor.loader_ms(profile))
        return self._loader_ms[0]
