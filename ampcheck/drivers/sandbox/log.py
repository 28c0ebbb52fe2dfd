"""The file in which every process of a sandbox notes what it was refused."""

import json
import os
from pathlib import Path

from ampcheck.drivers.sandbox.policy import Policy
from ampcheck.hooks.sites import Site
from ampcheck.run.refusals import Refusal

_MOST_BYTES = 2**20
"""A refused `rm -r` of a data set would otherwise note each of its files."""


def note(policy: Policy, refusal: Refusal) -> None:
    line = json.dumps(refusal._replace(site=refusal.site.as_fields()))  # type: ignore[arg-type]
    with _path(policy).open("ab", buffering=0) as log:
        if log.tell() < _MOST_BYTES:
            log.write(f"{line}\n".encode())


def noted(policy: Policy) -> list[Refusal]:
    """Returns one refusal for each line of the script and each program, the latest last."""
    path = _path(policy)
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    found: dict[object, Refusal] = {}
    for subject, action, site, program in map(json.loads, lines):
        key = subject, site["file"], site["line"], program
        found[key] = found.pop(key, Refusal(subject, action, Site(**site), program))
    return list(found.values())


def take(policy: Policy) -> list[Refusal]:
    """Returns what has been noted, and empties the log."""
    refusals = noted(policy)
    _path(policy).unlink(missing_ok=True)
    return refusals


def _path(policy: Policy) -> Path:
    return Path(os.path.join(policy.folder, "refusals"))
