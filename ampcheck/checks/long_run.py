"""The `long_run` check: late steps of the run match FP32's up to rounding, from the same state."""

from collections.abc import Iterator
from dataclasses import replace

from ampcheck.cases.source import ScriptSource
from ampcheck.checks._endings import after_resuming, broken, in_fp32, without_values
from ampcheck.checks._excerpts import (
    excerpt_failures,
    failure_in_fp32,
    how_it_ended,
    led_by,
    warnings_of,
)
from ampcheck.checks._judging import Judgement, verdict
from ampcheck.checks.parity import resumed_parity
from ampcheck.checks.runs import resumed_failures
from ampcheck.judge.state import state_rows
from ampcheck.judge.table import Measure, Row
from ampcheck.numerics.excerpt import Excerpt
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.late_steps import WINDOW, Itinerary, Place
from ampcheck.numerics.resuming import restarted, resumed
from ampcheck.run.coverage import Coverage
from ampcheck.run.distances import first_other_batch, starts_alike
from ampcheck.run.observations import Kind
from ampcheck.run.record import Run
from ampcheck.run.survey import Survey
from ampcheck.text import at_rates, number, shape_text
from ampcheck.verdict import Finding, Verdict


def without_long_run(experiment: Experiment) -> str | None:
    """Returns the reason to skip this check."""
    settings = experiment.settings
    if not isinstance(experiment.runner.source, ScriptSource):
        if settings.total_steps is None:
            return "The length of the real run is not given. Set total_steps."
        if reason := without_values(experiment):
            return reason
    elif not settings.whole_script:
        return "`whole_script` is off."
    elif settings.network:
        return "With `network` set, a run ends with its compared steps."
    if experiment.mixed.is_updated_by_hand:
        return "ampcheck cannot skip the steps of a script that updates without an optimizer."
    alone = _on_one_rank(experiment)
    if alone is not experiment and alone.mixed.is_broken and not experiment.mixed.is_broken:
        return f"Late steps are checked on one rank, where it fails: {how_it_ended(alone.mixed)}"
    if alone.mixed.sharding.shards or alone.mixed.sharding.policy or alone.mixed.sharding.is_fsdp1:
        return "ampcheck cannot skip the steps of a model that the code wraps in FSDP."
    return None


def _on_one_rank(experiment: Experiment) -> Experiment:
    """Several ranks would have to agree on every step to skip, or else wait for each other.

    Call it after the first run, which may show that a script starts ranks itself.
    """
    if experiment.settings.ranks == 1:
        return experiment
    return replace(experiment, runner=experiment.runner.on_one_rank)


def long_run(experiment: Experiment) -> Iterator[Verdict]:
    """Goes through the whole run, and compares it with FP32 at the steps that matter."""
    if experiment.mixed.is_whole:
        yield verdict(
            experiment,
            "passed",
            "",
            series={"covered": {"long_run": "the script has no further steps"}},
        )
        return
    findings = [_note("Late steps were checked on one rank.")] * (experiment.settings.ranks > 1)
    experiment = _on_one_rank(experiment)
    if experiment.comparison.reference.is_broken:
        yield verdict(experiment, "skipped", "The first steps have no FP32 reference.")
        return
    itinerary = Itinerary(experiment)
    compared, has_accepted = [], False
    errors: dict[str, float | None] = {}
    for place in itinerary.places:
        excerpt = itinerary.excerpt(place)
        lead = _lead(place, excerpt)
        if reason := _why_not_compared(excerpt):
            findings.append(_note(f"Step {place.step:,} was not compared, because {reason}."))
            continue
        judgement = Judgement(excerpt, has_accepted_a_cause=has_accepted)
        training = experiment.comparison.reference if experiment.trains else None
        yield from led_by(lead, excerpt_failures(judgement, training, _state_measure(place)))
        if excerpt.mixed.is_broken:
            return
        compared.append(place)
        for name, error in judgement.metrics.items():
            if name.endswith("_error"):
                errors[name] = max(error or 0.0, errors.get(name) or 0.0)
        has_accepted = judgement.has_accepted_a_cause
        findings += [
            replace(each, message=f"{lead}: {each.message}")
            for each in warnings_of(judgement)
            if each.code == "low-headroom"
        ]
    if ending := _trained_until_it_breaks(experiment, itinerary):
        yield ending
        return
    if (saving := itinerary.around_the_first_save()) and (again := resumed(saving)):
        yield from after_resuming(resumed_failures(again, saving.mixed))
        if not again.mixed.is_broken:
            yield from resumed_parity(again, saving.mixed)
    findings += _what_is_left(itinerary)
    steps = {"steps": _reached(itinerary.survey), "trained_steps": itinerary.survey.trained}
    by_place = {(each.code, each.line, each.line or each.message): each for each in findings}
    yield verdict(
        experiment,
        "passed",
        "",
        *by_place.values(),
        metrics=errors | steps,
        series={"covered": {"long_run": _covered(experiment, itinerary, compared)}},
    )


