"""`ampcheck run`: runs a training script once on a virtual GPU, and prints a summary."""

import argparse
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ampcheck.cases.locate import locate_script
from ampcheck.cases.settings import combine, read_layer
from ampcheck.commands.arguments import add_network_option
from ampcheck.drivers.sandbox.kernel import SCRATCH_PARENT, gaps
from ampcheck.errors import InputError
from ampcheck.hardware.catalog import find_profile
from ampcheck.report.text import printable

_KILLED = 128
"""A shell adds the number of the signal to this, for the status of a process that it ended."""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a training script on the virtual GPU",
        usage="ampcheck run [options] (train.py | -m package.module) [the script's arguments]",
        allow_abbrev=False,
    )
    parser.add_argument("--profile", default="t4", help="a name or a TOML file (default: t4)")
    parser.add_argument("--gpus", metavar="N", help="how many virtual GPUs (default: 1)")
    parser.add_argument("--steps", metavar="N", help="stop after N updates (default: at its end)")
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        help="stop after this long without an update (default: 300 with --steps, else never)",
    )
    parser.add_argument(
        "--writable", action="append", metavar="FOLDER", help="let the script really write there"
    )
    add_network_option(parser)
    parser.add_argument(
        "--unprotected", action="store_true", help="run it with no sandbox, and its trackers on"
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the file and its arguments")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    words = options.script if options.module is None else ["-m", *options.module, *options.script]
    source = locate_script(shlex.join(words[1:] if words[:1] == ["--"] else words), Path.cwd())
    if source.is_from_torchrun or (source.ranks or 1) > 1:
        raise InputError(
            "ampcheck run starts a single process, and no ranks. Give this command to "
            "pytest --ampcheck-script."
        )
    names = "steps", "gpus", "timeout", "writable", "network"
    typed = {name: getattr(options, name) for name in names}
    settings = combine(read_layer(typed, "the command line", Path.cwd()))
    profile = find_profile(options.profile)
    if profile.is_cpu:
        raise InputError("run simulates a GPU, and `cpu` is none. See `ampcheck profiles`.")
    if not options.unprotected and (warning := gaps()):
        print(f"ampcheck: {warning}", file=sys.stderr, flush=True)
    from ampcheck.commands.account import AccountedRun, line_of  # These import torch.
    from ampcheck.drivers.processes.foreground import run_in_the_foreground
    from ampcheck.drivers.sandbox.overlay import FILES
    from ampcheck.drivers.script.stage import Stage

    scratch = Path(tempfile.mkdtemp(prefix="ampcheck-run-", dir=SCRATCH_PARENT))
    stage = Stage(
        source=source, settings=settings, profile=profile, folder=scratch, is_as_written=True
    )
    # A second start must not repeat anything that reaches outside the sandbox.
    may_restart = not (options.unprotected or settings.network or settings.writable or gaps())
    while True:
        setup = replace(stage.setup, openings=None) if options.unprotected else stage.setup
        outcome = run_in_the_foreground(setup, dict(source.variables), AccountedRun(stage))
        if not (may_restart and outcome.is_done and (library := outcome.result.lacks)):
            break
        print(f"ampcheck: starting again, with a stand-in for {library}.", file=sys.stderr)
        shutil.rmtree(outcome.folder.parent)
        stage = replace(stage, stand_ins=(*stage.stand_ins, library))
    if outcome.is_done:
        status, lines, _ = outcome.result
    else:
        assert outcome.status is not None
        status = outcome.status if outcome.status >= 0 else _KILLED - outcome.status
        lines = [f"ampcheck: on a virtual {profile.name}, {source.path.name} {outcome.death}."]
    for refusal in outcome.refusals:
        if not any(str(refusal) in line for line in lines):
            lines.append(line_of("Not checked:", f"{refusal} {refusal.remedy}"))
    is_certain = not (gaps() or settings.writable)
    for told in _set_aside(scratch, outcome.folder.parent / FILES, is_certain):
        lines.append(line_of("files", told))
    print(printable("\n".join(["", *lines])), file=sys.stderr)
    return int(status)


def _set_aside(scratch: Path, changed: Path, is_certain: bool) -> Iterator[str]:
    """Says where the script's files are. If there are any, they are kept for the user."""
    files = [Path(top, name) for top, _, names in os.walk(changed) for name in names]
    if not files:
        shutil.rmtree(scratch, ignore_errors=True)
        return
    folder = os.path.commonpath([file.parent for file in files])
    if is_certain:
        yield f"yours are unchanged; {len(files):,} written to {folder}"
    else:
        yield f"{len(files):,} redirected to {folder}"
