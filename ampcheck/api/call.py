"""`ampcheck.check`, which runs the checks from plain Python, without pytest."""

import os
import sys
from collections.abc import Generator
from contextlib import closing
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from torch import nn

from ampcheck.api.caller import as_at_top_level, loaders_with_own_workers, save_generators
from ampcheck.api.collect import BrokenCase, Entry, Found, collect, requested, require_revision
from ampcheck.api.examination import Examination
from ampcheck.api.live import LiveModel, gpu_of
from ampcheck.cases.case import Case
from ampcheck.cases.ids import TestId, name_id
from ampcheck.cases.layers import Layers
from ampcheck.cases.requests import module_requests, script_request
from ampcheck.cases.settings import SETTING_NAMES, read_layer
from ampcheck.cases.source import LiveSource
from ampcheck.drivers.sandbox.kernel import gaps
from ampcheck.errors import InputError, unknown
from ampcheck.hooks.sites import user_site
from ampcheck.interrupts import interruptible
from ampcheck.report.progress import NOTEBOOK, Progress, status_for
from ampcheck.report.result import Result
from ampcheck.report.summary import Report
from ampcheck.run.loading import check_functions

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
    """Checks a model, a `Case`, anything that `--ampcheck` accepts, or a `script` command.

        report = ampcheck.check(model, data=loader, compute_loss=loss, profiles="t4")
        report.raise_on_failure()

    The keywords are the functions that a model module would define, such as `compute_loss`, and the
    settings, such as `profiles`. The model and its `data` are left unchanged. Faults in the model
    are returned in the `Report`, while invalid arguments raise `ampcheck.InputError`.
    """
    for name in keywords.keys() - {*_FUNCTIONS, *SETTING_NAMES}:
        raise unknown("keyword", name, ["data", "script", *_FUNCTIONS, *SETTING_NAMES], "check()")
    functions = {name: keywords.pop(name) for name in _FUNCTIONS if name in keywords}
    root = Path.cwd()
    layers = Layers(command_line=read_layer(keywords, "the call of ampcheck.check", root))
    layers.targets(layers.settings({}))  # Raises now if a profile is unknown.
    if (subject is None) == (script is None):
        raise InputError(
            "Pass ampcheck.check exactly one thing to check: a model, a Case, a path, or script=."
        )
    if not isinstance(subject, nn.Module) and (
        data is not None or (functions and not isinstance(subject, Case))
    ):
        given = "data" if data is not None else next(iter(functions))
        raise InputError(
            f"{given}= goes with a model only. A Case or a file defines its own data and functions."
        )
    with interruptible(), as_at_top_level(), loaders_with_own_workers():
        if isinstance(subject, nn.Module | Case):
            layers = replace(layers, gpu_index=gpu_of(subject))
        if isinstance(subject, nn.Module):
            return _check_model(LiveModel(subject), data, functions, layers, root)
        if isinstance(subject, Case):
            return _check_case(replace(subject, **functions), layers, root)
        progress, entries = _progress(), _entries_of_files(subject, script, layers, root)
        return Report([r for entry in entries for r in _results(entry, progress)], root)


def _check_model(
    live: LiveModel, data: Any, functions: dict[str, Any], layers: Layers, root: Path
) -> Report:
    results = []
    with (
        live.as_case(data, functions) as case,
        closing(_results(_live_entry(case, layers, root), _progress())) as coming,
    ):
        for result in coming:
            live.raise_if_refused()
            results.append(result)
    return Report(results, root, live.notes)


def _check_case(case: Case, layers: Layers, root: Path) -> Report:
    rewind = save_generators(*vars(case).values())
    try:
        return Report(list(_results(_live_entry(case, layers, root), _progress())), root)
    finally:
        rewind()


def _live_entry(case: Case, layers: Layers, root: Path) -> Entry:
    check_functions(case, f"the case {case.name}")
    caller = user_site()
    source = LiveSource(case=case, path=root / "case", location=(caller.file, caller.line))
    return requested(name_id(case.name), Found(source, case.AMPCHECK, [TestId(file="")]), layers)


def _entries_of_files(path: Any, script: str | None, layers: Layers, root: Path) -> list[Entry]:
    if script is not None:
        requests = [script_request(script, [root, root])]
        if warning := gaps():
            print(f"ampcheck: {warning}", file=sys.stderr, flush=True)
    elif isinstance(path, str | os.PathLike):
        requests = list(module_requests(os.fspath(path), [root]))
    else:
        raise InputError(f"ampcheck.check takes a model, a Case or a path, not {path!r:.80}.")
    require_revision(requests, layers)
    return [entry for entries in collect(requests, layers, root).values() for entry in entries]


def _results(entry: Entry, progress: Progress) -> Generator[Result, None, None]:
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