def _trained_until_it_breaks(experiment: Experiment, itinerary: Itinerary) -> Verdict | None:
    """Watches every step up to a break that skipping cannot reach, and has FP32 do the same."""
    survey = itinerary.survey
    # A writable folder stays open for as long as steps are compared.
    if survey.broke_at is None or survey.broke_at <= survey.steps or experiment.settings.writable:
        return None
    plan = replace(experiment.mixed.plan, steps=survey.broke_at + WINDOW, goes_on_after=None)
    run = experiment.run(replace(plan, restarts_after_skips=False), "training on")
    if not run.is_broken or in_fp32(experiment, run).is_broken:
        return None
    return broken(experiment, run)


def late_coverage(experiment: Experiment) -> list[Coverage]:
    """Returns what the compared late steps have reached of the user's code."""
    if without_long_run(experiment) or experiment.mixed.is_whole:
        return []
    itinerary = Itinerary(_on_one_rank(experiment))
    runs = [itinerary.excerpt(place).mixed for place in itinerary.places]
    if (saving := itinerary.around_the_first_save()) and (again := restarted(saving)):
        runs.append(again.mixed)
    return [run.coverage for run in runs if run.coverage.training_lines]


def _state_measure(place: Place) -> Measure | None:
    if place.window.sees_what_follows:
        return None  # A script's last lines may cast or replace anything.
    return state_rows if place.is_for_updates else _stalled_variables


def _stalled_variables(run: Run, reference: Run, mixed: Run) -> list[Row]:
    return [row for row in state_rows(run, reference, mixed) if row.kind is Kind.VARIABLE]


def _why_not_compared(excerpt: Excerpt) -> str | None:
    mixed = excerpt.mixed
    if mixed.crash and mixed.crash.is_cut_off:
        return "the run did not get there again once its steps were skipped"
    if failed := failure_in_fp32(excerpt):
        if failed.crash and failed.crash.is_cut_off:
            return "the FP32 run did not get there"
        return f"FP32 fails there too: {how_it_ended(failed)}"
    if mixed.is_broken:
        return None
    reference = excerpt.comparison.reference
    if first_other_batch(mixed, reference) is not None or not starts_alike(mixed, reference):
        return "the FP32 run has other batches or weights there"
    return None


def _lead(place: Place, excerpt: Excerpt) -> str:
    if not excerpt.trains:
        shape = f", on an input of {shape_text(excerpt.mixed.batch_shape)}"
        return f"Counting from call {place.step:,}{shape}" if place.step else "Over all its calls"
    if place.window.rates:
        return f"With the learning rate of step {place.step:,}, which is {number(place.rate)}"
    return f"Counting from step {place.step:,}, at a learning rate of {number(place.rate)}"


def _note(message: str, fix: str = "") -> Finding:
    return Finding(code="not-checked", severity="info", message=message, fix=fix)


def _reached(survey: Survey) -> int:
    return survey.real_end or max(survey.steps, survey.trained)


def _what_is_left(itinerary: Itinerary) -> list[Finding]:
    survey = itinerary.survey
    if survey.broke_at is not None:
        message = (
            f"Trained in this mode, the run breaks at step {survey.broke_at:,}: "
            f"{survey.stopped_by}. No comparison with FP32 from the same weights shows that "
            "precision is the cause."
        )
        fix = "Train in FP32 up to that step. If that breaks too, lower the learning rate."
        return [Finding(code="inconclusive", severity="warning", message=message, fix=fix)]
    if survey.stopped_by and survey.real_end is None:
        message = (
            f"The run was followed only to step {_reached(survey):,}, since {survey.stopped_by}."
        )
        later = " Its later learning rates were tried directly." if survey.forecast else ""
        return [_note(message + later, "Raise `budget`, or give the script a shorter run.")]
    if not survey.rates and survey.trained < survey.steps:
        message = "What the script makes of all its outputs was not compared: calls were skipped."
        return [_note(message, "Raise `budget`, or give the script fewer inputs.")]
    return []


def _covered(experiment: Experiment, itinerary: Itinerary, compared: list[Place]) -> str:
    survey = itinerary.survey
    is_all = survey.real_end is not None or not survey.stopped_by
    whole = f"{'all' if is_all else 'the first'} {_reached(survey):,}"
    skipped = _reached(survey) - survey.trained
    where = ", ".join(map(str, sorted({place.step for place in compared})))
    if not experiment.trains:
        if not skipped:
            return f"{whole} calls were compared"
        return f"of {whole} calls, {skipped:,} were skipped, and it compared call {where or 'none'}"
    text = f"of {whole} steps, {survey.trained:,} were trained and {skipped:,} skipped"
    if not compared:
        return f"{text}, and no later one was compared"
    rates = [place.rate for place in compared]
    return f"{text}, and {WINDOW} each were compared from step {where}, {at_rates(rates)}"
