"""Resolves what the user asked to check to the files that hold it, without importing them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ampcheck.cases.ids import TestId
from ampcheck.cases.locate import (
    locate,
    locate_script,
    mentions_a_model,
    model_files,
    script_of_id,
)
from ampcheck.cases.source import ScriptSource
from ampcheck.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Request:
    """One file that was asked for, or the reason why it was not found."""

    path: Path
    selection: TestId
    script: ScriptSource | None = None
    scanned: Path | None = None
    """The folder in which the file was found, if the user named the folder and not the file."""
    error: str | None = None


def module_requests(text: str, folders: list[Path]) -> Iterator[Request]:
    """Yields a request for each file that a dotted name, a path or a test id refers to."""
    selection = TestId.parse(text)
    try:
        path = locate(selection.file, folders)
        if path.is_dir():
            files = list(model_files(path))
            if not files:
                raise InputError(no_models_in(path))
            yield from (Request(path=file, selection=selection, scanned=path) for file in files)
        elif "::" in text and not mentions_a_model(path):
            script = script_of_id(path, selection.name, folders[0])
            yield Request(path=path, selection=selection, script=script)
        else:
            yield Request(path=path, selection=selection)
    except InputError as error:
        yield _broken(selection, folders[0], error)


def script_request(text: str, folders: list[Path]) -> Request:
    """Returns the request for a script's command line, or for the id of one of its tests."""
    selection = TestId.parse(text)
    is_id = selection.is_whole and selection.file.endswith(".py")
    if not is_id:
        selection = TestId(file=text)
    try:
        if is_id:
            script = script_of_id(locate(selection.file, folders), selection.name, folders[0])
        else:
            script = _script_in(text, folders)
        return Request(path=script.path, selection=selection, script=script)
    except InputError as error:
        return _broken(selection, folders[0], error)


def _script_in(command: str, folders: list[Path]) -> ScriptSource:
    """Looks for the script in the current folder, and then in the root.

    A script in `addopts` is relative to the root, wherever pytest is started.
    """
    try:
        return locate_script(command, folders[0])
    except InputError as error:
        try:
            return locate_script(command, folders[1])
        except InputError:
            raise error from None


def _broken(selection: TestId, folder: Path, error: InputError) -> Request:
    path = Path(os.path.abspath(folder / (selection.file.strip() or "unnamed")))
    return Request(path=path, selection=selection, error=str(error))


def no_models_in(folder: Path) -> str:
    return f"No model module in {folder}: no file there defines make_model or an ampcheck.Case."
