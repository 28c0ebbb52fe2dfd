"""Surveys a whole run, and chooses the late steps at which to compare it with FP32."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ampcheck.numerics.excerpt import Excerpt
from ampcheck.numerics.experiment import Experiment
from ampcheck.run.plan import LateSteps, Plan, SurveyRequest, Window
from ampcheck.run.survey import Rates, SavedState, Survey

WINDOW = 3
"""The steps in a row that are compared. A few are needed to see whether state moves."""
_LAST_FEW = 0.15
"""The share of the steps after the peak whose rate is too low to hold against any precision."""
_OF_WINDOWS = 0.3
"""The share of the budget that the windows' real steps may take."""
_ALL_STEPS, _SOME_STEPS = 0.8, 0.25
"""The shares of the budget for really training: to the run's end, or else part of the way."""
_WORTH_TRAINING = 5
"""Part of the way is trained only if it is this many times longer than the compared steps."""
_APART = 8
"""Beside the steps at which something happens, those this many times apart are compared."""
_MOST_OF_A_KIND = 3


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

    for place in (itinerary := Itinerary(experiment)).places:
        itinerary.excerpt(place).comparison
    """

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._settings = experiment, experiment.settings
        self.survey = survey = self._with_training(self._survey())
        self._states = survey.states
        self.rates = _all_rates(survey)
        self._compared = min(experiment.mixed.steps, self._settings.steps)
        self._steps = WINDOW
        self.places = self._training_places() if experiment.trains else self._served_places()

    def _with_training(self, skipped: Survey) -> Survey:
        """Really trains as far as is cheap, for later weights and to see whether the run breaks."""
        budget, seconds = self._settings.budget, skipped.step_seconds
        is_affordable = skipped.has_ended and skipped.steps * seconds <= _ALL_STEPS * budget
        allowed = budget * (1.0 if is_affordable else _SOME_STEPS)
        goes_far = _WORTH_TRAINING * self._settings.steps * seconds <= allowed
        is_done = skipped.broke_at is not None or skipped.steps <= skipped.trained
        trained = skipped if is_done or not (is_affordable or goes_far) else self._survey(allowed)
        states, stopped_by = trained.states or skipped.states, skipped.stopped_by
        if trained.broke_at is not None:
            before = self._survey(budget, ends_at=max(trained.broke_at - 1, 1)).states[-1:]
            states = [state for state in states if state.step < trained.broke_at - 1] + before
            stopped_by = trained.stopped_by
        return replace(
            skipped,
            trained=min(trained.trained, skipped.steps),
            states=states,
            broke_at=trained.broke_at,
            stopped_by=stopped_by,
        )

    def _survey(self, training: float | None = None, ends_at: int | None = None) -> Survey:
        mixed = self._experiment.mixed.plan
        plan = Plan(
            mode=mixed.mode,
            steps=self._settings.steps,
            infers=mixed.infers,
            initial_scale=mixed.initial_scale,
            in_fp32=mixed.modules_in_fp32,
            survey=SurveyRequest(budget=self._settings.budget, training=training, ends_at=ends_at),
        )
        return (
            self._experiment.run(plan, "training on" if training else "skipping ahead").survey
            or Survey()
        )

    @property
    def _low_step(self) -> int:
        """The step with the lowest rate that a fair share of the run has, and late among those."""
        peak = max(self.rates, key=self.rates.__getitem__, default=0)
        later = sorted((s for s in self.rates if s >= peak), key=lambda s: (self.rates[s], -s))
        weights = [1 if step < self.survey.steps else self._stride for step in later]
        # The last steps that were reached of an unfinished run are not its last few.
        is_whole = self.survey.has_ended or self.survey.forecast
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
        step = min(low, survey.steps)
        while (step := step // _APART) > self._compared:
            yield step
        if self._states and survey.trained < survey.steps:
            yield self._states[-1].step

    def _events(self) -> Iterator[int]:
        survey = self.survey
        for steps in survey.unusual_batches[::-1], survey.new_calls:
            late = (step for step in dict.fromkeys(steps) if step >= self._compared)
            yield from list(late)[:_MOST_OF_A_KIND]

    def _training_places(self) -> list[Place]:
        survey, low = self.survey, self._low_step
        if not self._states or (survey.steps <= self._compared and not survey.forecast):
            return []
        seconds = _OF_WINDOWS * self._settings.budget
        most = max(2, int(seconds / max(WINDOW * survey.step_seconds, 1e-9)))
        places: list[Place] = []
        for step in self._wanted(low):
            if len(places) < most and (place := self._place(step, low, places)):
                places.append(place)
        return sorted(places, key=lambda place: place.window.step)

    def _place(self, step: int, low: int, taken: list[Place]) -> Place | None:
        """Returns the place that has this step first, or None if another has the step already."""
        survey, starts = self.survey, sorted(place.window.step for place in taken)
        is_forecast = step >= survey.steps and step in self.rates
        if not is_forecast and (step < 1 or any(0 <= step - s < WINDOW for s in starts)):
            return None
        # A forecast's rate can be tried at any step, and an early one is quick to reach.
        start = 1 if is_forecast else step
        while any(abs(start - other) < WINDOW for other in starts):
            start += 1 if is_forecast else -1
        if start < 1:
            return None
        state = self._state_for(step if is_forecast else start)
        is_last = survey.has_ended and not is_forecast and start + WINDOW >= survey.steps
        window = Window(
            step=start,
            state=state.path,
            scale=state.scale,
            rates=self._rates_at(step) if is_forecast else (),
            sees_what_follows=is_last,
        )
        rate = self.rates.get(step, 0.0)
        is_for_updates = rate >= self.rates.get(low, 0.0) and not is_last
        step = step if is_forecast else start
        return Place(window=window, step=step, rate=rate, is_for_updates=is_for_updates)

    def _state_for(self, step: int) -> SavedState:
        earlier = [state for state in self._states if state.step <= step]
        return earlier[-1] if earlier else self._states[0]

    def _rates_at(self, step: int) -> Rates:
        assert self.survey.forecast is not None
        return self.survey.forecast.rates[(step - self.survey.steps) // self._stride]

    def _served_places(self) -> list[Place]:
        """A script that can afford it is compared whole, with whatever it makes of its outputs."""
        survey, starts = self.survey, []
        if survey.has_ended and survey.trained == survey.steps:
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
