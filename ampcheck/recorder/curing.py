"""Finds the modules that cure a replayed fault in FP32, for a finding or for `ampcheck fix`."""

import hashlib
import json
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from ampcheck.diagnosis.fix_file import fix_text, supports_fix_file
from ampcheck.diagnosis.repair import can_be_cured_in_fp32
from ampcheck.drivers.script.model import unwrapped
from ampcheck.hardware.modes import Mode
from ampcheck.hooks.sites import users_frames
from ampcheck.integrations.fsdp import wrapped_names
from ampcheck.recorder.models import named_modules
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
    classes: dict[str, str]
    """The class of each of the model's modules, by the module's name."""
    variable: str | None
    """The script's variable that holds the model."""

    @property
    def identity(self) -> str:
        """Tells this model from the others that the same script may build."""
        return f"{self.model} {hashlib.sha256(json.dumps(self.classes).encode()).hexdigest()[:12]}"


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
    model = trial.player.models[key]
    classes = {name: _class_of(module) for name, module in named_modules(model)}

    def apply(copy: nn.Module, names: list[str]) -> None:
        keep_regions(copy, [FixFile(fix_text(names, mode, request.margin))])

    modules = []
    if supports_fix_file(mode):
        modules = trial.fewest_modules(key, apply, mode.compute.largest / request.margin)
    return FoundFix(key, modules, mode, classes, _variable_of(model))


def _class_of(module: nn.Module) -> str:
    """FSDP2 and parametrizations make subclasses, which a fix may be applied before."""
    names = (kind.__name__ for kind in type(module).__mro__)
    return next(name for name in names if not name.startswith(("FSDP", "Parametrized")))


def _variable_of(model: nn.Module) -> str | None:
    """Returns the outermost variable of the running script that holds this model."""
    for frame in users_frames():
        for name, value in frame.f_locals.items():
            if name != "self" and isinstance(value, nn.Module) and unwrapped(value) is model:
                return str(name)
    return None


def _key_of(trial: Trial, finding: Finding) -> str:
    """Returns the key of the finding's model. Outside the main one, names begin with their key."""
    models, first = trial.player.models, (finding.module or "").partition(".")[0]
    return first if first in models.all_keys() else models.main or models.all_keys()[0]


def _lowered(sentence: str) -> str:
    return f"{sentence[0].lower()}{sentence[1:]}"
