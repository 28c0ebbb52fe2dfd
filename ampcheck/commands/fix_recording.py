"""`ampcheck fix FOLDER`: writes the fix for the incidents of a recording."""

import argparse
from dataclasses import replace
from pathlib import Path

from ampcheck.commands.arguments import not_checked
from ampcheck.commands.fix_target import FixTarget
from ampcheck.commands.replay import CANNOT_TELL, REPRODUCED, describe
from ampcheck.diagnosis.fix_file import fix_text, supports_fix_file
from ampcheck.diagnosis.repair import outermost
from ampcheck.errors import InputError
from ampcheck.hardware.modes import find_mode
from ampcheck.recorder.curing import FixRequest, FoundFix
from ampcheck.recorder.folder import read_folder
from ampcheck.recorder.replay import Replayer, blind_spots, doubts
from ampcheck.run.plan import Submodule


def fix_recording(folder: Path, out: Path, options: argparse.Namespace) -> tuple[int, list[str]]:
    """Returns the exit status, and the lines to print."""
    mode = find_mode(options.mode) if options.mode else None
    if mode is not None and not supports_fix_file(mode):
        raise InputError(f"--mode must be fp16, bf16, fp16_true or bf16_true, not {mode.name}.")
    recordings = read_folder(folder)
    if not (jobs := [each.job for each in recordings if each.incidents]):
        if notices := [*blind_spots(recordings), *doubts(recordings)]:
            return CANNOT_TELL, [f"{folder} holds no incident to fix.", *notices]
        return 0, [f"Nothing to fix: {folder} holds no incident."]
    replayer = Replayer(profile=options.profile, network=bool(options.network))
    target = FixTarget(out, replayer.script_of(jobs[0]))
    earlier = target.earlier_modules()
    replayer = replace(replayer, fix=FixRequest(options.margin, mode))
    replayed = replayer.replay_all(recordings)
    cures = [each.fix for each in replayed if each.fix and each.fix.modules]
    cured = [
        each for each in replayed if each.fix in cures and each.fix.identity == cures[0].identity
    ]
    left = [each for each in replayed if each not in cured and each.outcome in _OPEN]
    lines = []
    if cured:
        cure = cures[0]
        target.check_model(cure.identity, cure.classes)
        found = [name for each in cured if each.fix for name in each.fix.modules]
        modules = outermost(tuple(map(Submodule, [*earlier, *found])))
        text = fix_text(modules, cure.mode, options.margin, cure.classes)
        target.write(text, modules, cure.identity)
        steps = ", ".join(str(each.incident.step) for each in cured)
        lines = [
            f"Wrote {out}. It keeps these modules of {_describe_model(cure)} in float32:",
            *(f"    {name} ({cure.classes[name]})" for name in modules),
            f"With this file, the incident at step {steps} does not happen again, and there every "
            f"16-bit op stays {options.margin:g} times below overflow. Later steps were not tried.",
            f"To use it: import {out.stem}, and call {out.stem}.apply({cure.variable or 'model'}).",
        ]
    elif not left:
        lines = [f"Nothing to fix: no incident in {folder} is a fault of precision in this code."]
    if left:
        which = "these incidents too" if cured else "these incidents, so nothing was written"
        lines.append(f"ampcheck found no modules to keep in float32 that fix {which}.")
        lines += [f"\n{describe(each, Path.cwd())}" for each in left]
    status = CANNOT_TELL if left else 0
    if any(each.is_still_there for each in left):
        status = REPRODUCED
    return status, [*lines, *not_checked(replayer.refusals)]


def _describe_model(cure: FoundFix) -> str:
    kind, _, position = cure.model.partition("#")
    if cure.variable:
        return f"the {kind} `{cure.variable}`"
    return f"the {kind} (number {position or 1} of that class, in the order of their first calls)"


_OPEN = ("reproduced", "not fixed", "unknown")
