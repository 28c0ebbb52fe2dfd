"""Finds the modules that cure a replayed fault in FP32, for a finding or for `ampcheck fix`."""

import json
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from ampcheck.diagnosis.fix_file import fix_text, supports_fix_file
from ampcheck.diagnosis.repair import can_be_cured_in_fp32
from ampcheck.hardware.modes import Mode
from ampcheck.integrations.fsdp import wrapped_names
from ampcheck.recorder.trial import Seen, Trial
from ampcheck.run.keep import keep_fp32, keep_regions
from ampcheck.run.plan import FixFile
from ampcheck.verdict import Finding


class FixRequest(NamedTuple):
    margin: float
    mode: Mode | None
    """The default is the mode that the step runs in."""


class FoundFix(NamedTuple):
    """The modules of one model that cure an incident. There are none if nothing does."""

    model: str
    modules: list[str]
    mode: Mode


def with_tried_fix(trial: Trial, finding: Finding, is_hidden: bool) -> Finding:
    if finding.code == "not-finite" or not can_be_cured_in_fp32(finding):
        return finding

    def apply(copy: nn.Module, names: list[str]) -> None:
        keep_fp32(copy, *wrapped_names(copy, tuple(names)))

    if not (names := trial.fewest_modules(_key_of(trial, finding), apply)):
        return finding
    result = "the spike is then gone" if trial.spike else "the result is then finite"
    if is_hidden:
        result = "the result then agrees with FP32"
    tried = f"ampcheck.keep_fp32(model, {', '.join(map(json.dumps, names))}) (tried: {result})"
    fix = f"{tried}, for which `ampcheck fix` can write a file. Or: {_lowered(finding.fix)}"
    return replace(finding, fix=fix, tried=True)


def search_fix(trial: Trial, seen: Seen, request: FixRequest) -> FoundFix:
    """It tries the very text that would be written."""
    assert seen.finding is not None and seen.mode is not None
    mode, key = request.mode or seen.mode, _key_of(trial, seen.finding)

    def apply(copy: nn.Module, names: list[str]) -> None:
        keep_regions(copy, [FixFile(fix_text(names, mode, request.margin))])

    if not supports_fix_file(mode):
        return FoundFix(key, [], mode)
    return FoundFix(
        key, trial.fewest_modules(key, apply, mode.compute.largest / request.margin), mode
    )


def _key_of(trial: Trial, finding: Finding) -> str:
    """Returns the key of the finding's model. Outside the main one, names begin with their key."""
    models, first = trial.player.models, (finding.module or "").partition(".")[0]
    return first if first in models.all_keys() else models.main or models.all_keys()[0]


def _lowered(sentence: str) -> str:
    return f"{sentence[0].lower()}{sentence[1:]}"
