"""Chooses the late steps at which to compare a run with FP32."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest

from ampcheck.numerics.excerpt import Excerpt
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.surveying import survey_of
from ampcheck.run.plan import LateSteps, Window
from ampcheck.run.survey import Rates, SavedState, Survey

WINDOW = 3
"""The steps in a row that are compared. A few are needed to see whether state moves."""
_LAST_FEW = 0.15
"""The share of the steps after the peak whose rate is too low to hold against any precision."""
_OF_WINDOWS = 0.3
"""The share of the budget that the windows' real steps may take."""
_APART = 8
"""Beside the steps at which something happens, those this many times apart are compared."""
_MOST_OF_A_KIND = 3
_FEWEST_WINDOWS = 4
"""Even a large model is compared at its low rate, its peak, a validation and an unusual batch."""


@dataclass(frozen=True, kw_only=True)
class Place:
    """A part of the run that is compared."""

    window: Window
    step: int
    """The step that it stands for. That is the window's own, unless only its rate was reached."""
    rate: float
    is_for_updates: bool
    """Whether the weights have to move here. A schedule's last steps move nothing anyway."""


class Itinerary:
    """The survey of an experiment's whole run, and the places that were chosen from it.

    `itinerary.excerpt(place)` is the experiment that compares one of `itinerary.places`.
    """

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._settings = experiment, experiment.settings
        self.survey = survey = survey_of(experiment)
        self._states = survey.states
        self.rates = _all_rates(survey)
        self._compared = min(experiment.mixed.steps, self._settings.steps)
        self._steps = WINDOW
        self.places = self._training_places() if experiment.trains else self._served_places()

    @property
    def _low_step(self) -> int:
        """The step with the lowest rate that a fair share of the run has, and late among those."""
        peak = max(self.rates, key=self.rates.__getitem__, default=0)
        later = sorted((s for s in self.rates if s >= peak), key=lambda s: (self.rates[s], -s))
        weights = [1 if step < len(self.survey.rates) else self._stride for step in later]
        # The last steps that were reached of an unfinished run are not its last few.
        is_whole = self.survey.has_ended or self.survey.real_end or self.survey.forecast
        passed, share = 0, _LAST_FEW * sum(weights) if is_whole else WINDOW
        for step, weight in zip(later, weights, strict=True):
            if (passed := passed + weight) > share:
                return step
        return 0

    @property
    def _stride(self) -> int:
        return self.survey.forecast.stride if self.survey.forecast else 1

    def _wanted(self, low: int) -> Iterator[int]:
        """Yields the first step of each window, the most important ones first."""
        survey, rates = self.survey, self.rates
        if survey.broke_at is not None:
            yield max(survey.broke_at - 1, 1)
            return
        yield low
        peak = max(rates, key=rates.__getitem__, default=0)
        if rates and rates[peak] > 1.1 * max(r for s, r in rates.items() if s < self._compared):
            yield peak
        yield from self._events()
        if survey.has_ended:
            yield survey.steps - WINDOW
        if self._states[-1].step > self._compared:
            yield self._states[-1].step
        step = min(low, survey.steps)
        while (step := step // _APART) > self._compared:
            yield step

    def _events(self) -> Iterator[int]:
        survey = self.survey
        kinds = (
            [step for step in dict.fromkeys(steps) if step >= self._compared][:_MOST_OF_A_KIND]
            for steps in (survey.new_calls, survey.unusual_batches[::-1])
        )
        for pair in zip_longest(*kinds):
            yield from filter(None, pair)

    def _training_places(self) -> list[Place]:
        survey, low = self.survey, self._low_step
        is_short = max(survey.steps, survey.trained) <= self._compared and not survey.forecast
        if is_short or not self._states:
            return []
        seconds = _OF_WINDOWS * self._settings.budget
        most = max(_FEWEST_WINDOWS, int(seconds / max(WINDOW * survey.step_seconds, 1e-9)))
        places: list[Place] = []
        for step in self._wanted(low):
            if len(places) < most and (place := self._place(step, low, places)):
                places.append(place)
        return sorted(places, key=lambda place: place.window.step)

    def _place(self, step: int, low: int, taken: list[Place]) -> Place | None:
        """Returns the place that has this step first, or None if another has the step already."""
        survey, starts = self.survey, sorted(place.window.step for place in taken)
        is_out_of_reach = step >= survey.steps
        if not is_out_of_reach and (step < 1 or any(0 <= step - s < WINDOW for s in starts)):
            return None
        # A rate and a state can be tried at any step, and an early one is quick to reach.
        start = 1 if is_out_of_reach else step
        while any(abs(start - other) < WINDOW for other in starts):
            start += 1 if is_out_of_reach else -1
        if not 1 <= start < survey.steps:
            return None
        state = self._state_for(step if is_out_of_reach else start)
        is_last = survey.has_ended and not is_out_of_reach and start + WINDOW >= survey.steps
        window = Window(
            step=start,
            state=state.path,
            scale=state.scale,
            rates=self._rates_at(step) if is_out_of_reach else (),
            sees_what_follows=is_last,
        )
        rate = max(map(max, window.rates)) if window.rates else self.rates.get(step, 0.0)
        is_for_updates = rate >= self.rates.get(low, 0.0) and not is_last
        step = step if is_out_of_reach else start
        return Place(window=window, step=step, rate=rate, is_for_updates=is_for_updates)

    def _state_for(self, step: int) -> SavedState:
        earlier = [state for state in self._states if state.step <= step]
        return earlier[-1] if earlier else self._states[0]

    def _rates_at(self, step: int) -> Rates:
        if self.survey.forecast is None or step not in self.rates:
            return self._state_for(step).rates
        return self.survey.forecast.rates[(step - self.survey.steps) // self._stride]

    def _served_places(self) -> list[Place]:
        """A script that can afford it is compared whole, with whatever it makes of its outputs."""
        survey, starts = self.survey, []
        if survey.trained == survey.steps and survey.broke_at is None:
            self._steps = survey.steps
            starts = [0] if survey.steps > self._compared else []
        else:
            self._steps = 1
            # The last call is left out. What follows it would use the results of skipped ones.
            last = survey.steps - 2
            wanted = [last, last // 2, *self._events()]
            starts = sorted({step for step in wanted if self._compared <= step <= last})
            starts = [survey.broke_at] if survey.broke_at is not None else starts
        windows = (Window(step=step, sees_what_follows=True) for step in starts)
        return [Place(window=w, step=w.step, rate=0.0, is_for_updates=False) for w in windows]

    def excerpt(self, place: Place) -> Excerpt:
        windows = tuple(each.window for each in self.places)
        return self._excerpt(windows, self.places.index(place))

    def around_the_first_save(self) -> Excerpt | None:
        """Returns the steps whose files a script can be resumed from, if the first had none."""
        survey, step = self.survey, self.survey.first_save
        if step is None or self._experiment.mixed.snapshot or not self._states:
            return None
        if not 1 < step < survey.steps - 1:
            return None
        state = self._state_for(step - 1)
        window = Window(step=step - 1, state=state.path, scale=state.scale)
        return self._excerpt((window,), 0, keeps_files=True)

    def _excerpt(
        self, windows: tuple[Window, ...], only: int, keeps_files: bool = False
    ) -> Excerpt:
        experiment, survey = self._experiment, self.survey
        seconds_a_call = max(survey.step_seconds, 1e-9) / survey.calls_a_step
        affordable = int(_OF_WINDOWS * self._settings.budget / seconds_a_call)
        late = LateSteps(
            windows=windows,
            steps=self._steps,
            only=only,
            most_calls=WINDOW * survey.calls_a_step + max(affordable, 4),
            keeps_files=keeps_files,
        )
        runner = experiment.runner.at(late, experiment.mixed, experiment.comparison.reference)
        excerpt = Excerpt.of(experiment, runner, steps=self._steps, infers=not experiment.trains)
        return replace(excerpt, plan=replace(excerpt.plan, late=late))


def _all_rates(survey: Survey) -> dict[int, float]:
    """Returns the largest learning rate by step. A forecast has only every `stride`-th step."""
    rates = dict(enumerate(survey.rates))
    if forecast := survey.forecast:
        for index, each in enumerate(forecast.rates):
            rates[survey.steps + index * forecast.stride] = max(map(max, each))
    return rates
