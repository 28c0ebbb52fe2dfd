"""`ampcheck replay`: runs a recorder's incidents against the current code."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ampcheck.commands.arguments import add_network_option, not_checked
from ampcheck.drivers.sandbox.kernel import gaps
from ampcheck.errors import InputError
from ampcheck.hardware.catalog import find_profile
from ampcheck.report.files import check_writable, is_html_report, write_atomically
from ampcheck.report.text import finding_text, printable
from ampcheck.verdict import Finding

if TYPE_CHECKING:
    from ampcheck.recorder.folder import Recording
    from ampcheck.recorder.replay import Replayed

FIXED, REPRODUCED, CANNOT_TELL = 0, 1, 2


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "replay",
        help="run a recorded incident against the current code",
        epilog="It exits 1 while a fault happens again, 0 once all are fixed, and else 2.",
        allow_abbrev=False,
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="what the recorder wrote")
    parser.add_argument("--profile", help="a name or a TOML file (default: the job's own device)")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write charts of the run there")
    parser.add_argument(
        "--script", metavar="COMMAND", help="what builds the model (default: the job's command)"
    )
    parser.add_argument(
        "--timeout", type=float, default=600, metavar="SECONDS", help="for each (default: 600)"
    )
    add_network_option(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    if options.profile:
        find_profile(options.profile)
    if options.html:
        check_writable(options.html, "--html", is_html_report)
    if not options.timeout > 0:
        raise InputError(f"--timeout must be above 0, and is {options.timeout:g}.")
    from ampcheck.recorder.folder import read_folder
    from ampcheck.recorder.replay import Replayer, blind_spots, doubts
    from ampcheck.recorder.timeline import render_timeline

    root, recordings = Path.cwd(), read_folder(options.folder)
    if any(each.incidents for each in recordings) and (warning := gaps()):
        print(f"ampcheck: {warning}", file=sys.stderr, flush=True)
    replayer = Replayer(
        profile=options.profile,
        command=options.script,
        timeout=options.timeout,
        network=bool(options.network),
    )
    replayed = replayer.replay_all(recordings)
    has_faults = any(each.incident.finding.severity == "error" for each in replayed)
    notices = [*blind_spots(recordings), *([] if has_faults else doubts(recordings))]
    blocks = [describe(each, root) for each in replayed]
    if notices:
        rest = "the rest of the run" if replayed else "the run"
        blocks.append(f"Replay cannot tell whether {rest} was healthy.\n" + "\n".join(notices))
    elif not replayed:
        blocks = _healthy(recordings, root)
    if refused := not_checked(replayer.refusals):
        blocks.append("\n".join(refused))
    print(printable("\n\n".join(blocks)))
    if options.html:
        write_atomically(options.html, render_timeline(recordings, replayed, notices, root))
    if any(each.is_still_there for each in replayed):
        return REPRODUCED
    outcomes = {each.outcome for each in replayed}
    return CANNOT_TELL if notices or "unknown" in outcomes else FIXED


def describe(replayed: "Replayed", root: Path) -> str:
    finding = replayed.finding
    rank = f" on rank {replayed.rank}" if replayed.rank else ""
    incident = f"{finding.code} at step {replayed.incident.step}{rank}"
    headline = f"{replayed.outcome.capitalize()}: the recorded {incident}. {replayed.reason}"
    if replayed.outcome in ("fixed", "not precision"):
        return headline
    return f"{headline}\n\n{finding_text(finding, root)}\n\nFix: {finding.fix}"


def _healthy(recordings: list["Recording"], root: Path) -> list[str]:
    rows = [row for each in recordings for row in each.rows]
    curves = (row.last_step for each in recordings for row in each.curves)
    steps = 1 + max(*(row.step for row in rows), *curves, 0)
    skips = max(sum(row.skipped for row in each.rows) for each in recordings)
    blocks = [
        f"There was no incident in {steps:,} recorded steps, of which {skips:,} were skipped."
    ]
    for row in [row for row in rows if row.warning][:1]:
        text = finding_text(Finding(**row.warning), root)  # type: ignore[arg-type]
        blocks.append(f"The recorder gave a warning at step {row.step}:\n{text}")
    return blocks
