"""`ampcheck run`: runs a training script once on a virtual GPU, and prints a summary."""

import argparse
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ampcheck.cases.locate import locate_script
from ampcheck.cases.settings import Settings, combine, read_layer
from ampcheck.cases.source import ScriptSource
from ampcheck.drivers.sandbox.protection import SCRATCH_PARENT, gaps, protect
from ampcheck.drivers.sandbox.stale_reads import stale_read_message
from ampcheck.errors import InputError
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.profile import Profile
from ampcheck.report.text import printable
from ampcheck.verdict import Finding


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
    parser.add_argument(
        "--unprotected", action="store_true", help="let the script write anywhere and use trackers"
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
    os.environ.update(source.variables)
    typed = {name: getattr(options, name) for name in ("steps", "gpus", "timeout", "writable")}
    settings = combine(read_layer(typed, "the command line", Path.cwd()))
    profile = find_profile(options.profile)
    if profile.is_cpu:
        raise InputError("run simulates a GPU, and `cpu` is none. See `ampcheck profiles`.")
    scratch = None
    if not options.unprotected:
        scratch = Path(tempfile.mkdtemp(prefix="ampcheck-run-", dir=SCRATCH_PARENT))
    if scratch and (warning := gaps()):
        print(f"ampcheck: {warning}", file=sys.stderr, flush=True)
    status, lines = _run(source, settings, profile, scratch)
    sys.stdout.flush()
    files = _set_aside(scratch, is_certain=not (gaps() or settings.writable))
    print(printable("\n".join(["", *lines, *files])), file=sys.stderr)
    return status


def _run(
    source: ScriptSource, settings: Settings, profile: Profile, scratch: Path | None
) -> tuple[int, list[str]]:
    from ampcheck.commands.account import account, explain_strained
    from ampcheck.drivers.sandbox.redirection import stale_read
    from ampcheck.drivers.script.as_written import AsWritten
    from ampcheck.numerics.shadows.origins import Origins
    from ampcheck.performance.tracing import TraceProbe
    from ampcheck.virtual.gpu import open_device

    steps = settings.steps if settings.is_set("steps") else None
    timeout = settings.timeout if steps or settings.is_set("timeout") else None
    at_start: list[Finding] = []

    def tell_at_once(run: Any, tensors: Any) -> None:
        at_start.extend(explain_strained(run, tensors))
        for finding in at_start:
            print(printable(f"ampcheck: {finding.message}"), file=sys.stderr, flush=True)

    with open_device(profile, settings.gpus) as device:
        if scratch is not None:
            protect(scratch, map(Path, settings.writable))
        probe = TraceProbe().open(device, regions={})
        script = AsWritten(probe, Origins.from_step(0), steps, timeout, tell_at_once)
        tally = script.run(source)
    stale = stale_read() if scratch else None
    facts, findings = account(tally, profile)
    # Faults come before warnings and advice.
    findings = sorted([*at_start, *findings], key=lambda each: each.severity != "error")
    if stale:
        facts["error"], tally.status = stale_read_message(stale), tally.status or 1
    return tally.status, [
        f"ampcheck: on a virtual {profile.name}, {source.path.name} {tally.ending}.",
        *(f"  {label:<10} {text}" for label, text in facts.items()),
        *([line for each in findings for line in _describe(each)] or ["  findings   none"]),
    ]


def _describe(finding: Finding) -> Iterator[str]:
    place = f" {Path(finding.file).name}:{finding.line}" if finding.file else ""
    place += f" in {finding.module}" if finding.module else ""
    yield f"  {finding.severity:<10} {finding.code}{place}: {finding.message}"
    yield f"  {'':<10} Fix: {finding.fix}"


def _set_aside(scratch: Path | None, is_certain: bool) -> Iterator[str]:
    """Yields the line that says where the script's files are. They are kept for the user."""
    if scratch is None:
        return
    from ampcheck.drivers.sandbox.redirection import real_files

    with real_files():
        files = [Path(top, name) for top, _, names in os.walk(scratch / "files") for name in names]
    if not files:
        shutil.rmtree(scratch / "files", ignore_errors=True)
        return
    folder = os.path.commonpath([file.parent for file in files])
    told = f"{len(files):,} {'written' if is_certain else 'redirected'} to {folder}"
    yield f"  {'files':<10} {'yours are unchanged; ' if is_certain else ''}{told}"
