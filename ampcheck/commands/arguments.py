"""The arguments that several commands share, and what a command says of its script's sandbox."""

import argparse
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ampcheck.api.collect import BrokenCase, RequestedCase, collect
from ampcheck.cases.layers import Layers
from ampcheck.cases.locate import mentions_a_model
from ampcheck.cases.requests import Request, module_requests, script_request
from ampcheck.cases.settings import read_layer
from ampcheck.cases.source import ScriptSource
from ampcheck.drivers.sandbox.kernel import gaps
from ampcheck.errors import InputError

if TYPE_CHECKING:
    from ampcheck.run.refusals import Refusal

CASE_HELP = 'a dotted name, a file or a folder; or a script, such as "train.py --lr 3e-4"'


def add_network_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--network",
        action="store_true",
        default=None,
        help="let a script send to the network too, except in its last lines",
    )


def not_checked(refusals: Iterable["Refusal"]) -> list[str]:
    """Returns the lines that list what a script was kept from doing."""
    lines = [f"  {refusal}" for refusal in dict.fromkeys(refusals)]
    return ["Not checked:", *lines] if lines else []


def cases_of(text: str, **typed: object) -> Iterator[RequestedCase]:
    """Yields the cases that `text` names. `typed` holds the settings from the command's options."""
    layers, root = Layers(command_line=read_layer(typed, "the command line")), Path.cwd()
    for entries in collect(_requests(text, root), layers, root).values():
        for entry in entries:
            if isinstance(entry, BrokenCase):
                raise InputError(entry.message)
            if isinstance(entry.source, ScriptSource) and (warning := gaps()):
                print(f"ampcheck: {warning}", file=sys.__stderr__, flush=True)
            yield entry


def _requests(text: str, root: Path) -> list[Request]:
    """Treats the text as a script's command, unless it is just the name of a model module."""
    request = script_request(text, [root, root])
    script = request.script
    if script and (script.case_name or script.module or not mentions_a_model(script.path)):
        return [request]
    return list(module_requests(text, [root]))
