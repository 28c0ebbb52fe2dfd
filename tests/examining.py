"""Checks a model module that is given as text, without a pytest run around it."""

import textwrap
from contextlib import closing

from ampcheck.cases.settings import make_settings
from ampcheck.examination import NUMERIC, Examination
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import find_mode
from ampcheck.hardware.target import Target
from ampcheck.training.loading import find_cases

CLASSIFIER = """\
import torch
from torch import nn
from torch.nn import functional as F

FIXED = False


def make_model():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))


def make_data():
    inputs = [torch.randn(32, 16) for _ in range(6)]
    return [(x, x[:, :4].argmax(1)) for x in inputs]


def compute_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def forward(model, batch):
    with torch.autocast("cuda"):
        return compute_loss(model, batch)


def finish(loss, optimizer, scaler):
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return loss

"""


def write_model(folder, changes="", fixed=False):
    """The classifier above, with whatever `changes` defines again."""
    source = CLASSIFIER + textwrap.dedent(changes)
    path = folder / "model.py"
    path.write_text(source.replace("FIXED = False", f"FIXED = {fixed}"))
    return path


def examination_of(path, progress=lambda text: None, **settings):
    ((source, own),) = find_cases(path)
    return closing(Examination(source, make_settings(**{"steps": 12, **own, **settings}), progress))


def target(profile="a100", mode="fp16", **named):
    profile = find_profile(profile) if isinstance(profile, str) else profile
    return Target(profile=profile, mode=find_mode(mode), **named)


def examine(path, mode="fp16", profile="a100", checks=NUMERIC, **settings):
    with examination_of(path, **settings) as examination:
        return {check: examination.verdict(check, target(profile, mode)) for check in checks}


def complaints(verdicts):
    return {
        check: (verdict.reason, [finding.message for finding in verdict.findings])
        for check, verdict in verdicts.items()
        if verdict.outcome in ("failed", "error")
    }


def assert_quiet(verdicts):
    assert complaints(verdicts) == {}
    assert all(v.outcome == "passed" for check, v in verdicts.items() if check != "scaler")


def marked_lines(path):
    lines = path.read_text().splitlines()
    return {number for number, line in enumerate(lines, 1) if line.endswith("# fault")}


def assert_fault(folder, changes, check, code, mode="fp16", **settings):
    """The faulty model fails `check` for the right reason and line. The fixed one passes all."""
    path = write_model(folder, changes)
    verdict = examine(path, mode, checks=[check], **settings)[check]
    assert verdict.outcome == "failed", verdict.reason
    cause = verdict.findings[0]
    assert (cause.code, cause.file) == (code, str(path)), cause
    assert cause.line in marked_lines(path), cause
    assert cause.fix
    assert_quiet(examine(write_model(folder, changes, fixed=True), mode, **settings))
    return verdict
