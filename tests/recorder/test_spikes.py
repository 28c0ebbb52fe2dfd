"""Loss spikes: which are reported, what replay says of them, and the curves that are kept."""

import math
import random
import re
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from recording import PARTS

from ampcheck.recorder import capture
from ampcheck.recorder.curves import Curves
from ampcheck.recorder.folder import read_folder
from ampcheck.recorder.spikes import SpikeDetector

SMOOTHER = (
    PARTS
    + """
class Centre(nn.Module):
    def forward(self, x):
        x = x if MENDED else x.bfloat16()  # cast
        return x - x.mean(-1, keepdim=True)  # difference


model = nn.Sequential(Centre(), nn.Linear(12, 1))


def train(offset=0.0, mislabelled=(), passes=1, saves_at=None):
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    with recording(on_incident="raise"):
        for step in range(260):
            if step == saves_at:
                torch.save(model.state_dict(), "weights.pt")
            optimizer.zero_grad()
            for part in range(passes):
                is_odd = (step, part) == (230, passes - 1)
                x = torch.randn(64, 12)
                y = 2 * (x[:, :1] - x[:, 1:2]) + 0.1 * torch.randn(64, 1)
                y[list(mislabelled) if is_odd else []] += 30
                with torch.autocast("cpu", torch.bfloat16):
                    loss = F.mse_loss(model(x + offset * is_odd).float(), y) / passes
                loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

"""
)


@pytest.mark.parametrize("passes", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_spike_from_rounding_is_blamed_on_its_line_until_it_is_mended(project, passes):
    project.write(f"train(offset=2000.0, passes={passes})", SMOOTHER).run_both_ways()
    incident = project.only_incident()
    assert (incident.finding.code, incident.step) == ("loss-spike", 230)
    told = project.replay(status=1)
    assert any(f"train.py:{project.line(mark)} " in told for mark in ("cast", "difference"))
    project.mend()
    assert "It is fixed" in project.replay(status=0)


def test_a_spike_from_the_data_is_not_precision_and_its_examples_are_named(project):
    project.write("train(mislabelled=[5, 41])", SMOOTHER).run()
    told = project.replay("--html", "run.html", status=0)
    assert "FP32 has the spike too" in told
    assert set(re.findall(r"row (\d+)", told)) == {"5", "41"}
    page = (project.path / "run.html").read_text()
    assert all(title in page for title in ("Loss", "Gradient norm", "Learning rate", "step 230"))


@pytest.mark.slow
def test_weights_that_are_too_large_to_save_must_come_from_a_checkpoint(project, monkeypatch):
    monkeypatch.setattr(capture, "MOST_BYTES_FOR_A_SPIKE", 10)
    project.write("train(offset=2000.0, saves_at=225)", SMOOTHER).run()
    assert "does not load a checkpoint" in project.replay(status=2)
    project.edit("\ntrain(", "\nmodel.load_state_dict(torch.load('weights.pt'))\ntrain(")
    project.replay(status=1)


def test_the_curves_hold_each_steps_loss_and_its_norm_before_clipping(project):
    names = project.write("""
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        schedule, logged = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), []
        with recording():
            for step in range(6):
                optimizer.zero_grad()
                loss = compute_loss(batch(), step)
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                norm = nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
                logged.append([loss.item(), norm.item(), *schedule.get_last_lr()])
                scaler.step(optimizer)
                scaler.update()
                schedule.step()
    """).run()
    (recording,) = read_folder(project.box)
    kept = [[r.loss[1], r.gradient_norm[1], r.learning_rate[1]] for r in recording.curves]
    torch.testing.assert_close(kept, names["logged"], rtol=1e-5, atol=0)


def test_a_long_runs_curves_are_thinned_and_keep_their_extremes():
    lines = []
    curves = Curves(SimpleNamespace(add_curves=lines.extend))
    for step in range(200_000):
        curves.add(step, 0, {"loss": {123_457: 90.0, 180_001: -4.0}.get(step, 1.0)})
    curves.flush()
    assert len(lines) < 13_000 and lines[-1]["last_step"] == 199_999
    assert all(a["last_step"] + 1 == b["step"] for a, b in pairwise(lines))
    assert max(each["loss"][2] for each in lines) == 90
    assert min(each["loss"][0] for each in lines) == -4


@pytest.mark.parametrize("level", [1e-4, 1.0, 1e4])
def test_a_spike_is_found_at_any_level_of_the_loss(level):
    noise, detector = random.Random(0), SpikeDetector("loss")
    values = [level * (1 + 2 * math.exp(-step / 50) + noise.gauss(0, 0.03)) for step in range(900)]
    values[700] *= 3
    assert [step for step, value in enumerate(values) if detector.add(value)] == [700]


CHANGING = (
    PARTS
    + """
def train(steps=260, passes=lambda step: 1, scale=lambda step: 1, mislabelled=None):
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for step in range(steps):
        optimizer.zero_grad()
        for _ in range(passes(step)):
            x = torch.randn(32, 8)
            y = x[:, :1] + 0.1 * torch.randn(32, 1) + 5 * (step == mislabelled)
            (scale(step) * F.mse_loss(model(x), y)).backward()
        for weight in model.parameters():
            weight.grad /= passes(step) * scale(step)
        optimizer.step()

"""
)


@pytest.mark.parametrize(
    ("calls", "steps"),
    [
        ("train(), train()", []),
        ("train(passes=lambda step: 8 if step > 240 else 1)", []),
        ("train(scale=lambda step: 16384.0 if step > 240 else 1024.0)", []),
        ("train(scale=lambda step: torch.tensor(16384.0 if step > 240 else 1024.0))", []),
        ("train(passes=lambda step: 2, scale=lambda step: 1024.0, mislabelled=240)", [240]),
    ],
)
def test_a_new_fold_more_passes_or_a_larger_scale_is_no_spike(project, calls, steps):
    project.write(f"with recording():\n    {calls}", CHANGING).run()
    assert [each.step for each in project.incidents] == steps


def test_replay_does_not_advise_a_replay(project, monkeypatch):
    monkeypatch.setattr(capture, "MOST_BYTES_FOR_A_SPIKE", 10)
    project.write("train(offset=2000.0)", SMOOTHER).run()
    assert "ampcheck replay" in project.told
    assert "ampcheck replay" not in project.replay(status=2)
