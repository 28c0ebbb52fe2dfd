"""Makes a finding that points at the user's own code."""

from dataclasses import replace

from ampcheck.instrument.sites import Site
from ampcheck.records.run import Moment, Run
from ampcheck.verdict import Finding, Severity


def finding(
    run: Run,
    code: str,
    site: Site | None,
    message: str,
    fix: str,
    op: str | None = None,
    severity: Severity = "error",
) -> Finding:
    """Where no line of the user's is on the stack, the line that makes the model led there."""
    site = site or Site()
    if site.file is None:
        model = run.sites.get(Moment.MODEL_MADE, Site())
        site = replace(site, file=model.file, line=model.line)
    return Finding(
        code=code, message=message, fix=fix, op=op, severity=severity, **site.as_fields()
    )


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{share * 100:.2g}%"


def listed(names: list[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
