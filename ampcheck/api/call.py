"""`ampcheck.check`: the checks from plain Python."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from torch import nn

from ampcheck.api.agenda import BrokenCase, Entry, Found, agenda, requested
from ampcheck.api.examination import Examination
from ampcheck.api.live import live_case
from ampcheck.cases.case import Case
from ampcheck.cases.ids import TestId, name_id
from ampcheck.cases.layers import Layers
from ampcheck.cases.requests import module_requests, script_request
from ampcheck.cases.settings import SETTING_NAMES, read_layer
from ampcheck.cases.source import LiveSource
from ampcheck.errors import InputError, unknown
from ampcheck.report.progress import NOTEBOOK, Progress, status_for
from ampcheck.report.result import Result
from ampcheck.report.summary import Report
from ampcheck.training.loading import check_functions

_FUNCTIONS = [
    field.name
    for field in fields(Case)
    if field.name not in ("name", "make_model", "make_data", "AMPCHECK")
]


def check(
    subject: nn.Module | Case | str | os.PathLike[str] | None = None,
    /,
    *,
    data: Any = None,
    script: str | None = None,
    **keywords: Any,
) -> Report:
    """Checks a model, a `Case`, whatever `--ampcheck` takes, or a `script`'s command.

        report = ampcheck.check(model, data=loader, compute_loss=loss, profiles="t4")
        report.raise_on_failure()

    The keywords are a model module's functions and its settings. A model and its `data` are left
    as they were. What is wrong with the call itself raises `ampcheck.InputError`.
    """
    for name in keywords.keys() - {*_FUNCTIONS, *SETTING_NAMES}:
        raise unknown("keyword", name, ["data", "script", *_FUNCTIONS, *SETTING_NAMES], "check()")
    functions = {name: keywords.pop(name) for name in _FUNCTIONS if name in keywords}
    root = Path.cwd()
    layers = Layers(command_line=read_layer(keywords, "the call of ampcheck.check", root))
    layers.targets(layers.settings({}))  # Refuses an unknown profile.
    if (subject is None) == (script is None):
        raise InputError("Give ampcheck.check one thing: a model, a Case, a path, or script=.")
    with ExitStack() as stack:
        if isinstance(subject, nn.Module):
            subject, data = stack.enter_context(live_case(subject, data, functions)), None
            functions = {}
        if data is not None or (functions and not isinstance(subject, Case)):
            given = "data" if data is not None else next(iter(functions))
            raise InputError(f"{given}= goes with a model. A case or a file has its own.")
        if isinstance(subject, Case):
            entries = [_live_entry(replace(subject, **functions), layers, root)]
        else:
            entries = _entries_of_files(subject, script, layers, root)
        progress = _progress()
        return Report([r for entry in entries for r in _results(entry, progress)], root)


def _live_entry(case: Case, layers: Layers, root: Path) -> Entry:
    check_functions(case, f"the case {case.name}")
    source = LiveSource(case=case, path=root / "case")
    return requested(name_id(case.name), Found(source, case.AMPCHECK, [TestId(file="")]), layers)


def _entries_of_files(path: Any, script: str | None, layers: Layers, root: Path) -> list[Entry]:
    if script is not None:
        requests = [script_request(script, [root, root])]
    elif isinstance(path, str | os.PathLike):
        requests = list(module_requests(os.fspath(path), [root]))
    else:
        raise InputError(f"ampcheck.check takes a model, a Case or a path, not {path!r:.80}.")
    return [entry for entries in agenda(requests, layers, root).values() for entry in entries]


def _results(entry: Entry, progress: Progress) -> Iterator[Result]:
    if isinstance(entry, BrokenCase):
        yield entry.result()
        return
    examination = Examination(entry.source, entry.settings, progress.show, entry.tests)
    with closing(examination):
        for number, (name, target) in enumerate(entry.tests, 1):
            selected = {other for other, its_target in entry.tests if its_target == target}
            with progress.of(f"{entry.id}::{name}[{target.name}]", len(entry.tests) - number):
                verdict = examination.verdict(name, target, selected)
            yield entry.result(name, target, verdict)


def _progress() -> Progress:
    def write(text: str) -> None:
        print(text, end="", file=sys.stderr, flush=True)

    in_notebook = "ipykernel" in sys.modules
    return Progress(write, NOTEBOOK if in_notebook else status_for(sys.stderr.isatty()))
