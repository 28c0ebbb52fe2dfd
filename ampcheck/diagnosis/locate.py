"""Makes a finding that points at the user's own code."""

from dataclasses import replace

from ampcheck.findings import CODES
from ampcheck.hooks.sites import Site
from ampcheck.run.record import Moment, Run
from ampcheck.verdict import Finding, Severity


def finding(
    run: Run,
    code: str,
    site: Site | None,
    message: str,
    fix: str,
    op: str | None = None,
    severity: Severity | None = None,
) -> Finding:
    """Where no line of the user's is on the stack, the line that makes the model led there."""
    site = site or Site()
    if site.file is None:
        model = run.sites.get(Moment.MODEL_MADE, Site())
        site = replace(site, file=model.file, line=model.line)
    severity = severity or CODES[code].severity
    return Finding(
        code=code, message=message, fix=fix, op=op, severity=severity, **site.as_fields()
    )
