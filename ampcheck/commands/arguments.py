"""Resolves the argument that names a command's cases."""

from collections.abc import Iterator
from pathlib import Path

from ampcheck.api.collect import BrokenCase, RequestedCase, collect
from ampcheck.cases.layers import Layers
from ampcheck.cases.locate import mentions_a_model
from ampcheck.cases.requests import Request, module_requests, script_request
from ampcheck.cases.settings import read_layer
from ampcheck.errors import InputError

CASE_HELP = 'a dotted name, a file or a folder; or a script, such as "train.py --lr 3e-4"'


def cases_of(text: str, **typed: object) -> Iterator[RequestedCase]:
    """Yields the cases that `text` names. `typed` holds the settings from the command's options."""
    layers, root = Layers(command_line=read_layer(typed, "the command line")), Path.cwd()
    for entries in collect(_requests(text, root), layers, root).values():
        for entry in entries:
            if isinstance(entry, BrokenCase):
                raise InputError(entry.message)
            yield entry


def _requests(text: str, root: Path) -> list[Request]:
    """Treats the text as a script's command, unless it is just the name of a model module."""
    request = script_request(text, [root, root])
    script = request.script
    if script and (script.case_name or script.module or not mentions_a_model(script.path)):
        return [request]
    return list(module_requests(text, [root]))
