"""Adds the requested cases to pytest's collection."""

import shlex
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pytest

from ampcheck.cases.settings import CHECKS, read_layer
from ampcheck.cases.source import ScriptSource, Source
from ampcheck.cases.values import one_of
from ampcheck.errors import InputError, unknown
from ampcheck.hardware.target import Target
from ampcheck.plugin.ids import TestId, file_id, name_id
from ampcheck.plugin.items import BrokenItem, CaseRun, CheckItem, ResultItem
from ampcheck.plugin.layers import Layers
from ampcheck.plugin.requests import Request, no_models_in


@dataclass(kw_only=True)
class Plan:
    """One case, and which of its tests were asked for."""

    source: Source
    raw_settings: object
    selections: list[TestId] = field(default_factory=list)


class Group(pytest.Collector):
    """A file or a named case. Not a `pytest.File`, which --lf would pass over unopened."""

    children: list[pytest.Item | pytest.Collector]

    def collect(self) -> list[pytest.Item | pytest.Collector]:
        return self.children


class Collection:
    def __init__(self, requests: list[Request], layers: Layers) -> None:
        self.requests = requests
        self.layers = layers

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session) and report.passed:
            report.result.extend(self._files(collector))
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        # A broken module has no checks for -k to select, and must not vanish for that.
        broken = [item for item in items if isinstance(item, BrokenItem)]
        items[:] = [item for item in items if not isinstance(item, BrokenItem)]
        yield
        items.extend(broken)  # Last, so that -x does not let them stop the others.

    def _files(self, session: pytest.Session) -> list[Group]:
        by_path: dict[Path, list[Request]] = {}
        for request in self.requests:
            by_path.setdefault(request.path, []).append(request)
        files = {path: self._file(session, path, requests) for path, requests in by_path.items()}
        for folder in dict.fromkeys(r.scanned for r in self.requests if r.scanned):
            if not any(files[r.path].children for r in self.requests if r.scanned == folder):
                error = Request(path=folder, selection=TestId(file=""), error=no_models_in(folder))
                files[folder] = self._file(session, folder, [error])
        groups = [file for file in files.values() if file.children]
        for position, item in enumerate(item for file in groups for item in _items(file)):
            item.position = position
        return groups

    def _file(self, session: pytest.Session, path: Path, requests: list[Request]) -> Group:
        nodeid = file_id(path, session.config.rootpath)
        file = Group.from_parent(session, name=path.name, path=path, nodeid=nodeid)
        file.children = []
        plans: dict[str | None, Plan] = {}
        errors = []
        for request in requests:
            try:
                _add_plans(plans, request)
            except InputError as error:
                errors.append(str(error))
        for name, plan in plans.items():
            parent = file
            if name is not None:
                parent = Group.from_parent(file, name=name_id(name))
                parent.children = []
                file.children.append(parent)
            try:
                parent.children += self._checks(parent, plan)
            except InputError as error:
                if name is None:
                    errors.append(str(error))
                else:
                    parent.children.append(BrokenItem.of(parent, plan.source.name, str(error)))
        if errors:
            file.children.append(BrokenItem.of(file, path.stem, "\n".join(dict.fromkeys(errors))))
        return file

    def _checks(self, parent: Group, plan: Plan) -> list[CheckItem]:
        path = plan.source.path
        own = read_layer(plan.raw_settings, f"AMPCHECK of {parent.nodeid}", path.parent)
        settings = self.layers.settings(own)
        usual = self.layers.targets(settings)
        wanted: dict[str, tuple[Target, set[str]]] = {}
        for selection in plan.selections:
            checks = [one_of("check", selection.check, CHECKS)] if selection.check else None
            for target in self._targets(selection, usual, own):
                wanted.setdefault(target.name, (target, set()))[1].update(checks or settings.checks)
        run = CaseRun(plan.source, settings)
        return [
            CheckItem.of(parent, run, check, target)
            for target, checks in wanted.values()
            for check in CHECKS
            if check in checks
        ]

    def _targets(self, test: TestId, usual: list[Target], own: Mapping[str, Any]) -> list[Target]:
        """An id is rerun as it was printed, without repeating --ampcheck-profile beside it."""
        if test.profile is None:
            return usual
        if known := [target for target in usual if target.name == f"{test.profile}-{test.mode}"]:
            return known
        named = read_layer({"profiles": test.profile, "modes": test.mode}, "the test id")
        return self.layers.targets(replace(self.layers, command_line=named).settings(own))


def _add_plans(plans: dict[str | None, Plan], request: Request) -> None:
    if request.error:
        raise InputError(request.error)
    for name, source, raw_settings in _cases(request):
        plan = plans.setdefault(name, Plan(source=source, raw_settings=raw_settings))
        if isinstance(plan.source, ScriptSource) != isinstance(source, ScriptSource):
            raise InputError(f"{request.path.name} was given both as a module and as a script.")
        plan.selections.append(request.selection)


def _cases(request: Request) -> list[tuple[str | None, Source, object]]:
    if request.script:
        return [(shlex.join(request.script.arguments) or None, request.script, {})]
    from ampcheck.training.loading import NotAModelModule, find_cases

    try:
        found = find_cases(request.path)
    except NotAModelModule:
        if request.scanned:
            return []
        raise
    except (pytest.skip.Exception, pytest.fail.Exception) as outcome:
        # As from pytest.importorskip. Skipping would let a gate pass with this case unchecked.
        raise InputError(f"Cannot import {request.path.name}: {outcome}") from None
    name = request.selection.name
    chosen = [(source, raw) for source, raw in found if name in (None, source.case_name)]
    if name and not chosen and not request.scanned:
        names = [source.case_name for source, _ in found if source.case_name]
        raise unknown("case or check", name, [*names, *CHECKS], request.path.name)
    return [(source.case_name, source, raw) for source, raw in chosen]


def _items(group: Group) -> Iterator[ResultItem]:
    for child in group.children:
        if isinstance(child, Group):
            yield from _items(child)
        elif isinstance(child, ResultItem):
            yield child
