"""Checks training scripts that are given as text."""

import shlex
import subprocess
import sys
import textwrap
from contextlib import closing
from dataclasses import replace

from checking import NUMERIC, by_check

import ampcheck
from ampcheck.cases.settings import make_settings
from ampcheck.cases.source import ScriptSource
from ampcheck.drivers.processes.launcher import Launcher
from ampcheck.drivers.sandbox.outside import Openings
from ampcheck.drivers.script.trials import Trials
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import find_mode
from ampcheck.run.plan import Plan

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

SERVING = """
class Encoder(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        hidden = hidden.float() if sys.argv[1:] else hidden
        return hidden / (hidden * hidden).sum(-1, keepdim=True).sqrt()  # fault

model = nn.Sequential(Encoder(16, 64)).half().cuda().eval()
with torch.inference_mode():
    for inputs, _ in loader:
        model(inputs.half().cuda() * 1000)
"""


def account(folder, script):
    (folder / "train.py").write_text(script)
    command = [sys.executable, "-m", "ampcheck", "run", "train.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


class Project:
    """A user's folder. All its scripts share one server, which takes seconds to start."""

    def __init__(self, path, scratch, imports=""):
        self.path, self.scratch = path, scratch
        self.source = ScriptSource(path=path / "train.py")
        (scratch / "imports.py").write_text(imports)
        self._launchers = {}

    def _launcher(self, setup, environment):
        """A script with `network` or `writable` needs a sandbox, and so a server, of its own."""
        openings = setup(find_profile("a100")).openings
        if openings != Openings():
            self._close_others()
        if openings not in self._launchers:
            shared = {"file": self.scratch / "imports.py", "folder": self.scratch, "gpus": 2}
            self._launchers[openings] = Launcher(lambda p: replace(setup(p), **shared), {})
        return self._launchers[openings]

    def _close_others(self):
        for openings in self._launchers.keys() - {Openings()}:
            self._launchers.pop(openings).close()

    def count_servers(self):
        return sum(len(launcher._servers) for launcher in self._launchers.values())

    def close(self):
        while self._launchers:
            self._launchers.popitem()[1].close()

    def enter(self, monkeypatch):
        monkeypatch.chdir(self.path)
        monkeypatch.setattr("ampcheck.drivers.script.trials.Launcher", self._launcher)
        monkeypatch.setattr("ampcheck.drivers.runner.SCRATCH_PARENT", self.scratch)
        monkeypatch.setattr(Trials, "close", lambda script: script._start_ups.close())
        return self

    def write(self, text, start=LOOP):
        self.source.path.write_text(start + textwrap.dedent(text))

    def examine(self, checks=NUMERIC, mode="fp16", profile="a100", **settings):
        settings = {"steps": 6, "checks": checks, "modes": mode, "profiles": profile, **settings}
        command = shlex.join([str(self.source.path), *self.source.arguments])
        return by_check(ampcheck.check(script=command, **settings))

    def verdict(self, check="runs", **options):
        return self.examine([check], **options)[check]

    def run(self, steps=3, **settings):
        script = Trials(self.source, make_settings(**settings), self.scratch)
        plan = Plan(mode=find_mode("fp16"), steps=steps)
        with closing(script):
            return script.run(find_profile("a100"), plan, lambda step: None)

    def marked_line(self):
        lines = self.source.path.read_text().splitlines()
        return next(number for number, line in enumerate(lines, 1) if line.endswith("# fault"))
