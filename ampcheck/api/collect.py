"""Collects the cases that the user asked for, each with its settings and its tests."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ampcheck.cases.ids import TestId, file_id, name_id
from ampcheck.cases.layers import Layers
from ampcheck.cases.requests import Request, no_models_in
from ampcheck.cases.revision import find_revision
from ampcheck.cases.settings import Settings, read_layer
from ampcheck.cases.source import LiveSource, ScriptSource, Source
from ampcheck.cases.values import one_of
from ampcheck.errors import InputError, unknown
from ampcheck.findings import CHECKS, LOAD
from ampcheck.hardware.target import Target
from ampcheck.report.result import Result
from ampcheck.verdict import Verdict


@dataclass(frozen=True, kw_only=True)
class RequestedCase:
    """One case, and which of its tests were asked for."""

    id: str
    """The prefix of its test ids: the file, followed by the case's name if it has one."""
    source: Source
    settings: Settings
    tests: list[tuple[str, Target]]
    """The tests to run, each as a check's name and a target."""

    def result(self, check: str, target: Target, verdict: Verdict) -> Result:
        """Wraps a verdict for the reports. A finding with no line gets the case's own location."""
        file, line = self.source.location
        findings = tuple(
            each if each.file else replace(each, file=file, line=line) for each in verdict.findings
        )
        return Result(
            id=f"{self.id}::{check}[{target.name}]",
            case=self.source.name,
            check=check,
            profile=target.profile.name,
            mode=target.mode.name,
            device=target.profile.device_name,
            is_script=isinstance(self.source, ScriptSource),
            verdict=replace(verdict, findings=findings),
        )


@dataclass(frozen=True, kw_only=True)
class BrokenCase:
    """A file or a case that could not be loaded. It is reported as one error, and the rest run."""

    id: str
    name: str
    message: str

    def result(self, verdict: Verdict | None = None) -> Result:
        verdict = verdict or Verdict(outcome="error", reason=self.message)
        return Result(id=f"{self.id}::{LOAD}", case=self.name, check=LOAD, verdict=verdict)


Entry = RequestedCase | BrokenCase


@dataclass
class Found:
    """A case as its file defines it, with the test ids that the user selected from it."""

    source: Source
    raw_settings: object
    selections: list[TestId] = field(default_factory=list)


def require_revision(requests: list[Request], layers: Layers) -> None:
    """Raises `InputError` if the revision that all cases are to be compared with is unknown."""
    if against := layers.settings({}).against:
        for request in requests:
            find_revision(against, request.path)


def collect(requests: list[Request], layers: Layers, root: Path) -> dict[Path, list[Entry]]:
    """Returns the cases in each requested file. This imports model modules, but runs no script."""
    by_path: dict[Path, list[Request]] = {}
    for request in requests:
        by_path.setdefault(request.path, []).append(request)
    files = {
        path: list(_entries(file_id(path, root), own, layers)) for path, own in by_path.items()
    }
    for folder in dict.fromkeys(request.scanned for request in requests if request.scanned):
        if not any(files[request.path] for request in requests if request.scanned == folder):
            message = no_models_in(folder)
            files[folder] = [
                BrokenCase(id=file_id(folder, root), name=folder.stem, message=message)
            ]
    return {path: entries for path, entries in files.items() if entries}


def _entries(file: str, requests: list[Request], layers: Layers) -> Iterator[Entry]:
    cases: dict[str | None, Found] = {}
    errors = []
    for request in requests:
        try:
            _add_cases(cases, request)
        except InputError as error:
            errors.append(str(error))
    for name, found in cases.items():
        case_id = file if name is None else f"{file}::{name_id(name)}"
        try:
            yield requested(case_id, found, layers)
        except InputError as error:
            if name is None:
                errors.append(str(error))
            else:
                yield BrokenCase(id=case_id, name=found.source.name, message=str(error))
    if errors:
        message = "\n".join(dict.fromkeys(errors))
        yield BrokenCase(id=file, name=requests[0].path.stem, message=message)


