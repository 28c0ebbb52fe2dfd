"""The `ampcheck` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from ampcheck import __version__
from ampcheck.commands import calibrate, compare, fix, init, profiles, run
from ampcheck.errors import InputError
from ampcheck.interrupts import interrupting_on_sigterm

COMMANDS = (init, run, fix, profiles, compare, calibrate)
"""Each has `add_parser(subparsers)`, which sets `run`: from the arguments to the exit status."""
USAGE_ERROR = 2


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="ampcheck",
        description="Checks whether a PyTorch model trains correctly in mixed precision. To run "
        "the checks themselves, use: pytest --ampcheck model.py",
    )
    parser.add_argument("--version", action="version", version=f"ampcheck {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.add_parser(subparsers)
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the locale.
    try:
        with interrupting_on_sigterm():
            status = int(options.run(options))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # As in `ampcheck profiles | head`. Python flushes again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except InputError as error:
        print(f"ampcheck: {error}", file=sys.stderr)
        return USAGE_ERROR
