"""Checks training scripts that are given as text."""

import textwrap
from contextlib import closing
from dataclasses import replace

from examining import target

from ampcheck.cases.settings import make_settings
from ampcheck.cases.source import ScriptSource
from ampcheck.examination import NUMERIC, Examination
from ampcheck.executors.script.executor import Script
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import find_mode
from ampcheck.processes.launcher import Launcher
from ampcheck.records.plan import Plan
from ampcheck.sandbox.protection import TRACKERS_OFF

DATA = """\
import os, sys
import torch
from torch import nn
from torch.nn import functional as F

x = torch.randn(256, 16)
dataset = torch.utils.data.TensorDataset(x, x[:, :4].argmax(1))
loader = torch.utils.data.DataLoader(dataset, batch_size=32, shuffle=True)
"""
LOOP = f"""{DATA}
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 4)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
scaler = torch.amp.GradScaler()


def forward(batch):
    with torch.autocast("cuda"):
        return F.cross_entropy(model(batch[0].cuda()), batch[1].cuda())


def step(batch):
    optimizer.zero_grad()
    scaler.scale(forward(batch)).backward()
    scaler.step(optimizer)
    scaler.update()


def train(epochs=1000):
    for epoch in range(epochs):
        for batch in loader:
            step(batch)

"""


class Project:
    """A user's folder. All its scripts share one server, which takes seconds to start."""

    def __init__(self, path, scratch, imports=""):
        self.path, self.scratch = path, scratch
        self.source = ScriptSource(path=path / "train.py")
        (scratch / "imports.py").write_text(imports)
        setup = Script(self.source, make_settings(gpus=2), scratch)._setup
        self.launcher = Launcher(
            lambda profile: replace(setup(profile), file=scratch / "imports.py"), TRACKERS_OFF
        )

    def enter(self, monkeypatch):
        monkeypatch.chdir(self.path)
        monkeypatch.setattr("ampcheck.executors.script.executor.Launcher", lambda *_: self.launcher)
        monkeypatch.setattr(Script, "close", lambda script: None)
        return self

    def write(self, text, start=LOOP):
        self.source.path.write_text(start + textwrap.dedent(text))

    def examine(self, checks=NUMERIC, mode="fp16", profile="a100", **settings):
        settings = make_settings(**{"steps": 6, **settings})
        with closing(Examination(self.source, settings, lambda text: None)) as examination:
            return {check: examination.verdict(check, target(profile, mode)) for check in checks}

    def verdict(self, check="runs", **options):
        return self.examine([check], **options)[check]

    def run(self, steps=3, **settings):
        script = Script(self.source, make_settings(**settings), self.scratch)
        plan = Plan(mode=find_mode("fp16"), steps=steps)
        return script.execute(find_profile("a100"), plan, lambda step: None)

    def marked_line(self):
        lines = self.source.path.read_text().splitlines()
        return next(number for number, line in enumerate(lines, 1) if line.endswith("# fault"))
