"""Words what the judge could not decide, and what it allowed only as a near tie."""

from collections.abc import Iterator

from ampcheck.diagnosis.locate import finding
from ampcheck.judge.table import Row, Runs, Status
from ampcheck.run.distances import WHOLE
from ampcheck.run.observations import Kind
from ampcheck.run.record import Run, SiteKind
from ampcheck.text import listed, percent
from ampcheck.verdict import Finding

_TOO_SENSITIVE = "FP32 runs with slightly perturbed weights differ widely too"


def _named(row: Row) -> str:
    name = str(row.subject)
    if row.kind is Kind.GRADIENT:
        return "the gradient" if name == WHOLE else f"the gradient of {name}"
    return "the weights' path" if name == WHOLE else name


def inconclusive(run: Run, row: Row) -> Finding:
    """Returns the warning for a value in which a fault would have passed too."""
    if row.status is Status.INCONCLUSIVE:
        message = (
            f"This model magnifies any rounding: {_named(row)} differs from FP32's by "
            f"{percent(row.error)}, and the limit had to be {percent(row.limit)} because "
            f"{_TOO_SENSITIVE}. A fault could go unnoticed."
        )
        fix = (
            "Check the model with trained weights, a larger batch or a lower learning rate, which "
            "make it less sensitive. Or set loss_tolerance or gradient_tolerance to a limit that "
            "you trust."
        )
    else:
        message = f"ampcheck cannot compare {_named(row)}, because {row.why_not}."
        fix = "If that is not meant to be so, check with trained weights or other data."
    site = row.subject.site or run.sites.get(SiteKind.MODEL_MADE)
    return finding(run, "inconclusive", site, message, fix)


def not_compared(rows: list[Row]) -> Finding:
    """Returns one note for rows that were not compared for the same reason."""
    names = listed(list(dict.fromkeys(map(_named, rows))))
    reason = rows[0].why_not or f"the result is inconclusive: {_TOO_SENSITIVE}"
    message = f"Not compared: {names}, because {reason}."
    return Finding(code="not-compared", message=message, fix="", severity="info")


def near_ties(runs: Runs) -> Iterator[Finding]:
    """Yields a warning at the first choice that the reference had to take from the mixed run."""
    assert runs.with_choices is not None
    ties = [rank.inspection for rank in runs.with_choices[1].ranks if rank.inspection]
    for op, site in ties[:1]:
        message = (
            f"{op} chooses between values that are nearly equal in {runs.mixed.plan.mode.dtype}, "
            "and its choice differs from FP32's. With the same choices, the results agree."
        )
        fix = "If it matters which value is chosen, compute this op's input in float32."
        yield finding(runs.mixed, "near-ties", site, message, fix, op)


def nothing_in_16_bits(run: Run) -> Finding:
    """Returns the warning for a model that has nothing for autocast to cast."""
    message = f"No op ran in {run.plan.mode.dtype}, so this only compares FP32 with itself."
    fix = "Autocast casts only matmuls and convolutions. Without those, it cannot help this model."
    return finding(run, "inconclusive", run.sites.get(SiteKind.MODEL_MADE), message, fix)
