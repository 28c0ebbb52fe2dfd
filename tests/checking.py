"""A small model module to vary, and assertions on what `ampcheck.check` says of it."""

import textwrap

import ampcheck

NUMERIC = ("runs", "parity", "gradients", "scaler")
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


FOR_A_TRAIN_STEP = forward, finish
"""


def write_model(folder, changes="", fixed=False):
    """The classifier above, with whatever `changes` defines again."""
    source = CLASSIFIER + textwrap.dedent(changes)
    path = folder / "model.py"
    path.write_text(source.replace("FIXED = False", f"FIXED = {fixed}"))
    return path


def examine(path, mode="fp16", profile="a100", checks=NUMERIC, **settings):
    """The results of `ampcheck.check` on one target, by check. Twelve steps are enough here."""
    steps = {} if '"steps"' in path.read_text() else {"steps": 12}
    report = ampcheck.check(path, profiles=profile, modes=mode, checks=checks, **steps | settings)
    return by_check(report)


def by_check(report):
    return {result.check: result for result in report.results}


def by_test(report):
    return {result.id.rpartition("::")[2]: result for result in report.results}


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
