"""The recorder on torch's CUDA build: how often it waits for the device, and a GPU's incident."""

import json

import pytest

JOB = """\
import contextlib, sys, warnings
import torch
from torch import nn
import ampcheck

MENDED = False


class Attention(nn.Linear):
    def forward(self, x):
        queries, keys, values = super().forward(x).chunk(3, -1)
        if MENDED:
            queries, keys = queries / 1000, keys / 1000
        return (queries @ keys.mT).softmax(-1) @ values


def train(dtype=torch.float16, fused=False, loud=None, steps=8):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.2), Attention(16, 48)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(init_scale=256.0, enabled=dtype == torch.float16)
    for step in range(steps):
        for part in range(3):
            x = torch.randn(4, 8, 16, device="cuda") * (1000 if (step, part) == (loud, 1) else 1)
            with torch.autocast("cuda", dtype):
                loss = nn.functional.mse_loss(model(x), x)
            if loss.isfinite() or loud:
                scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield model
"""
COUNTING = """
import ctypes, json

import stub_kernels

driver, reads = ctypes.CDLL(None), []


def note_reads(name, tensors, check=stub_kernels.require_one_device):
    '''The stub replaces these kernels, which on a GPU wait for it inside.'''
    is_a_transfer = name == "copy_" and len({each.is_cuda for each in tensors}) == 2
    if is_a_transfer or name in ("_local_scalar_dense", "nonzero", "equal", "masked_select"):
        reads.append(name)
    check(name, tensors)


stub_kernels.require_one_device = note_reads


def waits(**options):
    counts = [driver.stub_count_waits() + len(reads) for _ in train(**options)]
    return [after - before for before, after in zip(counts, counts[1:])]


added = []
for options in {}, {"fused": True}, {"dtype": torch.bfloat16}:
    plain = waits(steps=12, **options)
    with ampcheck.record("box"):
        added.append([a - b for a, b in zip(waits(steps=12, **options), plain)])
print(json.dumps(added))
"""


def test_a_step_of_three_passes_waits_for_the_device_once_more(python, tmp_path):
    """With a scaler, with a fused optimizer and with neither, in sampled steps and in others."""
    (tmp_path / "train.py").write_text(JOB + COUNTING)
    assert json.loads(python("train.py")) == [[1] * 11] * 3


@pytest.mark.slow
def test_a_gpus_incident_replays_on_a_virtual_gpu_of_its_kind(python, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"{JOB}\n*_, model = train(loud=5)\nprint(model[0].weight.tolist())")
    plain = python("train.py")
    told = python("-m", "ampcheck", "record", "--out", "box", "train.py")
    assert "forward-overflow at step 5\n  train.py:14 in module `2`" in told and plain in told
    replay = "-m", "ampcheck", "replay", "box"
    assert "on a virtual h100" in python(*replay, status=1, CUDA_VISIBLE_DEVICES="")
    script.write_text(script.read_text().replace("MENDED = False", "MENDED = True"))
    assert "It is fixed" in python(*replay)
