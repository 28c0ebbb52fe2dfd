"""Surveys a whole run: by skipping through it, and by really training if that is cheap."""

from dataclasses import replace

from ampcheck.numerics.experiment import Experiment
from ampcheck.run.plan import Plan, SurveyRequest
from ampcheck.run.survey import Survey

_ALL_STEPS, _SOME_STEPS = 0.8, 0.25
"""The shares of the budget for really training: to the run's end, or else part of the way."""
_WORTH_TRAINING = 5
"""Part of the way is trained only if it is this many times longer than the compared steps."""


def survey_of(experiment: Experiment) -> Survey:
    """Returns what skipping can reach, with the states and the fate of the real training."""
    skipped = skipping_survey(experiment)
    if skipped.broke_at is not None or (allowed := _for_training(experiment, skipped)) is None:
        return skipped
    trained = _survey(experiment, allowed)
    if not experiment.trains and trained.steps >= skipped.steps:
        return replace(trained, stopped_by=trained.stopped_by or skipped.stopped_by)
    survey = replace(skipped, trained=trained.trained, states=trained.states or skipped.states)
    if len(trained.rates) > len(skipped.rates) and not skipped.forecast:
        survey = replace(survey, rates=trained.rates)
    if trained.broke_at is not None:
        last = max(trained.broke_at - 1, 1)
        before = _survey(experiment, experiment.settings.budget, ends_at=last).states[-1:]
        states = [state for state in survey.states if state.step < last] + before
        stopped_by = trained.stopped_by
        return replace(survey, states=states, broke_at=trained.broke_at, stopped_by=stopped_by)
    if trained.has_ended:
        # The code may stop on its loss, which skipping holds still. The real end is what counts.
        return replace(survey, real_end=trained.steps, rates=trained.rates, forecast=None)
    if skipped.has_ended and trained.steps > skipped.steps:
        return replace(survey, stopped_by="the code stops early when its steps are skipped")
    return survey


def skipping_survey(experiment: Experiment) -> Survey:
    return _survey(experiment)


def _for_training(experiment: Experiment, skipped: Survey) -> float | None:
    """Returns the nominal seconds for which to really train, or None if that is not worth it."""
    settings, seconds = experiment.settings, skipped.step_seconds
    if skipped.has_ended and skipped.steps <= skipped.trained:
        return None
    is_short = skipped.steps * seconds <= _ALL_STEPS * settings.budget
    # A served script's calls are all compared if they can be, even where skipping broke it.
    if is_short and (skipped.has_ended or skipped.has_other_models or not experiment.trains):
        return _ALL_STEPS * settings.budget
    allowed = _SOME_STEPS * settings.budget
    return allowed if _WORTH_TRAINING * settings.steps * seconds <= allowed else None


def _survey(
    experiment: Experiment, training: float | None = None, ends_at: int | None = None
) -> Survey:
    mixed, settings = experiment.mixed.plan, experiment.settings
    plan = Plan(
        mode=mixed.mode,
        steps=settings.steps,
        infers=mixed.infers,
        initial_scale=mixed.initial_scale,
        in_fp32=mixed.modules_in_fp32,
        survey=SurveyRequest(budget=settings.budget, training=training, ends_at=ends_at),
    )
    survey = experiment.run(plan, "training on" if training else "skipping ahead").survey
    assert survey is not None
    return survey