def requested(case_id: str, found: Found, layers: Layers) -> RequestedCase:
    """Resolves a case's settings, and lists the tests that were selected from it."""
    own = read_layer(found.raw_settings, f"AMPCHECK of {case_id}", found.source.path.parent)
    settings = layers.settings(own)
    if not isinstance(found.source, ScriptSource):
        if "full_size_args" in own:
            raise InputError(f"full_size_args is for scripts. Give {case_id} a batch_shape.")
        settings = replace(settings, full_size_args=())  # They are meant for a script beside it.
    if settings.against and isinstance(found.source, LiveSource):
        raise InputError(
            "`against` needs a case in a file, which can be loaded from another revision. For two "
            "models that you hold, use ampcheck.assert_equivalent."
        )
    if settings.against:
        find_revision(settings.against, found.source.path)  # The case may name one of its own.
    usual = layers.targets(settings)
    by_default = _default_checks(found.source, settings)
    wanted: dict[str, tuple[Target, set[str]]] = {}
    for selection in found.selections:
        checks = [one_of("check", selection.check, CHECKS)] if selection.check else by_default
        for target in _targets(selection, usual, own, layers):
            wanted.setdefault(target.name, (target, set()))[1].update(checks)
    tests = [(c, target) for target, names in wanted.values() for c in CHECKS if c in names]
    return RequestedCase(id=case_id, source=found.source, settings=settings, tests=tests)


def _default_checks(source: Source, settings: Settings) -> tuple[str, ...]:
    """Returns the checks that the user has chosen, or else all that can apply to the case."""
    if "checks" in settings.given:
        # A case's own list of checks was written without the option, and must not disarm it.
        wanted = (*settings.checks, *["equivalence"] * bool(settings.against))
        return tuple(check for check in CHECKS if check in wanted)
    is_script = isinstance(source, ScriptSource)
    applies = {
        # Only a run shows whether a script trains.
        "outputs": is_script or "compute_outputs" in source.functions,
        "full_size": settings.has_production_size,
        "long_run": settings.whole_script if is_script else settings.total_steps is not None,
        "equivalence": settings.against is not None,
    }
    return tuple(check for check in settings.checks if applies.get(check, True))


def _targets(
    test: TestId, usual: list[Target], own: Mapping[str, Any], layers: Layers
) -> list[Target]:
    """Returns the targets that a test id selects.

    An id's own profile and mode always count, so a printed id can be rerun without repeating
    --ampcheck-profile.
    """
    if test.profile is None:
        return usual
    if known := [target for target in usual if target.name == f"{test.profile}-{test.mode}"]:
        return known
    named = read_layer({"profiles": test.profile, "modes": test.mode}, "the test id")
    return layers.targets(replace(layers, command_line=named).settings(own))


def _add_cases(cases: dict[str | None, Found], request: Request) -> None:
    if request.error:
        raise InputError(request.error)
    for name, source, raw_settings in _cases(request):
        found = cases.setdefault(name, Found(source, raw_settings))
        if isinstance(found.source, ScriptSource) != isinstance(source, ScriptSource):
            raise InputError(f"{request.path.name} was given both as a module and as a script.")
        found.selections.append(request.selection)


def _cases(request: Request) -> list[tuple[str | None, Source, object]]:
    if request.script:
        return [(request.script.case_name, request.script, {"world_size": request.script.ranks})]
    from ampcheck.run.loading import NotAModelModule, find_cases  # Imports torch.

    try:
        found = find_cases(request.path)
    except NotAModelModule:
        if request.scanned:
            return []
        raise
    name = request.selection.name
    chosen = [(source, raw) for source, raw in found if name in (None, source.case_name)]
    if name and not chosen and not request.scanned:
        names = [source.case_name for source, _ in found if source.case_name]
        raise unknown("case or check", name, [*names, *CHECKS], request.path.name)
    return [(source.case_name, source, raw) for source, raw in chosen]
