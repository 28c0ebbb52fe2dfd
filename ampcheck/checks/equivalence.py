"""The `equivalence` check: the code computes what it did at another revision, and as accurately."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ampcheck.cases.revision import find_revision
from ampcheck.checks._endings import broken, broken_in_fp32, without_values
from ampcheck.checks._excerpts import how_it_ended
from ampcheck.checks._judging import Judgement, failure, verdict
from ampcheck.checks._versions import questions_in_the_mode, ruling_on, table_in_fp32
from ampcheck.checks.runs import written_for_something_else
from ampcheck.diagnosis.causes import explain
from ampcheck.diagnosis.locate import finding
from ampcheck.diagnosis.revisions import Diff
from ampcheck.errors import InputError
from ampcheck.judge.compare import judge
from ampcheck.judge.table import largest_errors
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.question import Difference
from ampcheck.numerics.revisions import TwoRevisions
from ampcheck.run.loading import NotAModelModule
from ampcheck.run.plan import Plan
from ampcheck.run.record import WRONG_ARGUMENTS, Run
from ampcheck.run.refusals import as_possible_causes
from ampcheck.text import listed
from ampcheck.verdict import Finding, Verdict

_CODE = "not-equivalent"


def without_equivalence(experiment: Experiment) -> str | None:
    """Returns the reason to skip this check."""
    if experiment.settings.against is None:
        return "No revision is given to compare with. Pass --ampcheck-against."
    return without_values(experiment) or written_for_something_else(experiment)


def equivalence(experiment: Experiment) -> Iterator[Verdict]:
    """Compares the two revisions in FP32, and then their errors in the mode.

    It does not wait for `runs`: code with no autocast, or with an old overflow, can still change.
    """
    name, path = experiment.settings.against, experiment.runner.source.path
    assert name is not None
    if (revision := find_revision(name, path)).lacks(path):
        yield _new_case(experiment, f"{name} has no {path.name}.")
        return
    both = TwoRevisions(experiment, revision)
    if ending := _without_two_runs(both):
        yield ending
        return
    if unmatched := both.unmatched_weights():
        yield _with_other_weights(both, *unmatched)
        return
    judgement = Judgement(experiment, series=_series(both))
    for plan in both.plans():
        yield from _failures_in_fp32(judgement, both, plan)
    if experiment.target.mode.name != "fp32":
        yield from _failures_in_the_mode(judgement, both)
    yield judgement.passed(*_remarks(both))


def _new_case(experiment: Experiment, reason: str) -> Verdict:
    return replace(verdict(experiment, "skipped", reason), is_new_case=True)


def _without_two_runs(both: TwoRevisions) -> Verdict | None:
    """Returns the verdict if one of the revisions does not get through its steps in FP32."""
    experiment, name = both.experiment, both.name
    new, old = both.plain_runs
    if new.is_broken:
        return broken_in_fp32(both.new, new)
    if crash := old.crash:
        if crash.kind.startswith(NotAModelModule.__name__):
            return _new_case(experiment, f"At {name}, {crash.message}")
        if crash.exit_code == WRONG_ARGUMENTS and crash.step is None:
            return _new_case(experiment, f"At {name}, the script does not take these arguments.")
        if crash.is_bad_input or crash.is_out_of_memory or old.coverage.refusals:
            causes = as_possible_causes(old.coverage.refusals) if old.coverage.refusals else ""
            raise InputError(f"The case cannot be run at {name}. {crash.message}\n{causes}".strip())
    if old.is_broken or old.plan.infers != new.plan.infers:
        did = "trains" if new.plan.infers else "does not train"
        did = f"fails in FP32: {how_it_ended(old)}" if old.is_broken else did
        reason = f"At {name} the case {did}, so it cannot compute the same."
        fix = "Compare with a revision at which the case runs as it does now."
        return failure(experiment, reason, lambda: finding(new, _CODE, None, reason, fix))
    both.require_old_code()
    return None


def _series(both: TwoRevisions) -> dict[str, object]:
    new, old = both.versions.new_run(both.plan), both.versions.old_run(both.plan)
    curves = {"loss": new.losses, "reference_loss": old.losses, "against": both.name}
    told = f"{both.name}, which is commit {both.revision.commit[:10]}"
    return curves | {"covered": {"equivalence": told}}


def _with_other_weights(both: TwoRevisions, new: dict[str, str], old: dict[str, str]) -> Verdict:
    sides = ("the working tree", [*new.values()]), (both.name, [*old.values()])
    only = " ".join(f"Only {side} has {listed(names, 6)}." for side, names in sides if names)
    reason = f"The weights cannot be matched with those at {both.name}, so nothing was compared."
    message = f"Weights were added, removed, tied, renamed or reshaped. {only}"
    diff = Diff(both.unaligned, both.changes, replace(both.plan, steps=1))
    diagnose = partial(diff.explain_weights, next(iter(new | old)), message)
    return failure(both.experiment, reason, diagnose)


def _failures_in_fp32(judgement: Judgement, both: TwoRevisions, plan: Plan) -> Iterator[Verdict]:
    versions = both.versions
    new, old = versions.new_run(plan), versions.old_run(plan)
    if new.is_broken:
        yield broken_in_fp32(both.new, new)
        return
    if old.is_broken and plan == both.plan:
        raise InputError(
            f"With the same weights and random numbers, the case fails at {both.name}: "
            f"{how_it_ended(old)}"
        )
    if old.is_broken:
        judgement.leave_out("the outputs", f"{both.name} does not compute them")
        return
    table = table_in_fp32(versions, plan)
    judgement.metrics |= largest_errors(table)
    ruling = ruling_on(table)
    judgement.add(new, ruling)
    if faults := ruling.faults:
        reason = (
            f"In FP32, the code computes something else than at {both.name}. {faults[0].reason}"
        )
        diagnose = partial(Diff(versions, both.changes, plan).explain, faults)
        failed = failure(judgement.experiment, reason, diagnose, **judgement.data)
        yield replace(failed, findings=(*failed.findings, *_remarks(both)))


def _failures_in_the_mode(judgement: Judgement, both: TwoRevisions) -> Iterator[Verdict]:
    mode = judgement.experiment.target.mode.name
    for plan in both.plans():
        new, old = both.comparisons(plan)
        if any(run.is_broken for run in (old.mixed, old.reference, new.reference)):
            judgement.leave_out(f"the accuracy in {mode}", f"the case fails in it at {both.name}")
            continue
        if new.mixed.is_broken:
            yield broken(both.new, new.mixed)
            return
        for question in questions_in_the_mode(both.versions, new, old):
            errors = largest_errors(question.table)
            judgement.metrics |= {f"{name}_in_mode": error for name, error in errors.items()}
            for row in judge(question.table).faults[:1]:
                reason = f"In {mode}, the code is less accurate than at {both.name}. {row.reason}"
                diff = Diff(both.versions, both.changes, plan)
                diagnose = partial(_explain_accuracy, diff, Difference(question, row))
                yield failure(judgement.experiment, reason, diagnose, **judgement.data)


def _explain_accuracy(diff: Diff, difference: Difference) -> Finding:
    return diff.explain_accuracy(explain(difference))


def _remarks(both: TwoRevisions) -> Iterator[Finding]:
    new, names = both.plain_runs[0], both.versions.names
    if moved := [f"{a} as {b}" for a, b in names.items() if a != b and b in new.weights]:
        message = f"Weights were renamed since {both.name}. They were matched: {listed(moved)}."
        fix = "Checkpoints of that revision need their keys renamed."
        yield _remark(new, message, fix)
    if changed := both.initialised_otherwise():
        message = (
            f"The initialisation of {listed(changed)} has changed since {both.name}. Both "
            "revisions were given the same weights, so its effect was not compared."
        )
        yield replace(_remark(new, message, "Undo that, if it is not meant."), severity="warning")


def _remark(run: Run, message: str, fix: str) -> Finding:
    return finding(run, "weights-matched", None, message, fix)
