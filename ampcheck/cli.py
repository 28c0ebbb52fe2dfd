"""The `ampcheck` command."""

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence
from itertools import takewhile

from ampcheck import __version__
from ampcheck.commands import calibrate, compare, fix, init, profiles, record, replay, run
from ampcheck.errors import InputError
from ampcheck.interrupts import interrupting_on_sigterm

COMMANDS = (init, run, record, replay, fix, profiles, compare, calibrate)
"""The subcommands' modules.

Each has an `add_parser(subparsers)`, which sets the default `run` to a function that takes the
parsed options and returns the exit status.
"""
USAGE_ERROR = 2


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the subcommand that the arguments name, and returns its exit status."""
    parser = argparse.ArgumentParser(
        prog="ampcheck",
        description="Checks whether a PyTorch model trains correctly in mixed precision. To run "
        "the checks themselves, use: pytest --ampcheck model.py",
    )
    parser.add_argument("--version", action="version", version=f"ampcheck {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.add_parser(subparsers)
    words = list(sys.argv[1:] if arguments is None else arguments)
    # torch.distributed.launch and deepspeed put this before the arguments of what they start.
    from_launcher = list(takewhile(re.compile(r"--local[-_]rank=\d+").fullmatch, words))
    options = parser.parse_args(words[len(from_launcher) :])
    options.from_launcher = from_launcher
    try:
        # The script's signals, streams and errors must be as they are under plain Python.
        return int(options.run(options)) if "becomes_the_script" in options else _run(options)
    except InputError as error:
        print(f"ampcheck: {error}", file=sys.stderr)
        return USAGE_ERROR


def _run(options: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        # A name may hold characters that the locale cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with interrupting_on_sigterm():
            status = int(options.run(options))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # The reader closed the pipe, as in `ampcheck profiles | head`.
        # Python flushes stdout again on exit, which would raise a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
