"""The script that recorded `box`, with release 0.3.0. Neither may be changed."""

from pathlib import Path

import torch
from torch import nn

import ampcheck

STEPS = 40


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 48)

    def forward(self, x):
        queries, keys, values = self.project(x).chunk(3, -1)
        scores = queries @ keys.mT  # scores
        return (scores / 4).softmax(-1) @ values


ampcheck.record("box")
Path("started.txt").touch()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.2), Attention(), nn.Linear(16, 8))
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
scaler = torch.amp.GradScaler("cpu", 2.0**22)
for step in range(STEPS):
    x = torch.randn(2, 4, 16) * (1000 if step == 30 else 1)
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        loss = nn.functional.mse_loss(model(x).float(), x[..., :8])
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
Path("trained.txt").touch()
