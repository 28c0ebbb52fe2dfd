"""Runs training scripts under the recorder, and replays what it saved."""

import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from ampcheck.cli import main
from ampcheck.recorder.folder import read_folder

PARTS = """\
import contextlib, os, sys
import torch
from torch import nn
from torch.nn import functional as F

import ampcheck

MENDED = False


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 48)

    def forward(self, x):
        queries, keys, values = self.project(x).chunk(3, -1)
        if MENDED:
            with torch.autocast(x.device.type, enabled=False):
                return F.scaled_dot_product_attention(queries.float(), keys.float(), values.float())
        scores = queries @ keys.mT  # scores
        return (scores / 4).softmax(-1) @ values


def network():
    return nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.2), Attention(), nn.Linear(16, 8))


def batch(is_loud=False):
    return torch.randn(4, 8, 16) * (1000 if is_loud else 1)


def recording(**options):
    is_plain = "--plain" in sys.argv
    return contextlib.nullcontext() if is_plain else ampcheck.record("box", **options)


torch.manual_seed(0)
"""
LOOP = (
    PARTS
    + """
model = network()
scaler = torch.amp.GradScaler("cpu", 256.0)


def compute_loss(x, step):
    return F.mse_loss(model(x).float(), x[..., :8])


def train(steps=12, loud=(), micro_batches=1, **options):
    optimizer = torch.optim.AdamW(model.parameters())
    with recording(**options):
        for step in range(steps):
            optimizer.zero_grad()
            for part in range(micro_batches):
                x = batch(step in loud and part == micro_batches // 2)
                with torch.autocast("cpu", torch.float16):
                    loss = compute_loss(x, step)
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

"""
)


class Project:
    """A folder with a script, `train.py`, that records into `box`. It is the current folder."""

    def __init__(self, path, monkeypatch, capsys):
        self.path, self.script, self.box = path, path / "train.py", path / "box"
        self._monkeypatch, self._capsys = monkeypatch, capsys
        monkeypatch.chdir(path)

    def write(self, text, start=LOOP):
        self.script.write_text(start + textwrap.dedent(text))
        return self

    def edit(self, old, new):
        assert old in self.script.read_text()
        self.script.write_text(self.script.read_text().replace(old, new))

    def mend(self):
        self.edit("MENDED = False", "MENDED = True")

    def run(self, *arguments):
        """Runs the script in this process, and returns its variables. `told` gets its stderr."""
        self._monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
        try:
            return runpy.run_path(str(self.script), run_name="__main__")
        finally:
            self.printed, self.told = self._capsys.readouterr()

    def run_both_ways(self, more=lambda names: []):
        """Asserts that the recorder changes no bit of the model, the generators or `more`."""

        def state(names):
            tensors = [*names["model"].state_dict().values(), torch.get_rng_state()]
            return [*tensors, *tree_leaves(more(names))], self.printed

        plain, printed = state(self.run("--plain"))
        recorded, printed_then = state(self.run())
        torch.testing.assert_close(recorded, plain, rtol=0, atol=0, equal_nan=True)
        assert printed_then == printed

    def python(self, *arguments, status=0):
        done = subprocess.run(
            [sys.executable, *arguments], capture_output=True, text=True, timeout=300
        )
        assert done.returncode == status, done.stderr
        return done

    def replay(self, *options, status):
        seen = main(["replay", "box", *options])
        told = "".join(self._capsys.readouterr())
        assert seen == status, told
        return told

    @property
    def incidents(self):
        return [each for run in read_folder(self.box) for each in run.incidents.values()]

    def only_incident(self):
        (incident,) = self.incidents
        return incident

    def file(self, name) -> Path:
        (path,) = self.box.rglob(name)
        return path

    def line(self, mark):
        lines = self.script.read_text().splitlines()
        return next(n for n, line in enumerate(lines, 1) if line.endswith(f"# {mark}"))
