"""Chooses the late steps at which to compare a run with FP32."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest

from ampcheck.numerics.excerpt import Excerpt
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.surveying import skipping_survey, survey_of
from ampcheck.run.plan import LateSteps, Window
from ampcheck.run.survey import Rates, SavedState, Survey, largest

WINDOW = 3
"""The steps in a row that are compared. A few are needed to see whether state moves."""
_LAST_FEW = 0.15
"""The share of the steps after the peak whose rate is too low to hold against any precision."""
_ANOTHER_RATE = 1.1
"""A rate is tried if it lies this factor outside those of the compared steps."""
_OF_WINDOWS = 0.3
"""The share of the budget that the windows' real steps may take."""
_APART = 8
"""Beside the steps at which something happens, those this many times apart are compared."""
_MOST_OF_A_KIND = 3
_FEWEST_WINDOWS = 3
"""Even a large model is compared at a late step, a validation and an unusual batch."""


@dataclass(frozen=True, kw_only=True)
class Place:
    """A part of the run that is compared."""

    window: Window
    step: int
    """The step that it stands for. That is the window's own, unless the window imposes a rate."""
    rate: float = 0.0
    is_for_updates: bool = False
    """Whether the weights have to move here. A schedule's last steps move nothing anyway."""


class Itinerary:
    """The survey of an experiment's whole run, and the places that were chosen from it.

    A learning rate and a saved state can be tried at any step, so they are tried at once, where
    every run is quick. Anything else needs a run that skips all the way to its step.
    `itinerary.excerpt(place)` is the experiment that compares one of `itinerary.places`.
    """

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._settings = experiment, experiment.settings
        self.survey = survey = survey_of(experiment)
        self._compared = min(experiment.mixed.steps, self._settings.steps)
        self._rates = _rates_by_step(survey)
        self._steps = WINDOW
        self.places: list[Place] = []
        goes_on = max(survey.steps, survey.trained) > self._compared or survey.forecast
        if not experiment.trains:
            self.places = self._served_places()
        elif goes_on and survey.states and self._rates:
            self._peak = max(self._rates, key=self._rate)
            self._low = self._low_step()
            self.places = self._near_places() + self._far_places()

    def _rate(self, step: int) -> float:
        return largest(self._rates.get(step) or self._state_for(step).rates)

    def _low_step(self) -> int:
        """Returns a late step with the lowest rate that a fair share of the run has."""
        survey = self.survey
        stride = survey.forecast.stride if survey.forecast else 1
        later = sorted((largest(r), -step) for step, r in self._rates.items() if step >= self._peak)
        lengths = [1 if -step < len(survey.rates) else stride for _, step in later]
        # The last steps that were reached of an unfinished run are not its last few.
        is_whole = survey.has_ended or survey.has_other_models or survey.real_end or survey.forecast
        left = _LAST_FEW * sum(lengths) if is_whole else WINDOW
        for (_, step), length in zip(later, lengths, strict=True):
            if (left := left - length) < 0:
                return -step
        return self._peak

    def _near_places(self) -> list[Place]:
        survey, steps = self.survey, []
        first = [self._rate(step) for step in range(self._compared)]
        if self._rate(self._peak) > _ANOTHER_RATE * max(first):
            steps.append(self._peak)
        if self._rate(self._low) * _ANOTHER_RATE < self._rate(self._peak):
            steps.append(self._low)
        if survey.states[-1].step >= survey.steps:  # Training has got further than skipping.
            steps.append(survey.states[-1].step)
        places = []
        for step, start in zip(dict.fromkeys(steps), range(1, survey.steps, WINDOW), strict=False):
            state = self._state_for(step)
            rates = self._rates.get(step) or state.rates
            places.append(self._place(step, replace(_window(start, state), rates=rates)))
        return places

    def _far_places(self) -> list[Place]:
        survey, starts = self.survey, list[int]()
        seconds = _OF_WINDOWS * self._settings.budget
        most = max(_FEWEST_WINDOWS, int(seconds / max(WINDOW * survey.step_seconds, 1e-9)))
        last = survey.steps - WINDOW if survey.has_other_models else survey.steps
        for step in (min(step, last) for step in self._wanted()):
            if not any(0 <= step - start < WINDOW for start in starts):
                while any(abs(step - start) < WINDOW for start in starts):
                    step -= 1
                if 1 <= step < survey.steps and len(starts) < most:
                    starts.append(step)
        places = []
        for start in sorted(starts):
            is_last = survey.has_ended and start + WINDOW >= survey.steps
            window = replace(_window(start, self._state_for(start)), sees_what_follows=is_last)
            places.append(self._place(start, window))
        return places

    def _place(self, step: int, window: Window) -> Place:
        rate = self._rate(step)
        is_for_updates = rate >= self._rate(self._low) and not window.sees_what_follows
        return Place(window=window, step=step, rate=rate, is_for_updates=is_for_updates)

    def _wanted(self) -> Iterator[int]:
        """Yields the first step of each window, the most important ones first."""
        survey = self.survey
        if survey.broke_at is not None:
            yield max(survey.broke_at - 1, 1)
            return
        if survey.raised_at is not None:
            yield survey.raised_at - 1
        late = int((1 - _LAST_FEW) * survey.steps)
        if late >= self._compared:
            yield late
        yield from self._events()
        if survey.has_ended:
            yield survey.steps - WINDOW
        if survey.states[-1].step > self._compared:
            yield survey.states[-1].step
        while (late := late // _APART) > self._compared:
            yield late

    def _events(self) -> Iterator[int]:
        kinds = (
            [step for step in dict.fromkeys(steps) if step >= self._compared][:_MOST_OF_A_KIND]
            for steps in (self.survey.new_calls, self.survey.unusual_batches[::-1])
        )
        for pair in zip_longest(*kinds):
            yield from filter(None, pair)

    def _state_for(self, step: int) -> SavedState:
        earlier = [state for state in self.survey.states if state.step <= step]
        return earlier[-1] if earlier else self.survey.states[0]

    def _served_places(self) -> list[Place]:
        """A script that can afford it is compared whole, with whatever it makes of its outputs."""
        survey, starts = self.survey, []
        if survey.broke_at is not None and survey.broke_at < survey.steps:
            self._steps, starts = 1, [survey.broke_at]
        elif survey.trained >= survey.steps:
            self._steps = survey.steps + (survey.broke_at is not None)
            starts = [0] if self._steps > self._compared else []
        else:
            self._steps = 1
            # The last call is left out. What follows it would use the results of skipped ones.
            last = survey.steps - 2
            wanted = [last, last // 2, min(survey.largest_batch, last), *self._events()]
            starts = sorted({step for step in wanted if self._compared <= step <= last})
        return [Place(window=Window(step=s, sees_what_follows=True), step=s) for s in starts]

    def excerpt(self, place: Place) -> Excerpt:
        is_near = bool(place.window.rates)
        windows = tuple(each.window for each in self.places if bool(each.window.rates) == is_near)
        return self._excerpt(windows, windows.index(place.window))

    def around_the_first_save(self) -> Excerpt | None:
        """Returns the steps whose files a script can be resumed from, if the first had none."""
        survey, step = self.survey, self.survey.first_save
        if step is None or self._experiment.mixed.snapshot or not survey.states:
            return None
        if not 1 < step < survey.steps - 1:
            return None
        return self._excerpt((_window(step - 1, self._state_for(step - 1)),), 0, keeps_files=True)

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
        infers = not experiment.trains
        return Excerpt.of(experiment, runner, steps=self._steps, infers=infers, late=late)


def at_the_largest_input(experiment: Experiment) -> Excerpt | None:
    """Returns a served script's call with the largest input, unless that is its first."""
    survey = skipping_survey(experiment)
    # The last lines come after the last call, and would read the results of skipped ones.
    if (step := min(survey.largest_batch, survey.steps - 2)) < 1:
        return None
    window = Window(step=step, sees_what_follows=True)
    late = LateSteps(windows=(window,), steps=1, only=0, most_calls=1)
    runner = experiment.runner.at(late, experiment.mixed, experiment.comparison.reference)
    return Excerpt.of(experiment, runner, steps=1, infers=True, late=late)


def _window(start: int, state: SavedState) -> Window:
    return Window(step=start, state=state.path, scale=state.scale)


def _rates_by_step(survey: Survey) -> dict[int, Rates]:
    """A forecast has only every `stride`-th step."""
    rates = dict(enumerate(survey.rates))
    if forecast := survey.forecast:
        rates |= {survey.steps + n * forecast.stride: each for n, each in enumerate(forecast.rates)}
    return rates
