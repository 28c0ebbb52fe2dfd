"""Says what no compared run reached: optimizers, modules, and the user's own tensor code."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ampcheck.cases.source import ScriptSource
from ampcheck.checks.long_run import late_coverage
from ampcheck.diagnosis.locate import finding
from ampcheck.errors import NotTheCasesFault
from ampcheck.hooks.sites import Site
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.resuming import restarted
from ampcheck.run.coverage import Coverage, Unreached, unreached
from ampcheck.run.record import Run
from ampcheck.text import at_rates, listed, shape_text
from ampcheck.verdict import Finding, Verdict

_MOST_PLACES = 3
_REACH_IT = "Raise `steps`, or change the case so that this is reached sooner."


def with_not_checked(
    experiment: Experiment, verdict: Verdict, whole_file: Path | None, has_long_run: bool
) -> Verdict:
    """Adds the notes to a verdict that passed. With `require_coverage`, they make it fail.

    `whole_file` is the case's file, if all the code in it belongs to the case. With
    `has_long_run`, code that its late steps reach counts as checked.
    """
    runs = _compared_runs(experiment)
    notes = list(_not_checked(experiment, runs, whole_file))
    if has_long_run and any(note.fix == _REACH_IT for note in notes):
        with suppress(NotTheCasesFault):  # `long_run` reports it.
            notes = list(_not_checked(experiment, runs + late_coverage(experiment), whole_file))
    covered = verdict.series.get("covered", {}) | _covered(experiment)
    verdict = replace(verdict, series=verdict.series | {"covered": covered})
    noted = replace(verdict, findings=(*verdict.findings, *notes))
    return _failed_if_required(experiment, verdict, notes, "Part of the code") or noted


def with_required_coverage(experiment: Experiment, skipped: Verdict) -> Verdict:
    """With `require_coverage`, fails a check that applies to the case and could compare nothing."""
    notes = [each for each in skipped.findings if each.code == "not-checked"]
    failed = _failed_if_required(
        experiment, replace(skipped, findings=()), notes, "Part of the run"
    )
    return failed or skipped


def _failed_if_required(
    experiment: Experiment, verdict: Verdict, notes: list[Finding], subject: str
) -> Verdict | None:
    settings = experiment.settings
    is_required = settings.require_coverage
    errors = [
        note for note in notes if is_required and not settings.ignored(note, experiment.target)
    ]
    if not errors:
        return None
    return replace(
        verdict,
        outcome="failed",
        reason=f"{subject} was not checked, and `require_coverage` is set.",
        findings=(*(replace(note, severity="error") for note in errors), *verdict.findings),
    )


def _covered(experiment: Experiment) -> dict[str, str]:
    """Returns what the first steps have covered, and how to have more of the real run checked."""
    run, settings = experiment.mixed, experiment.settings
    unit = "step" if experiment.trains else "call"
    first = f"the first {run.steps:,} {unit}s" if run.steps != 1 else f"the first {unit}"
    if run.batch_shape:
        first += f", on a batch of {shape_text(run.batch_shape)}"
    rates = [max(update.learning_rates) for update in run.updates if update.learning_rates]
    if rates and not run.is_updated_by_hand:
        first += f", {at_rates(rates)}"
    is_script = isinstance(experiment.runner.source, ScriptSource)
    missing = {}
    if not settings.has_production_size:
        missing["size"] = '--ampcheck-full-size-args="..."' if is_script else "`batch_shape`"
    if not is_script and experiment.trains and settings.total_steps is None:
        missing["length"] = "`total_steps`"
    hint = (
        f"If the real run is larger, some faults show only there. Give its {' and '.join(missing)} "
        f"with {' and '.join(missing.values())}."
    )
    covered = {"first_steps": first}
    if run.stand_ins:
        covered["stand_ins"] = listed(sorted(run.stand_ins))
    return covered | ({"hint": hint} if missing else {})


def _not_checked(
    experiment: Experiment, runs: list[Coverage], whole_file: Path | None
) -> Iterator[Finding]:
    run = experiment.mixed
    cut_offs = dict.fromkeys(each.cut_off for each in runs if each.cut_off)
    for cut_off in cut_offs:
        fix = "Give the script arguments that leave this out, or raise `steps`."
        if cut_off.refusal:
            fix = cut_off.refusal.remedy
        yield finding(run, "not-checked", cut_off.site, cut_off.message, fix)
    if (settings := experiment.settings).ranks != settings.world_size:
        message = f"The numeric checks ran {settings.ranks} of the {settings.world_size:,} ranks."
        yield Finding(code="not-checked", severity="info", message=message, fix="")
    told = {cut_off.refusal for cut_off in cut_offs}
    for refusal in dict.fromkeys(refusal for each in runs for refusal in each.refusals):
        if refusal not in told:
            yield finding(run, "not-checked", refusal.site, refusal.message, refusal.remedy)
    for site in dict.fromkeys(run.coverage.idle_optimizers):
        message = f"The optimizer that is made here did not step in {run.steps} steps."
        yield finding(run, "not-checked", site, message, _REACH_IT)
    traced = [each for each in runs if each.training_lines]
    names = run.coverage.uncalled_modules
    if names := [name for name in names if all(name in each.uncalled_modules for each in traced)]:
        subject = (
            f"The module {names[0]} was" if len(names) == 1 else f"The modules {listed(names)} were"
        )
        yield finding(
            run, "not-checked", Site(module=names[0]), f"{subject} never called.", _REACH_IT
        )
    places = unreached(runs, str(whole_file) if whole_file else None)
    for place in places[:_MOST_PLACES]:
        yield _of_a_place(run, place)
    if len(places) > _MOST_PLACES:
        last, others = _of_a_place(run, places[_MOST_PLACES]), places[_MOST_PLACES + 1 :]
        where = listed([f"{Path(each.file).name}:{each.lines[0]}" for each in others], 4)
        yield replace(last, message=f"This never ran, and neither did {where}.") if others else last


def _compared_runs(experiment: Experiment) -> list[Coverage]:
    runs = [experiment.mixed]
    if experiment.trains and "compute_outputs" in experiment.runner.functions:
        runs.append(experiment.inference.mixed)
    if again := restarted(experiment):
        runs.append(again.mixed)
    return [rank.coverage for run in runs for rank in run.ranks]


def _of_a_place(run: Run, place: Unreached) -> Finding:
    first, *later = dict.fromkeys(place.lines)
    lines = listed([f"{Path(place.file).name}:{line}" for line in later], 4)
    if place.function:
        message = f"{place.function}() never ran. It has tensor code at {lines or 'this line'}."
    elif later:
        message = f"This tensor code never ran, and neither did {lines}."
    else:
        message = "The tensor code on this line never ran."
    return finding(run, "not-checked", Site(file=place.file, line=first), message, _REACH_IT)
