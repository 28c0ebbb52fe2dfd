"""Builds a finding that points at a line of the user's own code."""

from dataclasses import replace

from ampcheck.findings import CODES
from ampcheck.hooks.sites import Site
from ampcheck.run.record import Run, SiteKind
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
    """Returns a finding at `site`, with the code's default severity unless one is given.

    If the site has no line of the user's code, the finding points at the line that created the
    model.
    """
    site = site or Site()
    if site.file is None:
        model = run.sites.get(SiteKind.MODEL_MADE, Site())
        site = replace(site, file=model.file, line=model.line)
    severity = severity or CODES[code].severity
    return Finding(
        code=code, message=message, fix=fix, op=op, severity=severity, **site.as_fields()
    )
