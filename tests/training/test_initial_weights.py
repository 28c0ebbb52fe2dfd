"""Random weights are drawn once for a case, and saved ones are loaded a fixed number of times."""

import os

import pytest
import torch
from checking import write_model
from torch import nn

import ampcheck
from ampcheck.training.initial_weights import drawn_once

COUNTING = """
import torch
from torch.utils._python_dispatch import TorchDispatchMode

class Counting(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.uniform_.default and args[0].numel() > 100_000:
            with open(LOG, "a") as log:
                log.write("x")
        return op(*args, **kwargs or {})

def make_model():
    with Counting():
        layers = [torch.nn.Linear(16, 400), torch.nn.Linear(400, 400), torch.nn.Linear(400, 4)]
    return torch.nn.Sequential(*layers)
"""
LOADING = """
def make_model():
    with open(LOG, "a") as log:
        log.write("x")
    return torch.load(SAVED, weights_only=False)
"""
LOOP = """
model = make_model().cuda()
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
for batch in make_data() * 4:
    finish(forward(model, [tensor.cuda() for tensor in batch]), optimizer, scaler)
"""


def built(seed, folder):
    torch.manual_seed(seed)
    with drawn_once(folder):
        model = nn.Sequential(nn.Linear(300, 300), nn.Embedding(300, 300), nn.Linear(300, 300))
        nn.init.normal_(model[0].weight, std=0.02)
    return [*model.parameters(), torch.rand(3)]


def test_a_build_from_the_files_equals_one_without_them(tmp_path):
    for seed in (0, 0, 1):
        assert all(map(torch.equal, built(seed, tmp_path), built(seed, None)))
    assert len(os.listdir(tmp_path)) == 8


def test_a_draw_from_another_generator_or_one_that_autograd_refuses_is_left_alone(tmp_path):
    generator, weight = torch.Generator(), torch.empty(300, 300, requires_grad=True)
    with drawn_once(tmp_path):
        first, second = (torch.empty(300, 300).normal_(generator=generator) for _ in range(2))
        with pytest.raises(RuntimeError, match="leaf Variable"):
            weight.normal_()
    assert not first.equal(second)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("is_script", [False, True])
def test_all_the_runs_of_a_case_draw_the_weights_once(tmp_path, is_script):
    log = tmp_path / "logs" / "draws"
    log.parent.mkdir()
    path = write_model(tmp_path, f"LOG = {str(log)!r}{COUNTING}{LOOP * is_script}")
    subject = {"script": path.as_posix(), "writable": [str(log.parent)]} if is_script else {}
    settings = {"checks": ["parity", "gradients"], "profiles": "a100", "modes": "fp16", "steps": 3}
    report = ampcheck.check(None if is_script else path, **subject, **settings)
    assert [result.outcome for result in report.results] == ["passed"] * 2, report
    assert log.read_text() == "x"


def loads(folder, depth, **settings):
    folder.mkdir()
    log, saved = folder / "loads", folder / "model.pt"
    torch.manual_seed(0)
    torch.save(nn.Sequential(*(nn.LayerNorm(16) for _ in range(depth)), nn.Linear(16, 4)), saved)
    path = write_model(folder, f"LOG, SAVED = {str(log)!r}, {str(saved)!r}{LOADING}")
    report = ampcheck.check(path, modes="fp16", **settings)
    assert not {result.outcome for result in report.results} & {"failed", "error"}, report
    return len(log.read_text())


def test_more_tensors_steps_and_gpus_load_the_weights_no_more_often(tmp_path):
    few = loads(tmp_path / "few", depth=1, steps=6, profiles="t4")
    gpus = ["t4", "v100", "a100", "l4", "h100"]
    assert loads(tmp_path / "many", depth=8, steps=18, profiles=gpus) == few
